"""Runs the archives of PyTorch's whole op database, and writes their known failures and torch_op_coverage.md.

    tflite-testing generate /tmp/torch_ops --framework=torch --delegates=none --ignore_converter_errors --resume
    python -m scripts.torch_op_page /tmp/torch_ops

It writes nothing while a wrong value or a crash matches no bug of the catalogue: find its cause first.
"""

import argparse
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from scripts.bug_links import bug_links
from scripts.markdown import row, table
from tflite_testing._compare.values import absolute_error
from tflite_testing._core.tensors import DEFAULT_SIGNATURE
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import find_devices
from tflite_testing._frameworks.external.bug_patterns import program_nodes
from tflite_testing._frameworks.torch.framework import PyTorch
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS, bugs_in
from tflite_testing._known_bugs.known_bug import ModelGraph, ObservedFailure
from tflite_testing._optests.archive.grammar import parse_values
from tflite_testing._optests.archive.zip_file import Archive
from tflite_testing._optests.run.runner import ArchiveRunner, CaseFilter
from tflite_testing._optests.run.verdicts import CaseVerdict
from tflite_testing._optests.torch_ops import known_failures
from tflite_testing._optests.torch_ops.building import QUANTIZED, in_database
from tflite_testing._optests.torch_ops.known_failures import PREFIX, FailedSample
from tflite_testing._options.conversion import BUILTIN, XNNPACK
from tflite_testing._options.table import DeviceOptions, SourceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.pool import Workers, job_count

PAGE = Path(__file__).parents[1] / "docs/generated/torch_op_coverage.md"
# The worst comes first. A sample has the worse of its outcomes on the builtin kernels and with XNNPACK.
OUTCOMES = {"mismatch": "wrong", "crash": "crashed", "run": "not loaded", "convert": "not converted", None: "right"}
_COLUMNS = ("float32", "Integers and bool", "int8 quantized")
# No wrong value shows that these met a NaN, since they return indices.
_BUGS_BY_OP = {"masked.argmax": "maximum-skips-nan", "masked.argmin": "maximum-skips-nan"}
_MAX_REASON_LENGTH = 90
_REASONS_SHOWN = 2
_CHANGING_PARTS = (
    (r"^(litert-torch failed: |ai-edge-litert [\d.]+ )(\w+Error: |unknown: )?", ""),
    (r'^"model\.Model;"\(.*?\): |could not \w+ the model: (\S+\.(cc|h)(:\d+)? )?', ""),
    (r"(Failed to export flatbuffer):.*", r"\1"),
    (r"( that was explicitly marked illegal| Node number|\. Accepted dtypes| version \d+ \(it has|, but got).*", ""),
    (r"tensor<[^ ]*>", "tensor"),
)

_Sample = tuple[str, str, int]  # The op, the type and the number.


@dataclass
class Survey:
    """The outcome of every tested sample, the failures with their reasons, and why each other op was left out."""

    converter: str = ""
    runtime: str = ""
    outcomes: dict[_Sample, str | None] = field(default_factory=dict)
    failures: list[FailedSample] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _WrongValue(ObservedFailure):
    """A mismatch whose worst element is known, although no model test has made findings of it."""

    worst: dict[str, Any] = field(default_factory=dict)

    def _fact_values(self, fact_name: str, key: str) -> list[Any]:
        return [self.worst[key]] if self.worst else []


