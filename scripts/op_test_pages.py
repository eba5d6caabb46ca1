"""Writes docs/coverage.md and docs/known_faults.md from the matrix's archives: ./bazelw run //testing:update_pages

With --check, it only compares them. //testing:pages_test does that with the archives that the zip tests run.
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

from scripts.fault_links import NAMES_BY_CAUSE, fault_links
from scripts.markdown import anchor_of, row, table
from scripts.op_test_reach import OUT_OF_REACH
from tflite_testing._core.prose import counted
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS, SECTIONS
from tflite_testing._known_bugs.known_bug import KnownBug
from tflite_testing._optests.archive.cases import KnownFailure, split_stem
from tflite_testing._optests.archive.zip_file import Archive, ListedCase
from tflite_testing._optests.run.comparison import ops_with_dtypes
from tflite_testing._options.conversion import MODES
from tflite_testing._tflite.flatbuffer import BUILTIN_NAMES, Flatbuffer

_NOT_OPS = ("CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES")
BUILTINS = sorted(name for name in BUILTIN_NAMES.values() if not name.startswith("STABLEHLO") and name not in _NOT_OPS)
_GENERATED = "<!-- Generated from the archives by `./bazelw run //testing:update_pages`. -->"
_KERNELS = {"none": "builtin kernels only", "xnnpack": "XNNPACK only"}
_COLUMNS = {
    **{f"{kind}{bits}": f"{kind[0]}{bits}" for kind, bits in (("float", 32), ("float", 16), ("float", 64))},
    "bfloat16": "bf16",
    **{f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"bool": "bool", "string": "str", "complex64": "c64", "complex128": "c128"},
}
# The operand that holds an op's data, where that is not the first. -1 is its last output.
_DATA_OPERAND = {
    **dict.fromkeys(["FILL", "ONE_HOT", "SCATTER_ND", "SELECT", "SELECT_V2", "SPARSE_TO_DENSE", "SPLIT"], -1),
    **dict.fromkeys(["TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "QUANTIZE", "READ_VARIABLE", "IF", "WHILE"], -1),
    **dict.fromkeys(["RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "EMBEDDING_LOOKUP_SPARSE"], -1),
    **dict.fromkeys(["ASSIGN_VARIABLE", "EMBEDDING_LOOKUP", "HASHTABLE_FIND", "HASHTABLE_IMPORT"], 1),
    "HASHTABLE_LOOKUP": 2,
}
_WITHOUT_A_CASE = {
    "transpose-of-unknown-rank": "Only a frozen GraphDef shows it, and the op tests convert SavedModels.",
    "gpu-int8-stride": "The op tests run on the GPU in float alone.",
    "micro-dequantize-channels": "The op tests have no weight-only recipe, which gives such a model.",
}


@dataclass
class Occurrences:
    """The known failures of one fault. `cases` are those that fail on the host."""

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
    converter: str = ""
    sets: set[str] = field(default_factory=set)
    cases: set[str] = field(default_factory=set)
    passing: set[bytes] = field(default_factory=set)
    cells: dict[str, dict[str, set[bytes]]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(set)))
    faults: dict[str, Occurrences] = field(default_factory=dict)
    faults_by_op: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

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
        for failure in sorted(failures, key=lambda one: bool(one.device)):
            seen = self.faults.setdefault(
                NAMES_BY_CAUSE[failure.reason], Occurrences(failure, _command(failure, stem, label))
            )
            seen.sets.add(set_name)
            seen.symptoms.update(failure.symptom.split("|"))
            (seen.cases_on_devices if failure.device else seen.cases).add(case)
            (seen.devices if failure.device else seen.delegates).add(failure.device or failure.delegate)

    def _add_model(self, entry: ListedCase, model: bytes) -> None:
        on_host = [failure for failure in entry.known_failures if not failure.device]
        for kernel in (name for names in entry.checks.kernels or () for name in names.split("|")):
            self.faults_by_op[kernel].update(failure.reason for failure in on_host)
        failing = {failure.delegate for failure in on_host}
        digest = hashlib.sha1(model).digest()
        if "*" in failing or len(failing) == 2 or digest in self.passing:
            return
        self.passing.add(digest)
        for op, dtypes in ops_with_dtypes(Flatbuffer.read(model)):
            dtype = dtypes[_DATA_OPERAND.get(op.code.builtin, 0)] if dtypes else ""
            self.cells[op.code.builtin][dtype if dtype in _COLUMNS else "other"].add(digest)


def _command(failure: KnownFailure, stem: str, label: str) -> str:
    if failure.device:
        command = f"./bazelw test //testing:zip_tests_{failure.device} --test_arg=--noignore_known_bugs"
        return f"{command} \\\n  --test_filter={shlex.quote(label.replace(chr(39), '*'))}"
    if failure.symptom == "convert":
        flags = f"--zip_to_output={stem}.zip --known_bugs_are_errors"
        return f"./bazelw run //testing:generate_examples -- /tmp/fault \\\n  {flags}"
    test = f"//testing:zip_test_{stem}{'_xnnpack' if failure.delegate == 'xnnpack' else ''}"
    key = label.removeprefix(f"{stem}_").replace("'", "*")
    return f"./bazelw test {test} --test_arg=--noignore_known_bugs \\\n  --test_filter={shlex.quote(key)}"


def survey(paths: Iterable[Path]) -> Survey:
    """The default mode comes first, so that a fault's command names it where it can."""
    found = Survey()
    suffixes = tuple(mode.name for mode in MODES if mode.name)
    for path in sorted(paths, key=lambda path: (path.stem.endswith(suffixes), path.name)):
        if not path.stem.endswith("_xnnpack"):  # The same cases as without it.
            found.add_archive(path)
    return found


