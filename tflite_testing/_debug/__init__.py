"""Tools for a red check."""
