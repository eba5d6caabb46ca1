"""The catalogue of known bugs in the converters, LiteRT and TFLite Micro, and the patterns that recognize them.

A *node* is a tensor together with the op that produces it, in a source graph or in a converted model. A bug's *pattern*
is a list of op names and a predicate on a node. A bug explains a failure if its pattern matches a node where the
failure shows, and its symptom, device and error message fit too. A converter's bug explains only the failures of
the sources that it converts.

A bug's name never changes, because users list names in `known_faults` files. Titles and causes are unique: the
generated pages link to a bug by its title, and look up an op test's known failure by its cause.
"""
