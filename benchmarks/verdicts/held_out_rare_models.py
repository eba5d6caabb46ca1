"""The held-out models of the `rare` part. They are defined and proven like those of rare_models/.

Do not read this file while you work on how inputs are generated.
"""

import functools

from benchmarks.verdicts.building import RareModel
from benchmarks.verdicts.defining import rare_in

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)
