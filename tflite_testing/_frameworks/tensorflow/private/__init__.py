"""Holds every use of TensorFlow's private API.

Each private name is looked up through `private.py`, so a release that lacks one gives a clear error.
"""
