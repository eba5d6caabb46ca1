"""Checks that a TFLite (LiteRT) model computes the same outputs as the model it was converted from.

`diff` runs a model test, `analyze` describes a TFLite file, and `flex.delegate` runs Flex ops. Names that start with an
underscore are private, and may change in any release.
"""

import importlib
from collections.abc import Callable
from typing import Any

__version__ = "0.1.0"


def dataset_metric(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a `metric` that scores all samples at once, such as mAP.

    It is called as `function(labels, outputs)`, with a list of every sample's label and a list of every sample's dict
    of outputs. It returns one number, which is higher for a better model.
    """
    function.scores_whole_dataset = True  # type: ignore[attr-defined]
    return function


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `--help` does not wait for NumPy.
    if name == "analyze":
        return importlib.import_module("tflite_testing._inspect.json_format").analyze
    if name == "diff":
        return importlib.import_module("tflite_testing._cli.python_diff").diff
    if name == "flex":
        return importlib.import_module("tflite_testing.flex")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
