import pytest

from tflite_testing._core.tensors import string_array
from tflite_testing._frameworks.table import load_source
from tflite_testing._options.table import SourceOptions


@pytest.fixture(scope="module")
def missed(tf, tmp_path_factory):
    from tflite_testing._frameworks.tensorflow.loaded import lookups_all_missed

    tables = {
        name: tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([word], [7]), -1)
        for name, word in (("animals", "cat"), ("colours", "red"))
    }
    module, path = tf.Module(), tmp_path_factory.mktemp("lookups")
    module.tables = tables
    look_up = tf.function(lambda x: {n: t.lookup(x, name=n) for n, t in tables.items()}, autograph=False)
    tf.saved_model.save(module, str(path), look_up.get_concrete_function(tf.TensorSpec([None], "string", "x")))
    source = load_source(SourceOptions(path))

    def tables_missed(*samples):
        samples = [{"x": string_array(words, (len(words),))} for words in samples]
        return [name.partition("/")[0] for name in lookups_all_missed(source, "serving_default", samples)]

    return tables_missed


def test_only_tables_that_no_sample_hit_are_named(missed):
    assert missed(["x"], ["y", "z"]) == ["animals", "colours"]
    assert missed(["x"], ["y", "cat"]) == ["colours"]
    assert missed(["red"], ["cat"]) == []


def test_a_table_that_was_never_asked_did_not_miss(missed):
    assert missed([]) == []
