"""Op tests: defines sets of small single-op models, writes them to zip archives, and runs those archives.

A *set* tests one op over a grid of parameters. A *case* is one point of that grid: a model with inputs and expected
outputs. A *variant* is a set in one conversion mode, for one delegate. An archive's *stem* is its file name without
`.zip`, and a case's *label* is that stem followed by its parameters. *Upstream* is TensorFlow's `lite/testing`, whose
authoring interface and archive format this package supports.

`define` and `upstream` turn the two ways to write a set into cases. `generate` converts the cases and writes an
`archive`. `run` runs an archive, and imports TensorFlow only for Flex and custom ops. `torch_ops` writes archives
from PyTorch's op database.

The same sets always give byte-identical archives. A *known failure* must keep failing: if it passes, the test fails.
"""
