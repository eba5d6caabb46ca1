"""Runs archives on a device, and judges their cases."""
