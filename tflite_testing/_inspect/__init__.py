"""Inspects a converted model, for the `analyze` and `contract` commands.

`model` reads and validates the file. `macs` and `runtime_versions` derive what the file does not state, and
`device_trial` runs the model on a device, where `costs` measures it. `text_format`, `json_format` and `difference` show
the results.

A *contract* is a set of limits on a model, each called a *check*. `contract` declares the checks, and `checks` runs
them. A *MAC* is one multiply-accumulate operation.

The whole file is validated before anything else reads it. A check that cannot be decided never passes. Native code
runs only in workers, and TensorFlow is optional.
"""
