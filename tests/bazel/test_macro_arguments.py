"""What the macros make of their arguments. Nothing here converts a model: the launchers' command lines are read."""

import ast
import json
import shlex

import pytest
from workspaces import LOAD

from scripts.starlark_source import constant
from tflite_testing._inputs.sample_files import find_files
from tflite_testing._options import conversion

# Arguments of tflite_model_test, and the words with which loading then fails.
WRONG = [
    ('model_file = "other.pb"', "model_file: tensorflow_model_file names another model"),
    ('inference_type = "int4"', 'inference_type: there is no "int4"'),
    (
        'conversion_modes = ["xnnpack"]',
        "conversion_modes: xnnpack is a delegate, not a conversion mode. Write delegates",
    ),
    ('conversion_modes = ["mlir-qaunt"]', 'conversion_modes: there is no "mlir-qaunt". Did you mean "mlir-quant"?'),
    ("conversion_modes = []", "conversion_modes: an empty list would test nothing"),
    ('delegates = ["gpu"]', 'delegates: there is no "gpu". The choices are'),
    ('devices = ["gpu16"]', 'devices: there is no "gpu16". Did you mean "gpu"?'),
    ('devices = ["gpu"], conversion_modes = ["flex"]', 'devices: they run only the modes "default" and "mlir-quant"'),
    ('devices = [":board", "//other:board"]', 'devices: two of them are named "board"'),
    ('devices = ["gpu"], runtimes = {"gpu": "@old"}', "would give two tests one name"),
    ('framework = "pytroch"', 'framework: there is no "pytroch". Did you mean "pytorch"?'),
    (
        'framework = "onnx", conversion_modes = ["flex"]',
        '"with-flex" is a mode of TensorFlow\'s converter. The modes for ONNX',
    ),
    ('framework = "torch", conversion_modes = "default,forward-compat"', 'PyTorch are "default" and "mlir-quant"'),
    ("num_runs = 0", "num_runs: 0 is not an integer of at least 1"),
    ('num_runs = "20"', 'num_runs: "20" is not an integer'),
    ('input_layer = "a,b", input_layer_shape = "1,2"', "input_layer_shape: it has 1 entries, and input_layer has 2"),
    ('input_layer = "a", input_layer_type = "int,int"', "input_layer_type: it has 2 entries, and input_layer has 1"),
    ('input_layer_shape = "1x8"', 'input_layer_shape: "1x8" in the shape "1x8" is not a size'),
    ("output_layer = 3", "output_layer: 3 is of type int"),
    ('expected_failures = {"mlir_quant": "run: x"}', 'the key "mlir_quant" matches no test\'s suffix. Did you mean'),
    ('expected_failures = {"default": "mismatch"}', 'expected_failures: "mismatch" is not a kind'),
    ('expected_failures = {"default": "wrong: x"}', 'expected_failures: there is no "wrong"'),
    ('expected_failures = {"def*": "run: x", "*fault*": "convert: y"}', "both match"),
    ('expected_failures = {"default": "run(a): x"}', "only a mismatch names outputs"),
    ('expected_failures = {"default": "mismatch(a:0)"}', "is not a kind"),
    ('audit = "no"', 'audit: "no" is of type string'),
    ('expected_failures = ["default"]', 'expected_failures: ["default"] is of type list'),
    ('extra_conversion_flags = ["--a=\'b"]', 'extra_conversion_flags: "--a=\'b" ends inside a quotation'),
    ('input_ranges = {"x": (2, 1)}', 'input_ranges: (2, 1) for "x" is not (low, high)'),
    ('dim_sizes = {"x": ["?,2"]}', 'dim_sizes: "?" in the shape'),
    ('input_kinds = ["edges"]', 'input_kinds: there is no "edges". Did you mean "edge"?'),
    ("num_threads = 0", "num_threads: 0 is not an integer of at least 1"),
    ("atol = -1", "atol: -1 is negative"),
    ("max_mismatch_fraction = 5", "max_mismatch_fraction: 5 is greater than 1"),
    ('top_k = {"y": 0}', "top_k: 0 is not an integer of at least 1"),
    ('compare = "my_check"', 'compare: "my_check" names no function'),
    ("min_snr_db = 3", 'min_snr_db: there is no such attribute. Did you mean "min_sqnr_db"?'),
    ('tflite_model_file = "a.fb", conversion_modes = ["flex"]', "conversion_modes: with tflite_model_file nothing"),
    ('expected_outputs = "y.npz"', "expected_outputs: they need input_data"),
    ('runtimes = {"xnnpack": "@old"}', 'runtimes: the suffix "xnnpack" would give two targets one name'),
    ('environment = ["@old"]', 'environment: ["@old"] is of type list'),
]

