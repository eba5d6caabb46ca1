"""The terms that a device judges: whether it runs every op, and the arena that TFLite Micro needs."""

from tflite_testing._base.errors import Crash, DeviceUnavailable, ModelError
from tflite_testing._base.options import DeviceOptions
from tflite_testing._base.prose import counted
from tflite_testing._devices.micro.device import Micro
from tflite_testing._devices.table import find_devices
from tflite_testing._inspect.analysis.device_trial import describe_failure, ready, try_on
from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.contract.listing import TermVerdict
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._process.pool import Workers


def devices(model: InspectedModel, _: tuple[str, ...], workers: Workers, options: DeviceOptions) -> TermVerdict:
    trials = [try_on(device, model, workers) for device in find_devices(options, defaults=())]
    failing = [trial.device.name for trial in trials if not trial.runs_all]
    names = ", ".join(failing or (trial.device.name for trial in trials))
    details = (line for trial in trials for line in (trial.headline, *(f"  {one}" for one in trial.details)))
    if not model.all_ops():
        return TermVerdict(False, f"the model has no op to run on {names}")
    return TermVerdict(not failing, f"{'not ' * bool(failing)}every op runs on {names}", tuple(details))


def max_arena_bytes(model: InspectedModel, limit: int, workers: Workers, options: DeviceOptions) -> TermVerdict:
    micro = ready(Micro(options), model, workers)
    try:
        arena = workers.worker(micro.name).call(_arena_bytes, micro, model, timeout=micro.patience)
    except (ModelError, Crash) as error:
        hint = 'devices = ["micro"] names every op that it lacks.'
        return TermVerdict(
            False, "the model has no arena, since it does not load", (describe_failure(micro, error, "loaded"), hint)
        )
    if arena is None:
        raise DeviceUnavailable(f"{micro.title} loaded the model, but did not report its arena.")
    is_dynamic = any(None in (spec.shape or ()) for one in model.signatures().values() for spec in one.inputs.values())
    needs = f"TFLite Micro needs an arena of {counted(arena, 'byte')}{', with dynamic dimensions as 1' * is_dynamic}"
    return TermVerdict(arena <= limit, f"{needs}, and the limit is {limit:,}")


def _arena_bytes(micro: Micro, model: Flatbuffer) -> int | None:
    return micro.load(model).facts().arena_bytes
