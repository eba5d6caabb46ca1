"""Looks up devices by the names that users give in --delegate and --device."""

from collections.abc import Sequence

from tflite_testing._core.errors import RequestError, nearest
from tflite_testing._core.files import caller_path
from tflite_testing._core.results import Cause, RunResult
from tflite_testing._devices.gpu import Gpu, GpuInFloat16
from tflite_testing._devices.host.devices import BuiltinKernels, DelegateLibrary, Xnnpack
from tflite_testing._devices.machines import Arm64, Machine
from tflite_testing._devices.micro import Micro
from tflite_testing._devices.protocol import Device
from tflite_testing._options.conversion import BUILTIN, XNNPACK
from tflite_testing._options.parsing import parse_choice
from tflite_testing._options.table import DeviceOptions

DEVICES: dict[str, type[Device]] = {
    device.name: device for device in (BuiltinKernels, Xnnpack, Gpu, GpuInFloat16, Arm64, Micro)
}
_DEFAULTS = (BUILTIN, XNNPACK)
# Flex ops are always enabled, so `flex` means the same as the builtin kernels.
_ALIASES = {"default": BUILTIN, "": BUILTIN, "flex": BUILTIN}


def find_devices(options: DeviceOptions, defaults: Sequence[str] = _DEFAULTS) -> list[Device]:
    """Returns the devices that the options select, or the `defaults` if they select none."""
    targets = options.targets
    others = [DEVICES[name](options) for name in dict.fromkeys(map(_parse_device_name, targets.devices))]
    others += [Machine(options)] if targets.device_command else []
    others += [Machine(options, description) for description in targets.device_file]
    return [*_host_devices(options, () if others else defaults), *others]


def _parse_device_name(word: str) -> str:
    """Returns the canonical name for a value of --device, or raises RequestError if there is no such device."""
    name = word.strip().lower().replace("-", "_")
    if name in DEVICES and DEVICES[name].on_host:
        raise RequestError(f"{name} is a delegate, not a device. Give it as --delegate={name}.")
    return parse_choice(
        name, [known for known in DEVICES if not DEVICES[known].on_host], "--device: there is no device"
    )


def _host_devices(options: DeviceOptions, defaults: Sequence[str]) -> list[Device]:
    """Returns the devices that --delegate selects, or the `defaults` if the flag is not given."""
    word = (options.delegate or "").strip()
    given = (name.strip().lower() for name in word.split(","))
    names = defaults if options.delegate is None else list(dict.fromkeys(_ALIASES.get(name, name) for name in given))
    delegates = [name for name in DEVICES if DEVICES[name].on_host]
    if all(name in delegates for name in names):
        if options.delegate_options:
            raise RequestError("--delegate_options are for an external delegate. Give its library as --delegate.")
        return [DEVICES[name](options) for name in names]
    if caller_path(word).is_file():
        return [DelegateLibrary(caller_path(word).absolute(), options)]
    hint = f"It is a device: give --device={names[0]}." if names[0] in DEVICES else nearest(word, delegates)
    raise RequestError(f"--delegate: {word!r} is not {', '.join(delegates)} or the path of a delegate library. {hint}")


def flag_for(name: str) -> str | None:
    """Returns the flag that selects the named device: "device" or "delegate".

    The result is None for the user's own machine, which --device_command already selects.
    """
    if name == Machine.name:
        return None
    return "device" if name in DEVICES and not DEVICES[name].on_host else "delegate"


def title_of(run: RunResult) -> str:
    """Returns the title of the device that a run used, for the start of a sentence."""
    if run.device:
        return run.device.title
    return DEVICES[run.delegate].title if run.delegate in DEVICES else f"Delegate {run.delegate}"


def cause_for_device(device: Device) -> Cause:
    """Returns the cause that a diagnosis reports for a bug in this device."""
    causes: dict[str, Cause] = {BUILTIN: "builtin kernels", XNNPACK: "xnnpack"}
    return causes.get(device.name, "delegate") if device.on_host else "device"


def on_host_for(device: Device) -> Device:
    """Returns the device itself if it is on the host, or else XNNPACK, for checks that concern only the file."""
    return device if device.on_host else Xnnpack(device.options)
