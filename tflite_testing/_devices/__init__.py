"""Runs a converted model on a device: builtin kernels, a delegate, a GPU, a microcontroller runtime or another machine.

A `Device` is a small description that can be sent to a worker. There it loads a model, which gives a `LoadedModel`.
Other packages use that interface, in `protocol`, and look devices up by name in `table`. The devices in `host` run
models in the worker's own Python. The others (`gpu`, `micro`, `machines`) have a separate Python, which `remote`
controls. It is either pinned in `runtimes` or already on the user's machine.

A failure of the model raises ModelError, or Crash. A failure of the device or its connection raises
DeviceUnavailable, and never counts against the model.
"""
