"""The held-out models of the `rare` part. They are defined and proven like those of rare_models/.

Do not read this package while you work on how inputs are generated.
"""

from benchmarks.verdicts.building import RareModel
from benchmarks.verdicts.held_out_rare_models import (
    audio,
    dynamic,
    ranking_and_tables,
    sensors,
    streaming,
    text,
    vision,
)

_TOPICS = (text, ranking_and_tables, audio, sensors, streaming, vision, dynamic)
MODELS: dict[str, RareModel] = {name: model for topic in _TOPICS for name, model in topic.MODELS.items()}
