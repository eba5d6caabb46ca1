"""Finds the cheapest post-training quantization of a source that meets a test's limits and its contracts.

A *candidate* is one conversion of the source: a kind of quantization, perhaps with some layers left in float. The
search runs candidates on every second sample. The other samples are *held out*, to validate the winner. A
candidate's *cost* is its file size, or else its instructions on the emulated Arm CPU.

A winner has passed on the search's samples, on the held-out samples, and in the whole model test, on every device. An
output whose quality is inconclusive meets no limit. Baselines and expected failures play no part.

The search is greedy. It does not mix 4-bit and 8-bit weights in one model.
"""
