"""The reference of a test: the outputs that the converted model is compared with.

Terms:
  Runner: Computes outputs in a worker. It is the source, a TFLite model or a Python function.
  Reference: Those outputs for a whole plan, in the main process. They come from a store, or from the user's files.
  Store: The file that a runner's outputs are recorded in. A build action may write it ahead of the tests.
  Binding: Pairs the reference's signatures, inputs and outputs with the model's.
  Sensitivity: How far the reference's own outputs change when its inputs or weights change by round-off.

Invariants:
  Nothing here knows a framework.
  A cached store is used only if it answers the same request on the same samples.
"""
