"""Explains a mismatch: which side is at fault, and the first op that goes wrong."""
