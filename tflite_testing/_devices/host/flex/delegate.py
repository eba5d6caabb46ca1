"""The object that interpreters are given. It makes callbacks for each, and reports on them all."""

import inspect
import weakref
from collections.abc import Iterable

import tensorflow as tf

from tflite_testing._core.errors import ModelError
from tflite_testing._devices.host.abi_guard import require_known_abi
from tflite_testing._devices.host.flex.callbacks import Activity, Callbacks
from tflite_testing._devices.host.flex.caller import Caller
from tflite_testing._frameworks.tensorflow.private.flex_allow_list import outside_allow_list


class FlexDelegate:
    """Takes every Flex node that is left in the plan, and the custom ops that `custom_ops` names."""

    def __init__(self, custom_ops: Iterable[str] = ()) -> None:
        self._custom_ops = frozenset(custom_ops)
        self.activity = Activity()

    def _get_native_delegate_pointer(self) -> int:
        """Each interpreter's constructor calls this once."""
        caller = Caller(inspect.currentframe())
        require_known_abi(caller.interpreter_class)
        callbacks = Callbacks(caller, self._custom_ops, self.activity)
        weakref.finalize(caller.interpreter, callbacks.close).atexit = False
        return callbacks.address

    def take_failure(self) -> ModelError | None:
        """The last failure, whose message the interpreter's own error may cut short."""
        failure, self.activity.failure = self.activity.failure, None
        return failure

    def notes(self) -> list[str]:
        host = f"the host's TensorFlow {tf.__version__}"
        notes = []
        if self.activity.ran - self._custom_ops:
            notes.append(f"Flex ops ran on {host}, and not on a device's Flex library.")
        if custom_ops := sorted(self.activity.ran & self._custom_ops):
            notes.append(
                f"{', '.join(custom_ops)} ran on {host}: this checks the conversion, and not a device's kernel."
            )
        # A branch that never ran here may run on a device.
        flex_ops = sorted(self.activity.taken - self._custom_ops)
        outside = outside_allow_list(flex_ops)
        if outside is None:
            notes.append("The converter's allow-list of Flex ops cannot be read here, so it was not checked.")
        elif outside:
            notes.append(
                "Outside the converter's allow-list, and so missing from a device's standard Flex library: "
                f"{', '.join(outside)}."
            )
        return notes
