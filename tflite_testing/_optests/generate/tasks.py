"""The tasks that the generator sends to its workers, and the checks on their results.

Only the workers import TensorFlow.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.tensorflow.importing import import_tensorflow
from tflite_testing._optests.archive.cases import BuiltCase, KnownFailure, Variant
from tflite_testing._optests.define import registry
from tflite_testing._optests.failures import CaseFailure

MAX_CASES = 500
_MAX_REJECTED_FRACTION = 0.8


@dataclass(frozen=True)
class Task:
    """A request to build the cases `keys` of one set, or to list the set's cases if `keys` is None.

    `crashes` describes the earlier attempts at a single case. After one crash the worker skips the conversion, and
    after two it skips TensorFlow as well.
    """

    files: tuple[Path, ...]
    variants: tuple[Variant, ...]
    keys: tuple[str, ...] | None = None
    merged: bool = False
    reuse: bool = True
    crashes: tuple[str, ...] = ()

    @property
    def set_name(self) -> str:
        return self.variants[0].set_name


@dataclass
class Listing:
    """The cases of one variant. `switches` names the boolean options that were on when the set passed them in."""

    numbers: dict[str, int] = field(default_factory=dict)  # Each case's number, from 1, by its key.
    duplicates: int = 0
    expected_rejections: int = 0
    matched: set[KnownFailure] = field(default_factory=set)
    switches: set[str] = field(default_factory=set)

    def take_settings(self, options: Mapping[str, Any], expected_rejections: int) -> None:
        self.switches = {name for name, value in options.items() if value is True}
        self.expected_rejections += expected_rejections


@dataclass(frozen=True)
class Catalog:
    """The converter's release, and the family and known failures of each set."""

    converter: str
    families: dict[str, str]  # By set name.
    known_failures: dict[str, tuple[KnownFailure, ...]]


def converter_release() -> str:
    return f"tensorflow {import_tensorflow().__version__}"


def read_catalog(files: tuple[Path, ...]) -> Catalog:
    """Loads the op test files, and returns a catalog of their sets. Imports TensorFlow."""
    release = converter_release()
    sets = registry.load(files).values()
    families = {test_set.name: test_set.family for test_set in sets}
    return Catalog(release, families, {test_set.name: test_set.known_failures for test_set in sets})


def check_size(variant: Variant, listing: Listing) -> None:
    """Raises RequestError if the set has more than MAX_CASES cases, unless --no_tests_limit is set."""
    if len(listing.numbers) > MAX_CASES and "no_tests_limit" not in listing.switches:
        raise RequestError(
            f"The set {variant.set_name} has too many parameter combinations: {len(listing.numbers)}, and the limit is "
            f"{MAX_CASES}. Split it, or pass --no_tests_limit."
        )


@dataclass
class VariantOutcomes:
    """Counts how the cases of one variant converted, and collects the failures."""

    variant: Variant
    listing: Listing
    converter: str
    converted: int = 0
    tolerated: int = 0
    _rejections: list[CaseFailure] = field(default_factory=list)
    _failures: list[CaseFailure] = field(default_factory=list)

    def add(self, case: BuiltCase) -> None:
        switches = self.listing.switches
        known = [
            entry
            for entry in case.known_failures
            if entry.explains("convert") and entry.applies_to_release([self.converter])
        ]
        if case.rejection is not None:
            self._rejections.append(self._failure(case.key, "rejected by TensorFlow", case.rejection))
        elif case.model is not None:
            self.converted += 1
            for entry in known:
                if entry.symptom == "convert":
                    text = f"{entry} converts without an error. Narrow its pattern or remove it."
                    self._failures.append(self._failure(case.key, "stale", text))
        elif "ignore_converter_errors" in switches or (
            (known or case.known_bug is not None) and "known_bugs_are_errors" not in switches
        ):
            self.tolerated += 1
        else:
            self._failures.append(self._failure(case.key, "convert", case.converter_log))

    def failures(self) -> list[CaseFailure]:
        """Returns the failures so far, plus one for the set if TensorFlow rejected an unexpected number of cases."""
        listing, rejected = self.listing, len(self._rejections)
        total, expected = len(listing.numbers), listing.expected_rejections
        is_filtered = not listing.switches.isdisjoint(["make_edgetpu_tests", "make_tf_ptq_tests"])
        if rejected > _MAX_REJECTED_FRACTION * total:
            text = f"TensorFlow rejected {rejected} of {total} cases, which is over {_MAX_REJECTED_FRACTION:.0%}."
        # Upstream counts each repeated point of a grid as a rejection, and its files expect that total.
        elif not is_filtered and expected not in (rejected, rejected + listing.duplicates):
            text = f"TensorFlow rejected {rejected} of {total} cases, and expected_tf_failures is {expected}."
        else:
            return self._failures
        return [self._failure("", "count", text), *self._rejections, *self._failures]

    def _failure(self, key: str, symptom: str, text: str) -> CaseFailure:
        stem = self.variant.stem
        return CaseFailure(self.variant.set_name, stem, key, symptom, text, f"{stem}_{key}" if key else stem)
