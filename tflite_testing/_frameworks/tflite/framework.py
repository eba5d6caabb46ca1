"""Accepts a float .tflite file from any converter as a source. Converting such a source only quantizes it."""

from collections.abc import Iterator
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.protocol import Framework, Source
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import SourceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded


class FloatTflite(Framework):
    """Loads .tflite files. It rejects one that is already quantized, even to float16."""

    def recognizes(self, model: Path | bytes) -> bool:
        if isinstance(model, bytes):
            return model[4:8] == b"TFL3"
        if model.is_dir():
            return False
        with model.open("rb") as file:
            return self.recognizes(file.read(8))

    def check(self, options: SourceOptions) -> None:
        if is_rounded(_read(options)):
            raise RequestError(
                f"The source, {options.name}, is a TFLite model that is quantized already. Give the float model that "
                "it was made from. To test this file, give it as --tflite_model (tflite_model_file in a BUILD file)."
            )

    def load(self, options: SourceOptions, conversion: ConversionOptions | None = None) -> Source:
        from tflite_testing._frameworks.tflite.source import TfliteSource  # Only a worker needs the runtime.

        return TfliteSource(_read(options), options)

    def conversion_notes(self, options: SourceOptions, conversion: ConversionOptions) -> Iterator[str]:
        yield from super().conversion_notes(options, conversion)
        if not conversion.with_mode_applied().quantizes:
            yield "Nothing was converted: the source is a TFLite model, and no quantization was asked for."
        if options.signatures or options.output_layer or options.input_layer_shape:
            yield (
                "signatures, output_layer and input_layer_shape choose only what is tested: "
                "a TFLite source keeps its whole interface."
            )


def _read(options: SourceOptions) -> Flatbuffer:
    assert options.model is not None
    return Flatbuffer.read(options.model)
