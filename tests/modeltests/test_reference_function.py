"""A Python function as the reference."""

import pytest
from editing import edited, scale_weights, weights

FUNCTIONS = """
import sys
import numpy as np
from editing import weights

def right(inputs):
    hidden = inputs["x"].astype("float64") @ weights(8, 40)
    return {"wave": np.sin(hidden), "best:0": hidden.argmax(1), "unused": None}

def one(inputs):
    return right(inputs)["wave"]

def renamed(inputs):
    return dict(zip("ab", right(inputs).values()))

def transposed(inputs):
    return one(inputs).T

def raising(inputs):
    return inputs["y"]

def leaving(inputs):
    sys.exit(0)
"""


@pytest.fixture
def against(lab, tf, request):
    def model(x):
        return {"wave": tf.sin(x @ weights(8, 40)), "best": tf.argmax(x @ weights(8, 40), 1, tf.int32)}

    source, file = lab.save(model, x=[None, 8]), lab.folder / "original.py"
    file.write_text(f"import sys; sys.path.append({str(request.path.parent.parent)!r})\n{FUNCTIONS}")

    def diff(function, *flags, change=None, converts=False):
        path = None if converts else lab.convert(source)
        path = edited(path, "FULLY_CONNECTED", 0, change)[0] if change else path
        flags = (f"--py_srcs={file}", f"--reference_function=original:{function}", "--delegate=none", *flags)
        return lab.diff(source if converts else None, *flags, model=path)

    return diff


def test_it_passes_and_failing_with_a_planted_bug(against):
    assert "Reference: original:right" in (outcome := against("right")).out and outcome.status == 0, outcome.text
    assert "FAIL (mismatch): Output wave differs" in against("right", change=scale_weights(1.01)).out
    assert "has shape" in (outcome := against("transposed", "--output_layer=wave")).out and outcome.status == 1


def test_a_lone_output_needs_no_name_and_the_source_may_be_converted(against):
    outcome = against("one", "--output_layer=wave", "--quantization=int8", "--inference_type=int8", converts=True)
    assert outcome.status == 0 and outcome.report["runs"][0]["audit"]["wiring"], outcome.text
    assert "The input x is int8[?,8], scale 0.0078" in outcome.out


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("renamed", "returned the keys a, b, and the model has the output"),
        ("one", "returned a ndarray"),
        ("raising", "original:raising raised KeyError: 'y'"),
        ("leaving", "exit"),
        ("rigth", "Did you mean right"),
    ],
)
def test_a_wrong_function_is_a_wrong_request(against, function, words):
    outcome = against(function)
    assert outcome.status == 2 and words in outcome.err, outcome.text
