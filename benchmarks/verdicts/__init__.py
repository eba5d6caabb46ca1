"""Measures how often a verdict is right, on correct conversions of small models and on bugs planted in them."""
