"""Explains a mismatch or a failure to run: which side is at fault, and the first op that goes wrong."""
