"""No released runtime has other layouts, so these tests change our side of each struct."""

import ctypes

import pytest
from ai_edge_litert.interpreter import Interpreter
from on_host import start
from runtime_models import KEY, convert, floats, spec, tf

from tflite_testing import flex
from tflite_testing._core.errors import ModelError
from tflite_testing._devices.host import c_api
from tflite_testing._devices.host.c_api import AbiMismatch, require_known_abi


@pytest.fixture
def shift(monkeypatch):
    def insert_field(name, before):
        struct = f"TfLite{name}"
        fields = list(getattr(c_api, struct)._fields_)
        fields.insert([name for name, _ in fields].index(before), ("inserted", ctypes.c_void_p))
        monkeypatch.setattr(c_api, struct, type(struct, (ctypes.Structure,), {"_fields_": fields}))

    require_known_abi.cache_clear()
    return insert_field


@pytest.mark.parametrize(
    ("struct", "before"),
    [
        ("Context", "tensors_size"),
        ("Context", "resize_tensor"),
        ("Context", "replace_node_subsets"),
        ("Tensor", "data"),
        ("Tensor", "bytes"),
        ("Tensor", "dims_signature"),
        ("Node", "inputs"),
        ("Node", "user_data"),
        ("Registration", "invoke"),
        ("DelegateParams", "nodes_to_replace"),
    ],
)
def test_a_shifted_field_is_refused_without_a_crash(shift, struct, before):
    shift(struct, before)
    with pytest.raises(AbiMismatch, match=f"in TfLite{struct}, so it will not be used"):
        require_known_abi(Interpreter)


def test_only_runs_that_need_the_c_interface_are_refused(shift):
    builtin, with_flex = (convert(lambda x, op=op: {"y": op(x)}, spec([2])) for op in (tf.abs, tf.math.erf))
    shift("Tensor", "dims")
    with pytest.raises(RuntimeError, match="TfLiteTensor"):
        Interpreter(model_content=with_flex, experimental_delegates=[flex.delegate()])
    for model, delegate in ((with_flex, "none"), (builtin, "xnnpack")):
        with pytest.raises(ModelError, match="TfLiteTensor"):
            start(model, delegate)
    assert start(builtin).invoke(KEY, {"x": -abs(floats(2))})["y"].min() > 0
