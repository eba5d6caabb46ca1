"""Decides whether a model's outputs agree with the reference's, and scores both against labels.

Terms. A *profile* describes one output of the reference over all samples: how large it is, and which elements vary. A
*rule* is one way to compare an output, such as a tolerance or a minimum SQNR (signal-to-quantization-noise ratio).
*Normal* samples are the random ones and the user's test data (`Call.ordinary`), as opposed to the all-zero sample and
the *edge cases*. A *mask* is a very negative value that rules out a logit. An output's *offset* is the mean of each
element over the samples. A call's *badness* ranks it among the calls, and is above 1 if that call alone would fail.

Invariants. This package computes with NumPy alone, and runs no model. Samples are streamed, so they need not fit in
memory. Shape and dtype are checked before any value. The rule follows from the converted file and the device, not from
the conversion mode. The thresholds for comparing outputs are in `thresholds.py`, each with its reason.
"""
