"""Finds converter and runtime bugs with random graphs, shrinks each failure, and names its bug.

A graph depends only on the seed and its number, so a run is the same with any number of jobs. Failures that get one
name count as one bug.
"""
