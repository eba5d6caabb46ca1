"""The macros on PyTorch and ONNX sources. This is the only file whose workspace installs their runtimes."""

import json
import re
import shutil
import sys
import zipfile

import pytest
from workspaces import LOAD, ONE_TEST, ROOT, Workspace

from tflite_testing._tflite.flatbuffer import Flatbuffer

EXPORT_PYTORCH = """
import os, torch
from torch import nn

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 3), nn.Linear(8, 4)

    def forward(self, image):
        return self.head(self.stem(image).relu().amax((2, 3)))

class Spectrum(nn.Module):
    def forward(self, image):
        return torch.linalg.eigvalsh(image)

def save(module, name):
    torch.export.save(torch.export.export(module.eval(), (torch.randn(1, 3, 8, 8),)), name)

os.chdir(os.path.dirname(__file__))
torch.manual_seed(0)
save(encoder := Encoder(), "encoder.pt2")
encoder.head.weight.data *= 1.05
save(encoder, "retrained.PT2")
save(Spectrum(), "spectrum.pt2")
"""
EXPORT_ONNX = """
import os, numpy as np, onnx

def save(name, scale=1.0, **options):
    model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 17]>
        net (float[1, 3, 8, 10] image) => (float[1, 8, 6, 8] y) { [stem] x = Conv(image, w) [act] y = Relu(x) }''')
    weights = scale * np.random.default_rng(0).normal(size=(8, 3, 3, 3)).astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, name, "protobuf", size_threshold=0, **options)

os.chdir(os.path.dirname(__file__))
save("net.onnx", save_as_external_data=True, location="net.onnx.data")
save("apart.onnx", save_as_external_data=True, location="weights.bin")
save("retrained.bin", 1.05)
"""
BUILD = f"""
exports_files(["encoder.pt2", "net.onnx", "net.onnx.data"])

tflite_model_test(name = "encoder", model_file = "encoder.pt2")
tflite_model_test("stale", "retrained.PT2", tflite_model_file = ":tflite_encoder_model", delegates = [""])
tflite_model_test("spectrum", "spectrum.pt2", {ONE_TEST})
make_tflite_files("nhwc", "encoder.pt2", [], "int8", channels_last = "image", synthetic_calibration = True)
tflite_model_test("own_file", "encoder.pt2", tflite_model_file = ":nhwc", delegates = [""])

tflite_model_test(name = "net", model_file = "net.onnx")
tflite_model_test(
    "apart", "apart.onnx", data = ["weights.bin"], conversion_modes = ["mlir-quant"], delegates = [""],
    baseline = "apart.json",
)
tflite_model_test("no_weights", "apart.onnx", {ONE_TEST})
tflite_model_test(
    "named", "retrained.bin", framework = "onnx", tflite_model_file = ":tflite_net_model", delegates = [""]
)
tflite_model_test("unnamed", "retrained.bin", {ONE_TEST})
"""
# Nothing here is built.
LABELS = """
genrule(name = "export", outs = ["a.pt2", "a.txt"], cmd = "")
filegroup(name = "files", srcs = ["//:net.onnx", "//:net.onnx.data"])
alias(name = "latest", actual = ":files")
filegroup(name = "saved", srcs = ["saved/saved_model.pb", "saved/assets/a.onnx"])
filegroup(name = "two", srcs = ["a.onnx", "b.onnx"])

tflite_model_test("by_genrule", ":export")
tflite_model_test("by_alias", ":latest")
tflite_model_test("by_attribute", select({"//conditions:default": "//:encoder.pt2"}), framework = "pytorch")
tflite_model_test("tensorflow", ":saved", data = ["a.onnx"])
tflite_model_test("too_early", ":later")
tflite_model_test("ambiguous", ":two")
filegroup(name = "later", srcs = ["//:encoder.pt2"])

tflite_model_test("has_packages", "//:encoder.pt2", environment = "@with_pytorch")
tflite_model_test("lacks_packages", "//:net.onnx", environment = "@with_pytorch")
"""
IMAGE = f'tflite_environment(name = "with_pytorch", requirements = "//:image.txt", interpreter = "{sys.executable}")\n'
SUFFIXES = ["default", "default_xnnpack", "mlir-quant", "mlir-quant_xnnpack"]
PASSING = [*(f"{name}_{suffix}" for name in ("encoder", "net") for suffix in SUFFIXES), "own_file_default"]


