"""The format of op test archives, and how archives are named."""