# Pairs of arguments that must give the same tests: as people type them, and clean.
UNTIDY = [
    ('model_file = "//:m.pb"', "model_file = None"),
    ('input_layer = " a, b ,", output_layer = ["x ", "y"]', 'input_layer = "a,b", output_layer = "x,y"'),
    ('input_layer_type = ["float", " int"]', 'input_layer_type = "float,int"'),
    ('input_layer_shape = " 1, 8 : [2, 3]"', 'input_layer_shape = "1,8:2,3"'),
    ('input_layer_shape = [[None, 8], "2,3", []]', 'input_layer_shape = "None,8:2,3:"'),
    ("input_layer_shape = (1, 8)", 'input_layer_shape = "1,8"'),
    ('input_layer = "a", input_layer_shape = []', 'input_layer = "a", input_layer_shape = ""'),
    ('inference_type = " QUANTIZED"', 'inference_type = "quantized"'),
    ('conversion_modes = "None, FLEX, with_flex"', 'conversion_modes = ["", "with-flex"]'),
    ('delegates = ["XNNPACK", "none"]', 'delegates = ["", "xnnpack"]'),
    ("extra_conversion_flags = [\" --a=1  --b='2' \"]", 'extra_conversion_flags = ["--a=1", "--b=2"]'),
    ('dim_sizes = {"x": [[1, 7], (2, 16)]}', 'dim_sizes = {"x": ["1,7", "2,16"]}'),
    (
        'expected_failures = {"default": "Mismatch ( a:0, b ) :why"}',
        'expected_failures = {"default": "mismatch(a:0, b): why"}',
    ),
    ('expected_failures = {"Default": "Run :why "}', 'expected_failures = {"default": "run: why"}'),
]

SAMPLES = ["data/2.npz", "data/10.npz", "data/x_9.NPY", "data/x_10.npy"]
EVERY_KEYWORD = r"""
tflite_model_test(
    name = "t",
    tensorflow_model_file = "saved/saved_model.pb",
    extra_conversion_flags = ["--a=$(location :a.txt) \"--b=$$(touch x) `id` \\\" é\" --c=d\\ e"],
    expected_failures = {"*": "run: it's 100% $HOME", "mlir-quant*": "mismatch: int8", "mlir-quant": "vacuous: flat"},
    signatures = ["one", "two"], input_ranges = {"x": (-1.5, 3)}, dim_sizes = {"x": ["1,7", "2,16"]},
    input_kinds = ["random", "edge"], seed = 0, input_data = ["data"], calibration_data = "a.txt",
    input_values = {"x": "a.txt", "w": ["a,b", "c=d"]}, feedback = {"y": "x"}, steps = 3, rtol = 0, atol = {"y": 1e-7},
    min_sqnr_db = -3, top_k = 5, max_mismatch_fraction = 0.5, allow_constant_outputs = {"y": True},
    ignore_outputs = ["z"], compare = "m:f", py_srcs = ["a.txt"], custom_objects = {"N": "m:N"},
    allow_unsafe_keras = True, host_custom_ops = ["Roll"], num_threads = 2, baseline = "a.txt",
    allow_unsafe_torch = True, channels_last = ["x", "y"],
    tags = ["no-remote", "team"], timeout = "short", visibility = ["//visibility:public"],
)
tflite_model_test(name = "hidden", tensorflow_model_file = select({"//conditions:default": "a.txt"}), tags = ["manual"])
"""


def stanza(arguments):
    return f'{LOAD}tflite_model_test(name = "t", tensorflow_model_file = "//:m.pb", {arguments})\n'


