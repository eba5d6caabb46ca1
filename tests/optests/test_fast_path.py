"""The generator's short cuts against the plain loop, which takes none."""

import numpy as np
import pytest

from tflite_testing._optests.archive.grammar import parse_values
from tflite_testing._optests.archive.zip_file import Archive
from tflite_testing._tflite.flatbuffer import Flatbuffer, schema


def contents(model):
    """Every op with its options' type and tensors, and every constant. Not names or metadata."""
    flatbuffer = Flatbuffer.read(model)

    def tensor(index):
        found = flatbuffer.tensor(0, index)
        buffer = flatbuffer.root.Buffers(found.buffer)
        data = buffer.DataAsNumpy().tobytes() if buffer.DataLength() else b""
        return found.dtype, found.shape, found.scales, found.zero_points, data

    operators = schema.SubGraphT.InitFromObj(flatbuffer.root.Subgraphs(0)).operators
    return [
        (
            op.code,
            [tensor(index) for index in (*op.inputs, *op.outputs)],
            table.builtinOptions and vars(table.builtinOptions),
        )
        for op, table in zip(flatbuffer.ops(0), operators, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "mode", "delegate"),
    [
        ("difference", "default", "xnnpack"),
        ("convolution", "mlir-quant", ""),
        ("total", "with-flex", ""),
        ("joining", "forward-compat", ""),
    ],
)
def test_archives_hold_the_ops_and_results_of_the_baseline(cli, tmp_path, name, mode, delegate):
    from benchmarks import baseline_loop, generation

    plain = baseline_loop.write_archive(generation.SETS_FILE, name, mode, delegate, tmp_path)
    assert (
        cli("generate", tmp_path / "fast", f"--op_test_files={generation.SETS_FILE}", f"--test_sets={name}").status == 0
    )
    with Archive(plain) as theirs, Archive(tmp_path / "fast" / plain.name) as ours:
        entries = ours.contents().entries
        assert [entry.label for entry in entries] == [entry.label for entry in theirs.contents().entries]
        for entry in entries:
            (model, (call,)), (plain_model, (plain_call,)) = ours.read_case(entry), theirs.read_case(entry)
            assert contents(model) == contents(plain_model), entry.label
            assert (call.shapes, call.output_shapes) == (plain_call.shapes, plain_call.output_shapes)
            plain_values = plain_call.inputs | plain_call.outputs
            for key, text in (call.inputs | call.outputs).items():
                values, wanted = (parse_values(one, "float64") for one in (text, plain_values[key]))
                np.testing.assert_allclose(values, wanted, rtol=0, atol=1e-6 * max(1, np.abs(wanted).max()))