def survey(paths: list[Path], jobs: int) -> Survey:
    found = Survey()
    for path in paths:
        with Archive(path) as archive:
            contents = archive.contents()
        found.converter = contents.converter
        for label in contents.unconverted:
            op, kind, number = sample = _sample(label)
            found.outcomes[sample] = "convert"
            found.failures.append(FailedSample(_short(contents.reasons[label]), op, "convert", "*", kind, number))
        if not contents.entries and not contents.unconverted:
            found.left_out[path.stem.removeprefix(PREFIX)] = _short(next(iter(contents.reasons.values())))
    verdicts = defaultdict(list)
    with Workers() as workers:
        for device in find_devices(DeviceOptions(), [BUILTIN, XNNPACK]):
            for verdict in ArchiveRunner(dict.fromkeys(paths, device), CaseFilter(())).verdicts(workers.pool(jobs)):
                verdicts[_sample(verdict.entry.label)].append(verdict)
                found.runtime = verdict.outcome.facts.runtime
    python = PyTorch().checked_python(SourceOptions())
    failing = {sample: pair for sample, pair in verdicts.items() if any(each.outcome.symptom for each in pair)}
    for op in dict.fromkeys(op for op, _, _ in failing):
        own = {sample: pair for sample, pair in failing.items() if sample[0] == op}
        nodes = in_database(python, "nodes_of_samples", op, set(map(_float_key, own)))
        for sample, pair in own.items():
            found.failures += _failures(sample, pair, program_nodes(nodes[_float_key(sample)]))
    for sample, pair in verdicts.items():
        found.outcomes[sample] = min((verdict.outcome.symptom for verdict in pair), key=list(OUTCOMES).index)
    return found


def _sample(label: str) -> _Sample:
    match = re.fullmatch(rf"{re.escape(PREFIX)}(.*)_sample=(\d+),type=(\w+)", label)
    assert match is not None
    return match[1], match[3], int(match[2])


def _float_key(sample: _Sample) -> tuple[str, int]:
    return "float32" if sample[1] == QUANTIZED else sample[1], sample[2]


def _short(error: str) -> str:
    """Returns the part of an error that many samples share."""
    text = error.partition("\n")[0]
    for pattern, replacement in _CHANGING_PARTS:
        text = re.sub(pattern, replacement, text)
    return text.strip() if len(text) <= _MAX_REASON_LENGTH else f"{text[:_MAX_REASON_LENGTH]}..."


def _failures(sample: _Sample, pair: list[CaseVerdict], source: list[Any]) -> Iterator[FailedSample]:
    """Yields a sample's failures without and with XNNPACK. An unexplained wrong value or crash has no reason."""
    op, kind, number = sample
    is_shared = pair[0].outcome.symptom == pair[1].outcome.symptom
    for verdict in pair[:1] if is_shared else pair:
        if symptom := verdict.outcome.symptom:
            with Archive(verdict.archive) as archive:
                content, (call,) = archive.read_case(verdict.entry)
            model, is_mismatch = Flatbuffer.read(content), symptom == "mismatch"
            failure = _WrongValue(
                "mismatch" if is_mismatch else "run",
                verdict.device.name,
                verdict.outcome.text,
                is_crash=symptom == "crash",
                converter=PyTorch.tools.converter,
                worst=_worst_element(verdict.device, model, call) if is_mismatch else {},
            )
            graph = ModelGraph(model)
            in_source, in_model = bugs_in(failure, source), bugs_in(failure, graph.results(graph.ops))
            # A NaN that was given, and is expected, was lost by a kernel.
            is_lost_nan = failure.expected("nan") and any("nan" in values for values in call.inputs.values())
            names = in_model + in_source if is_lost_nan else in_source + in_model
            names += bugs_in(replace(failure, device=BUILTIN), graph.results(graph.ops))
            other = _short(verdict.outcome.text) if symptom == "run" else _BUGS_BY_OP.get(op, "")
            delegate = "*" if is_shared else verdict.device.name
            yield FailedSample(next(iter(names), other), op, symptom, delegate, kind, number)


def _worst_element(device: Device, model: Flatbuffer, call: Any) -> dict[str, Any]:
    specs = model.signatures()[DEFAULT_SIGNATURE].inputs
    inputs = {
        name: parse_values(text, specs[name].dtype).reshape(call.shapes[name]) for name, text in call.inputs.items()
    }
    elements = []
    for name, actual in device.load(model).invoke(DEFAULT_SIGNATURE, inputs).items():
        expected = parse_values(call.outputs[name], actual.dtype.name)
        if expected.size == actual.size > 0:
            errors = absolute_error(expected, actual.ravel())
            at = int(np.argmax(errors))
            elements.append({"expected": str(expected[at]), "actual": str(actual.flat[at]), "error": errors[at]})
    return max(elements, key=lambda element: element["error"], default={})


