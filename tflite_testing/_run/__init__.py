"""Runs a model on a device in long-lived workers, and compares its outputs with those of its reference.

Terms. A `Session` owns the workers. A *call sequence* is a series of calls that share one interpreter state. A
`DeviceRun` holds a device's outputs, a `Comparison` the results of comparing them, and a `Check` both of those, for one
model on one device. A test is *vacuous* if a pass would prove nothing.

Invariants. Models run only in workers, so a crash or a hang is a finding. Each device has a worker of its own. Running
and comparing are separate, so one run can be compared again under other limits.
"""
