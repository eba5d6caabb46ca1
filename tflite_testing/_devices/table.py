"""The devices, by the names that users give."""

from collections.abc import Sequence

from tflite_testing._base.errors import RequestError, nearest
from tflite_testing._base.files import caller_path
from tflite_testing._base.modes import BUILTIN, XNNPACK
from tflite_testing._base.options import DeviceOptions
from tflite_testing._base.results import Cause
from tflite_testing._devices.host.devices import BuiltinKernels, DelegateLibrary, Xnnpack
from tflite_testing._devices.protocol import Device

DEVICES: dict[str, type[Device]] = {device.name: device for device in (BuiltinKernels, Xnnpack)}
_DEFAULTS = (BUILTIN, XNNPACK)
# Flex ops always run, so `flex` asks for nothing more than the builtin kernels.
_ALIASES = {"default": BUILTIN, "": BUILTIN, "flex": BUILTIN}


def find_devices(options: DeviceOptions, defaults: Sequence[str] = _DEFAULTS) -> list[Device]:
    """The one that `options.delegate` names, or else the defaults."""
    word = (options.delegate or "").strip()
    names = defaults if options.delegate is None else [_ALIASES.get(word.lower(), word.lower())]
    if all(name in DEVICES for name in names):
        if options.delegate_options:
            raise RequestError("--delegate_options are for an external delegate. Give its library as --delegate.")
        return [DEVICES[name](options) for name in names]
    if caller_path(word).is_file():
        return [DelegateLibrary(caller_path(word).absolute(), options)]
    raise RequestError(
        f"--delegate: {word!r} is not {', '.join(DEVICES)} or the path of a delegate library. {nearest(word, DEVICES)}"
    )


def title_of(name: str) -> str:
    """Of the device that a result names."""
    return DEVICES[name].title if name in DEVICES else f"Delegate {name}"


def side_of(device: Device) -> Cause:
    """What a fault of this device is put down to."""
    causes: dict[str, Cause] = {BUILTIN: "builtin kernels", XNNPACK: "xnnpack"}
    return causes.get(device.name, "delegate")
