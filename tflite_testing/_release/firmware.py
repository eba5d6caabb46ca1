"""Writes a model as C for a microcontroller: its bytes, its ops, its scales and zero points, and a golden sample.

The golden sample is synthetic, and its outputs are those of TFLite Micro's reference kernels on a newly loaded model.
Tensors are listed by position, which is how TFLite Micro addresses them.
"""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tflite_testing._core.errors import Crash, ModelError, RequestError
from tflite_testing._core.tensors import Tensors, TensorSpec, is_inexact, numpy_dtype, quantized_range
from tflite_testing._devices.micro import Micro
from tflite_testing._inspect.device_trial import describe_failure, invoke_with_synthetic_inputs
from tflite_testing._tflite.flatbuffer import Flatbuffer, OpCode, listed

_INTEGER_TYPES = {f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t", **_INTEGER_TYPES}
# MicroMutableOpResolver names a method after its op, as AddConv2D for CONV_2D, except for these.
_RESOLVER_METHODS = {
    "BATCH_MATMUL": "AddBatchMatMul",
    "CUMSUM": "AddCumSum",
    "PADV2": "AddPadV2",
    "SignalPCAN": "AddPCAN",
    "TFLM_DECODE": "AddDecode",
    "TFLite_Detection_PostProcess": "AddDetectionPostprocess",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM",
}
_NOTICE = "// Written by rules_tflite. Do not edit. The model's SHA-256 is {}."
_BYTES_PER_LINE = 24


@dataclass(frozen=True)
class GoldenSample:
    """One call on TFLite Micro, and the arena that it needs."""

    inputs: Tensors
    outputs: Tensors
    arena_bytes: int


def run_golden_sample(micro: Micro, model: Flatbuffer) -> GoldenSample:
    """Calls the model on seeded random inputs, or on ones and zeros if it rejects those. Call it in a worker."""
    key = _first_key(model)
    random = np.random.default_rng(0)
    inputs = {name: _random_values(spec, random) for name, spec in sorted(model.signatures()[key].inputs.items())}
    try:
        try:
            micro.load(model).invoke(key, inputs)
        except (ModelError, Crash):
            inputs = invoke_with_synthetic_inputs(micro.load(model), key)
        loaded = micro.load(model)
        return GoldenSample(inputs, loaded.invoke(key, inputs), loaded.facts().arena_bytes or 0)
    except (ModelError, Crash) as error:
        raise ModelError("run", f"There is no golden sample. {describe_failure(micro, error, 'ran')}") from None


def _first_key(model: Flatbuffer) -> str:
    return min(model.entries, key=lambda key: model.entries[key].subgraph)


def _random_values(spec: TensorSpec, random: np.random.Generator) -> np.ndarray:
    """Returns values from the input's quantized or calibrated range. Plain integers, often indices, are 0 or 1."""
    shape = [size or 1 for size in spec.shape or ()]
    if is_inexact(spec.dtype):
        low, high = spec.calibrated_range or (-1, 1)
        values: np.ndarray = random.uniform(low, high, shape)
    else:
        values = random.integers(*(quantized_range(spec.dtype) if spec.quantization else (0, 1)), shape, endpoint=True)
    return np.asarray(values).astype(numpy_dtype(spec.dtype))


def firmware_files(stem: str, model: Flatbuffer, sha256: str, golden: GoldenSample) -> dict[str, bytes]:
    """Returns the C source, its header, and the C++ header with the ops, by file name."""
    prefix, notice = _identifier(stem), _NOTICE.format(sha256)
    macro = prefix.upper()
    declarations = [
        f"#define {macro}_MODEL_BYTES {len(model.content)}",
        f"extern const unsigned char {prefix}_model[{macro}_MODEL_BYTES];",
        "",
        "// The smallest tensor arena with the reference kernels and 64-bit pointers. Optimized kernels may need more.",
        f"#define {macro}_MIN_ARENA_BYTES {golden.arena_bytes}",
        "",
        "// Inputs and outputs are numbered as in the interpreter's input(i) and output(i).",
        "// A quantized value is round(real / SCALE) + ZERO_POINT.",
        "// A new interpreter must turn the golden inputs into the golden outputs, to within its kernels' rounding.",
    ]
    rows = (model.content[start : start + _BYTES_PER_LINE] for start in range(0, len(model.content), _BYTES_PER_LINE))
    definitions = [
        f"alignas(16) const unsigned char {prefix}_model[{macro}_MODEL_BYTES] = {{",
        *(f"  0x{row.hex(',').replace(',', ',0x')}," for row in rows),
        "};",
    ]
    for name, spec, values in _tensors_by_position(model, golden):
        if spec.dtype not in _C_TYPES:
            raise RequestError(
                f"{spec.name} is {spec.dtype}, for which the release has no C type. Cast it in the model."
            )
        array = f"const {_C_TYPES[spec.dtype]} {prefix}_golden_{name}[{max(values.size, 1)}]"
        declarations += ["", *_tensor_constants(f"{macro}_{name.upper()}", spec, values.size), f"extern {array};"]
        literals = textwrap.wrap(", ".join(map(_literal, values.flat)) or "0", 118, break_on_hyphens=False)
        definitions += ["", f"{array} = {{", *(f"  {line}" for line in literals), "};"]
    in_c = ["#ifdef __cplusplus", 'extern "C" {', "#endif", "", *declarations, "", "#ifdef __cplusplus", "}", "#endif"]
    includes = ["#include <math.h>", "#include <stdalign.h>", "", f'#include "{stem}_model.h"']
    files = {
        f"{stem}_model.c": [*includes, "", *definitions],
        f"{stem}_model.h": _guarded(f"{macro}_MODEL_H_", ["#include <stdint.h>", "", *in_c]),
        f"{stem}_ops.h": _guarded(f"{macro}_OPS_H_", list(_resolver_lines(prefix, model))),
    }
    return {name: "\n".join([notice, "", *lines, ""]).encode() for name, lines in files.items()}


def _identifier(name: str) -> str:
    """Returns a C identifier that resembles the name."""
    word = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")


def _guarded(guard: str, lines: list[str]) -> list[str]:
    return [f"#ifndef {guard}", f"#define {guard}", "", *lines, "", f"#endif  // {guard}"]


def _tensors_by_position(model: Flatbuffer, golden: GoldenSample) -> Iterator[tuple[str, TensorSpec, np.ndarray]]:
    """Yields each input and output with a name such as "input_0", and its golden values."""
    key, graph = _first_key(model), model.root.Subgraphs(0)
    entry, signature = model.entries[key], model.signatures()[key]
    for side, order, indices, specs, values in (
        ("input", graph.InputsAsNumpy(), entry.inputs, signature.inputs, golden.inputs),
        ("output", graph.OutputsAsNumpy(), entry.outputs, signature.outputs, golden.outputs),
    ):
        names = {index: name for name, index in indices.items()}
        for position, index in enumerate(listed(order)):
            if index in names:
                yield f"{side}_{position}", specs[names[index]], values[names[index]]


def _tensor_constants(macro: str, spec: TensorSpec, size: int) -> Iterator[str]:
    yield f"// {re.sub(r'[^A-Za-z0-9_./:-]', '_', spec.name)}: {spec.describe().replace('?', '1')}"
    yield f"#define {macro}_SIZE {size}"
    if spec.quantization:
        yield f"#define {macro}_SCALE {_literal(np.float32(spec.quantization.scale))}"
        yield f"#define {macro}_ZERO_POINT ({spec.quantization.zero_point})"


def _literal(value: np.generic) -> str:
    """Returns a C literal with exactly this value."""
    if not isinstance(value, np.floating):
        number = int(value.item())
        return "INT64_MIN" if number == -(2**63) else f"{number}u" if number >= 2**63 else str(number)
    if not np.isfinite(value):
        return "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return np.format_float_scientific(value, trim="0") + ("f" if value.dtype == np.float32 else "")


def _resolver_lines(prefix: str, model: Flatbuffer) -> Iterator[str]:
    """Yields a template that needs no header of TFLite Micro's, whose path differs from one SDK to the next."""
    methods = sorted({resolver_method(op.code) for op in model.all_ops()})
    yield f"#define {prefix.upper()}_OP_COUNT {len(methods)}"
    yield ""
    yield f"// Registers the model's ops with a tflite::MicroMutableOpResolver<{prefix.upper()}_OP_COUNT>."
    yield "// Returns whether that succeeded."
    yield "template <typename Resolver>"
    yield f"bool {prefix}_add_ops(Resolver& resolver) {{"
    yield from (f"  if (resolver.{method}() != 0) return false;" for method in methods)
    yield "  return true;"
    yield "}"


def resolver_method(code: OpCode) -> str:
    """Returns the name of the method of MicroMutableOpResolver that adds an op."""
    if code.name in _RESOLVER_METHODS:
        return _RESOLVER_METHODS[code.name]
    if code.name.startswith("Signal"):
        return f"Add{code.name.removeprefix('Signal')}"
    return f"Add{re.sub(r'[^A-Za-z0-9]', '', code.name.title())}"
