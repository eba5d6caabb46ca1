"""What model tests cost. Each function measures both sides of its ratios once, in one run."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.generation import GENERATE, ROOT, SETS_FILE, measure
from tflite_testing._workers.runtimes.install import runtime_python

TOOL = (sys.executable, "-m", "tflite_testing")
_WITHOUT_SEARCH = (sys.executable, "-m", "benchmarks.without_search")
IMPORT_TENSORFLOW = (sys.executable, "-c", "import tensorflow")
_WRITE_CHAIN = """
import sys, numpy as np, tensorflow as tf
graph, width, random = tf.Graph(), 25_000, np.random.default_rng(0)
with graph.as_default():
    x = tf.compat.v1.placeholder(tf.float32, [1, width], "x")
    y = tf.reduce_mean(tf.reshape(x, [1, 500, 50]), 2)
    for _ in range(int(sys.argv[2])):
        y = tf.tanh(y @ random.normal(0, 0.05, (500, 500)).astype("f"))
    tf.identity(y, "y")
open(sys.argv[1], "wb").write(graph.as_graph_def().SerializeToString())
"""
# Each layer has a comparison, a select, a clamp and channels, and so many goals.
_WRITE_GATED_LAYERS = """
import sys, numpy as np, tensorflow as tf
graph, random = tf.Graph(), np.random.default_rng(0)
with graph.as_default():
    y = tf.compat.v1.placeholder(tf.float32, [1, 32], "x")
    for _ in range(int(sys.argv[2])):
        hidden = tf.nn.relu6(y @ random.normal(0, 0.2, (32, 32)).astype("f"))
        y += tf.where(hidden > 3, 0.0, hidden) @ random.normal(0, 0.005, (32, 32)).astype("f")
    tf.identity(y, "y")
