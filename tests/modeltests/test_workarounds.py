"""A workaround that was tried passes when it is pasted."""

import json
import shlex

import pytest
from editing import weights


def advice_in(outcome):
    lines = outcome.report["runs"][0]["diagnosis"]["lines"]
    return shlex.split(lines[-1]) if any("Workaround (tested)" in line for line in lines) else None


@pytest.fixture
def wide(lab):
    """Its weights are many enough for dynamic-range quantization."""
    return lab.save(lambda x: {"y": x @ weights(64, 32)}, x=[1, 64])


def test_a_workaround_is_tried_against_the_baseline_too(lab, wide, baseline):
    flags = "--quantization=int8", "--min_sqnr_db=40", "--delegate=none"
    assert advice_in(lab.fails("mismatch", wide, *flags, diagnose=True)) == ["--quantization=int16x8"]
    baseline.write_text(json.dumps({"version": 2, "tests": {"default": {"serving_default/y": {"sqnr_db": 65}}}}))
    advice = advice_in(lab.fails("mismatch", wide, *flags, f"--baseline={baseline}", diagnose=True))
    assert advice == ["--quantization=float16"]
    lab.passes(wide, *flags, f"--baseline={baseline}", *advice)


@pytest.mark.parametrize(
    "flags",
    [
        ["--quantization=int8", "--inference_type=INT8", "--min_sqnr_db=44"],
        ["--target_ops=TFLITE_BUILTINS_INT8", "--min_sqnr_db=44"],
        ["--quantization_recipe=dynamic_wi4_afp32", "--min_sqnr_db=30"],
        ["--conversion_mode=mlir-quant", "--min_sqnr_db=44", "--atol=1e-5"],
    ],
    ids=["integer_types", "target_ops", "recipe", "mode"],
)
def test_a_workaround_passes_when_it_is_pasted_after_the_users_flags(lab, wide, flags):
    advice = advice_in(lab.fails("mismatch", wide, *flags, diagnose=True))
    lab.passes(wide, *flags, *advice)
