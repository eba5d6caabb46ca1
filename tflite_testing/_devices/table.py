"""The devices, by the names that users give."""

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
# Flex ops always run, so `flex` asks for nothing more than the builtin kernels.
_ALIASES = {"default": BUILTIN, "": BUILTIN, "flex": BUILTIN}


def find_devices(options: DeviceOptions, defaults: Sequence[str] = _DEFAULTS) -> list[Device]:
    """Those that `options` names, or else the defaults."""
    targets = options.targets
    others = [DEVICES[name](options) for name in dict.fromkeys(map(device_name, targets.devices))]
    others += [Machine(options)] if targets.device_command else []
    others += [Machine(options, description) for description in targets.device_file]
    return [*_on_host(options, () if others else defaults), *others]


def device_name(word: str) -> str:
    """Of one that --device takes."""
    name = word.strip().lower().replace("-", "_")
    if name in DEVICES and DEVICES[name].on_host:
        raise RequestError(f"{name} is a delegate, not a device. Give it as --delegate={name}.")
    return parse_choice(name, [one for one in DEVICES if not DEVICES[one].on_host], "--device: there is no device")


def _on_host(options: DeviceOptions, defaults: Sequence[str]) -> list[Device]:
    word = (options.delegate or "").strip()
    given = (one.strip().lower() for one in word.split(","))
    names = defaults if options.delegate is None else list(dict.fromkeys(_ALIASES.get(one, one) for one in given))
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
    """The one that takes this name. None for the machine, which --device_command has named already."""
    if name == Machine.name:
        return None
    return "device" if name in DEVICES and not DEVICES[name].on_host else "delegate"


def title_of(run: RunResult) -> str:
    if run.device:
        return run.device.title
    return DEVICES[run.delegate].title if run.delegate in DEVICES else f"Delegate {run.delegate}"


def side_of(device: Device) -> Cause:
    """What a fault of this device is put down to."""
    causes: dict[str, Cause] = {BUILTIN: "builtin kernels", XNNPACK: "xnnpack"}
    return causes.get(device.name, "delegate") if device.on_host else "device"


def on_host_for(device: Device) -> Device:
    """Where to run what shows something of the file, and nothing of the device."""
    return device if device.on_host else Xnnpack(device.options)