@pytest.fixture(scope="module")
def workspace(shared_workspace):
    workspace = shared_workspace.reset()
    workspace.use_rules(IMAGE)
    workspace.write("image.txt", "torch==2.13.0\nLiteRT_Torch[all]==0.10.0 ; python_version > '3'\nonnx==1.20.0\n")
    workspace.write("BUILD", LOAD + BUILD)
    workspace.write("labels/BUILD", LOAD + LABELS)
    for framework, script in (("pytorch", EXPORT_PYTORCH), ("onnx", EXPORT_ONNX)):
        workspace.write("export.py", script)
        workspace.bazel("run", f"@rules_tflite//tools:{framework}_python", workspace.folder / "export.py").succeeded()
    return workspace


@pytest.fixture(scope="module")
def repositories(workspace):
    return (workspace.folder / "bazel-out").resolve().parents[2] / "external"


@pytest.fixture(scope="module")
def tests(workspace):
    run = workspace.bazel("test", "--keep_going", "//:all")
    assert run.status == 3, run.err  # Everything built, and some tests failed.
    return {label.removeprefix("//:"): result for label, result in run.tests.items()}


def runtimes_of(workspace, label):
    """A plain query would follow a test to Bazel's coverage tools, which are a download."""
    words = workspace.bazel("cquery", f"deps({label} + {label}.tune)").succeeded().out.split()
    return {word.rpartition(":")[2].removesuffix(".identity") for word in words if word.endswith(".identity")}


def test_a_model_file_alone_gives_four_passing_tests_and_other_failures_leave_them_alone(tests):
    assert sorted(name for name in tests if tests[name].passed) == sorted(PASSING), [
        tests[name].log for name in PASSING if not tests[name].passed
    ]
    for name in ("encoder_mlir-quant", "net_mlir-quant_xnnpack", "own_file_default"):
        assert re.search("Audited: .* the graph structure", tests[name].log), tests[name].log
    assert "channels last" in tests["own_file_default"].log


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("stale_default", "FULLY_CONNECTED, from head (export.py:11)"),
        ("named_default", "CONV_2D, from stem"),
        ("spectrum_default", "FAIL (convert): litert-torch failed at aten._linalg_eigh.default (export.py:15)"),
        ("no_weights_default", "list it in data"),
        ("unnamed_default", 'set framework = "onnx"'),
    ],
)
def test_a_failure_names_its_cause(tests, name, message):
    assert message in tests[name].log and "Traceback" not in tests[name].log, tests[name].log


def test_a_passing_test_starts_no_framework(workspace, tests, tmp_path):
    """The tests' own Python has no framework to import, so they could only start another."""
    (spy := tmp_path / "spy").write_text('#!/bin/sh\ntouch "$TEST_UNDECLARED_OUTPUTS_DIR/started"\n')
    spy.chmod(0o755)
    names = [*(name for name in PASSING if not name.endswith("xnnpack")), "stale_default"]
    run = workspace.bazel("test", f"--test_arg=--framework_python={spy}", *(f"//:{name}" for name in names))

    def has_started(name):
        with zipfile.ZipFile(workspace.folder / "bazel-testlogs" / name / "test.outputs/outputs.zip") as outputs:
            return "started" in outputs.namelist()

    assert [name for name in names if has_started(name)] == ["stale_default"]
    assert [name for name, passed in run.verdicts("//:").items() if not passed] == ["stale_default"]


