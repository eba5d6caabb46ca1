"""Looks inside a converted model, for the commands `analyze` and `contract`.

`model` reads and verifies the whole file before anything else sees it. `macs` and `runtime_versions` derive what the
file does not state, and `device_trial` tries the model on a device. The formats of `analyze` show those facts.
A *contract* is a set of limits on them, each called a *term*: `contract` declares the terms and `checks` checks them.
A term that cannot be decided never passes. Native code runs only in workers, and TensorFlow is optional.
"""