def coverage_page(found: Survey) -> str:
    reached = [name for name in BUILTINS if name in found.cells]
    if unexplained := (set(BUILTINS) - set(reached)) ^ OUT_OF_REACH.keys():
        sys.exit(f"scripts/op_test_reach.py must list just the ops that no case reaches. See to {sorted(unexplained)}.")
    failing = {case for fault in found.faults.values() for case in fault.cases}
    rows = []
    for name in reached:
        counts = [str(len(found.cells[name][dtype]) or "") for dtype in (*_COLUMNS, "other")]
        rows.append(row([name, *counts, fault_links(found.faults_by_op[name])]))
    blocks = [
        f"# Coverage of the op tests\n\n{_GENERATED}",
        table(
            [f"With {found.converter}", "Count"],
            [
                row(["Sets", f"{len(found.sets):,}"]),
                row(["Cases", f"{len(found.cases):,}"]),
                row(["Distinct flatbuffers that run and pass", f"{len(found.passing):,}"]),
                row(["Builtin ops in them, of those outside StableHLO", f"{len(reached)} of {len(BUILTINS)}"]),
                row(["Cases with a known failure", f"{len(failing):,} ({len(failing) / len(found.cases):.1%})"]),
            ],
        ),
        "A case is a point of a set's grid. It counts once, though it runs in four modes under two delegates.\n"
        "An int8 case gives a flatbuffer for each quantizer. A case has a known failure if it has one in any variant.",
        "## Builtin ops by type",
        "Each cell counts the flatbuffers that pass under at least one delegate, and hold the op with data of that "
        "type.\nThe last column has the [known faults](known_faults.md) that show in cases about the op.",
        table(["Op", *_COLUMNS.values(), "other", "Faults"], rows),
        "## Out of reach",
        f"The codes {', '.join(_NOT_OPS)} name no op, and are not counted.",
        table(["Op", "Why"], [row(item) for item in sorted(OUT_OF_REACH.items())]),
    ]
    return "\n\n".join(blocks) + "\n"


def faults_page(found: Survey) -> str:
    if unshown := KNOWN_BUGS.keys() - found.faults.keys() ^ _WITHOUT_A_CASE.keys():
        sys.exit(f"Each fault of the catalogue needs a known failure in testing/op_tests. See to {sorted(unshown)}.")
    blocks = [
        f"# Known faults of TensorFlow and LiteRT\n\n{_GENERATED}",
        f"These {len(KNOWN_BUGS)} faults were found by [op tests](op_matrix.md) and [random graphs](random_graphs.md). "
        "A red model test names\nthe one whose pattern it finds. Each command fails, and shows one case. The causes "
        "are model-labelled: they come\nfrom running the cases, not from the projects' maintainers.",
        "\n".join(f"- [{title}](#{anchor_of(title)}): {len(faults)}" for title, faults in SECTIONS.items()),
    ]
    for title, faults in SECTIONS.items():
        blocks.append(f"## {title}")
        for fault in faults:
            blocks += [
                f"### {_escaped(fault.title)}",
                _escaped(fault.cause),
                f"**Way around:** {_escaped(fault.workaround)}",
            ]
            blocks += _evidence(fault, found.faults.get(fault.name))
    return "\n\n".join(blocks) + "\n"


def _escaped(text: str) -> str:
    return re.sub(r"`[^`]*`|[*<]", lambda one: one[0] if len(one[0]) > 1 else f"\\{one[0]}", text)


def _evidence(fault: KnownBug, seen: Occurrences | None) -> list[str]:
    start = f"`{fault.name}`: {fault.release.rstrip('.*')}"
    if seen is None:
        return [f"{start}. {_WITHOUT_A_CASE[fault.name]}"]
    kernels = _KERNELS.get("".join(seen.delegates), "any kernels") if seen.delegates else ""
    facts = [
        start,
        " or ".join(sorted(seen.symptoms)),
        kernels if seen.first.cpu == "*" else f"{kernels}, on a CPU {_with_or_without(seen.first.cpu)}",
        *(f"{'also ' * bool(kernels)}on {device}" for device in sorted(seen.devices)),
        f"{counted(len(seen.cases | seen.cases_on_devices), 'case')} of {', '.join(sorted(seen.sets))}",
    ]
    return [f"{'; '.join(filter(None, facts))}.", f"```sh\n{seen.command}\n```"]


def _with_or_without(cpu: str) -> str:
    return cpu if cpu.startswith("without") else f"with {cpu}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", type=Path, help="the folder of the whole matrix")
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    docs = Path("" if arguments.check else os.environ.get("BUILD_WORKSPACE_DIRECTORY", "")) / "docs"
    found = survey(arguments.archives.glob("*.zip"))
    stale = False
    for path, text in ((docs / "coverage.md", coverage_page(found)), (docs / "known_faults.md", faults_page(found))):
        if not arguments.check:
            path.write_text(text, encoding="utf-8")
        elif (written := path.read_text(encoding="utf-8")) != text:
            stale = True
            print(*difflib.unified_diff(written.splitlines(), text.splitlines(), n=0, lineterm=""), sep="\n")
            print(f"{path} is stale. Run: ./bazelw run //testing:update_pages")
    on_devices = (docs / "device_coverage.md").read_text(encoding="utf-8")
    for name in (name for name, seen in found.faults.items() if seen.devices and f"[{name}]" not in on_devices):
        stale = True
        print(f"docs/device_coverage.md lacks the fault {name}. scripts/device_page.py writes it anew.")
    return int(stale)


if __name__ == "__main__":
    sys.exit(main())