def test_another_folder_gives_the_same_bytes_and_none_is_a_path(workspace, repositories, tests, tmp_path):
    def outputs(built):
        files = (path for path in (built.folder / "bazel-bin").iterdir() if path.is_file())
        return {path.name: path.read_bytes() for path in files if path.suffix != ".runfiles_manifest"}  # Bazel's own.

    with zipfile.ZipFile(workspace.folder / "spectrum.pt2") as archive:
        assert any(bytes(workspace.folder) in archive.read(name) for name in archive.namelist())
    shutil.copytree(workspace.folder, tmp_path / "other", ignore=shutil.ignore_patterns("bazel-*"))
    with Workspace(tmp_path / "other") as other:
        names = ("tflite_torch_runtime", "tflite_onnx_runtime")
        other.rc_lines = [f"common --override_repository={name}={repositories / name}" for name in names]
        built = ["encoder_reference", "encoder_float_form", "net_reference", "net_float_form"]
        other.bazel("build", *built, "spectrum_default_conversion").succeeded()
        first, second = outputs(workspace), outputs(other)
    assert all(second[name] for name in ("encoder_mlir-quant_conversion.fb", "encoder_reference.bin"))
    assert b"export.py" in second["spectrum_default_conversion.log"]
    assert [name for name, content in second.items() if content != first[name]] == []
    folders = [bytes(folder) for folder in (tmp_path.parent, ROOT, repositories.parent)]
    assert [name for name, content in first.items() if any(folder in content for folder in folders)] == []


def test_the_file_to_ship_is_the_tested_one_and_a_converters_error_ships_nothing(workspace, tests):
    run = workspace.bazel("build", "--keep_going", "//:tflite_encoder_model.tflite", "//:tflite_spectrum_model")
    assert re.findall(r"Copying the tested model (\S+) failed", run.err) == ["//:tflite_spectrum_model"]
    shipped = Flatbuffer.read(workspace.folder / "bazel-bin/tflite_encoder_model.tflite")
    assert shipped.has_bytes_of(workspace.folder / "bazel-bin/encoder_default_conversion.fb")


def test_update_and_tune_get_the_runtime_and_the_weights(workspace, tests):
    assert "bazel run //:apart.update" in tests["apart_mlir-quant"].log
    workspace.bazel("run", "//:apart.update").succeeded()
    assert "sqnr_db" in (workspace.folder / "apart.json").read_text()
    attributes = workspace.bazel("run", "//:apart.tune").succeeded().out.partition("these attributes:")[2]
    assert re.findall(r"(\w+) = ", attributes)[:2] == ["conversion_modes", "extra_conversion_flags"]


def test_tune_prints_attributes_that_give_its_bytes(workspace):
    python = workspace.folder / "bazel-bin/external/rules_tflite/tools/onnx_python"
    flags = ["--model=retrained.bin", f"--framework_python={python}", "--channels_last=image", "--num_runs=10"]
    out = workspace.bazel("run", "@rules_tflite//tools:tune", "--", *flags).succeeded().out
    attributes = out.partition("these attributes:")[2].replace(f"{workspace.folder}/", "")
    workspace.write("tuned/retrained.bin", (workspace.folder / "retrained.bin").read_bytes())
    workspace.write("tuned/BUILD", f'{LOAD}tflite_model_test(name = "net", {attributes})')
    workspace.bazel("build", "//tuned:tflite_net_model").succeeded()
    shipped = workspace.folder / "bazel-bin/tuned/tflite_net_model.fb"
    assert shipped.read_bytes() == (workspace.folder / "tuned.tflite").read_bytes()


@pytest.mark.parametrize(
    ("name", "runtimes", "test_count"),
    [
        ("by_genrule", {"torch"}, 4),
        ("by_alias", {"onnx"}, 4),
        ("by_attribute", {"torch"}, 4),
        ("tensorflow", set(), 8),
        ("has_packages", set(), 4),
        ("lacks_packages", {"onnx"}, 4),
    ],
)
def test_a_macro_depends_only_on_the_runtime_that_it_needs(workspace, name, runtimes, test_count):
    assert runtimes_of(workspace, f"//labels:{name}") == runtimes
    assert len(workspace.bazel("query", f"tests(//labels:{name})").succeeded().out.split()) == test_count


