"""Requests as people write them give the clean result; wrong ones give the cause and the fix."""

import shutil
from types import SimpleNamespace

import pytest

from tflite_testing._cli import conversion_flags, option_flags
from tflite_testing._cli import flags as flag_tools
from tflite_testing._core.errors import RequestError
from tflite_testing._options.table import InputRequest, SourceOptions

source_flags = SimpleNamespace(
    define=lambda flags: option_flags.define(flags, SourceOptions),
    read=lambda flags: option_flags.read(flags, SourceOptions),
)


def read(module, *words):
    flags = flag_tools.new_flags()
    module.define(flags)
    flag_tools.parse(flags, list(words))
    return module.read(flags)


@pytest.mark.parametrize(
    "words",
    [
        ["--input_layer=a,b", "--input_layer_type=float,int", "--input_layer_shape=-1,8:", "--output_layer=x,y:1"],
        ["--input_layer= a:0, b ", "--input_layer_type=FLOAT, int32", "--input_layer_shape=None, 8 : "],
        ["--input_layer=a", "--input_layer=b", "--input_layer_type=DT_FLOAT", "--input_layer_type=tf.int32"],
        ["--input_layer_shape=[?, 8]", "--input_layer_shape="],
        ["--input_arrays=z", "--input_arrays=a,b", "--input_data_types=FLOAT,INT32", "--output_arrays=x:0, y:1,"],
        ["--input_layer_shape=3:3", "--input_shapes=-1,8:"],
    ],
)
def test_spellings_of_inputs_and_outputs(words):
    clean = {
        "input_layer": "a,b",
        "input_layer_type": "float,int",
        "input_layer_shape": "?,8:",
        "output_layer": "x,y:1",
    }
    rest = [f"--{name}={value}" for name, value in clean.items() if not any(f"--{name}=" in word for word in words)]
    request = read(source_flags, "--tensorflow_model=m", *rest, *words)
    assert request.inputs() == [InputRequest("a", "float32", (None, 8)), InputRequest("b", "int32", ())]
    assert request.output_layer == ("x", "y:1")


def test_a_lone_empty_shape_is_a_scalars():
    assert read(source_flags, "--graph_def_file=m", "--input_layer=a", "--input_layer_shape=").inputs()[0].shape == ()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("--post_training_quantize", "--quantization=dynamic"),
        ("--quantize_weights=true", "--quantization=Dynamic"),
        ("--post_training_quantize --quantize_to_float16", "--quantization=float16"),
        (
            "--allow_custom_ops True --experimental_new_quantizer false",
            "--allow_custom_ops --noexperimental_new_quantizer",
        ),
        ("--conversion_mode=flex", "--conversion_mode=with-flex"),
        (
            "--inference_type=QUANTIZED_UINT8 --mean_value=1 --std_value=2",
            "--inference_type=quantized --inference_input_type=uint8 --mean_values=1.0 --std_dev_values=2",
        ),
    ],
)
def test_spellings_of_conversions(old, new):
    assert read(conversion_flags, *old.split()) == read(conversion_flags, *new.split()) != read(conversion_flags)


@pytest.mark.parametrize(
    "words",
    [
        "--quantize_to_float16",
        "--reorder_across_fake_quant",
        "--change_concat_input_ranges=TRUE",
        "--experimental_new_converter=false",
        "--mean_values=1 --std_dev_values=2",
        "--quantization=dynamic --inference_type=UINT8",
    ],
)
def test_a_flag_without_effect_gets_a_note(words):
    (note,) = read(conversion_flags, *words.split()).notes
    assert "no effect" in note


@pytest.mark.parametrize(
    ("module", "words", "expected"),
    [
        (source_flags, "--input_layer=a,b --input_layer_shape=1,2", r"names 2 \(a, b\), but input_layer_shape has 1"),
        (source_flags, "--input_layer=a --input_layer_type=float,int", "input_layer_type has 2"),
        (source_flags, "--input_layer_shape=1:2", "Name their inputs"),
        (source_flags, "--output_layer=x,x:0", "names x twice"),
        (source_flags, "--saved_model_dir=other", "name different models"),
        (conversion_flags, "--quantization=in8", "Did you mean int8"),
        (conversion_flags, "--quantization=int8 --post_training_quantize --quantize_to_float16", "Keep one"),
        (conversion_flags, "--target_ops=SELECT_OPS", "Did you mean SELECT_TF_OPS"),
        (conversion_flags, "--inference_type=quantized", "Give --mean_values and --std_dev_values"),
        (conversion_flags, "--inference_type=float16", "use --quantization"),
        (conversion_flags, "--inference_type=int16 --quantization=int8", "INT16 under int16x8"),
        (conversion_flags, "--mean_values=1,2 --std_values=1", "Give both for each input"),
        (conversion_flags, "--mean_values=1 --std_values=0", "above 0"),
        (conversion_flags, "--default_ranges_min=1", "one --default_ranges_max above it"),
        (conversion_flags, "--float_layers=a --quantization=dynamic", "only with --quantization=int8"),
        (conversion_flags, "--experimental_select_user_tf_ops=A", "needs SELECT_TF_OPS"),
        (conversion_flags, "--output_format=GRAPHVIZ_DOT", "only be TFLITE"),
    ],
)
def test_wrong_flags(module, words, expected):
    with pytest.raises(RequestError, match=expected):
        read(module, *words.split(), *(["--tensorflow_model=m"] if module is source_flags else []))


