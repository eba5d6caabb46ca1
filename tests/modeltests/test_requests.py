"""What a test draws, what it refuses, and how it treats an expected failure."""

import numpy as np
import pytest

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)


def test_every_dtype_and_scalars(lab):
    dtypes = ["float16", "float32", "float64", "complex64", "bool", "string"]
    dtypes += ["int8", "int16", "int32", "int64", "uint8", "uint32"]

    def reshape_all(*values):
        return {f"{dtype}_out": lab.tf.reshape(value, [-1]) for dtype, value in zip(inputs, values, strict=True)}

    inputs = {dtype: ([2, 3], dtype) for dtype in dtypes} | {"scalar": ([], "float32"), "word": ([], "string")}
    source = lab.save(reshape_all, **inputs)
    outputs = lab.passes(source, "--conversion_mode=with-flex", "--input_kinds=edge,nonfinite").report["runs"][0][
        "outputs"
    ]
    assert [output["verdict"] for output in outputs] == ["match"] * len(inputs)


def test_rejected_values_name_the_input(lab):
    source = lab.save(lambda ids, x: {"y": lab.tf.gather(TABLE, ids) * x}, ids=([1, None], "int32"), x=[4])
    message = lab.refuses(source, "--input_ranges=ids=0:100")
    assert "The values of ids are the cause" in message
    assert "input_ranges" in message
    lab.passes(source, "--input_ranges= ids:0 = 0 : 9 ,")
    assert "Did you mean ids" in lab.refuses(source, "--input_ranges=idz=0:9")


def test_a_bug_that_a_size_of_one_hides(lab):
    source = lab.save(lambda x: {"y": x - lab.tf.reduce_mean(x, 1, keepdims=True) / 2}, x=[1, None])
    faulty = lab.convert(lab.save(lambda x: {"y": x - lab.tf.reduce_max(x, 1, keepdims=True) / 2}, x=[1, None]))
    lab.passes(source, "--dim_sizes=x=1,1", model=faulty)
    lab.fails("mismatch", source, model=faulty)


def test_guessed_sizes_are_those_that_the_model_takes(lab):
    tf = lab.tf
    source = lab.save(lambda x: {"y": tf.nn.space_to_depth(x, 16)}, x=[None, None, None, 1])
    assert "[2,64,32,1] [1,96,128,1]" in lab.passes(source, "--num_runs=4").out


def test_count_shape_and_dtype_come_first(lab):
    tf = lab.tf
    source = lab.save(lambda x: {"a": x + 1, "b": x * 2}, x=[4])
    for outputs, words in [
        (lambda x: {"a": x + 1}, "has no output b"),
        (lambda x: {"a": x + 1, "b": x * 2, "c": x * 3}, "has an output c that the reference lacks"),
        (lambda x: {"a": x + 1, "b": tf.reshape(x * 2, [1, 4])}, "has shape [1,4], and the reference has [4]"),
        (lambda x: {"a": x + 1, "b": tf.cast(x * 2, "int32")}, "has dtype int32"),
    ]:
        model = lab.convert(lab.save(outputs, x=[4]))
        assert words in lab.fails("mismatch", source, model=model).out
        lab.passes(source, "--output_layer=a", model=model)
    integers = lab.convert(lab.save(lambda x: {"a": x + 1, "b": x * 2}, x=([4], "int32")))
    assert "The input x is int32" in lab.fails("mismatch", source, model=integers).out
    longer = lab.convert(lab.save(lambda x: {"a": x + 1, "b": x * 2}, x=[5]))
    assert "The input x is float32[5]" in lab.fails("mismatch", source, model=longer).out
    lab.passes(source, "--input_layer_shape=4", model=longer)


def test_a_reference_full_of_nan_is_noted(lab):
    assert (
        "are NaN, so the comparison proves little"
        in lab.passes(lab.save(lambda x: {"y": lab.tf.sqrt(x)}, x=[8]), "--delegate=none").out
    )


