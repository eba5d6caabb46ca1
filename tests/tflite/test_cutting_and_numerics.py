import re

import numpy as np
from on_host import start

from tflite_testing._tflite.cutting import PART, Cutter, subgraph_references
from tflite_testing._tflite.flatbuffer import Flatbuffer, schema
from tflite_testing._tflite.numerics import output_numerics
from tflite_testing._tflite.writing import add_op_code, pack, table


def test_a_cut_computes_its_own_ops_alone(lab, tf):
    model = Flatbuffer.read(lab.convert(lab.save(lambda x: {"y": tf.exp(tf.sin(tf.abs(x)))}, x=[3])))
    sine, x = model.ops(0)[1], np.float32([-1, 0, 2])
    part = Cutter(model, 0).cut([sine], sine.outputs)
    (y,) = start(part.content).invoke(PART, {str(sine.inputs[0]): x}).values()
    np.testing.assert_allclose(y, np.sin(x), rtol=1e-6)


def test_only_what_a_quantized_tensor_or_a_half_device_reaches_is_coarse(lab, tf):
    def outputs(x, n):
        return {"scores": tf.tanh(x), "count": n + 1}

    source = lab.save(outputs, x=[4], n=([4], "int32"))
    plain, quantized = (Flatbuffer.read(lab.convert(source, *flags)) for flags in ([], ["--quantization=int8"]))

    def precisions(*arguments):
        return {name: one.quantization for name, one in output_numerics(*arguments)["serving_default"].items()}

    assert precisions(plain) == {"scores": None, "count": None}
    assert precisions(quantized) == {"scores": "int8", "count": None}
    assert precisions(plain, "float16") == {"scores": "float16", "count": None}


def test_a_cut_keeps_the_branches_of_a_case():
    def graph(op, inputs=(0,), **options):
        tensors = [
            table("Tensor", shape=[2]),
            table("Tensor", shape=[2]),
            table("Tensor", type=schema.TensorType.INT32),
        ]
        operator = table("Operator", opcodeIndex=add_op_code(tables, op), inputs=inputs, outputs=[1], **options)
        return table("SubGraph", tensors=tensors[: len(inputs) + 1], inputs=inputs, outputs=[1], operators=[operator])

    tables = table("Model", version=3, operatorCodes=[], buffers=[table("Buffer")])
    branches = table("StablehloCaseOptions", branchSubgraphIndices=[3, 2])
    kind = schema.BuiltinOptions2.StablehloCaseOptions
    case = graph("STABLEHLO_CASE", (2, 0), builtinOptions2Type=kind, builtinOptions2=branches)
    tables.subgraphs = [case, graph("SIN"), graph("NEG"), graph("ABS")]
    model = Flatbuffer.read(pack(tables))
    part = Cutter(model, 0).cut(model.ops(0), [1])
    assert [op.code.name for op in part.all_ops()] == ["STABLEHLO_CASE", "ABS", "NEG"]
    results = [start(part.content).invoke(PART, {"2": np.int32(n), "0": np.float32([-1, 2])})["1"] for n in (0, 1)]
    np.testing.assert_array_equal(results, [[1, 2], [1, -2]])


def test_every_option_of_the_schema_that_names_a_subgraph_is_known():
    for kind in (kind() for name, kind in vars(schema).items() if name.endswith("OptionsT")):
        suspects = {name for name in vars(kind) if re.search("(?i)subgraph|computation", name)}
        assert subgraph_references(kind).keys() == suspects
