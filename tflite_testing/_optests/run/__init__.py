"""Runs archives on a device, and decides whether each case passes."""
