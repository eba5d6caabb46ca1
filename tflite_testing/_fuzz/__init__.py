"""Finds faults with random graphs."""