def test_every_differing_output_is_named_and_tolerances_override(lab):
    source, faulty = (lab.save(lambda x, k=k: {"a": x + k, "b": x * k, "c": -x}, x=[4]) for k in (2, 2.01))
    model = lab.convert(faulty)
    outcome = lab.fails("mismatch", source, model=model)
    assert ["Output a" in outcome.out, "Output b" in outcome.out, "Output c" in outcome.out] == [True, True, False]
    lab.passes(source, "--atol=0.011", model=model)
    lab.passes(source, "--atol=a=0.011", "--rtol=b=0.006", model=model)
    lab.fails("mismatch", source, "--rtol=0.004", model=model)
    assert "no output named 'd'" in lab.refuses(source, "--atol=d=1", model=model)


def test_a_float_tolerance_does_not_condemn_the_quantized_mode(lab):
    source = lab.save(lambda x: {"y": x @ np.sin(TABLE)}, x=[3, 10])
    lab.passes(source, "--conversion_mode=mlir-quant", "--atol=1e-5")
    lab.fails("mismatch", source, "--quantization=int8", "--atol=1e-5")


def test_constant_outputs(lab):
    tf = lab.tf
    constant = lab.save(lambda x: {"y": tf.nn.softmax(x * 1e-9)}, x=[None, 10])
    lab.fails("vacuous", constant)
    lab.fails("vacuous", constant, "--conversion_mode=mlir-quant")
    lab.passes(constant, "--allow_constant_outputs")
    partly = lab.save(lambda x: {"y": x * 2, "gate": tf.nn.relu(tf.sin(x) - 5)}, x=[4])
    out = lab.passes(partly).out
    assert "not checked, because they are constant in the reference: gate. Give real samples" in out
    assert out.rstrip().endswith("not verified, because the samples gave nothing to compare: gate.")


def test_expected_failures(lab):
    source, faulty = (lab.save(lambda x, k=k: {"y": x * k}, x=[4]) for k in (2, 3))
    model = lab.convert(faulty)
    red = lab.fails("mismatch", source, "--test_suffix=default_xnnpack", model=model)
    assert 'expected_failures = {"default_xnnpack": "mismatch(y): ' in red.out
    assert "fails as expected" in lab.passes(source, "--expected_failure=mismatch: known", model=model).out
    assert lab.diff(source, "--expected_failure=run: known", model=model).status == 1
    stale = lab.diff(source, "--expected_failure=mismatch: known")
    assert (stale.status, stale.report["verdict"]) == (1, "unexpected pass")
    lab.refuses(source, "--expected_failure=mismatch: known", "--input_ranges=z=0:1", model=model)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--num_runs_per_pass=0", "from 1 to 100,000"),
        ("--num_runs_per_pass=100001", "from 1 to 100,000"),
        ("--num_run_per_pass=1", "Did you mean --num_runs_per_pass"),
        ("--delegate=xnpack", "Did you mean xnnpack"),
        ("--delegate_options=a=1", "external delegate"),
        ("--conversion_mode=xnnpack", "is a delegate"),
        ("--input_kinds=edgy", "Did you mean edge"),
        ("--input_ranges=x=5:1", "not a range"),
        ("--input_ranges=x=0:nan", "not a finite number"),
        ("--dim_sizes=x=1,?", "has a dynamic dimension"),
        ("--input_values=x=no_such_file.txt", "cannot read"),
        ("--atol=-1", "from 0 up"),
        ("--top_k=1.5", "whole number"),
        ("--steps=0", "steps is 0"),
        ("--seed=-1", "from 0 up"),
        ("--run_timeout=0", "above 0"),
        ("--expected_outputs=y.npy", "input_data"),
        ("--update_baseline", "--baseline"),
        ("--tflite_model=no_such.tflite", "no_such.tflite"),
        ("stray", "Unexpected argument"),
    ],
)
def test_wrong_flags_are_refused_before_any_work(lab, flag, words):
    assert words in lab.refuses("never_read.pb", flag)
