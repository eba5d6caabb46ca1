"""Plants bugs in a language model, and measures the time and the memory of `llm`.

python -m benchmarks.language_models CHECKPOINT FOLDER [--only=cost|bugs]

`python -m examples.smollm2 CHECKPOINT` fetches the checkpoint. FOLDER keeps its conversions for the next run. It exits
1 if a goal is missed.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.language_models.planting import GRAPH_BUGS, plant, with_settings
from tflite_testing._cli.main import main as run_command
from tflite_testing._frameworks.torch.framework import PyTorch
from tflite_testing._llm.checkpoint import Checkpoint
from tflite_testing._llm.checks.chat import engine_python
from tflite_testing._llm.checks.graph import Graphs, find_decoders
from tflite_testing._llm.checks.language_test import LanguageTest
from tflite_testing._llm.checks.plan import plan_sequences
from tflite_testing._llm.checks.subject import FileResult
from tflite_testing._llm.checks.text import read_text
from tflite_testing._llm.options import LanguageModelOptions, QualityOptions
from tflite_testing._options.table import SourceOptions
from tflite_testing._report.wording import describe

_RECIPES = {"int8": "dynamic_wi8_afp32", "int4": "dynamic_wi4b32_afp32"}
_MAX_TIME, _MAX_MEMORY = 2, 4
_STEPS_WITH_BUGS = 16


def convert(checkpoint: Path, folder: Path) -> dict[str, Path]:
    files = {name: folder / f"{name}.litertlm" for name in ("float", *_RECIPES)}
    for name, path in files.items():
        flags = ["--prefill_lengths=32", "--cache_length=256"]
        if name in _RECIPES:
            flags = [f"--tflite_model={files['float']}", f"--quantization_recipe={_RECIPES[name]}"]
        if not path.exists() and run_command(["convert", f"--model={checkpoint}", f"--output_file={path}", *flags]):
            sys.exit(1)
    return files


def cost(checkpoint: Checkpoint, files: dict[str, Path], scratch: Path) -> bool:
    """Prints the CPU time of the int8 bundle's test over a bare script's, and its memory over the float weights'."""
    from benchmarks.planted_faults.cost import measure  # It imports TensorFlow, which slows every worker's start.

    checkpoint.stays_loaded = False
    text, facts, graphs = read_text(None).content, checkpoint.facts, Graphs.read(files["int8"])
    start, in_float = [facts.start_token] if facts.start_token else [], Graphs.read(files["float"])
    (tokens,) = checkpoint.call("encode", [text])
    checkpoint.release()
    sequences = plan_sequences(find_decoders(graphs), tokens, start, QualityOptions().steps, facts.max_positions)
    calls = [(part.tokens, [(call.signature.key, call.start, call.count) for call in part.calls]) for part in sequences]
    (plan := scratch / "plan.json").write_text(json.dumps({"text": text, "sequences": calls}))

    def bare(python: Path | str, part: str, path: Path | None) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        script = Path(__file__).with_name("bare.py")
        subprocess.run([python, "-I", "-B", script, part, plan, str(path)], check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    parts = {
        "source": bare(PyTorch().python(SourceOptions()), "source", checkpoint.folder),
        "int8 graph": bare(sys.executable, "graph", graphs.main.path),
        "float graph": bare(sys.executable, "graph", in_float.main.path),
        "engine": bare(engine_python(()), "engine", files["int8"]),
    }
    seconds, gigabytes = measure([f"--model={checkpoint.folder}", f"--tflite_model={files['int8']}"], "PASS", "llm")
    time, memory = seconds / sum(parts.values()), gigabytes * 1e9 / len(in_float.main.content)
    print(f"Bare script: {', '.join(f'{name} {value:.1f} s' for name, value in parts.items())}")
    print(f"llm: {seconds:.1f} s, or {time:.2f} times that. {gigabytes:.2f} GB, or {memory:.2f} times the weights.")
    return time <= _MAX_TIME and memory <= _MAX_MEMORY


def bugs(checkpoint: Checkpoint, files: dict[str, Path], scratch: Path) -> bool:
    """Prints the result for each correct file and each planted bug."""
    checkpoint.stays_loaded = True
    options = LanguageModelOptions(quality=QualityOptions(steps=_STEPS_WITH_BUGS))
    test, planted, outcomes = LanguageTest(checkpoint, options, read_text(None), scratch, False), scratch / "bug", []

    def check(label: str, path: Path, expected: str | None) -> None:
        test.check(result := FileResult(label), path, None)
        said = " ".join(describe(finding.fact) for finding in result.findings).replace("\n", " ")
        outcomes.append(expected in said if expected else not said)
        kl = f"KL {result.quality.kl:.2g}" if result.quality else ""
        print(f"{'ok    ' if outcomes[-1] else 'MISSED'} {label}: {kl}. {said or 'It passes.'}", flush=True)

    for name in ("float", "int8"):
        for bug, (edit, layer) in GRAPH_BUGS.items():
            check(f"{name}, {bug}", plant(edit, files[name], planted), layer)
        stops = [checkpoint.facts.stop_tokens[0] - 1]
        check(f"{name}, stop token", with_settings(checkpoint, files[name], planted, stops=stops), "stop token")
    for name, path in files.items():
        check(f"{name}, correct", path, None)
    return all(outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=("cost", "bugs"))
    arguments = parser.parse_args()
    files = convert(arguments.checkpoint, arguments.folder)
    with Checkpoint(SourceOptions(arguments.checkpoint)) as checkpoint, tempfile.TemporaryDirectory() as scratch:
        parts = [part for part in (bugs, cost) if arguments.only in (None, part.__name__)]
        are_met = [part(checkpoint, files, Path(scratch)) for part in parts]
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    sys.exit(main())
