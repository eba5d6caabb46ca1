"""Finds the interpreter that asks for a delegate. LiteRT tells a delegate nothing of it, so we look up the stack."""

import functools
import weakref
from pathlib import Path
from types import FrameType
from typing import Any

from tflite_testing._tflite.flatbuffer import Flatbuffer


class Caller:
    """The interpreter under construction, held weakly, and its model."""

    def __init__(self, frame: FrameType | None) -> None:
        while frame and not (frame.f_code.co_name == "__init__" and "experimental_delegates" in frame.f_locals):
            frame = frame.f_back
        if frame is None or "Interpreter" not in frame.f_globals:
            raise RuntimeError("Give the Flex delegate to Interpreter(experimental_delegates=[...]).")
        arguments = frame.f_locals
        self.interpreter_class: type = frame.f_globals["Interpreter"]
        self._interpreter = weakref.ref(arguments["self"])
        self._model = arguments["model_content"] or Path(arguments["model_path"]).absolute()

    @property
    def interpreter(self) -> Any:
        interpreter = self._interpreter()
        if interpreter is None:
            raise RuntimeError("the interpreter has been deleted")
        return interpreter

    @functools.cached_property
    def flatbuffer(self) -> Flatbuffer:
        return Flatbuffer.read(self._model)
