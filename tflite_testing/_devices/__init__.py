"""The places where a converted model runs.

A `Device` is a small description that can be sent to a worker, and only there loads a model, as a `LoadedModel`.
Other packages use `protocol` and find devices by name in `table`. `host` runs models in this Python. The others (`gpu`,
`micro`, `machines`) have a Python of their own, pinned in `runtimes` or on the user's machine, which `remote` drives.
A failure of the model is a ModelError, and one of the device or its connection is DeviceUnavailable.
"""
