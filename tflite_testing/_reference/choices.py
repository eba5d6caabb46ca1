"""The decisions that fix a test's samples, and the step that explores the model for more."""

import itertools
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tflite_testing._core.calls import Call
from tflite_testing._core.errors import Crash
from tflite_testing._core.runner import SpecialValues
from tflite_testing._core.tensors import Signature, Tensors
from tflite_testing._inputs.ranges import Guess
from tflite_testing._inputs.schedule import Schedule
from tflite_testing._inputs.shapes import Shapes
from tflite_testing._reference import interface
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._reference.search.explorer import Exploration, explore
from tflite_testing._reference.search.sequences import Phase, inputs_by_call
from tflite_testing._reference.search.tables import Suspects
from tflite_testing._reference.store import StoreReader
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.worker import Worker

_ATTEMPTS = 4  # The search starts again after a crash, without the draw that caused it.
_EXTRA_SECONDS = 60  # Added to --run_timeout for a whole search, which takes seconds unless the model hangs.


@dataclass
class SampleChoices:
    """Everything that was decided about a test's samples. Each dict is by signature.

    `learned` is what the model's graph shows about its inputs, and `guesses` are the other inferred ranges. `searched`
    has the rounds in each phase of each sample that the search found, whose inputs are in the store. `long_rounds` and
    `notable` are as in `Schedule`. `suspects` and `lost` are needed only until the search has run.
    """

    signatures: dict[str, Signature]
    notes: list[str] = field(default_factory=list)
    shapes: dict[str, list[Shapes]] = field(default_factory=dict)
    learned: dict[str, dict[str, Guess]] = field(default_factory=dict)
    guesses: dict[str, dict[str, Guess]] = field(default_factory=dict)
    searched: dict[str, list[list[int]]] = field(default_factory=dict)
    long_rounds: int = 0
    notable: list[Call] = field(default_factory=list)
    suspects: Suspects = field(default_factory=dict)
    lost: dict[str, SpecialValues] = field(default_factory=dict)

    def apply_to(self, schedule: Schedule) -> None:
        """Gives a new schedule these shapes, ranges and rounds, but not yet the searched samples."""
        for key, samples in schedule.samples.items():
            samples.shapes = self.shapes[key]
            samples.learn(self.learned.get(key, {}))
            samples.apply_guesses(self.guesses.get(key, {}))
        schedule.long_rounds, schedule.notable = self.long_rounds, frozenset(self.notable)

    def searched_inputs(self, key: str, store: StoreReader) -> list[list[Tensors]]:
        """Returns the inputs of each call of each searched sample of a signature."""
        return [
            inputs_by_call(
                [Phase(store.get(searched_key(key, index, at)) or {}, count) for at, count in enumerate(rounds)]
            )
            for index, rounds in enumerate(self.searched.get(key, []))
        ]

    def to_json(self) -> dict[str, Any]:
        signatures, notable = interface.signatures_to_json(self.signatures), list(map(vars, self.notable))
        return vars(self) | {"signatures": signatures, "notable": notable, "suspects": {}, "lost": {}}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "SampleChoices":
        choices = cls(**fields)
        choices.signatures = interface.signatures_from_json(fields["signatures"])
        choices.notable = [Call(**call) for call in fields["notable"]]
        for key, listed in fields["shapes"].items():
            choices.shapes[key] = [{name: tuple(shape) for name, shape in shapes.items()} for shapes in listed]
        for guesses in (*choices.learned.values(), *choices.guesses.values()):
            guesses |= {name: Guess(*guess) for name, guess in guesses.items()}
        return choices


def searched_key(key: str, sample: int, phase: int) -> str:
    """Returns the key in a store of the inputs of one phase of a searched sample of the signature `key`."""
    return f"inputs of {key}/{sample}/{phase}"


def explore_model(model: Flatbuffer, request: ReferenceRequest, choices: SampleChoices) -> Exploration | None:
    """Measures the samples' coverage and searches for more, and puts any narrowed ranges into `choices`.

    The model runs in a worker of its own, since it may crash or corrupt memory. Returns None for a replay, and for a
    model that does not take the reference's inputs.
    """
    if not choices.shapes:
        return None
    crashed: set[int] = set()
    with Worker() as worker, tempfile.TemporaryDirectory(prefix="tflite_testing_") as scratch:
        progress, timeout = Path(scratch, "draws"), request.device.run_timeout + _EXTRA_SECONDS
        for _ in range(_ATTEMPTS):
            progress.write_bytes(b"")
            try:
                exploration = worker.call(_explore, model, request, choices, crashed, progress, timeout=timeout)
            except Crash as crash:
                if crash.timed_out or not (draws := progress.stat().st_size):
                    break
                crashed.add(draws)
            else:
                choices.guesses |= exploration.guesses
                choices.notable = exploration.notable
                return exploration
    return Exploration(unmeasured="run")


def _explore(
    model: Flatbuffer, request: ReferenceRequest, choices: SampleChoices, crashed: set[int], progress: Path
) -> Exploration:
    """Runs the search in its worker. Each draw adds a byte to `progress`, whose size tells which one has crashed."""
    binding = interface.bind_request(request, choices.signatures, model.signatures())
    schedule = interface.schedule_for(binding, request.inputs, request.run)
    choices.apply_to(schedule)
    numbers = itertools.count(1)
    with progress.open("wb", buffering=0) as file:

        def is_safe() -> bool:
            file.write(b".")
            return next(numbers) not in crashed

        return explore(model, binding.links, schedule, request, choices.suspects, choices.lost, is_safe)
