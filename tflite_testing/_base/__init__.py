"""What every stage shares: errors, files, notations, options, and tensors, calls and results as plain data."""
