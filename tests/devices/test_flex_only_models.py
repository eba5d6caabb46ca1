"""Models that have only Flex ops and no signature, as older converters wrote them."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from on_host import start
from runtime_models import KEY, convert, edited, floats, spec, tf


@pytest.fixture(scope="module")
def model():
    only_flex = tf.lite.TargetSpec([tf.lite.OpsSet.SELECT_TF_OPS])
    converted = convert(lambda x: {"y": tf.nn.softplus(x + x)}, spec([2, 3]), target_spec=only_flex)
    return edited(converted, lambda tree: setattr(tree, "signatureDefs", None))


def compare_with_itself(lab, model):
    path = lab.folder / "flex.tflite"
    path.write_bytes(model)
    return lab.diff(None, f"--reference_tflite_model={path}", model=path)


def test_the_values_are_numpys(model):
    loaded, x = start(model), floats(2, 3)
    (name,) = loaded.signatures[KEY].inputs
    (y,) = loaded.invoke(KEY, {name: x}).values()
    np.testing.assert_allclose(y, np.log1p(np.exp(2 * x)), rtol=1e-6)


def test_it_can_be_the_reference(lab, model):
    outcome = compare_with_itself(lab, model)
    assert (outcome.status, "FlexAddV2" in outcome.out, "FlexSoftplus" in outcome.out) == (0, True, True), outcome.text


def test_a_flex_op_that_tensorflow_lacks_fails_with_its_name(lab, model):
    def rename_last_op(tree):
        operator = tree.subgraphs[0].operators[-1]
        tree.operatorCodes[operator.opcodeIndex].customCode = b"FlexHomemade"
        node = tf.compat.v1.NodeDef(op="Homemade", input=["x"])
        operator.customOptions = list(flexbuffers.Dumps([node.op, node.SerializeToString().decode()]))

    outcome = compare_with_itself(lab, edited(model, rename_last_op))
    assert (outcome.status, "no op named Homemade" in outcome.out) == (1, True), outcome.text
