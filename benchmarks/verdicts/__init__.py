"""Measures how often a verdict is right, on sound conversions of small models and on faults planted in them."""