open(sys.argv[1], "wb").write(graph.as_graph_def().SerializeToString())
"""
# Its weights are random, since the pinned runtime has no timm.
_WRITE_TORCH_RESNET = """
import sys, torch, transformers
torch.manual_seed(0)
config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
parts = transformers.ResNetModel(config)
layers = parts.embedder, *parts.encoder.stages, parts.pooler, torch.nn.Flatten(), torch.nn.Linear(512, 1000)
torch.export.save(torch.export.export(torch.nn.Sequential(*layers).eval(), (torch.randn(1, 3, 224, 224),)), sys.argv[1])
"""
DEPTHS = (25, 100, 400)


def simple_diff_test(work: Path) -> dict[str, float]:
    """With the environment built and the server running, but no output and no test result kept."""
    bazel = [ROOT / "bazelw", f"--output_base={work / 'bazel'}"]
    test = [*bazel, "test", "--symlink_prefix=/", "//testing:simple_diff_test"]
    if not (work / "bazel").exists():
        _run(*test)
    _run(*bazel, "clean", "--symlink_prefix=/")
    start = time.monotonic()
    _run(*test)  # Not through `measure`, which would wait for the server.
    return {"over_import": (time.monotonic() - start) / measure(IMPORT_TENSORFLOW).wall}


def stop_bazel(work: Path) -> None:
    if (work / "bazel").exists():
        _run(ROOT / "bazelw", f"--output_base={work / 'bazel'}", "clean", "--expunge", "--symlink_prefix=/")


def short_commands(work: Path) -> dict[str, float]:
    """A model test with the flags that Bazel gives it, an archive of 40 cases, --help and a wrong flag."""
    model, reference, archive = work / "add.fb", work / "add.reference", work / "difference_xnnpack.zip"
    source = [f"--tensorflow_model={ROOT / 'testdata/multi_add.pb'}"]
    if not archive.exists():
        _run(*TOOL, "convert", *source, f"--output_file={model}")
        _run(*TOOL, "reference", *source, "--num_runs=20", f"--output_file={reference}")
        _run(*GENERATE, work, f"--op_test_files={SETS_FILE}", f"--zip_to_output={archive.name}")
    cached = [f"--tflite_model={model}", f"--reference_cache={reference}", f"--report_dir={work / 'report'}"]
    commands = {
        "model_test": [*TOOL, "diff", *source, *cached, "--num_runs=20", "--delegate=xnnpack"],
        "archive": [*TOOL, "run", f"--zip_file_path={archive}"],
        "help": [*TOOL, "diff", "--help"],
        "wrong_flag": ["sh", "-c", '"$@"; [ $? = 2 ]', "sh", *TOOL, "diff", "--no_such_flag"],
    }
    seconds = measure(IMPORT_TENSORFLOW).wall
    return {name: measure(command).wall / seconds for name, command in commands.items()}


def resnet(work: Path) -> dict[str, float]:
    source, model = example_source(work), work / "resnet18.tflite"
    if not model.exists():
        _run(*TOOL, "convert", f"--tensorflow_model={source}", f"--output_file={model}")
    ours = _cost([*TOOL, "diff", f"--tensorflow_model={source}", f"--tflite_model={model}", "--num_runs=20"])
    bare = _cost([sys.executable, "-m", "benchmarks.bare_diff", source, model, 20])
    return {"wall": ours[0] / bare[0], "memory": ours[1] / bare[1]}


def torch_resnet(work: Path) -> dict[str, float]:
    """A .pt2 file of ResNet-18, with its conversion."""
    source, python = work / "resnet18.pt2", runtime_python("torch")
    if not source.exists():
        _run(python, "-c", _WRITE_TORCH_RESNET, source)
    ours = _cost([*TOOL, "diff", f"--model={source}", "--num_runs=20"])
    bare = _cost([python, ROOT / "benchmarks/torch_sources/bare_diff.py", source, 20])
    return {"wall": ours[0] / bare[0], "memory": ours[1] / bare[1]}


def audit(work: Path) -> dict[str, float]:
    """A passing int8 test of ResNet-18, with its conversion, over the same without the audit."""
    command = [*TOOL, "diff", f"--tensorflow_model={example_source(work)}", "--quantization=int8", "--num_runs=20"]
    plain = [*command, "--noaudit"]
    return {"cpu": measure(command).cpu / measure(plain).cpu, "memory": _cost(command)[1] / _cost(plain)[1]}


def search(work: Path) -> dict[str, float]:
    """Passing tests with coverage and the search over the same without, and how the former grow with the depth."""
    sources = {name: example_source(work, name) for name in ("resnet18", "minilm")}
    sources |= {f"depth_{depth}": work / f"gated_{depth}.pb" for depth in DEPTHS}
    seconds, ratios = {}, {}
    for name, source in sources.items():
        if not source.exists():
            _run(sys.executable, "-c", _WRITE_GATED_LAYERS, source, name.removeprefix("depth_"))
        if not (model := work / f"{name}.tflite").exists():
            _run(*TOOL, "convert", f"--tensorflow_model={source}", f"--output_file={model}")
        diff = ["diff", f"--tensorflow_model={source}", f"--tflite_model={model}", "--num_runs=20"]
        seconds[name], plain = (
            measure([*tool, *diff], environment={"OPENBLAS_NUM_THREADS": "1"}).cpu for tool in (TOOL, _WITHOUT_SEARCH)
        )
        ratios[name] = seconds[name] / plain
    return ratios | {"growth": seconds[f"depth_{DEPTHS[-1]}"] / seconds[f"depth_{DEPTHS[-2]}"]}


def ten_times_the_samples(work: Path) -> dict[str, float]:
    """10,000 recorded samples of 100 KB against 1,000."""
    costs, labelled = [], []
    for count in (1_000, 10_000):
        data = work / f"{count}/x.npy"
        if not data.exists():
            data.parent.mkdir()
            samples = np.lib.format.open_memmap(data, "w+", np.float32, (count, 1, 25_000))
            for index in range(count):
                samples[index] = np.random.default_rng(index).random(25_000, np.float32)
            samples.flush()
        np.save(truth := data.with_name("truth.npy"), np.arange(count) % 500)
        command = [*TOOL, "diff", f"--tensorflow_model={_chain(work, 1)}", f"--input_data={data}"]
        costs.append(_cost(command))
        labels = [f"--input_data={truth}", "--labels=truth", "--expected_failure=vacuous: the labels are arbitrary"]
        labelled.append(_cost([*command, *labels, "--quantization=dynamic"])[1])
    return {
        "wall": costs[1][0] / costs[0][0],
        "memory": costs[1][1] / costs[0][1],
        "labelled": labelled[1] / labelled[0],
    }


def ten_times_the_model(work: Path) -> dict[str, float]:
    """100 MB of weights against 10 MB, with the conversion."""
    commands = [[*TOOL, "diff", f"--tensorflow_model={_chain(work, size)}", "--num_runs=20"] for size in (10, 100)]
    return {"wall": measure(commands[1]).wall / measure(commands[0]).wall}


def example_source(work: Path, name: str = "resnet18") -> Path:
    if not (work / name).exists():
        _run(sys.executable, "-m", "examples.export", name, work / name)
    return work / name


def _chain(work: Path, megabytes: int) -> Path:
    path = work / f"chain_{megabytes}.pb"
    if not path.exists():
        _run(sys.executable, "-c", _WRITE_CHAIN, path, megabytes)
    return path


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")


def _cost(command: Sequence[object]) -> tuple[float, int]:
    """The wall time, and the most memory that the command and its children held together."""
    start, peak = time.monotonic(), 0
    process = subprocess.Popen(list(map(str, command)), cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, _kibibytes_held(process.pid))
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return time.monotonic() - start, peak


def _kibibytes_held(pid: int) -> int:
    """By proportional set size, which counts a page that processes share once."""
    held = 0
    with contextlib.suppress(OSError, IndexError):  # The process has just ended.
        held = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
        held += sum(
            _kibibytes_held(int(child)) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        )
    return held
