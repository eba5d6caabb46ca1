import dataclasses

import numpy as np
import pytest
from on_host import start

from tflite_testing._core.binding import bind
from tflite_testing._diagnose.case import FailingCase
from tflite_testing._diagnose.context import Originals
from tflite_testing._diagnose.diagnose import diagnose
from tflite_testing._frameworks.table import OpenSource, load_source
from tflite_testing._options.table import SourceOptions
from tflite_testing._run.session import Session
from tflite_testing._tflite.flatbuffer import Flatbuffer

KEY = "serving_default"


class Workbench:
    """Writes small models, and diagnoses one sample of them."""

    def __init__(self, tf, folder, session):
        self.tf, self.folder, self.session = tf, folder, session

    def path(self, suffix):
        return self.folder / f"{len(list(self.folder.iterdir()))}{suffix}"

    def graph(self, function, shape, dtype="float32"):
        """A GraphDef from x to y."""
        tf, path = self.tf, self.path(".pb")
        with tf.Graph().as_default() as graph:
            tf.identity(function(tf.compat.v1.placeholder(dtype, shape, "x")), name="y")
        path.write_bytes(graph.as_graph_def().SerializeToString())
        return path

    def saved_model(self, function, shape, dtype="float32", **tracked):
        tf, path = self.tf, self.path("")
        module = tf.Module()
        module.tracked = tracked
        signature = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape, dtype, "x"))
        tf.saved_model.save(module, str(path), signatures=signature)
        return path

    def convert(self, source, *flags):
        from tflite_testing._cli.main import main

        path = self.path(".tflite")
        assert (
            main(
                ["convert", f"--tensorflow_model={source}", f"--output_file={path}", "--synthetic_calibration", *flags]
            )
            == 0
        )
        return path

    def write(self, content):
        path = self.path(".tflite")
        path.write_bytes(content)
        return path

    def case(self, source, model, inputs=None, delegate="none", **fields):
        random = np.random.default_rng(0)
        inputs = inputs or {
            name: random.uniform(-1, 1, [size or 1 for size in spec.shape]).astype(spec.dtype)
            for name, spec in Flatbuffer.read(model).signatures()[KEY].inputs.items()
        }
        reference, loaded = load_source(SourceOptions(source)), start(model, delegate)
        expected, link = reference.run(KEY, inputs), bind(reference.signatures(), loaded.signatures).links[KEY]
        actual = loaded.invoke(KEY, inputs)
        case = FailingCase(loaded.model, loaded.device, link, inputs, expected, actual, tuple(expected))
        return dataclasses.replace(case, **fields)

    def diagnose(self, source, *arguments, **fields):
        return self.diagnose_case(self.case(source, *arguments, **fields), source)

    def diagnose_case(self, case, source):
        return diagnose(case, self.session, Originals(source and OpenSource(SourceOptions(source)))).diagnosis


@pytest.fixture(scope="module")
def bench(tf, tmp_path_factory):
    with Session() as session:
        yield Workbench(tf, tmp_path_factory.mktemp("diagnosis"), session)