def test_a_text_graph_from_windows_under_an_odd_name(testdata, tmp_path, convert):
    path = tmp_path / "mon modèle, $1 100%.pb"
    path.write_text("# é\n" + (testdata / "multi_add.pbtxt").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert convert(path).content == convert(testdata / "multi_add.pb").content


def test_a_frozen_graph_called_saved_model(testdata, tmp_path, convert):
    assert convert(shutil.copy(testdata / "multi_add.pb", tmp_path / "saved_model.pb")).op_names == ["ADD"] * 3


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "pointer": lambda path: path.write_bytes(LFS_POINTER),
}


@pytest.mark.parametrize(
    ("file", "damage", "expected"),
    [
        ("small_conv.pb", "missing", "No such file"),
        ("small_conv.pb", "empty", "is empty"),
        ("small_conv.pb", "truncated", "is truncated"),
        ("small_conv.pb", "pointer", "git lfs pull"),
        ("multi_add.pbtxt", "truncated", "Read as text, it fails at"),
        ("two_heads.keras", "truncated", "is truncated"),
        ("two_heads.keras", "pointer", "git lfs pull"),
        ("autoencoder/saved_model.pb", "missing", "without a saved_model.pb"),
        ("autoencoder/saved_model.pb", "truncated", "is truncated"),
        ("autoencoder/saved_model.pb", "pointer", "git lfs pull"),
        ("autoencoder/variables/variables.index", "missing", "Give its whole folder"),
        ("autoencoder/variables/variables.data-00000-of-00001", "missing", "missing or truncated"),
        ("autoencoder/variables/variables.data-00000-of-00001", "truncated", "missing or truncated"),
        ("autoencoder/variables/variables.data-00000-of-00001", "pointer", "git lfs pull"),
    ],
)
def test_damaged_files(testdata, tmp_path, refused, file, damage, expected):
    copy = shutil.copytree(testdata, tmp_path / "copy")
    DAMAGE[damage](copy / file)
    assert expected in refused(copy / file.partition("/")[0])


def test_a_quantized_model_is_no_source(testdata, tmp_path, convert, refused):
    convert(testdata / "small_conv.pb", "--quantization=float16")
    assert "--tflite_model" in refused((tmp_path / "model.tflite").rename(tmp_path / "converted.pb"))


def test_weights_alone_and_half_a_file_are_no_keras_model(tf, testdata, tmp_path, refused):
    import keras

    keras.saving.load_model(testdata / "two_heads.keras").save_weights(tmp_path / "m.weights.h5")
    assert "not weights alone" in refused(tmp_path / "m.weights.h5")
    DAMAGE["truncated"](tmp_path / "m.weights.h5")
    assert "truncated" in refused(tmp_path / "m.weights.h5")


def test_a_graph_that_is_not_frozen(write_graph, refused):
    path = write_graph(lambda v1: v1.placeholder(v1.float32, [1], "x") * v1.get_variable("gain", [1]))
    assert "is not frozen: it has variables (gain)" in refused(path)


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        ("small_conv.pb", "--output_layer=Logit", "Did you mean logits"),
        ("small_conv.pb", "--output_layer=logits:1", "That Identity gives logits:0"),
        ("small_conv.pb", "--input_layer_type=int", "in the model it is float32"),
        ("small_conv.pb", "--input_layer_shape=1,9,9,3", "in the model it is [?,8,8,3]"),
        ("small_conv.pb", "--signatures=main", "Choose from serving_default"),
        ("multi_add.pb", "--input_layer=a,b", "also depend on c, d"),
        ("multi_add.pb", "--input_layer_shape=1,8,8,3", "input_layer must say which"),
        ("multi_add.pb", "--inference_type=uint8 --mean_values=0 --std_values=1", "one value for each"),
        ("multi_add.pb", "--custom_opdefs=nonsense", "Write each as a text OpDef"),
        ("multi_add.pb", "--py_srcs=absent.py", "absent.py does not exist"),
        ("autoencoder", "--signatures=encoder", "Did you mean encode"),
        ("autoencoder", "--input_layer=value", "Did you mean values"),
    ],
)
def test_requests_that_do_not_fit_the_model(testdata, refused, model, flags, expected):
    assert expected in refused(testdata / model, *flags.split())


def test_the_source_is_never_overwritten(testdata, tmp_path, cli):
    path = shutil.copy(testdata / "multi_add.pb", tmp_path)
    assert cli("convert", f"--tensorflow_model={path}", f"--output_file={path}").status == 2
    assert (tmp_path / "multi_add.pb").read_bytes() == (testdata / "multi_add.pb").read_bytes()
