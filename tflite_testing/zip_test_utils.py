"""The API of TensorFlow's `lite/testing/zip_test_utils`, so that its op test files need only new imports to run.

New sets are shorter with `tflite_testing.op_test`. docs/migrating.md lists what differs from the original.
"""

import importlib.util
import os
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._inputs.patterns import draw_integers, draw_reals
from tflite_testing._optests import upstream
from tflite_testing._optests.define import registry
from tflite_testing._optests.define.case import SEED as RANDOM_SEED
from tflite_testing._optests.generate import in_process
from tflite_testing._optests.upstream import ExtraConvertOptions, Options

__all__ = [
    "MAP_TF_TO_NUMPY_TYPE",
    "RANDOM_SEED",
    "ExtraConvertOptions",
    "create_scalar_data",
    "create_tensor_data",
    "get_test_function",
    "make_zip_of_tests",
    "register_make_test_function",
]

Function = TypeVar("Function", bound=Callable[..., Any])

# Files in this style use tf.compat.v1.nn.rnn_cell, which TensorFlow finds in tf-keras only when told to look there.
if importlib.util.find_spec("tf_keras"):
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

MAP_TF_TO_NUMPY_TYPE: dict[Any, type] = {
    **{tf.as_dtype(name): np.dtype(name).type for name in ("float16", "float32", "float64", "complex64", "complex128")},
    **{tf.as_dtype(name): np.dtype(name).type for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
    tf.bool: np.bool_,
    tf.string: np.bytes_,
}


def register_make_test_function(name: str | None = None) -> Callable[[Function], Function]:
    """Returns a decorator that registers a `make_<set>_tests(options)` function, under `name` or its own name."""
    if callable(name):
        raise TypeError("write @register_make_test_function(), with the parentheses")

    def register(function: Function) -> Function:
        registry.register(name or function.__name__, function)
        return function

    return register


def get_test_function(test_function_name: str) -> Callable[[Options], Any] | None:
    """Returns the `make_<set>_tests` function of that name, or None. A registered set overrides a built-in one."""
    test_set = registry.find(test_function_name)
    return test_set.make_tests if test_set else None


def make_zip_of_tests(
    options: Options,
    test_parameters: Sequence[Mapping[str, Sequence[Any]]],
    make_graph: Callable[..., Any],
    make_test_inputs: Callable[..., Any],
    extra_convert_options: ExtraConvertOptions | None = None,
    use_frozen_graph: bool = False,
    expected_tf_failures: int = 0,
) -> None:
    """Generates one op test case for each combination of parameter values in each grid.

    Args:
      options: The options that were passed to the `make_<set>_tests` function.
      test_parameters: Grids, each a dict from a parameter's name to its values.
      make_graph: `make_graph(parameters)` builds a v1 graph, and returns its (inputs, outputs).
      make_test_inputs: `make_test_inputs(parameters, session, inputs, outputs)` may assign variables, and returns
        (input values, output values).
      extra_convert_options: Further settings of the converter.
      use_frozen_graph: Whether `--save_graphdefs` stores variables as constants. A model always has their values.
      expected_tf_failures: The number of cases that TensorFlow is expected to reject.
    """
    functions = upstream.SetFunctions(make_graph, make_test_inputs, use_frozen_graph)
    extra = extra_convert_options or ExtraConvertOptions()
    in_process.collect(options, upstream.cases_of(options, test_parameters, functions, extra), expected_tf_failures)


def create_tensor_data(dtype: Any, shape: Any, min_value: float = -100, max_value: float = 100) -> Any:
    """Returns a uniformly random array of the given type and shape. For integers, both bounds are inclusive.

    The values come from NumPy's global generator, which is seeded again before each case.
    """
    kind = _as_dtype(dtype)
    sizes = () if shape is None else tf.TensorShape(shape).as_list()
    random: Any = np.random  # The module stands for its global RandomState.
    if kind == tf.string:
        return np.asarray(random.choice(list(string.ascii_uppercase), sizes)).astype(np.bytes_)
    if kind.is_bool:
        values = random.choice([True, False], sizes)
    elif kind.is_integer:
        values = draw_integers(random, sizes, int(min_value), int(max_value), np.int64)
    else:
        values = draw_reals(random, sizes, min_value, max_value)
        if kind.is_complex:
            values = values + 1j * draw_reals(random, sizes, min_value, max_value)
    return np.asarray(values).astype(kind.as_numpy_dtype)


def create_scalar_data(dtype: Any, min_value: float = -100, max_value: float = 100) -> np.ndarray:
    """Returns one random value as a zero-dimensional array. A string has one to five letters."""
    if _as_dtype(dtype) == tf.string:
        return np.array(b"".join(create_tensor_data(dtype, [np.random.randint(1, 6)])))
    return create_tensor_data(dtype, None, min_value, max_value)


def _as_dtype(dtype: Any) -> Any:
    try:
        kind = tf.as_dtype(dtype)
    except TypeError:
        kind = None
    # A ValueError marks the case as rejected by TensorFlow, and existing op test files rely on that.
    if kind not in (*MAP_TF_TO_NUMPY_TYPE, tf.bfloat16):
        raise ValueError(f"There is no test data of the type {dtype!r}.")
    return kind
