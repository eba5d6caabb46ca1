"""Judges every term of a contract, and words the result."""

import functools

from tflite_testing._core.markup import one_line
from tflite_testing._core.prose import counted
from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.contract import cost_terms, device_terms, op_terms, signature_term, summary, version_terms
from tflite_testing._inspect.contract.listing import TermVerdict
from tflite_testing._inspect.contract.op_names import with_exact_op_names
from tflite_testing._inspect.contract.terms import Contract
from tflite_testing._options.table import DeviceOptions
from tflite_testing._workers.pool import Workers


def check(
    model: InspectedModel, contract: Contract, workers: Workers, options: DeviceOptions
) -> dict[str, TermVerdict]:
    """By the term's name, which is also that of the function that judges it."""
    contract = with_exact_op_names(contract, model, workers.worker())
    checks = vars(op_terms) | vars(cost_terms) | vars(signature_term)
    versions = version_terms.max_op_versions, version_terms.max_runtime_version
    for term in (cost_terms.min_delegated_fraction, cost_terms.max_macs, *versions, summary.summary):
        checks[term.__name__] = functools.partial(term, workers=workers)
    for on_device in (device_terms.devices, device_terms.max_arena_bytes):
        checks[on_device.__name__] = functools.partial(on_device, workers=workers, options=options)
    return {name: checks[name](model, getattr(contract, name)) for name in contract.given()}


def render(model: InspectedModel, verdicts: dict[str, TermVerdict]) -> str:
    broken = sum(not verdict.holds for verdict in verdicts.values())
    subject = f"{model.name} ({counted(len(model.all_ops()), 'op')})"
    terms = counted(len(verdicts), "term")
    lines = [f"FAIL: {subject} breaks {broken} of {terms}." if broken else f"PASS: {subject} keeps {terms}.", ""]
    for name, verdict in sorted(verdicts.items(), key=lambda item: item[1].holds):
        lines.append(f"{'ok' if verdict.holds else 'BROKEN':<8}{name}: {verdict.headline}")
        lines += [f"{'':<10}{detail}" for detail in verdict.details]
    return "\n".join(map(one_line, lines))
