"""The short way to write a set of op tests: a function of tensors, a parameter grid and input specs.

    @op_test(
        "abs",
        grid(shape=[[], [2, 3]], dtype=[tf.float32, tf.int32]),
        inputs=lambda p: [Input(p.shape, p.dtype)],
        kernels="ABS",
    )
    def absolute(p, x):
        return tf.abs(x)

docs/op_tests.md describes every option.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from tflite_testing._optests.archive.cases import KnownFailure
from tflite_testing._optests.define import registry
from tflite_testing._optests.define.declaration import (
    FOLDED,
    Builtin,
    Declaration,
    Grid,
    Input,
    Parameters,
    Tolerance,
    grid,
    pairwise,
)

__all__ = ["FOLDED", "Builtin", "Input", "KnownFailure", "Parameters", "Tolerance", "grid", "op_test", "pairwise"]

Function = TypeVar("Function", bound=Callable[..., Any])


def op_test(name: str, *grids: Grid, inputs: Any, kernels: Any, **options: Any) -> Callable[[Function], Function]:
    """Registers `function(p, *tensors)` as the test set `name`, with a case for each point `p` of the grids.

    Every keyword argument takes either a value, or a function of `p` that returns the value.

    Args:
      name: The name of the set, which is used in the names of its archives and tests.
      *grids: Parameter grids from `grid` or `pairwise`. A parameter named `quantize` selects a quantization.
      inputs: One `Input` for each tensor argument of the function.
      kernels: The ops that the converted model must contain, or FOLDED if it must contain no ops.
      **options: absent, elementwise, tolerance, random, calls, custom_ops, flex_only, converter, saved_model, builtin.
    """

    def register(function: Function) -> Function:
        declaration = Declaration(name, function, grids or (grid(),), inputs, kernels, **options)
        registry.register(f"make_{name}_tests", functools.partial(_make_tests, declaration), is_declared=True)
        return function

    return register


def _make_tests(declaration: Declaration, options: Any) -> None:
    from tflite_testing._optests.define.declared_cases import cases_of
    from tflite_testing._optests.generate.in_process import collect

    collect(options, cases_of(declaration, options))