def page(found: Survey) -> str:
    cells: dict[str, dict[str, Counter[str | None]]] = defaultdict(lambda: defaultdict(Counter))
    for (op, kind, _), symptom in found.outcomes.items():
        cells[op][_COLUMNS[0 if kind in ("float32", "complex64") else 2 if kind == QUANTIZED else 1]][symptom] += 1
    failures = defaultdict(list)
    for failure in found.failures:
        failures[failure.op].append(failure)
    totals, ops_by_reason = Counter(found.outcomes.values()), defaultdict(list)
    for op, reason in sorted(found.left_out.items()):
        ops_by_reason[reason].append(f"`{op}`")
    blocks = [
        "# Does my PyTorch op convert, and is it right?\n\n<!-- Generated by scripts/torch_op_page.py. -->",
        f"These are the results of [PyTorch's op tests](../op_tests.md#pytorchs-ops) for {found.converter}, on "
        f"{found.runtime}.\n{len(cells)} of the {len(cells) + len(found.left_out)} ops in PyTorch's op database have a "
        "result. A sample has the worse of its outcomes on the builtin kernels and with XNNPACK.",
        table(
            ["Outcome", "Samples", "Ops with such a sample"],
            [
                row(
                    [
                        words,
                        f"{totals[symptom]:,}",
                        str(len({op for (op, *_), s in found.outcomes.items() if s == symptom})),
                    ]
                )
                for symptom, words in OUTCOMES.items()
            ],
        ),
        "An op that is right here can be wrong with other options, or next to another op. See the "
        "[known bugs](known_bugs.md#litert-torch),\nand test your model.",
        "## Ops",
        "An op has PyTorch's name, and any variant after a dot. An op that takes only complex numbers "
        "is under float32.\nThe last column has the known bugs, and the most frequent errors, those in float32 first.",
        table(
            ["Op", *_COLUMNS, "Why"],
            [
                row([f"`{op}`", *(_cell(cells[op][column]) for column in _COLUMNS), _why(failures[op])])
                for op in sorted(cells, key=lambda op: (op.lower(), op))
            ],
        ),
        "## Ops that are left out",
        table(["Reason", "Ops"], [row([_code(why), ", ".join(ops)]) for why, ops in sorted(ops_by_reason.items())]),
    ]
    return "\n\n".join(blocks) + "\n"


def _cell(counts: Counter[str | None]) -> str:
    parts = {symptom: f"{counts[symptom]} {words}" for symptom, words in OUTCOMES.items() if counts[symptom]}
    return ", ".join(f"**{text}**" if symptom == "mismatch" else text for symptom, text in parts.items())


def _why(failures: Iterable[FailedSample]) -> str:
    weights: Counter[str] = Counter()
    for failure in failures:
        weights[failure.reason] += 100 if failure.type == "float32" else 1
    errors = [reason for reason, _ in weights.most_common() if reason not in KNOWN_BUGS][:_REASONS_SHOWN]
    links = bug_links(KNOWN_BUGS[name].cause for name in weights if name in KNOWN_BUGS)
    return "; ".join(filter(None, [links, *map(_code, errors)]))


def _code(text: str) -> str:
    return "`{}`".format(text.replace("`", "'").replace("|", "\\|"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", type=Path, help="the folder that generate wrote")
    paths = sorted(path for path in parser.parse_args().archives.glob("*.zip") if not path.stem.endswith(XNNPACK))
    found = survey(paths, job_count(None))
    if unexplained := [failure for failure in found.failures if not failure.reason]:
        sys.exit("\n".join(["These match no known bug:", *map(str, unexplained)]))
    known_failures.PATH.write_text(known_failures.text_of(found.failures), encoding="utf-8")
    PAGE.write_text(page(found), encoding="utf-8")


if __name__ == "__main__":
    main()