def test_analysis_picks_the_model_among_a_targets_files_or_says_what_to_do(workspace):
    run = workspace.bazel("build", "--nobuild", "--keep_going", "//labels:all")
    failed = set(re.findall(r"Analysis of target '//labels:(\w+)_default' failed", run.err))
    failed |= set(re.findall(r"analyzing target '//labels:(\w+)_default'", run.err))
    assert failed == {"too_early", "ambiguous"}, run.err
    assert 'later has a .pt2 file, which the macro could not tell from its label. Set framework = "pytorch"' in run.err
    assert "two has 2 files, and 2 of them end in .onnx" in run.err


def test_only_actions_that_need_a_runtime_are_kept_from_remote_workers(workspace):
    suffixes = ("default", "default_conversion", "reference", "float_form")
    targets = " + ".join(f"//labels:{name}_packages_{suffix}" for name in ("has", "lacks") for suffix in suffixes)
    actions = f"mnemonic('Genrule|TestRunner', {targets})"
    graph = json.loads(workspace.bazel("aquery", "--output=jsonproto", actions).succeeded().out)
    labels = {target["id"]: target["label"].partition(":")[2] for target in graph["targets"]}
    is_local = {labels[action["targetId"]]: "no-remote-exec" in str(action) for action in graph["actions"]}
    assert len(is_local) == 8 and is_local == {name: name.startswith("lacks") for name in is_local}


def test_an_environment_with_pytorch_converts_and_tests_by_itself(workspace, repositories):
    """The pinned runtime's Python stands for the user's. It has litert-torch's release of LiteRT, and no TensorFlow."""
    python = repositories / "tflite_torch_runtime/torch/python/bin/python3"
    workspace.use_rules(f'{IMAGE}tflite_environment(name = "own", interpreter = "{python}")')
    arguments = 'conversion_modes = [""], delegates = ["xnnpack"], environment = "@own"'
    workspace.write("own/BUILD", f'{LOAD}tflite_model_test("encoder", "//:encoder.pt2", {arguments})')
    assert not runtimes_of(workspace, "//own:encoder")
    (result,) = workspace.bazel("test", "//own:encoder").succeeded().tests.values()
    assert "ai-edge-litert 2.3" in result.log


LANGUAGE_MODELS = """
load("@rules_tflite//:tflite_rules.bzl", "tflite_llm_test")

tflite_llm_test(
    "tiny", "checkpoint", "prompts.txt", cache_length = 96, prefill_lengths = [16], steps = 16, baseline = "tiny.json",
    quantization_recipe = ["dynamic_wi8_afp32", "dynamic_wi4b32_afp32"],
)
tflite_llm_test("own_file", "checkpoint", tflite_model_file = ":tiny_dynamic_wi4b32_afp32.litertlm", max_kl = 0.0001)
tflite_llm_test("too_short", "checkpoint", cache_length = 8, prefill_lengths = 16, quantization_recipe = "dynamic")
"""


@pytest.mark.slow
def test_a_language_model_is_converted_tested_and_shipped(workspace):
    workspace.write("llm/BUILD", LANGUAGE_MODELS)
    workspace.write("llm/prompts.txt", "What is the capital of France?\n")
    writer, folder = ROOT / "tests/tiny_checkpoint.py", workspace.folder / "llm/checkpoint"
    workspace.bazel("run", "@rules_tflite//tools:pytorch_python", writer, folder).succeeded()
    workspace.bazel("run", "//llm:tiny.update").succeeded()
    recorded = json.loads((workspace.folder / "llm/tiny.json").read_text())
    assert list(recorded["models"]) == ["dynamic_wi8_afp32", "dynamic_wi4b32_afp32"]
    tests = workspace.bazel("test", "//llm:all").tests
    assert tests["//llm:tiny"].passed and "greedy answer" in tests["//llm:tiny"].log, tests["//llm:tiny"].log
    assert not tests["//llm:own_file"].passed and "change max_kl" in tests["//llm:own_file"].log
    assert not tests["//llm:too_short"].passed and "the cache holds only 8 tokens" in tests["//llm:too_short"].log
