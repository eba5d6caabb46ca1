"""The models of the comparison with the native delegate, here against TensorFlow itself, which needs no download."""

import numpy as np
import pytest
from on_host import start
from runtime_models import KEY, tf

from benchmarks.flex_oracle.cases import CASES
from benchmarks.flex_oracle.compare import compare, convert_case, differences
from tflite_testing._core.errors import RequestError
from tflite_testing._workers.worker import Worker


@pytest.mark.parametrize("name", CASES)
def test_flex_ops_give_tensorflows_values(name):
    model, inputs = convert_case(CASES[name])
    results = tf.nest.flatten(
        tf.function(CASES[name][0], autograph=False)(**tf.nest.map_structure(tf.constant, inputs))
    )
    expected = {
        f"output_{index}": np.asarray(y, object if y.dtype == tf.string else None) for index, y in enumerate(results)
    }
    runtime = start(model, "xnnpack")
    assert differences(expected, runtime.invoke(KEY, inputs)) == []
    assert runtime.facts().flex_ops


def test_the_comparison_refuses_an_oracle_without_a_native_delegate():
    with Worker() as oracle, pytest.raises(RequestError, match="has no native Flex delegate"):
        compare(CASES["bits"], oracle)
