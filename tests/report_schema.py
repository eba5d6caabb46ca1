"""Checks a report against docs/report.schema.json. Here, unlike there, a field that it does not list is an error."""

import json
from pathlib import Path

import fastjsonschema

_TEXT = (Path(__file__).parents[1] / "docs/report.schema.json").read_text(encoding="utf-8")
validate = fastjsonschema.compile(
    json.loads(_TEXT, object_hook=lambda one: one | {"additionalProperties": False} if "properties" in one else one)
)
