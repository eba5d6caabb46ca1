"""Finds the cause of a failed check: the side at fault, the first wrong op, a known bug, and a tested workaround.

A *case* is one sample on which the model is wrong. A *pairing* matches the model's tensors with the reference's, by
value. A *lead* is a diagnosis with what `tune` and the workarounds need. Nothing here changes a verdict, and a search
that fails ends without blame.
"""
