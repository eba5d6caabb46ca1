"""Every sentence of a result. Each public function here writes the fact of the same name, from its figures.

A fact among the figures reaches the function as text. No code outside `_report` reads what these functions return.
"""

import inspect
from collections.abc import Callable
from typing import Any

from tflite_testing._core.findings import Fact, Statement
from tflite_testing._report.wording import audit, diagnosis, gates, outputs, runs

WRITERS: dict[str, Callable[..., str]] = {
    name: function
    for module in (audit, diagnosis, gates, outputs, runs)
    for name, function in vars(module).items()
    if inspect.isfunction(function) and function.__module__ == module.__name__ and not name.startswith("_")
}


def describe(statement: Statement) -> str:
    if not isinstance(statement, Fact):
        return statement
    return WRITERS[statement.name](**{name: _written(value) for name, value in statement.figures.items()})


def _written(figure: Any) -> Any:
    if isinstance(figure, tuple):
        return tuple(map(_written, figure))
    return describe(figure) if isinstance(figure, Fact) else figure
