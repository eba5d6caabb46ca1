"""What every package shares: tensors, calls, findings, errors and files."""