@pytest.fixture(scope="module")
def workspace(shared_workspace):
    workspace = shared_workspace.reset()
    workspace.use_rules()
    workspace.write("BUILD", 'exports_files(["m.pb"])')
    workspace.write("m.pb", "")
    for index, (arguments, _) in enumerate(WRONG):
        workspace.write(f"wrong/{index}/BUILD", stanza(arguments))
    workspace.write("wrong/no_model/BUILD", LOAD + 'tflite_model_test(name = "t")')
    workspace.write("wrong/a space/BUILD", stanza(""))
    for index, pair in enumerate(UNTIDY):
        for side, arguments in zip(("typed", "clean"), pair, strict=True):
            workspace.write(f"right/{index}/{side}/BUILD", stanza(arguments))
    workspace.write("right/rule/BUILD", LOAD + 'tflite_model_test("t", ":m")\nalias(name = "m", actual = "//:m.pb")')
    workspace.write("right/rule/m/saved_model.pb", "")
    workspace.write("right/all/BUILD", LOAD + EVERY_KEYWORD)
    for name in ("a.txt", *SAMPLES, "data/README", "saved/saved_model.pb", "saved/variables/variables.index"):
        workspace.write(f"right/all/{name}", "")
    return workspace


@pytest.fixture(scope="module")
def load_errors(workspace):
    run = workspace.bazel("query", "--keep_going", "//wrong/...")
    assert "_default\n" not in run.out
    return run.err


@pytest.fixture(scope="module")
def commands(workspace):
    """The arguments in each test's launcher, by package and name. Bazel's record of the action has its text."""
    query = "mnemonic(FileWrite, kind(_tool_test, //right/...))"
    graph = json.loads(
        workspace.bazel("aquery", "--output=jsonproto", "--include_file_write_contents", query).succeeded().out
    )
    labels = {target["id"]: target["label"] for target in graph["targets"]}
    found = {}
    for action in graph["actions"]:
        package, name = labels[action["targetId"]].removeprefix("//").split(":")
        command = action["fileContents"].partition("\nset -- ")[2].partition('"$@"')[0].replace("\\\n", "")
        found.setdefault(package, {})[name] = shlex.split(command)
    return found


@pytest.mark.parametrize(("arguments", "message"), WRONG)
def test_wrong_argument_fails_at_load_time(load_errors, arguments, message):
    assert message in load_errors


def test_label_that_bazel_could_not_run_is_refused(load_errors):
    assert 'cannot start a test with a space in its label, as in "//wrong/a space:t_with-flex"' in load_errors


def test_model_is_required(load_errors):
    assert "model_file: it is missing" in load_errors


@pytest.mark.parametrize("index", range(len(UNTIDY)), ids=[typed for typed, _ in UNTIDY])
def test_untidy_arguments_give_the_same_tests(commands, index):
    typed, clean = (commands[f"right/{index}/{side}"] for side in ("typed", "clean"))
    assert str(sorted(typed.items())).replace("/typed", "/clean") == str(sorted(clean.items()))


def test_every_keyword_reaches_the_test(commands):
    assert set(commands["right/all"]["t_with-flex_xnnpack"]) >= {
        "--model=right/all/saved",
        "--conversion_mode=with-flex",
        "--delegate=xnnpack",
        "--test_label=//right/all:t_with-flex_xnnpack",
        *("--signatures=one", "--signatures=two", "--input_ranges=x=-1.5:3", "--dim_sizes=x=1,7:2,16", "--seed=0"),
        "--input_kinds=random,edge",
        *("--calibration_data=right/all/a.txt", "--input_values=x=right/all/a.txt", '--input_values=w=["a,b","c=d"]'),
        *("--feedback=y=x", "--steps=3", "--rtol=0", "--atol=y=1e-07", "--min_sqnr_db=-3", "--top_k=5"),
        *("--max_mismatch_fraction=0.5", "--allow_constant_outputs=y=true", "--ignore_outputs=z", "--compare=m:f"),
        *("--py_srcs=right/all/a.txt", "--custom_objects=N=m:N", "--allow_unsafe_keras", "--host_custom_ops=Roll"),
        *("--baseline=right/all/a.txt", "--num_runs_per_pass=20", "--allow_unsafe_torch", "--channels_last=x,y"),
    }


