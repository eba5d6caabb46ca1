"""The archive format, and the names of archives."""
