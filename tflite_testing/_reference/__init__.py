"""Provides a test's reference: the expected outputs that the converted model is compared with.

Terms:
  Runner: Computes outputs, in a worker. It is the source model, another TFLite model or a Python function.
  Reference: The expected outputs for a whole schedule, in the main process. They come from a store or the user's files.
  Store: The file in which a runner's outputs are recorded. A build action may write it before the tests run.
  Binding: Pairs the reference's signatures, inputs and outputs with the converted model's. It is in `_core`.
  Sensitivity: How much the reference's outputs change when its inputs or weights are perturbed by round-off.

Invariants:
  Nothing here depends on the source's framework.
  A cached store is used only if it was recorded for the same request and the same samples.
"""
