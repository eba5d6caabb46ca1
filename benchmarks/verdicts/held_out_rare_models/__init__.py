"""The held-out models of the `rare` part. They are defined and proven like those of rare_models/.

Do not read this package while you work on how inputs are generated.
"""

from benchmarks.verdicts.held_out_rare_models import dynamic, signals, streaming, text_and_ranking, vision

MODELS = text_and_ranking.MODELS | signals.MODELS | vision.MODELS | streaming.MODELS | dynamic.MODELS
