"""Settles by what each output is judged: its reference's profile, the model's numerics and the user's limits."""

import dataclasses

from tflite_testing._compare.judge import Criteria
from tflite_testing._compare.profile import Profile
from tflite_testing._compare.thresholds import QUANTIZED_DISAGREEMENT
from tflite_testing._core.calls import Slot
from tflite_testing._core.errors import RequestError
from tflite_testing._core.names import check_names, look_up
from tflite_testing._core.results import OutputResult
from tflite_testing._core.tensors import TensorSpec, is_inexact
from tflite_testing._options.notations import EVERY_OUTPUT
from tflite_testing._options.table import Limits, VerdictOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import output_numerics


def settle_criteria(
    options: VerdictOptions, reference: Reference, model: Flatbuffer, device_precision: str | None
) -> dict[Slot, Criteria]:
    signatures = reference.binding.signatures.values()
    check_names(options.ignore_outputs, signatures, "outputs", "ignore_outputs")
    for argument, values in options.limits.items():
        check_names(values.keys() - {EVERY_OUTPUT}, signatures, "outputs", argument)
    by_key = output_numerics(model, device_precision, exact_weights=reference.rounds_as_the_model)
    ignored = dict.fromkeys(options.ignore_outputs, True)
    settled = {}
    for key, link in reference.binding.links.items():
        for name, model_spec in link.outputs.items():
            spec, numerics = link.reference.outputs[name], by_key[link.model_key][model_spec.name]
            profile = None if look_up(ignored, key, spec) else reference.profile(key, spec)
            limits = _limits(options, key, spec, profile) if profile else Limits()
            if options.quantized_by_mode and numerics.quantization:
                limits = _without_float_tolerances(limits)
            settled[key, name] = Criteria(
                OutputResult(key, spec.name, spec.describe()), numerics, limits, profile, options.audit
            )
    return settled


def _limits(options: VerdictOptions, key: str, spec: TensorSpec, profile: Profile) -> Limits:
    own = {argument: look_up(values, key, spec) for argument, values in options.limits.items()}
    common = {argument: values.get(EVERY_OUTPUT) for argument, values in options.limits.items()}
    # Among k scores or fewer, every answer would pass. A k for all outputs leaves such a one to its usual rule.
    k = own.get("top_k") or common.get("top_k")
    has_scores = is_inexact(spec.dtype) or own.get("top_k") is not None
    if k is not None and (not has_scores or spec.dtype == "string" or 0 < profile.longest_last_axis <= k):
        if own.get("top_k") is not None:
            raise RequestError(
                f"top_k is {k} for {spec.name}, which is {spec.describe()}. It needs more scores than k."
            )
        common["top_k"] = None
    if not is_inexact(spec.dtype) and (common.get("atol") or 0) < 1:  # Such an atol for all is meant for the floats.
        common["atol"] = None
    return Limits(**{argument: common[argument] if own[argument] is None else own[argument] for argument in own})


def _without_float_tolerances(limits: Limits) -> Limits:
    fraction = limits.max_mismatch_fraction
    looser = fraction if fraction is not None and fraction > QUANTIZED_DISAGREEMENT else None
    return dataclasses.replace(limits, rtol=None, atol=None, max_mismatch_fraction=looser)
