"""Looks inside a converted model, without running it."""
