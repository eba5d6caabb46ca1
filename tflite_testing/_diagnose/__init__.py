"""Finds the cause of a failing check, and tries workarounds. Nothing here changes a verdict."""
