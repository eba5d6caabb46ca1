"""What the generator asks of its workers, and what it makes of their answers. Only the workers import TensorFlow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.tensorflow.importing import import_tensorflow
from tflite_testing._optests.archive.cases import BuiltCase, KnownFailure, Variant
from tflite_testing._optests.define import registry
from tflite_testing._optests.failures import CaseFailure

MOST_CASES = 500
_MOST_REJECTED = 0.8


@dataclass(frozen=True)
class Task:
    """Some cases of one set, or with no `keys` a request for its listing.

    `crashes` tells how earlier tries at one case ended. After one the converter is left out, after two all.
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
    """The cases of one variant, and the options that its file left for the archive."""

    numbers: dict[str, int] = field(default_factory=dict)  # By key, from 1.
    duplicates: int = 0
    expected_rejections: int = 0
    matched: set[KnownFailure] = field(default_factory=set)
    switches: set[str] = field(default_factory=set)

    def take_settings(self, options: Mapping[str, Any], expected_rejections: int) -> None:
        self.switches = {name for name, value in options.items() if value is True}
        self.expected_rejections += expected_rejections


@dataclass(frozen=True)
class Catalog:
    converter: str
    families: dict[str, str]  # By set.
    known_failures: dict[str, tuple[KnownFailure, ...]]


def converter_release() -> str:
    return f"tensorflow {import_tensorflow().__version__}"


def read_catalog(files: tuple[Path, ...]) -> Catalog:
    release = converter_release()
    sets = registry.load(files).values()
    return Catalog(release, {one.name: one.family for one in sets}, {one.name: one.known_failures for one in sets})


def check_size(variant: Variant, listing: Listing) -> None:
    if len(listing.numbers) > MOST_CASES and "no_tests_limit" not in listing.switches:
        raise RequestError(
            f"The set {variant.set_name} has too many parameter combinations: {len(listing.numbers)}, and the limit is "
            f"{MOST_CASES}. Split it, or pass --no_tests_limit."
        )


@dataclass
class VariantOutcomes:
    """Of one variant of one set."""

    variant: Variant
    listing: Listing
    converter: str
    converted: int = 0
    excused: int = 0
    _rejections: list[CaseFailure] = field(default_factory=list)
    _failures: list[CaseFailure] = field(default_factory=list)

    def add(self, case: BuiltCase) -> None:
        switches = self.listing.switches
        known = [
            entry for entry in case.known_failures if entry.explains("convert") and entry.holds_for([self.converter])
        ]
        if case.rejection is not None:
            self._rejections.append(self._failure(case.key, "rejected by TensorFlow", case.rejection))
        elif case.model is not None:
            self.converted += 1
            for entry in known:
                if entry.symptom == "convert":
                    self._failures.append(self._failure(case.key, "stale", f"{entry} converts. Narrow or remove it."))
        elif "ignore_converter_errors" in switches or (
            (known or case.known_bug is not None) and "known_bugs_are_errors" not in switches
        ):
            self.excused += 1
        else:
            self._failures.append(self._failure(case.key, "convert", case.converter_log))

    def failures(self) -> list[CaseFailure]:
        listing, rejected = self.listing, len(self._rejections)
        total, expected = len(listing.numbers), listing.expected_rejections
        narrowed = not listing.switches.isdisjoint(["make_edgetpu_tests", "make_tf_ptq_tests"])
        if rejected > _MOST_REJECTED * total:
            text = f"TensorFlow rejected {rejected} of {total} cases, which is over {_MOST_REJECTED:.0%}."
        # Upstream counts each repeated point of a grid as a rejection, and its files state that sum.
        elif not narrowed and expected not in (rejected, rejected + listing.duplicates):
            text = f"TensorFlow rejected {rejected} of {total} cases, and expected_tf_failures is {expected}."
        else:
            return self._failures
        return [self._failure("", "count", text), *self._rejections, *self._failures]

    def _failure(self, key: str, symptom: str, text: str) -> CaseFailure:
        stem = self.variant.stem
        return CaseFailure(self.variant.set_name, stem, key, symptom, text, f"{stem}_{key}" if key else stem)
