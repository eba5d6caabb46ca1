"""The examples with their real weights, which these tests download."""

import json

import numpy as np
import pytest

from tflite_testing._frameworks.table import load_source
from tflite_testing._options.table import SourceOptions

pytestmark = pytest.mark.slow


def exported(name, folder):
    from examples.export import export

    export(name, folder / name)
    return folder / name


def test_minilm_knows_which_sentences_are_alike(tmp_path):
    source = load_source(SourceOptions(exported("minilm", tmp_path)))
    # "a man is eating food", "a man eats a meal" and "this is an example sentence"
    ids = np.int32(
        [
            [101, 1037, 2158, 2003, 5983, 2833, 102],
            [101, 1037, 2158, 20323, 1037, 7954, 102],
            [101, 2023, 2003, 2019, 2742, 6251, 102],
        ]
    )
    eating, meal, example = source.run("serving_default", {"ids": ids, "mask": np.ones_like(ids)})["embedding"]
    assert eating @ meal > 0.8 and abs(eating @ example) < 0.1


def test_distilgpt2_holds_over_20_steps_and_its_int8_error_grows(cli, tmp_path):
    flags = [
        f"--tensorflow_model={exported('distilgpt2', tmp_path)}",
        *("--feedback=cache_out=cache", "--steps=20", "--dim_sizes=cache=12,12,0,64", "--input_ranges=token=0:50256"),
        *("--num_runs_per_pass=2", "--delegate=none", "--nodiagnose", f"--report_dir={tmp_path}"),
    ]
    assert cli("diff", *flags).status == 0
    assert cli("diff", *flags, "--conversion_mode=mlir-quant").status == 1
    for output in json.loads((tmp_path / "report.json").read_text())["runs"][0]["outputs"]:
        errors = output["error_by_step"]
        assert len(errors) == 20
        assert np.mean(errors[-5:]) > 2 * errors[0]
