"""Shrinks a failing model to the fewest ops and values that fail in the same way, and writes a reproducer."""
