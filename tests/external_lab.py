"""Fixtures for sources that run in another Python: `torch_lab` and `onnx_lab`, on the pinned runtimes.

Importing such a framework takes seconds. So these share one session between tests, as `tflite_testing.diff` does.
"""

import itertools
import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from report_schema import validate

import tflite_testing
from tflite_testing._cli.python_diff import _shared_session
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._workers.runtimes.install import runtime_python
from tflite_testing._workers.worker import Worker

TORCH_PRELUDE = """
import os
os.environ["LITERT_TORCH_SHOW_PROGRESS"] = "n"
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)

class Call(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)

def save(module, *args, path="model.pt2", dynamic_shapes=None, **kwargs):
    torch.export.save(torch.export.export(module.eval(), args, kwargs, dynamic_shapes=dynamic_shapes), path)

def convert(module, *args, path="model.tflite", **kwargs):
    import litert_torch
    litert_torch.convert(module.eval(), args, kwargs).export(os.path.abspath(path))  # It keeps its first folder.
"""

ONNX_PRELUDE = """
import contextlib, io, os, shutil
import numpy as np, onnx, onnx.parser

def random(**shapes):
    generator = np.random.default_rng(0)
    scales = {name: np.prod(shape[1:]) ** -0.5 for name, shape in shapes.items()}
    return {name: (generator.normal(size=shape) * scales[name]).astype("f") for name, shape in shapes.items()}

def parse(graph, weights={}, opset=17):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> main {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    return model

def save(graph, weights={}, path="model.onnx", opset=17):
    onnx.save(parse(graph, weights, opset), path)

def convert(path="model.onnx", **options):
    import onnx2tf  # It writes model_float32.tflite and the like, and rewrites the file that it is given.
    os.makedirs("copy", exist_ok=True)
    onnx2tf.convert(shutil.copy(path, "copy"), output_folder_path=".", not_use_onnxsim=True, **options)
"""


@dataclass
class Tested:
    out: str
    report: dict

    @property
    def diagnosis(self):
        return self.report["runs"][0]["diagnosis"]


class ExternalLab:
    """Writes models with a framework's own Python, and tests them."""

    def __init__(self, worker, folder, prelude=""):
        self._worker, self.folder, self._prelude = worker, folder, prelude
        self._numbers = itertools.count()

    def run(self, code):
        """Runs code in the framework's Python, in `folder`. Its file is user_code.py."""
        script = self.folder / "user_code.py"
        script.write_text(self._prelude + textwrap.dedent(code))
        self._worker.call(exec, f"import runpy; runpy.run_path({str(script)!r})", {})

    def convert(self, source, options=None, **source_options):
        session, _ = _shared_session(False)
        source = OpenSource(SourceOptions(Path(source), **source_options))
        conversion = session.convert(source, options or ConversionOptions(), InputOptions())
        (path := self.folder / f"converted_{next(self._numbers)}.tflite").write_bytes(conversion.model)
        return path

    def diff(self, model, **keywords):
        reports = self.folder / f"report_{next(self._numbers)}"
        result = tflite_testing.diff(model=model, **{"num_runs": 10, "report_dir": reports} | keywords)
        return Tested(str(result), validate(json.loads((reports / "report.json").read_text())))

    def passes(self, model, **keywords):
        tested = self.diff(model, **keywords)
        assert tested.report["verdict"] == "pass", tested.out
        return tested

    def fails(self, kind, model, **keywords):
        tested = self.diff(model, **keywords)
        assert tested.out.rstrip().endswith(f"FAIL: {kind}."), tested.out
        return tested

    def refuses(self, model, **keywords):
        with pytest.raises(ValueError) as refusal:
            self.diff(model, **keywords)
        return str(refusal.value)


@pytest.fixture(scope="session")
def torch_worker():
    with Worker(python=runtime_python("torch")) as worker:
        yield worker


@pytest.fixture(scope="session")
def onnx_worker():
    with Worker(python=runtime_python("onnx")) as worker:
        yield worker


@pytest.fixture
def torch_lab(torch_worker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ExternalLab(torch_worker, tmp_path, TORCH_PRELUDE)


@pytest.fixture
def onnx_lab(onnx_worker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ExternalLab(onnx_worker, tmp_path, ONNX_PRELUDE)
