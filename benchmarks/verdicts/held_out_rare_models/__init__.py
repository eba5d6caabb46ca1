"""The held-out models of the `rare` part. They are defined and proven like those of rare_models/.

Do not read this package while you work on how inputs are generated.
"""

from benchmarks.verdicts.building import RareModel

MODELS: dict[str, RareModel] = {}
