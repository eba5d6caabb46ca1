"""The terms that a device judges: whether it runs every op, and the arena that TFLite Micro needs."""

from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.prose import counted
from tflite_testing._devices.micro.device import Micro
from tflite_testing._devices.table import find_devices
from tflite_testing._inspect.analysis.device_trial import describe_failure, ready, try_on
from tflite_testing._inspect.analysis.made_up_calls import call_somehow
from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.contract.listing import TermVerdict
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.pool import Workers


def devices(model: InspectedModel, _: tuple[str, ...], workers: Workers, options: DeviceOptions) -> TermVerdict:
    trials = [try_on(device, model, workers) for device in find_devices(options, defaults=())]
    failing = [trial.device.name for trial in trials if not trial.runs_all]
    names = ", ".join(failing or (trial.device.name for trial in trials))
    details = (line for trial in trials for line in (trial.headline, *(f"  {one}" for one in trial.details)))
    if not model.all_ops():
        return TermVerdict(False, f"the model has no op to run on {names}")
    if failing and all(trial.runs_all or trial.is_inconclusive for trial in trials):
        return TermVerdict(
            False, f"no call succeeded on {names}, so it is unknown whether the model runs", tuple(details)
        )
    return TermVerdict(not failing, f"{'not ' * bool(failing)}every op runs on {names}", tuple(details))


def max_arena_bytes(model: InspectedModel, limit: int, workers: Workers, options: DeviceOptions) -> TermVerdict:
    micro = ready(Micro(options), model, workers)
    arena = workers.worker(micro.name).call(_arena_bytes, micro, model, timeout=micro.patience)
    if isinstance(arena, TermVerdict):
        return arena
    is_dynamic = any(None in (spec.shape or ()) for one in model.signatures().values() for spec in one.inputs.values())
    needs = f"TFLite Micro needs an arena of {counted(arena, 'byte')}{', with dynamic dimensions as 1' * is_dynamic}"
    return TermVerdict(arena <= limit, f"{needs}, and the limit is {limit:,}")


def _arena_bytes(micro: Micro, model: Flatbuffer) -> int | TermVerdict:
    """Returns the least arena in which the model runs, or the failure if it runs in none."""
    verb, past = "load", "loaded"
    try:
        loaded = micro.load(model)
        verb, past = "run", "ran"
        call_somehow(loaded, min(model.entries, key=lambda key: model.entries[key].subgraph))
    except (ModelError, Crash) as error:
        details = describe_failure(micro, error, past), 'devices = ["micro"] names every op that it lacks.'
        return TermVerdict(False, f"the model's arena cannot be measured, since it does not {verb}", details)
    arena = loaded.facts().arena_bytes
    assert arena is not None
    return arena
