"""The C files of a release compile, and hold the model, its quantization and a golden sample."""

import ctypes
import hashlib
import re
import shutil
import subprocess

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from editing import weights

from tflite_testing._devices.micro import Micro
from tflite_testing._release.firmware import _literal, firmware_files, resolver_method, run_golden_sample
from tflite_testing._tflite.flatbuffer import Flatbuffer, OpCode
from tflite_testing._workers.pool import Workers

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
# Any class with the right methods fits the template, and this one compiles only if it needs no others.
PROGRAM = """
#include "2 wörds_model.h"
#include "2 wörds_ops.h"
struct Counter {
  int added = 0;
  %s
};
extern "C" int ops_added() { Counter ops; return model_2_w_rds_add_ops(ops) ? ops.added : -1; }
extern "C" int op_count() { return MODEL_2_W_RDS_OP_COUNT; }
"""

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


@pytest.mark.parametrize("flags", [[], ["--quantization=int8", "--inference_type=int8"]], ids=["float", "int8"])
def test_the_compiled_golden_sample_is_what_the_compiled_model_computes(lab, tf, flags):
    source = lab.save(lambda b, a: {"z": a @ weights(8, 3), "y */": tf.tanh(b)}, b=[1, 4], a=[None, 8])
    model, micro = Flatbuffer.read(lab.convert(source, *flags)), Micro()
    micro.set_up()
    with Workers() as workers:
        golden = workers.worker().call(run_golden_sample, micro, model)
    files = firmware_files("2 wörds", model, hashlib.sha256(model.content).hexdigest(), golden)
    methods = "".join(f"int {name}() {{ return !++added; }}" for name in ("AddFullyConnected", "AddTanh"))
    for name, content in (files | {"main.cc": (PROGRAM % methods).encode()}).items():
        (lab.folder / name).write_bytes(content)
    for command in (
        ["cc", "-std=c11", *STRICT, "-fPIC", "-c", "2 wörds_model.c", "-o", "model.o"],
        ["c++", "-std=c++11", *STRICT, "-fsyntax-only", "-x", "c++", "2 wörds_model.c"],
        ["c++", "-std=c++11", *STRICT, "-fPIC", "-shared", "main.cc", "model.o", "-o", "firmware.so"],
    ):
        subprocess.run(command, cwd=lab.folder, check=True)
    library = ctypes.CDLL(str(lab.folder / "firmware.so"))
    constants = dict(re.findall(r"#define MODEL_2_W_RDS_(\w+) \(?([^)\n]+)", files["2 wörds_model.h"].decode()))

    def array(name, dtype, size):
        content = (ctypes.c_char * (int(size) * np.dtype(dtype).itemsize)).in_dll(library, f"model_2_w_rds_{name}")
        assert name != "model" or ctypes.addressof(content) % 16 == 0
        return np.frombuffer(content, dtype)

    def golden_values(name, tensor):
        scale, zero_point = constants.get(f"{name.upper()}_SCALE", "0f"), constants.get(f"{name.upper()}_ZERO_POINT", 0)
        assert (np.float32(scale[:-1]), int(zero_point)) == tensor["quantization"]
        return array(f"golden_{name}", tensor["dtype"], constants[f"{name.upper()}_SIZE"]).reshape(tensor["shape"])

    assert library.ops_added() == library.op_count() == 2
    content = array("model", "uint8", constants["MODEL_BYTES"]).tobytes()
    assert content == model.content[:]
    (interpreter := Interpreter(model_content=content)).allocate_tensors()
    for position, tensor in enumerate(interpreter.get_input_details()):
        interpreter.set_tensor(tensor["index"], golden_values(f"input_{position}", tensor))
    interpreter.invoke()
    for position, tensor in enumerate(interpreter.get_output_details()):
        expected = golden_values(f"output_{position}", tensor).astype(float)
        assert np.ptp(expected) and np.allclose(
            interpreter.get_tensor(tensor["index"]), expected, atol=1 if flags else 1e-6
        )


def test_the_names_of_the_resolvers_methods():
    codes = [OpCode(name, None, 1) for name in ("DEPTHWISE_CONV_2D", "L2_POOL_2D", "RELU6", "SELECT_V2", "PADV2")]
    codes += [OpCode("CUSTOM", name, 1) for name in ("SignalFilterBankLog", "CIRCULAR_BUFFER")]
    expected = "AddDepthwiseConv2D AddL2Pool2D AddRelu6 AddSelectV2 AddPadV2 AddFilterBankLog AddCircularBuffer"
    assert list(map(resolver_method, codes)) == expected.split()


def test_extreme_values_are_valid_c(tmp_path):
    floats = np.float32([0, -0.0, 1, 1e-45, 3.4028235e38, np.inf, -np.inf, np.nan])
    source = f"#include <math.h>\n#include <stdint.h>\nfloat a[] = {{{', '.join(map(_literal, floats))}}};\n"
    source += f"int64_t b = {_literal(np.int64(-(2**63)))}; uint64_t c = {_literal(np.uint64(2**64 - 1))};\n"
    subprocess.run(
        ["cc", *STRICT, "-shared", "-x", "c", "-", "-o", tmp_path / "a.so"], input=source.encode(), check=True
    )
    assert bytes((ctypes.c_float * 8).in_dll(ctypes.CDLL(str(tmp_path / "a.so")), "a")) == floats.tobytes()
