"""Child processes, in which native code may crash or hang."""
