"""Writes op_coverage.md and known_bugs.md in docs/generated, from the op test archives.

Run it with `./bazelw run //testing:update_pages`. With --check, it only checks that the pages are up to date, which
//testing:pages_test does with the archives that the op tests run.
"""

import argparse
import difflib
import hashlib
import os
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from scripts.bug_links import NAMES_BY_CAUSE, bug_links
from scripts.markdown import anchor_of, row, table
from scripts.op_test_reach import UNCOVERED_OPS
from tflite_testing._core.prose import counted
from tflite_testing._known_bugs import litert_torch
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS, SECTIONS
from tflite_testing._known_bugs.known_bug import KnownBug
from tflite_testing._optests.archive.cases import KnownFailure, split_stem
from tflite_testing._optests.archive.zip_file import Archive, ListedCase
from tflite_testing._optests.run.comparison import ops_with_dtypes
from tflite_testing._options.conversion import MODES
from tflite_testing._tflite.flatbuffer import BUILTIN_NAMES, Flatbuffer

_NOT_OPS = ("CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES")
BUILTINS = sorted(name for name in BUILTIN_NAMES.values() if not name.startswith("STABLEHLO") and name not in _NOT_OPS)
_FOLDER = "docs/generated"
_GENERATED = "<!-- Generated from the archives by `./bazelw run //testing:update_pages`. -->"
_KERNELS = {"none": "builtin kernels only", "xnnpack": "XNNPACK only"}
_SYMPTOMS = {
    "convert": "conversion failure",
    "kernels": "unexpected ops",
    "run": "runtime error",
    "crash": "crash",
    "mismatch": "wrong output",
    "refused": "unsupported model",
}
_COLUMNS = {
    **{f"{kind}{bits}": f"{kind[0]}{bits}" for kind, bits in (("float", 32), ("float", 16), ("float", 64))},
    "bfloat16": "bf16",
    **{f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"bool": "bool", "string": "str", "complex64": "c64", "complex128": "c128"},
}
# The operand that holds an op's data, if that is not the first. -1 is the op's last output.
_DATA_OPERAND = {
    **dict.fromkeys(["FILL", "ONE_HOT", "SCATTER_ND", "SELECT", "SELECT_V2", "SPARSE_TO_DENSE", "SPLIT"], -1),
    **dict.fromkeys(["TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "QUANTIZE", "READ_VARIABLE", "IF", "WHILE"], -1),
    **dict.fromkeys(["RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "EMBEDDING_LOOKUP_SPARSE"], -1),
    **dict.fromkeys(["ASSIGN_VARIABLE", "EMBEDDING_LOOKUP", "HASHTABLE_FIND", "HASHTABLE_IMPORT"], 1),
    "HASHTABLE_LOOKUP": 2,
}
_WITHOUT_A_CASE = {
    "transpose-of-unknown-rank": "It occurs only with a frozen GraphDef, and the op tests convert SavedModels.",
    "gpu-int8-stride": "The op tests run only float models on the GPU.",
    "micro-dequantize-channels": "It needs weight-only quantization, which the op tests do not use.",
    "onnx2tf-scales-on-wrong-axis": "To see it, convert any ONNX convolution with `onnx2tf -odrqt`.",
    "onnx2tf-float16-activations": "To see it, convert any ONNX convolution with `onnx2tf`.",
    "dynamic-depthwise-single-scale": "Its wrong values are not repeatable, which an op test's must be.",
    "suppression-repeats-empty-box": "To see it, give the best score to the box [0, 0, 0, 1].",
    "quantizer-rounds-mask": "It is in ai-edge-quantizer, which the op tests do not use on its own.",
    "quantizer-saturates-bias": "It is in ai-edge-quantizer, which the op tests do not use on its own.",
    "quantizer-matmul-per-channel": "It is in ai-edge-quantizer, which the op tests do not use on its own.",
    "quantizer-zero-block-scale": "It is in ai-edge-quantizer, which the op tests do not use on its own.",
}
# Each of these has an example in testing/torch_bugs.py.
_IN_TORCH_SCRIPT = {bug.name for bug in (*litert_torch.KNOWN_BUGS, *litert_torch.IN_KERNELS)}


@dataclass
class Occurrences:
    """The known failures that one bug causes. `cases` are those that fail on the host."""

    first: KnownFailure
    command: str
    sets: set[str] = field(default_factory=set)
    cases: set[str] = field(default_factory=set)
    cases_on_devices: set[str] = field(default_factory=set)
    delegates: set[str] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)
    symptoms: set[str] = field(default_factory=set)


@dataclass
class Survey:
    """What the archives contain. `cells` has the digests of the passing models, by op and then by type."""

    converter: str = ""
    sets: set[str] = field(default_factory=set)
    cases: set[str] = field(default_factory=set)
    passing: set[bytes] = field(default_factory=set)
    cells: dict[str, dict[str, set[bytes]]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(set)))
    bugs: dict[str, Occurrences] = field(default_factory=dict)
    causes_by_op: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def add_archive(self, path: Path) -> None:
        set_name = split_stem(path.stem)[0]
        self.sets.add(set_name)
        with Archive(path) as archive:
            contents = archive.contents()
            self.converter = contents.converter
            for entry in contents.entries:
                self._add_case(set_name, path.stem, entry.label, entry.known_failures)
                self._add_model(entry, archive.read_model(entry))
        for label, failures in contents.unconverted.items():
            self._add_case(set_name, path.stem, label, failures)

    def _add_case(self, set_name: str, stem: str, label: str, failures: Iterable[KnownFailure]) -> None:
        case = set_name + label.removeprefix(stem)
        self.cases.add(case)
        for failure in sorted(failures, key=lambda failure: bool(failure.device)):
            occurrences = self.bugs.setdefault(
                NAMES_BY_CAUSE[failure.reason], Occurrences(failure, _command(failure, stem, label))
            )
            occurrences.sets.add(set_name)
            occurrences.symptoms.update(failure.symptom.split("|"))
            if failure.device:
                occurrences.cases_on_devices.add(case)
                occurrences.devices.add(failure.device)
            else:
                occurrences.cases.add(case)
                occurrences.delegates.add(failure.delegate)

    def _add_model(self, entry: ListedCase, model: bytes) -> None:
        on_host = [failure for failure in entry.known_failures if not failure.device]
        for kernel in (name for names in entry.checks.kernels or () for name in names.split("|")):
            self.causes_by_op[kernel].update(failure.reason for failure in on_host)
        failing = {failure.delegate for failure in on_host}
        digest = hashlib.sha1(model).digest()
        if "*" in failing or len(failing) == 2 or digest in self.passing:
            return
        self.passing.add(digest)
        for op, dtypes in ops_with_dtypes(Flatbuffer.read(model)):
            dtype = dtypes[_DATA_OPERAND.get(op.code.builtin, 0)] if dtypes else ""
            self.cells[op.code.builtin][dtype if dtype in _COLUMNS else "other"].add(digest)


def _command(failure: KnownFailure, stem: str, label: str) -> str:
    """Returns the shell command that reproduces a known failure."""
    if failure.device:
        command = f"./bazelw test //testing:zip_tests_{failure.device} --test_arg=--noignore_known_bugs"
        return f"{command} \\\n  --test_filter={shlex.quote(label.replace(chr(39), '*'))}"
    if failure.symptom == "convert":
        flags = f"--zip_to_output={stem}.zip --known_bugs_are_errors"
        return f"./bazelw run //testing:generate_examples -- /tmp/known_bug \\\n  {flags}"
    test = f"//testing:zip_test_{stem}{'_xnnpack' if failure.delegate == 'xnnpack' else ''}"
    key = label.removeprefix(f"{stem}_").replace("'", "*")
    return f"./bazelw test {test} --test_arg=--noignore_known_bugs \\\n  --test_filter={shlex.quote(key)}"


def survey(paths: Iterable[Path]) -> Survey:
    """Reads all archives, those of the default mode first so that a bug's command uses that mode if it can."""
    found = Survey()
    suffixes = tuple(mode.name for mode in MODES if mode.name)
    for path in sorted(paths, key=lambda path: (path.stem.endswith(suffixes), path.name)):
        if not path.stem.endswith("_xnnpack"):  # It has the same cases as the archive without that suffix.
            found.add_archive(path)
    return found


def coverage_page(found: Survey) -> str:
    covered = [name for name in BUILTINS if name in found.cells]
    if wrong := (set(BUILTINS) - set(covered)) ^ UNCOVERED_OPS.keys():
        sys.exit(f"scripts/op_test_reach.py must list exactly the ops that no case covers. Check {sorted(wrong)}.")
    failing = {case for occurrences in found.bugs.values() for case in occurrences.cases}
    rows = []
    for name in covered:
        counts = [str(len(found.cells[name][dtype]) or "") for dtype in (*_COLUMNS, "other")]
        rows.append(row([name, *counts, bug_links(found.causes_by_op[name])]))
    blocks = [
        f"# Op test coverage\n\n{_GENERATED}",
        "This page shows which builtin ops and types the shipped [op tests](../op_tests.md) cover.",
        table(
            [f"With {found.converter}", "Count"],
            [
                row(["Sets", f"{len(found.sets):,}"]),
                row(["Cases", f"{len(found.cases):,}"]),
                row(["Distinct models that run and pass", f"{len(found.passing):,}"]),
                row(["Builtin ops in those models, not counting StableHLO", f"{len(covered)} of {len(BUILTINS)}"]),
                row(["Cases with a known failure", f"{len(failing):,} ({len(failing) / len(found.cases):.1%})"]),
            ],
        ),
        "A set tests one op over a grid of parameters, and a case is one point of that grid. Each case counts once, "
        "although it runs in four\nconversion modes, with and without XNNPACK. It counts as a known failure if it is "
        "one in any of those runs. An int8 case gives one\nmodel for each of the two quantizers.",
        "## Builtin ops by type",
        "Each cell counts the models that contain the op with data of that type, and that pass on the builtin kernels "
        "or with XNNPACK.\nThe last column lists the [known bugs](known_bugs.md) that occur in the op's cases.",
        table(["Op", *_COLUMNS.values(), "other", "Known bugs"], rows),
        "## Ops that are not covered",
        f"The op codes {', '.join(_NOT_OPS)} are not real ops, and are not counted.",
        table(["Op", "Reason"], [row(item) for item in sorted(UNCOVERED_OPS.items())]),
    ]
    return "\n\n".join(blocks) + "\n"


def bugs_page(found: Survey) -> str:
    if wrong := (KNOWN_BUGS.keys() - found.bugs.keys() - _IN_TORCH_SCRIPT) ^ _WITHOUT_A_CASE.keys():
        sys.exit(
            "Each known bug needs either a known failure in testing/op_tests, or an entry in _WITHOUT_A_CASE in "
            f"scripts/op_test_pages.py. Check {sorted(wrong)}."
        )
    blocks = [
        f"# Known bugs in the converters and LiteRT\n\n{_GENERATED}",
        f"These {len(KNOWN_BUGS)} bugs were found by [op tests and random graphs](../op_tests.md). If a failing model "
        "matches one of them, its\n[test names the bug](../debugging.md) and the workaround. The command under a bug "
        "reproduces it, and so is expected to fail.\nThe causes are model-labelled: they were inferred from running "
        "the cases, and do not come from the projects' maintainers.",
        "\n".join(f"- [{title}](#{anchor_of(title)}): {len(bugs)}" for title, bugs in SECTIONS.items()),
    ]
    for title, bugs in SECTIONS.items():
        blocks.append(f"## {title}")
        for bug in bugs:
            blocks += [f"### {_escaped(bug.title)}", _escaped(bug.cause), f"**Workaround:** {_escaped(bug.workaround)}"]
            blocks += _evidence(bug, found.bugs.get(bug.name))
    return "\n\n".join(blocks) + "\n"


def _escaped(text: str) -> str:
    """Escapes `*` and `<` for Markdown, except inside backticks."""
    return re.sub(r"`[^`]*`|[*<]", lambda match: match[0] if len(match[0]) > 1 else f"\\{match[0]}", text)


def _evidence(bug: KnownBug, occurrences: Occurrences | None) -> list[str]:
    """Returns the blocks that say where a bug was seen, and how to reproduce it."""
    start = f"Name: `{bug.name}`. Seen in {bug.release.rstrip('.*')}."
    if bug.name in _IN_TORCH_SCRIPT:
        symptoms = " or ".join(_SYMPTOMS[symptom] for symptom in bug.symptoms.split("|"))
        return [f"{start} Symptom: {symptoms}.", f"```sh\npython testing/torch_bugs.py {bug.name}\n```"]
    if occurrences is None:
        return [f"{start} No op test reproduces it. {_WITHOUT_A_CASE[bug.name]}"]
    affected = []
    if occurrences.delegates:
        kernels = _KERNELS.get("".join(occurrences.delegates), "builtin kernels and XNNPACK")
        cpu = occurrences.first.cpu
        affected.append(kernels if cpu == "*" else f"{kernels}, on a CPU {_with_or_without(cpu)}")
    affected += [f"the device `{device}`" for device in sorted(occurrences.devices)]
    symptoms = " or ".join(_SYMPTOMS[symptom] for symptom in sorted(occurrences.symptoms))
    cases = counted(len(occurrences.cases | occurrences.cases_on_devices), "case")
    return [
        f"{start} Symptom: {symptoms}. Affects: {'; '.join(affected)}. "
        f"Op tests: {cases} in {', '.join(sorted(occurrences.sets))}.",
        f"```sh\n{occurrences.command}\n```",
    ]


def _with_or_without(cpu: str) -> str:
    return cpu if cpu.startswith("without") else f"with {cpu}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", type=Path, help="the folder that holds all op test archives")
    parser.add_argument("--check", action="store_true", help="fail if a page is stale, and write nothing")
    arguments = parser.parse_args()
    folder = Path("" if arguments.check else os.environ.get("BUILD_WORKSPACE_DIRECTORY", "")) / _FOLDER
    found = survey(arguments.archives.glob("*.zip"))
    stale = False
    for path, text in ((folder / "op_coverage.md", coverage_page(found)), (folder / "known_bugs.md", bugs_page(found))):
        if not arguments.check:
            path.write_text(text, encoding="utf-8")
        elif (written := path.read_text(encoding="utf-8")) != text:
            stale = True
            print(*difflib.unified_diff(written.splitlines(), text.splitlines(), n=0, lineterm=""), sep="\n")
            print(f"{path} is stale. Run: ./bazelw run //testing:update_pages")
    device_page = (folder / "device_coverage.md").read_text(encoding="utf-8")
    for name, occurrences in found.bugs.items():
        if occurrences.devices and f"[{name}]" not in device_page:
            stale = True
            print(f"{_FOLDER}/device_coverage.md lacks the bug {name}. Regenerate it with scripts/device_page.py.")
    return int(stale)


if __name__ == "__main__":
    sys.exit(main())
