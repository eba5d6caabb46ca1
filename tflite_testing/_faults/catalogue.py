"""All known faults, and which of them a model has."""

from collections.abc import Iterable
from typing import Any

from tflite_testing._faults.fault import Fault, Sighting
from tflite_testing._faults.terms import Term

FAULTS: dict[str, Fault] = {}


def faults_in(terms: list[Term], sighting: Sighting) -> list[str]:
    """The names of those that explain the failure."""
    return [name for name, fault in FAULTS.items() if fault.could_cause(sighting) and fault.is_in(terms)]


def faults_in_source(source: Any, sighting: Sighting, nodes: Iterable[str] | None = None) -> list[str]:
    """At some nodes, or at any. This runs in TensorFlow's worker."""
    from tflite_testing._faults.source_terms import SourceTerms

    flat = source.flat
    names = [node.name for key in source.endpoints for node in flat.nodes(key)] if nodes is None else nodes
    return faults_in(SourceTerms(flat).results(names), sighting)
