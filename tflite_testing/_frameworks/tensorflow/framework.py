"""TensorFlow's row of the table of frameworks. TensorFlow is imported only in a worker, to load a model."""

from collections.abc import Iterator
from pathlib import Path

from tflite_testing._core import user_code
from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.protocol import Framework, Source
from tflite_testing._frameworks.tensorflow import converter_errors, keras_2
from tflite_testing._frameworks.tensorflow.formats import Format, identify
from tflite_testing._frameworks.tensorflow.importing import has_tensorflow, import_tensorflow
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import SourceOptions
from tflite_testing._workers.add_ons import KERAS_2, import_add_on


class TensorFlow(Framework):
    """Loads GraphDefs, SavedModels and Keras files."""

    has_quantizer = True

    def recognizes(self, model: Path | bytes) -> bool:
        return True

    def check(self, options: SourceOptions) -> None:
        kind, path = identify(options.model)
        if has_tensorflow():  # Without it, `load` tells the user what to install.
            keras_2.is_for_tf_keras(kind, path)  # This downloads tf-keras if the file needs it.

    def load(self, options: SourceOptions, conversion: ConversionOptions | None = None) -> Source:
        import_tensorflow()  # First, for a clear error: without TensorFlow, the modules below may lack protobuf too.
        from tflite_testing._frameworks.tensorflow.graph_def import load_graph_def
        from tflite_testing._frameworks.tensorflow.private.forward_compat import forward_compatibility
        from tflite_testing._frameworks.tensorflow.saved_model import SavedModelSource

        kind, path = identify(options.model)
        if keras_2.is_for_tf_keras(kind, path):
            import_add_on(KERAS_2)  # The user's custom layers may import it.
        user_code.import_py_srcs(options.py_srcs)  # After TensorFlow, or they might import it with other settings.
        if kind is Format.GRAPH_DEF:
            return load_graph_def(path, options)
        if kind is Format.SAVED_MODEL:
            return SavedModelSource(path, options)
        from tflite_testing._frameworks.tensorflow.keras_file import KerasSource

        with forward_compatibility(conversion is not None and conversion.mode.forward_compatible):
            return KerasSource(path, kind, options)

    def needs_reload_for(self, options: SourceOptions, conversion: ConversionOptions) -> bool:
        # Only a Keras file is traced on loading. A forward-compatible trace must not also serve as the reference.
        return conversion.mode.forward_compatible and identify(options.model)[0] in (Format.KERAS, Format.HDF5)

    def register_ops(self, definitions: tuple[str, ...]) -> None:
        from tflite_testing._frameworks.tensorflow.private.converter import register_op_defs

        try:
            register_op_defs(list(definitions))
        except ValueError as error:
            raise RequestError(
                f"--custom_opdefs: {error} Write each as a text OpDef, such as "
                "name: 'Sin2' input_arg: { name: 'x' type: DT_FLOAT } output_arg: { name: 'y' type: DT_FLOAT }"
            ) from None

    def conversion_notes(self, options: SourceOptions, conversion: ConversionOptions) -> Iterator[str]:
        if conversion.mode.forward_compatible and not self.needs_reload_for(options, conversion):
            yield "forward-compat had nothing to trace: a GraphDef or SavedModel is traced already."

    def summarize(self, log: str) -> str:
        return converter_errors.summarize(log)
