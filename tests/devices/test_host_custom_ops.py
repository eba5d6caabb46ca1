import numpy as np
import pytest
from on_host import start
from runtime_models import DELEGATES, KEY, assert_same, convert, edited, floats, spec, tf

from tflite_testing._core.errors import ModelError


def examples():
    def example(size, words):
        feature = {
            "size": tf.train.Feature(float_list=tf.train.FloatList(value=size)),
            "words": tf.train.Feature(bytes_list=tf.train.BytesList(value=words)),
            "ids": tf.train.Feature(int64_list=tf.train.Int64List(value=range(len(words)))),
        }
        return tf.train.Example(features=tf.train.Features(feature=feature)).SerializeToString()

    return np.array([example([1, 2], [b"a"]), example([3, 4], [b"b", b"c"])], object)


def parse(x):
    features = {
        "size": tf.io.FixedLenFeature([2, 1], tf.float32),
        "absent": tf.io.FixedLenFeature([], tf.int64, 7),
        "padded": tf.io.FixedLenSequenceFeature([], tf.float32, allow_missing=True),
        "words": tf.io.VarLenFeature(tf.string),
        "ids": tf.io.RaggedFeature(tf.int64),
    }
    parsed = tf.io.parse_example(x, features)
    return [parsed["size"], parsed["absent"], parsed["words"].indices, parsed["words"].values, parsed["ids"].values]


VOLUME = floats(1, 4, 5, 4, 2)
CASES = {
    "AvgPool3D": (lambda x: tf.nn.avg_pool3d(x, [2, 3, 1], [1, 2, 1], "SAME"), VOLUME),
    "MaxPool3D": (lambda x: tf.nn.max_pool3d(x, [2, 3, 1], 2, "VALID"), VOLUME),
    "MaxPoolWithArgmax": (
        lambda x: tf.nn.max_pool_with_argmax(x, [2, 3], [2, 1], "SAME", include_batch_in_index=True),
        VOLUME[0],
    ),
    "BroadcastGradientArgs": (lambda x: tf.raw_ops.BroadcastGradientArgs(s0=x, s1=[2, 3, 4]), np.int32([1, 3, 1])),
    "IRFFT2D": (lambda x: tf.raw_ops.IRFFT2D(input=x, fft_length=[4, 4]), floats(4, 3) + 1j * floats(4, 3, seed=1)),
    "ParseExampleV2": (parse, examples()),
    "Roll": (lambda x: tf.roll(VOLUME, x, [1, -1]), np.int32([3, -1])),
    "AsString": (lambda x: tf.strings.as_string(x, precision=3, width=9, fill="0"), floats(3)),
    "StringJoin": (lambda x: tf.strings.join([x, x, x], "é"), np.array([b"a", b""], object)),
    "ApproximateEqual": (lambda x: tf.raw_ops.ApproximateEqual(x=x, y=-x, tolerance=0.5), floats(9)),
    "EnsureShape": (lambda x: tf.ensure_shape(x, [3]), floats(3)),
    "DynamicPartition": (lambda x: tf.dynamic_partition(x, tf.cast(x > 0, tf.int32), 3), floats(5)),
    "StringNGrams": (
        lambda x: tf.strings.ngrams(x, [1, 2], "-", pad_values="<"),
        np.array([b"a", b"b", b"c"], object),
    ),
}


def with_custom_ops(function, x):
    def named(x):
        return {f"y{index}": y for index, y in enumerate(tf.nest.flatten(function(x)))}

    x = tf.constant(x)
    model = convert(named, spec([None, *x.shape[1:]], x.dtype), flex=False, allow_custom_ops=True)
    return model, named(x)


@pytest.mark.parametrize("op", CASES)
def test_a_custom_op_runs_on_tensorflows_kernel(op):
    function, x = CASES[op]
    model, expected = with_custom_ops(function, x)
    for delegate in DELEGATES:
        runtime = start(model, delegate, host_custom_ops=(op, "NotInThisModel"))
        assert_same(runtime.invoke(KEY, {"x": x}), expected)
        facts = runtime.facts()
        assert (facts.host_custom_ops, facts.flex_ops) == ((op,), ())
        assert facts.notes[-1].endswith("this checks the conversion, and not a device's kernel.")


@pytest.fixture(scope="module")
def two_ops():
    return with_custom_ops(lambda x: tf.math.erfc(tf.math.erf(x)), floats(2))[0]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ((), r'no kernel for the custom op Erf\..*host_custom_ops = \["Erf"\]'),
        (("Erf",), r'no kernel for the custom op Erfc\..*host_custom_ops = \["Erf", "Erfc"\]'),
    ],
)
def test_an_unresolved_custom_op_names_the_workaround(two_ops, given, words):
    with pytest.raises(ModelError, match=words):
        start(two_ops, host_custom_ops=given).invoke(KEY, {"x": floats(2)})


def test_letter_case_does_not_matter(two_ops):
    runtime = start(two_ops, host_custom_ops=("erf", "ERFC"))
    runtime.invoke(KEY, {"x": floats(2)})
    assert runtime.facts().host_custom_ops == ("Erf", "Erfc")


def test_a_custom_op_that_tensorflow_lacks_is_a_finding(two_ops):
    model = edited(two_ops, lambda tree: setattr(tree.operatorCodes[0], "customCode", b"Homemade"))
    with pytest.raises(ModelError, match="has no op named Homemade"):
        start(model, host_custom_ops=("Homemade", "Erfc")).invoke(KEY, {"x": floats(2)})


def test_options_in_another_format_are_a_finding(two_ops):
    model = edited(two_ops, lambda tree: setattr(tree.subgraphs[0].operators[0], "customOptions", [1, 0, 0, 0] * 4))
    with pytest.raises(ModelError, match="its options are not the attributes of TensorFlow's Erf"):
        start(model, host_custom_ops=("Erf", "Erfc")).invoke(KEY, {"x": floats(2)})


def test_an_attribute_that_the_converter_drops_is_named():
    model, _ = with_custom_ops(lambda x: tf.data.Dataset.from_tensors(x).get_single_element(), floats(2))
    runtime = start(model, host_custom_ops=("TensorDataset", "DatasetToSingleElement"))
    with pytest.raises(ModelError, match=r"did not keep its attribute output_shapes.*with-flex"):
        runtime.invoke(KEY, {"x": floats(2)})


def test_a_custom_op_without_options():
    def drop_options(tree):
        (operator,) = tree.subgraphs[0].operators
        operator.customOptions = None

    model = convert(lambda x: {"y": tf.math.sinh(x)}, spec([1]), flex=False, allow_custom_ops=True)
    (y,) = start(edited(model, drop_options), host_custom_ops=("Sinh",)).invoke(KEY, {"x": np.float32([1])}).values()
    np.testing.assert_allclose(y, np.sinh([1]), rtol=1e-6)
