"""The sentences of a result. Each public function in these modules writes the `Fact` of the same name.

A writer takes the fact's figures as keyword arguments. A figure that is itself a fact arrives as finished text.
Other packages may show the text, but never decide anything by it.
"""

import inspect
from collections.abc import Callable
from typing import Any

from tflite_testing._core.findings import Fact, Statement
from tflite_testing._report.wording import audit, diagnosis, gates, language_models, outputs, runs

WRITERS: dict[str, Callable[..., str]] = {
    name: function
    for module in (audit, diagnosis, gates, language_models, outputs, runs)
    for name, function in vars(module).items()
    if inspect.isfunction(function) and function.__module__ == module.__name__ and not name.startswith("_")
}


def describe(statement: Statement) -> str:
    """Returns the text of a fact. A statement that is already a string is returned unchanged."""
    if not isinstance(statement, Fact):
        return statement
    return WRITERS[statement.name](**{name: _with_facts_as_text(value) for name, value in statement.figures.items()})


def _with_facts_as_text(figure: Any) -> Any:
    if isinstance(figure, tuple):
        return tuple(map(_with_facts_as_text, figure))
    return describe(figure) if isinstance(figure, Fact) else figure