def test_conversion_flags_are_split_as_by_a_shell_and_not_run(commands):
    flags = [word for word in commands["right/all"]["t_default"] if word[:4] in ("--a=", "--b=", "--c=")]
    assert [flag.encode("ascii", "ignore") for flag in flags] == [
        b"--a=right/all/a.txt",
        b'--b=$(touch x) `id` " ',
        b"--c=d e",
    ]


def test_folder_does_not_stand_in_for_a_rule_of_its_name(commands):
    assert "--model=m.pb" in commands["right/rule"]["t_default"]


def test_folder_of_samples_is_taken_as_the_command_takes_it(commands, workspace):
    given = [word.partition("=")[2] for word in commands["right/all"]["t_default"] if word.startswith("--input_data=")]
    assert given == [f"right/all/{name}" for name in (*SAMPLES[:2], "data/README", *SAMPLES[2:])]
    by_name = find_files([workspace.folder / path for path in given], "")
    by_folder = find_files([workspace.folder / "right/all/data"], "")
    assert (by_name.arrays, by_name.others) == (by_folder.arrays, by_folder.others)


def test_narrowest_expected_failure_wins(commands):
    tests = commands["right/all"]
    assert "--expected_failure=run: it's 100% $HOME" in tests["t_default"]
    assert "--expected_failure=mismatch: int8" in tests["t_mlir-quant_xnnpack"]
    assert "--expected_failure=vacuous: flat" in tests["t_mlir-quant"]


def test_modes_and_delegates_are_those_of_the_library():
    def starlark(name):
        return ast.literal_eval(constant("private/modes.bzl", name))

    assert starlark("CONVERSION_MODES") == [mode.name for mode in conversion.MODES]
    assert starlark("DELEGATES") == list(conversion.DELEGATES)
    assert starlark("MODE_ALIASES") == conversion._MODE_ALIASES


def test_tags_and_visibility_reach_the_right_targets(workspace):
    def query(expression):
        return {label.partition(":")[2] for label in workspace.bazel("query", expression).succeeded().out.split()}

    tests = query("tests(//right/all:t)")
    everything = query("filter(':(t|tflite_t)[._]', //right/all:all)")
    assert len(tests) == 8
    assert {"t.update", "tflite_t_model", "tflite_t_mlir-quant_model"} <= everything
    assert query("attr(tags, team, //right/all:all)") == tests
    assert query("attr(tags, no-remote, //right/all:all) ^ attr(visibility, public, //right/all:all)") == everything
    assert query("//right/all:all - attr(tags, manual, //right/all:all)") == tests | {"t"}


def test_devices_add_tests_of_two_modes_and_only_those_need_a_runtime(workspace):
    def query(expression):
        return {label.rpartition(":")[2] for label in workspace.bazel("query", expression).succeeded().out.split()}

    board = 'tflite_device(name = "board", command = ["ssh", "board", "python3"])'
    test = 'tflite_model_test("t", "m.pb", delegates = [""], devices = " GPU-FP16, :board")'
    workspace.write("devices/BUILD", f"{LOAD}{board}\n{test}")
    on_gpu, on_board = ({f"t_default_{name}", f"t_mlir-quant_{name}"} for name in ("gpu_fp16", "board"))
    assert query("attr(argument_targets, tflite_gpu_runtime, //devices:all)") == {
        *on_gpu,
        "t.tune",
        "t_default_gpu_fp16_gate",
    }
    assert "t.tune" in query("attr(tags, manual, //devices:all)")
    assert query("attr(tags, 'external.*no-cache.*no-remote', //devices:all)") == on_board
    assert len(query("tests(//devices:t)")) == 8


def test_target_with_several_files_is_no_model(workspace):
    workspace.write(
        "several/BUILD", f'{LOAD}filegroup(name = "two", srcs = ["a", "b"])\ntflite_model_test("t", ":two")'
    )
    run = workspace.bazel("build", "--nobuild", "//several:t")
    assert "//several:two must be one file, one folder or one SavedModel, but has 2 files" in run.err
