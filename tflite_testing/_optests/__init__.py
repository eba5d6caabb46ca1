"""Op tests: sets of small cases, their archives and their runner.

A *set* tests one op over a grid of parameters, and a *case* is one point of it: a model with inputs and expected
outputs. A *variant* is a set in one conversion mode, for one delegate. `define` and `upstream` turn the two ways to
write a set into cases, `generate` converts those into an `archive`, and `run` runs it, without TensorFlow but for Flex
ops. Equal sets give equal archives, byte for byte. A *known failure* must keep failing: one that passes is reported.
"""
