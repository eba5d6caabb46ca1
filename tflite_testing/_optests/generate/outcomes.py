"""Counts what became of a set's cases, and says whether its generation failed."""

from dataclasses import dataclass, field

from tflite_testing._core.errors import RequestError
from tflite_testing._optests.archive.cases import BuiltCase
from tflite_testing._optests.archive.variants import Variant
from tflite_testing._optests.failures import CaseFailure
from tflite_testing._optests.generate.tasks import Listing

MOST_CASES = 500
_MOST_REJECTED = 0.8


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
