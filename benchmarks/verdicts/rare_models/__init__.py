"""Small models with bugs on rare paths. Each bug comes with calls that show it.

A path is rare if values from -1 to 1, ids from 0 to 100, lengths up to 16 and the first 64 calls seldom take it.
These models are for development. The held-out ones are in held_out_rare_models/.
"""

from benchmarks.verdicts.rare_models import audio, dynamic, ranking_and_tables, sensors, streaming, text, vision

_TOPICS = (text, ranking_and_tables, audio, sensors, streaming, vision, dynamic)
MODELS = {name: model for topic in _TOPICS for name, model in topic.MODELS.items()}
