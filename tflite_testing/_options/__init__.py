"""The one table of options, and the parsers of their values."""
