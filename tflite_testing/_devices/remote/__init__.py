"""Devices that run in a Python of their own, here or on another machine, and the agent that is sent to it."""
