"""Decides which inputs a model is called with, and in what order.

A sample is one value for each input of a signature. It is either synthetic (`synthetic`, `ranges`, `shapes`) or
recorded, which means read from the user's arrays and images (`recorded`). `Samples` provides both kinds for one
signature. A `Schedule` lists a test's calls, grouped into call sequences that each run on a new interpreter.

A synthetic value depends only on the seed, the request and the sample's index, so any process can generate it again
and no sample is stored. The exact values may change between releases. Recorded samples are read one at a time, and
nothing is ever unpickled. A problem with the user's data is a RequestError, and never a failure of the model.
"""
