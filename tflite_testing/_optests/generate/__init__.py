"""Builds the cases of sets in every variant, and writes their archives."""
