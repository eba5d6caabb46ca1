"""Shrinks a failing model to the fewest ops and values that fail in the same way, and writes a reproducer.

A *specimen* is a piece of a model with its samples. A *symptom* is how it fails. A smaller specimen is accepted only if
the pipeline finds the same symptom in it, and a reproducer says which of the user's values it may still hold.
"""
