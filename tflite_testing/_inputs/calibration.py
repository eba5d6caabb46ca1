"""The representative dataset for post-training quantization.

Synthetic calibration samples come from a random stream of their own, so a model is never tested on them.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from tflite_testing._core.binding import Link, bind
from tflite_testing._core.errors import InputsRejected, RequestError
from tflite_testing._core.runner import Runner
from tflite_testing._core.tensors import Signature, Tensors
from tflite_testing._inputs.learning import learned_guesses
from tflite_testing._inputs.ranges import Guess, check_input_names
from tflite_testing._inputs.recorded import Recorded
from tflite_testing._inputs.samples import Samples, choose_accepted_shapes, guess_ranges
from tflite_testing._options.table import InputOptions
from tflite_testing._tflite.dataflow import Dataflow
from tflite_testing._tflite.flatbuffer import Flatbuffer

# Calibrated ranges converge once enough values have been seen. That takes many small samples, or a few images.
_MAX_SAMPLES, _MIN_SAMPLES = 200, 32
_ENOUGH_VALUES = 2_000_000


@dataclass(frozen=True)
class CalibrationData:
    """The representative dataset for all signatures of a model. `runner` is None if the source cannot be run."""

    signatures: dict[str, Signature]
    options: InputOptions
    runner: Runner | None = None

    def samples(self, float_model: Flatbuffer | None = None) -> Iterator[tuple[str, Tensors]]:
        """Yields each sample with its signature's key. Synthetic ones suit the `float_model`, as a test's do."""
        flow = Dataflow(float_model) if float_model else None
        for key, signature in self.signatures.items():
            link = _adapting_link(signature, float_model)
            signature = link.reference if link else signature
            learned = _learned(flow, signature, link) if flow else {}
            others = (self.signatures | {key: signature}).values()
            for sample in calibration_samples(signature, self.options, others, self._runner_of(key), learned):
                yield key, sample

    def model_samples(self, float_model: Flatbuffer) -> Iterator[tuple[str, Tensors]]:
        """Yields the same samples with the names, types and layouts that the `float_model` has."""
        links = {key: _adapting_link(signature, float_model) for key, signature in self.signatures.items()}
        for key, sample in self.samples(float_model):
            yield (link.model_key, link.stored_inputs(sample)) if (link := links[key]) else (key, sample)

    def require_valid_samples(self, float_model: Flatbuffer) -> None:
        """Runs the source on each calibration sample, and raises RequestError if it rejects one.

        This tells invalid samples apart from a bug in the calibrator.
        """
        for key, sample in self.samples(float_model):
            if runner := self._runner_of(key):
                try:
                    runner.run(key, sample)
                except InputsRejected as error:
                    raise RequestError(
                        f"{runner.title} rejects a calibration sample of {', '.join(sample)}: {error}\n"
                        "Describe the model's inputs with input_ranges and dim_sizes, or give calibration_data."
                    ) from None

    def keys_with_real_samples(self) -> set[str]:
        """Returns the keys of the signatures for which calibration_data has samples."""
        if not self.options.calibration_data:
            return set()
        if len(self.signatures) == 1:  # Data without any sample raises an error when it is read.
            return set(self.signatures)
        recorded = self._recorded()
        return {key for key in self.signatures if recorded.names(key)}

    def notes(self) -> Iterator[str]:
        """Yields notes on which files of calibration_data were ignored, and which images were changed."""
        if self.options.calibration_data:
            yield from self._recorded().file_notes()

    def _recorded(self) -> Recorded:
        return Recorded(self.options.calibration_data, self.signatures.values(), "inputs", "calibration_data")

    def _runner_of(self, key: str) -> Runner | None:
        """Returns the runner, or None if the signature has file ops, which must never get synthetic file names."""
        return self.runner if self.runner and not self.runner.traits(key).file_ops else None


def calibration_samples(
    signature: Signature,
    options: InputOptions,
    all_signatures: Iterable[Signature] = (),
    runner: Runner | None = None,
    learned: Mapping[str, Guess] | None = None,
) -> Iterator[Tensors]:
    """Returns the calibration samples of one signature: from calibration_data if it has any, or else synthetic.

    `all_signatures` are the signatures whose inputs the options may name. With a `runner`, the samples get the same
    shapes and ranges as a test's samples. `learned` are the values that the model shows to suit its inputs.
    """
    signatures = list(all_signatures) or [signature]
    if all_signatures:
        check_input_names(signatures, options)
    if options.calibration_data:
        recorded = Recorded(options.calibration_data, signatures, "inputs", "calibration_data")
        if recorded.names(signature.key):
            recorded.require(signature, (), "Record every input.")
            real_samples = Samples(signature, options, recorded=recorded)
            real_samples.settle_shapes()
            _guess_ranges(real_samples, runner)
            return (real_samples.get("recorded", index) for index in range(recorded.count(signature.key)))
    samples = Samples(signature, options)
    samples.learn(learned or {})
    if runner:
        choose_accepted_shapes(samples, runner)
    else:
        samples.settle_shapes()
    _guess_ranges(samples, runner)
    # The calibrator fails when linked inputs change size between samples, so it gets only the largest shapes.
    shapes = max(samples.shapes, key=_count_values)
    count = min(max(_ENOUGH_VALUES // max(_count_values(shapes), 1), _MIN_SAMPLES), _MAX_SAMPLES)
    return (samples.draw("random", index, shapes, "calibration") for index in range(count))


def _adapting_link(signature: Signature, float_model: Flatbuffer | None) -> Link | None:
    """Returns a signature's link to its conversion, if the converter may have changed its interface."""
    if float_model is None or all(spec.adaptation == "none" for spec in signature.inputs.values()):
        return None
    return bind({signature.key: signature}, float_model.signatures(), all_outputs=False).links[signature.key]


def _learned(flow: Dataflow, signature: Signature, link: Link | None) -> dict[str, Guess]:
    """Returns what a fresh conversion shows about a signature's inputs. That of a GraphDef has only one signature."""
    if link:
        return learned_guesses(flow, link.model_key, {name: spec.name for name, spec in link.inputs.items()})
    key = signature.key if signature.key in flow.model.entries else next(iter(flow.model.entries))
    own = flow.model.entries[key].inputs
    names = {name: alias for name, spec in signature.inputs.items() for alias in (*spec.aliases, name) if alias in own}
    return learned_guesses(flow, key, names)


def _guess_ranges(samples: Samples, runner: Runner | None) -> None:
    if runner:
        guess_ranges(samples, runner)
        runner.reset()


def _count_values(shapes: dict[str, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))
