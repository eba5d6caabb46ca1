"""Checks a quantized model in three parts, each to within rounding: its constants, its wiring and its kernels.

A *step* is the distance between two neighbouring quantized values. A part that cannot run is reported as left out, and
is never a finding.
"""
