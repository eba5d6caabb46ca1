"""The pipeline that checks a model on a device, with its steps for accuracy, baselines and expected failures.

Terms. A *figure* is one measurement of an output's quality or accuracy, such as its SQNR. A *baseline* is a checked-in
file of figures, which may not get worse by more than a *margin*. A *bound* is the worst value of a figure that an entry
of `expected_failures` accepts.

Invariants. Every tool checks its models through `Pipeline`. Its steps add findings, and only `verdict` in
`_core/findings.py` decides on them. A baseline is written only after the whole test has passed.
"""
