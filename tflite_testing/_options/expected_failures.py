"""Reads and writes an entry of expected_failures, such as `mismatch(logits sqnr_db>=9.5, boxes): why`."""

import re
from collections.abc import Iterable, Sequence

from tflite_testing._core.accuracy import SHARE_METRICS
from tflite_testing._core.errors import FINDING_KINDS, RequestError
from tflite_testing._core.findings import LOWER_IS_BETTER, OWN_METRIC, QUALITY_FIGURES, Bound, ExpectedFailure
from tflite_testing._options.parsing import parse_choice, parse_number, split_list, tensor_name

_FIGURES = (*QUALITY_FIGURES, *SHARE_METRICS, "mae", OWN_METRIC)
_BOUND = re.compile(r"(?:^|\s)([\w-]+)\s*([<>]=?|=)\s*(\S*)")


def parse_expected_failure(text: str, _: str = "") -> ExpectedFailure:
    kind, listed, reason = re.fullmatch(r"([^(:]*)(?:\(([^)]*)\))?\s*:?(.*)", text, re.DOTALL).groups()  # type: ignore[union-attr]
    kind = parse_choice(kind.strip().lower(), FINDING_KINDS, "expected_failures: there is no kind")
    names, bounds = list[str](), list[Bound]()
    for item in split_list(listed or ""):
        if name := tensor_name(_BOUND.sub("", item)):
            names.append(name)
        # After a comma, a bound without a name goes on with the output before it.
        bounds += [_bound(names[-1] if names else None, *parts) for parts in _BOUND.findall(item)]
    if "(" in text.partition(":")[0] and (kind != "mismatch" or not (names or bounds)):
        raise RequestError(
            f'expected_failures: {text!r}: write outputs as in "mismatch(a, b): why"; only a mismatch names outputs.'
        )
    return ExpectedFailure(kind, reason.strip(), tuple(names), tuple(bounds))


def _bound(output: str | None, figure: str, comparison: str, number: str) -> Bound:
    figure = parse_choice(figure.lower().replace("-", ""), _FIGURES, "expected_failures: there is no figure")
    wanted = "<=" if figure in LOWER_IS_BETTER else ">="
    if comparison not in wanted and comparison != "=":
        raise RequestError(
            f"expected_failures: a bound gives the worst value to accept, as in {figure}{wanted}{number}."
        )
    if number.lower().lstrip("+-") == "inf":
        return Bound(output, figure, float(number))
    value = parse_number(number.removesuffix("%"), "expected_failures") / (100 if number.endswith("%") else 1)
    if figure in (*SHARE_METRICS, "agreement") and value > 1:
        raise RequestError(f"expected_failures: {figure} runs from 0 to 1. For 95%, give {figure}>=0.95.")
    return Bound(output, figure, value)


def describe_kind(kind: str, outputs: Sequence[str], bounds: Iterable[Bound], with_signatures: bool) -> str:
    """Writes the part of an entry before its reason. Outputs are signature/name, and with none it covers them all."""
    names = {output: output if with_signatures else output.partition("/")[2] or output for output in outputs}
    by_name: dict[str | None, dict[str, Bound]] = {name: {} for name in names.values()}
    for bound in bounds:
        stated = by_name.setdefault(names.get(bound.output or ""), {})
        sign = -1 if bound.figure in LOWER_IS_BETTER else 1
        stated[bound.figure] = min(bound, stated.get(bound.figure, bound), key=lambda one: sign * one.value)
    items = [
        " ".join([*filter(None, [name]), *(_written(bound) for bound in by_name[name].values())])
        for name in sorted(by_name, key=lambda name: name is not None)
    ]
    return f"{kind}({', '.join(items)})" if items else kind


def _written(bound: Bound) -> str:
    return f"{bound.figure}{'<=' if bound.figure in LOWER_IS_BETTER else '>='}{bound.value:.12g}"
