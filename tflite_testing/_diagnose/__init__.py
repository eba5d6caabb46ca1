"""Finds the cause of a failed check: the component that is wrong, the first wrong op, a known bug and a workaround.

`explain.py` is the entry point. A *failing case* is one sample on which the model is wrong or fails to run. A *trace*
holds every intermediate tensor of the reference for that sample, and can *replay* the reference with some tensors
replaced. A tensor's *counterpart* is the tensor of the trace that it corresponds to, and a *pairing* holds the
counterparts found so far. A *prefix* is a model made of the first ops of another.

Nothing here changes a verdict. A search that fails, or that runs out of time or memory, names no op and says why. A
workaround that changes the conversion is offered only after it has been converted and has passed the test.

In a float model, the search follows a `WHILE` or `IF` into its subgraphs, and variables through the earlier calls
(`lockstep.py`). For quantization noise and for a delegate, such an op counts as one. If the reference has no
intermediate tensors to show, as with recorded outputs, only a wrong delegate, leftover state, or swapped inputs or
outputs can be found.
"""
