"""Judges every term of a contract, and words the result."""

import functools
from collections.abc import Callable

from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.contract import cost_terms, op_terms, signature_term, summary
from tflite_testing._inspect.contract.listing import counted
from tflite_testing._inspect.contract.op_names import with_exact_op_names
from tflite_testing._inspect.contract.terms import Contract, TermVerdict
from tflite_testing._process.pool import Workers

_CHECKS: dict[str, Callable[[InspectedModel, Contract], TermVerdict]] = {
    "allowed_ops": op_terms.allowed_ops,
    "denied_ops": op_terms.denied_ops,
    "max_op_versions": op_terms.max_op_versions,
    "max_runtime_version": op_terms.max_runtime_version,
    "allow_flex": op_terms.allow_flex,
    "allow_custom_ops": op_terms.allow_custom_ops,
    "max_size_bytes": cost_terms.max_size_bytes,
    "expected_signatures": signature_term.expected_signatures,
    "fully_quantized": cost_terms.fully_quantized,
    "summary": summary.summary,
}


def check(model: InspectedModel, contract: Contract, workers: Workers) -> dict[str, TermVerdict]:
    """By the term's name."""
    contract = with_exact_op_names(contract, model, workers.worker())
    checks = _CHECKS | {"min_delegated_fraction": functools.partial(cost_terms.min_delegated_fraction, workers=workers)}
    return {name: checks[name](model, contract) for name in contract.given()}


def render(model: InspectedModel, verdicts: dict[str, TermVerdict]) -> str:
    broken = sum(not verdict.holds for verdict in verdicts.values())
    subject = f"{model.flatbuffer.name} ({counted(len(model.ops), 'op')})"
    terms = counted(len(verdicts), "term")
    lines = [f"FAIL: {subject} breaks {broken} of {terms}." if broken else f"PASS: {subject} keeps {terms}.", ""]
    for name, verdict in sorted(verdicts.items(), key=lambda item: item[1].holds):
        lines.append(f"{'ok' if verdict.holds else 'BROKEN':<8}{name}: {verdict.headline}")
        lines += [f"{'':<10}{detail}" for detail in verdict.details]
    return "\n".join(lines)
