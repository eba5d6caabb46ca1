"""Converts a case, and runs the same bytes here and in another environment."""

import inspect
import tempfile
from dataclasses import dataclass
from operator import methodcaller

from benchmarks.flex_oracle.cases import Case, tf
from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import LoadedModel
from tflite_testing._optests.run.comparison import case_difference
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.worker import Worker


@dataclass(frozen=True)
class Comparison:
    flex_ops: tuple[str, ...]
    differences: list[str]
    identical: bool


def convert_case(case: Case) -> tuple[bytes, Tensors]:
    """The model and its inputs. Leading dimensions are dynamic, so that the converter folds nothing."""
    function, *values = case
    inputs = dict(zip(inspect.signature(function).parameters, values, strict=True))
    specs = [tf.TensorSpec([None, *value.shape[1:]], tf.constant(value).dtype, name) for name, value in inputs.items()]
    traced = tf.function(lambda *tensors: tf.nest.flatten(function(*tensors)), autograph=False)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(tf.Module(), folder, signatures=traced.get_concrete_function(*specs))
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
        converter._experimental_lower_tensor_list_ops = False
        return converter.convert(), inputs


def compare(case: Case, oracle: Worker) -> Comparison:
    model, inputs = convert_case(case)
    device, flatbuffer = BuiltinKernels(), Flatbuffer.read(model)
    host, native = device.load(flatbuffer), WorkerObject(BuiltinKernels.load, (device, flatbuffer))
    actual = host.invoke(DEFAULT_SIGNATURE, inputs)
    expected = oracle.call(LoadedModel.invoke, native, DEFAULT_SIGNATURE, inputs, timeout=120)
    facts = oracle.call(methodcaller("facts"), native)
    if facts.flex_ops and not any("native Flex delegate" in note for note in facts.notes):
        raise RequestError(
            f"{facts.runtime} has no native Flex delegate. Install tensorflow==2.19.1; tensorflow-cpu has none."
        )
    identical = all(actual[name].tolist() == value.tolist() for name, value in expected.items())
    return Comparison(host.facts().flex_ops, differences(expected, actual), identical)


def differences(expected: Tensors, actual: Tensors) -> list[str]:
    if expected.keys() != actual.keys():
        return [f"the outputs are {sorted(actual)}, and the reference has {sorted(expected)}"]
    return [f"output {name} {fault}" for name in expected if (fault := case_difference(expected[name], actual[name]))]
