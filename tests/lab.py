"""Fixtures for whole model tests."""

import itertools
import json

import pytest
from report_schema import validate


class Lab:
    """Saves TensorFlow functions as models, converts them, and runs `diff`."""

    def __init__(self, tf, cli, folder):
        self.tf, self.cli, self.folder = tf, cli, folder
        self._numbers = itertools.count()

    def save(self, function, module=None, **inputs):
        """Each keyword is an input: a float32 shape, or a pair of a shape and a dtype."""
        module = module or self.tf.Module()
        return self.save_module(module, {"serving_default": self.trace(function, **inputs)})

    def trace(self, function, **inputs):
        specs = [
            self.tf.TensorSpec(*(spec if isinstance(spec, tuple) else (spec, "float32")), name=name)
            for name, spec in inputs.items()
        ]
        return self.tf.function(function, autograph=False).get_concrete_function(*specs)

    def save_module(self, module, signatures):
        path = self.folder / f"source_{next(self._numbers)}"
        self.tf.saved_model.save(module, str(path), signatures)
        return path

    def convert(self, source, *flags):
        path = self.folder / f"model_{next(self._numbers)}.tflite"
        outcome = self.cli(
            "convert", f"--tensorflow_model={source}", f"--output_file={path}", "--synthetic_calibration", *flags
        )
        assert outcome.status == 0, outcome.text
        return path

    def diff(self, source, *flags, model=None, diagnose=False):
        """The outcome, with the report as its `report`, which shows real samples too."""
        reports = self.folder / f"report_{next(self._numbers)}"
        words = [f"--tensorflow_model={source}"] if source else []
        words += [f"--tflite_model={model}"] if model else []
        words.append("--report_samples")
        outcome = self.cli(
            "diff", *words, "--num_runs_per_pass=20", f"--report_dir={reports}", f"--diagnose={diagnose}", *flags
        )
        assert "Traceback" not in outcome.text, outcome.text
        outcome.reports = reports
        outcome.report = validate(json.loads((reports / "report.json").read_text())) if outcome.status < 2 else None
        return outcome

    def passes(self, source, *flags, **keywords):
        outcome = self.diff(source, *flags, **keywords)
        assert outcome.status == 0, outcome.text
        return outcome

    def fails(self, kind, source, *flags, **keywords):
        outcome = self.diff(source, *flags, **keywords)
        assert outcome.status == 1, outcome.text
        assert outcome.out.rstrip().endswith(f"FAIL: {kind}."), outcome.text
        return outcome

    def refuses(self, source, *flags, **keywords):
        outcome = self.diff(source, *flags, **keywords)
        assert outcome.status == 2, outcome.text
        return outcome.err


@pytest.fixture
def lab(tf, cli, tmp_path):
    return Lab(tf, cli, tmp_path)


@pytest.fixture(params=[range(2), pytest.param(range(20), marks=pytest.mark.slow)], ids=["2_seeds", "20_seeds"])
def seeds(request):
    return [f"--seed={seed}" for seed in request.param]
