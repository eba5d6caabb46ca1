"""Looks inside a converted model, and holds it to a contract."""
