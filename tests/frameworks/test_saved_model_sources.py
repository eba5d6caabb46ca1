"""SavedModels as sources."""

import shutil

import numpy as np
import pytest
from on_host import start

from tflite_testing._core.runner import Traits
from tflite_testing._frameworks.table import load_source
from tflite_testing._options.table import SourceOptions

KEY = "serving_default"
pytestmark = pytest.mark.usefixtures("tf")


def names(signatures):
    return {key: (list(signature.inputs), list(signature.outputs)) for key, signature in signatures.items()}


def test_every_signature_is_loaded_and_converted(testdata, convert):
    source = load_source(SourceOptions(testdata / "autoencoder"))
    model = convert(testdata / "autoencoder")
    expected = {"decode": (["code"], ["values"]), "encode": (["values"], ["code"])}
    assert names(source.signatures()) == names(model.signatures()) == expected
    sample = {"values": np.linspace(-1, 1, 16, dtype=np.float32).reshape(2, 8)}
    code = start(model.content).invoke("encode", sample)["code"]
    np.testing.assert_allclose(code, source.run("encode", sample)["code"], atol=1e-6)
    assert np.ptp(code) > 0.1


def test_a_signature_is_selected_and_its_shape_fixed(testdata, convert):
    model = convert(testdata / "autoencoder", "--signatures=decode", "--input_layer_shape=4,3")
    (signature,) = model.signatures().values()
    assert (signature.inputs["code"].shape, signature.outputs["values"].shape) == ((4, 3), (4, 8))


def test_links_odd_paths_and_the_protobuf_give_the_same_model(testdata, tmp_path, convert):
    """A sandbox is a tree of links, whose targets need not lie side by side."""
    tree = tmp_path / "modèle [v1] $HOME 100%"
    for index, file in enumerate(path for path in (testdata / "autoencoder").rglob("*") if path.is_file()):
        link = tree / file.relative_to(testdata / "autoencoder")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copy(file, tmp_path / f"blob{index}"))
    assert convert(tree / "saved_model.pb").content == convert(testdata / "autoencoder").content


def test_a_serve_function_hides_no_other_signature(tf, tmp_path, convert):
    module = tf.Module()
    spec = [tf.TensorSpec([2], name="x")]
    module.serve = tf.function(lambda x: x + 1, input_signature=spec, autograph=False)
    module.other = tf.function(lambda x: x * 3, input_signature=spec, autograph=False)
    tf.saved_model.save(module, str(tmp_path / "three"), {"serve": module.serve, KEY: module.serve, "o": module.other})
    tf.saved_model.save(module, str(tmp_path / "twins"), {"serve": module.serve, KEY: module.serve})
    tf.saved_model.save(module, str(tmp_path / "two"), {"serve": module.serve, KEY: module.other})
    assert sorted(convert(tmp_path / "three").signatures()) == ["o", "serve", KEY]
    assert sorted(convert(tmp_path / "two").signatures()) == ["serve", KEY]
    assert list(load_source(SourceOptions(tmp_path / "twins")).signatures()) == [KEY]


def test_state_is_reported_and_reset(tf, tmp_path):
    module = tf.Module()
    module.total = tf.Variable(1.0)

    def trace(function, dtype=tf.float32):
        return tf.function(function, input_signature=[tf.TensorSpec([], dtype, "x")], autograph=False)

    signatures = {
        "add": trace(lambda x: module.total.assign_add(x)),
        "read": trace(lambda x: module.total * x),
        "load": trace(lambda x: tf.io.read_file(x), tf.string),
    }
    tf.saved_model.save(module, str(tmp_path), signatures)
    source = load_source(SourceOptions(tmp_path))
    assert (source.traits("add"), source.traits("read")) == (Traits(stateful=True), Traits())
    assert source.traits("load").file_ops == ("ReadFile",)
    two = {"x": np.array(2, np.float32)}
    assert [source.run(key, two)["output_0"] for key in ("add", "add", "read")] == [3, 5, 10]
    source.reset()
    assert source.run("read", two)["output_0"] == 2


def test_a_vocabulary_file_is_read_and_its_path_left_out(tf, tmp_path, convert):
    (tmp_path / "words.txt").write_text("cat\ndog\n")
    module = tf.Module()
    entries = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(entries, -1)
    look_up = tf.function(lambda w: module.table[w], input_signature=[tf.TensorSpec([2], tf.string, "w")])
    tf.saved_model.save(module, str(tmp_path / "saved"), look_up)
    (tmp_path / "words.txt").unlink()
    sample = {"w": np.array([b"dog", b"eel"], object)}
    assert load_source(SourceOptions(tmp_path / "saved")).run(KEY, sample)["output_0"].tolist() == [1, -1]
    assert b"/assets" not in convert(tmp_path / "saved").content


@pytest.fixture
def tf1_model(tf, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 2], "x_tensor")
        gain = v1.get_variable("gain", initializer=[2.0, 3.0], use_resource=False)
        session.run(gain.initializer)
        definition = v1.saved_model.predict_signature_def({"x": x}, {"scaled": x * gain, "negated": -x})
        builder = v1.saved_model.Builder(str(tmp_path / "tf1"))
        builder.add_meta_graph_and_variables(session, ["serve"], {"predict": definition})
        builder.add_meta_graph(["train"], {"fit": definition})
        builder.save()
    return tmp_path / "tf1"


def test_a_model_of_tensorflow_1(tf1_model, convert):
    sample = {"x": np.array([[1, 10]], np.float32)}
    assert load_source(SourceOptions(tf1_model)).run("predict", sample)["scaled"].tolist() == [[2, 30]]
    model = convert(tf1_model, "--input_arrays=x_tensor:0", "--input_shapes=1,2", "--output_arrays=scaled")
    outputs = start(model.content).invoke("predict", sample)
    assert {name: value.tolist() for name, value in outputs.items()} == {"scaled": [[2, 30]]}


def test_tags_select_a_graph(tf1_model, convert, refused):
    assert "'serve' or 'train'" in refused(tf1_model, "--saved_model_tag_set=gpu")
    assert list(convert(tf1_model, "--saved_model_tag_set=train").signatures()) == ["fit"]


def test_inlining_reaches_the_tensors_inside_functions(testdata):
    source = load_source(SourceOptions(testdata / "autoencoder"))
    flat = source.flattened()
    (product,) = (node.name for node in flat.nodes("encode") if node.op == "MatMul")
    sample = {"values": np.ones((1, 8), np.float32)}
    inner = flat.fetch("encode", sample, {"product": f"{product}:0"})["product"]
    np.testing.assert_allclose(np.tanh(inner), source.run("encode", sample)["code"], atol=1e-6)


@pytest.mark.parametrize("is_random", [False, True])
def test_every_reset_restores_the_variables_and_any_random_state(lab, tf, is_random):
    module = tf.Module()
    module.total, module.word = tf.Variable(np.ones(64, "float32")), tf.Variable("a")

    def step(x):
        noise = tf.random.uniform([64], seed=1) if is_random else 0
        return {"y": module.total.assign_add(x) + noise, "word": module.word.assign(module.word + "b")}

    source, runs = load_source(SourceOptions(lab.save(step, module, x=[64]))), []
    for _ in range(4):
        source.reset()
        calls = [source.run("serving_default", {"x": np.ones(64, "float32")}) for _ in range(2)]
        runs.append([(outputs["y"].tolist(), outputs["word"].item()) for outputs in calls])
    assert runs == 4 * runs[:1] and runs[0][1][1] == b"abb" and int(runs[0][1][0][0]) == 3
