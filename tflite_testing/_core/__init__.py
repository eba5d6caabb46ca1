"""The data types and helpers that every package shares: tensors, calls, findings, results, errors and files.

A *call* is one invocation of a signature, and a *call sequence* is the calls that share one interpreter. A *fact* is a
named statement with its figures, and a *finding* is a fact that fails a test. A `Runner` is anything that can compute
reference outputs.

This package imports no other package of the library. Results are immutable, and `findings.verdict` decides from the
findings and the expected failure alone.
"""
