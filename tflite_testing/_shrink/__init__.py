"""Shrinks a failing model to the fewest ops and values that fail in the same way, and writes a reproducer.

Terms:

- A *candidate* is a piece of a model together with its samples. A `SourceCandidate` is a piece of a source, and is
  converted for each try: a `GraphCandidate` for TensorFlow, and a `ProgramCandidate` for PyTorch and ONNX. A
  `FileCandidate` is a piece of a TFLite file, with the same piece of the reference file if there is one.
- A *failure signature* says how a candidate fails: the kind of failure, and the words of its error or its wrong op.
- The *interestingness test* runs a candidate through a model test's pipeline. The candidate is *interesting* if it
  fails with a failure signature like the original's.
- A *pass* proposes simpler candidates of one sort: fewer calls, fewer ops, smaller shapes or synthetic values.
- A *reproducer* is the folder that is written at the end. It shows the bug with only the source's framework, its
  converter and LiteRT installed.

Invariants:

- `Shrinker.best` is always interesting. A pass replaces it only with a candidate that has passed the interestingness
  test, so shrinking can be stopped at any time and still leave a reproducer.
- Candidates are immutable. A pass may propose an invalid model, which is simply not interesting.
- If only a delegate or a device was wrong at the start, the builtin kernels stay correct.
- The passes are deterministic: their order is fixed, and synthetic values come from fixed seeds.
- A reproducer's README says which of the user's weights and samples may remain in it.
- A file that the user wrote or edited is never overwritten or removed.

The search is greedy, so the result is small but not necessarily the smallest. Loops and branches stay whole, with the
weights inside them, and so do packed, sparse and string constants.
"""
