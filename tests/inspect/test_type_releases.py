"""Tensor types that an older runtime lacks, though the op's version says nothing of them."""

import subprocess
import sys

import numpy as np
import pytest

from tflite_testing import analyze
from tflite_testing._inspect import runtime_versions
from tflite_testing._tflite.flatbuffer import BUILTIN_NAMES, DTYPE_NAMES, schema
from tflite_testing._tflite.writing import single_opcode_model, table

TYPES = {name: number for number, name in DTYPE_NAMES.items()}


def tensor(dtype, shape, scales=0, **fields):
    grid = table("QuantizationParameters", scale=[0.5 * (1 + n) for n in range(scales)], zeroPoint=[0] * scales)
    return table("Tensor", type=TYPES[dtype], shape=shape, quantization=grid if scales else None, **fields)


def one_op(name, x, constant, y, data, **options):
    op = table("Operator", inputs=[0, 1], outputs=[2], **options)
    graph = {"tensors": [x, constant, y], "inputs": [0], "outputs": [2], "operators": [op]}
    return single_opcode_model(getattr(schema.BuiltinOperator, name), 1, buffers=[data.view(np.uint8)], **graph)


def dense(activations, weights, scales):
    ends = [tensor(activations, [1, size], int(activations != "float32")) for size in (4, 2)]
    data = np.full(4, 0x11, np.uint8) if weights == "int4" else np.ones(8, np.int8)
    kind = {"builtinOptionsType": schema.BuiltinOptions.FullyConnectedOptions}
    kind["builtinOptions"] = table("FullyConnectedOptions")
    return one_op("FULLY_CONNECTED", ends[0], tensor(weights, [2, 4], scales, buffer=1), ends[1], data, **kind)


def moving(name, dtype, numbers):
    ends = [tensor(dtype, [2, 2]) for _ in "xy"]
    return one_op(name, ends[0], tensor("int32", [2], buffer=1), ends[1], np.int32(numbers))


CASES = {
    "per-channel int4 weights": (dense("float32", "int4", 2), "2.16.0"),
    "per-tensor int4 weights": (dense("float32", "int4", 1), "2.14.0"),
    "per-channel int4 weights in int8": (dense("int8", "int4", 2), "2.19.0"),
    "per-channel int8": (dense("int8", "int8", 2), "2.10.0"),
    "per-tensor int8": (dense("int8", "int8", 1), "2.1.0"),
    "a new type in an old op": (moving("RESHAPE", "bfloat16", [2, 2]), "2.17.0"),
    "an old type in a new kernel": (moving("TILE", "int16", [1, 1]), "2.22.0"),
    "an old kernel": (moving("TILE", "int32", [1, 1]), "1.10.1"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_release_follows_from_the_types(case, tmp_path, tf):
    content, release = CASES[case]
    (tmp_path / "model.tflite").write_bytes(content)
    assert analyze(tmp_path / "model.tflite")["min_runtime_version"] == release


def test_a_contract_names_the_op_and_its_types(cli, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(dense("float32", "int4", 2))
    outcome = cli("contract", path, "--max_runtime_version=2.15")
    assert outcome.status == 1 and "FULLY_CONNECTED with float32 and per-channel int4, new in 2.16.0" in outcome.out
    assert cli("contract", path, "--max_runtime_version=2.16").status == 0


def test_the_table_names_real_ops_and_types():
    rows = [*runtime_versions._KERNELS.values(), runtime_versions._TYPES]
    names = {name for row in rows for words in row.values() for name in words.replace(",", " ").split()}
    assert {name.partition("/")[0] for name in names} <= {"*", *TYPES}
    assert set(runtime_versions._KERNELS) <= set(BUILTIN_NAMES.values())


@pytest.mark.slow
def test_an_older_runtime_is_right_for_just_the_models_that_it_is_said_to_run(tmp_path):
    """All inputs and weights are ones, so each row of a product is four times its scale."""
    pip = [sys.executable, "-m", "pip", "install", "-q", f"--target={tmp_path}", "tflite-runtime==2.14.0", "numpy<2"]
    subprocess.run(pip, check=True)
    program = """
import sys, numpy as np
from tflite_runtime.interpreter import Interpreter
it = Interpreter(model_content=sys.stdin.buffer.read())
it.allocate_tensors()
it.tensor(0)()[...] = 1
it.invoke()
print(it.get_tensor(2).ravel().round().astype(int).tolist())
"""
    expected = {
        "per-channel int4 weights": [2, 4],
        "per-tensor int4 weights": [2, 2],
        "per-channel int8": [2, 4],
        "an old type in a new kernel": [1] * 4,
        "an old kernel": [1] * 4,
    }
    for case, values in expected.items():
        content, release = CASES[case]
        ran = subprocess.run([sys.executable, "-c", program], input=content, cwd=tmp_path, capture_output=True)
        is_right = ran.stdout.decode().strip() == str(values)
        assert is_right == ([*map(int, release.split("."))] <= [2, 14, 0]), (case, ran)
