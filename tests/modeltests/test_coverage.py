"""Inputs come from the model, and a search finds the bugs on paths that random samples do not take."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest
from editing import edited, weights

from tflite_testing._reference.search.screening import Spare, differing
from tflite_testing._reference.search.selection import Found
from tflite_testing._reference.search.sequences import Phase

ON_BUILTIN = "--delegate=none"
INT8 = "--quantization=int8"
IDS = ([1, 3], "int32")


def table(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def with_row_scaled(values, row, factor=-1):
    return values * np.where(np.arange(len(values)) == row, factor, 1).astype("float32")[:, None]


@pytest.fixture
def caught(lab):
    """Checks that the conversion of `net(right)` passes, and that of `net(wrong)` fails on a searched sample."""

    def check(net, right, wrong, *flags, **inputs):
        source = lab.save(lambda *tensors: {"y": net(right, *tensors)}, **inputs)
        other = lab.save(lambda *tensors: {"y": net(wrong, *tensors)}, **inputs)
        passed = lab.passes(source, ON_BUILTIN, *flags)
        failed = lab.fails("mismatch", source, ON_BUILTIN, model=lab.convert(other, *flags))
        assert "searched sample" in failed.out
        return passed, failed, source

    return check


def test_one_wrong_row_among_30000_is_found_and_replays(lab, tf, caught):
    right = table(30_000, 4)

    def net(rows, ids):
        return tf.reduce_mean(tf.tanh(tf.gather(rows, ids + 2)), 1)

    passed, failed, source = caught(net, right, with_row_scaled(right, 21_789, 1.02), ids=IDS)
    assert passed.report["ranges"]["ids"] == "0 to 29997 (it indexes a table of 30,000 rows)"
    assert set(np.load(failed.reports / "failing_sample.npz")["ids"].flat) == {21_787}
    replay = f"--replay={failed.reports / 'failing_sample.npz'}"
    assert lab.passes(source, replay).report["coverage"] is None


def test_a_wrong_row_of_a_variable_is_found_against_the_source_and_against_a_file(lab, tf):
    def save(rows):
        module = tf.Module()
        module.rows = tf.Variable(rows)
        return lab.save(lambda ids: {"y": tf.gather(module.rows, ids) @ weights(4, 2)}, module, ids=IDS)

    source, wrong = save(table(9000, 4)), lab.convert(save(with_row_scaled(table(9000, 4), 7001)))
    lab.fails("mismatch", source, ON_BUILTIN, model=wrong)
    lab.fails("mismatch", None, ON_BUILTIN, f"--reference_tflite_model={lab.convert(source)}", model=wrong)


def test_rows_are_swept_if_the_reference_has_no_table_to_compare(lab, tf, tmp_path):
    np.save(tmp_path / "rows.npy", table(300, 4))
    (tmp_path / "own.py").write_text(
        f"import numpy\nROWS = numpy.load({str(tmp_path / 'rows.npy')!r})\ndef look_up(x): return ROWS[x['ids']]\n"
    )
    flags = [f"--py_srcs={tmp_path / 'own.py'}", "--reference_function=own:look_up", ON_BUILTIN]
    right, wrong = (
        lab.convert(lab.save(functools.partial(lambda rows, ids: {"y": tf.gather(rows, ids)}, rows), ids=IDS))
        for rows in (table(300, 4), with_row_scaled(table(300, 4), 299))
    )
    assert lab.passes(None, *flags, model=right).report["coverage"]["gaps"] == []
    lab.fails("mismatch", None, *flags, model=wrong)


def test_a_branch_for_loud_inputs(tf, caught):
    def net(gain, x):
        return tf.cond(tf.reduce_mean(tf.abs(x)) > 3, lambda: gain * tf.tanh(x), lambda: x @ weights(12, 12))

    passed, _, _ = caught(net, 1.0, 1.1, x=[1, 12])
    assert "All reached: results of comparisons, branches." in passed.out


def test_a_threshold_that_has_moved_by_a_tenth(tf, caught):
    caught(lambda level, x: tf.where(tf.reduce_sum(x, 1) > level, x[:, 0], x[:, 1] - 9), 30.0, 33.0, x=[1, 10])


def test_a_clamp_that_was_dropped_from_a_quantized_model(tf, caught):
    def net(clamp, x):
        return clamp(x @ weights(48, 48)) @ weights(48, 32, seed=1)

    caught(net, tf.nn.relu6, tf.nn.relu, "--quantization=dynamic", x=[1, 48])


def test_an_expert_that_the_router_seldom_picks(tf, caught):
    def route(gain, x):
        chosen = tf.one_hot(tf.argmax(x @ weights(8, 3) - [0, 0, 7], 1), 3)
        return x * tf.reduce_sum(chosen * [1, 2, gain], 1, keepdims=True)

    caught(route, 3.0, 3.5, x=[1, 8])


def test_the_last_position_of_a_table(tf, caught):
    def net(positions, x):
        return tf.reduce_mean(x * tf.constant(positions)[: tf.shape(x)[1]], 1)

    caught(net, table(200, 4), with_row_scaled(table(200, 4), 199), x=[1, None, 4])


def test_two_inputs_of_different_lengths(tf, caught):
    def net(which, *pair):
        return tf.reduce_sum(pair[0], 1) + tf.reduce_sum(pair[1], 1) / tf.cast(tf.shape(pair[which])[1], tf.float32)

    caught(net, 1, 0, first=[1, None, 3], second=[1, None, 3])


def test_a_large_integer_constant(tf, caught):
    caught(lambda limit, counts: tf.cast(tf.minimum(counts, limit), tf.float32) / 100, 5000, 4000, counts=IDS)


def test_a_counter_with_a_long_period(lab, tf):
    def save(period):
        module = tf.Module()
        module.count = tf.Variable([0])

        def step(x):
            module.count.assign((module.count + 1) % period)
            return {"y": x + tf.cast(module.count, tf.float32)}

        return lab.save(step, module, x=[1])

    assert "called 302 times in a row" in lab.passes(save(150), ON_BUILTIN).out


def test_the_words_of_a_vocabulary(lab, tf):
    def save(words):
        module = tf.Module()
        module.ids = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(words, tf.range(60, dtype="int64")), -1
        )
        return lab.save(lambda word: {"id": module.ids.lookup(word)}, module, word=([1], "string"))

    words = [f"wörd{number}" for number in range(60)]
    passed = lab.passes(save(words), ON_BUILTIN)
    assert "vocabulary of 60 entries" in passed.report["ranges"]["word"] and passed.report["coverage"]["gaps"] == []
    lab.fails("mismatch", save(words), ON_BUILTIN, model=lab.convert(save([*words[:57], *words[:56:-1]])))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_ids_and_masks_need_no_flag_even_in_int8(lab, tf, dtype):
    def encode(tokens, keep):
        x = tf.gather(table(7, 16), tf.cast(tokens, tf.int32))
        scores = x @ weights(16, 1) + (1 - tf.cast(keep, tf.float32))[..., None] * -1e4
        return {"y": tf.reduce_sum(tf.nn.softmax(scores, 1) * x, 1)}

    source = lab.save(encode, tokens=([1, 6], dtype), keep=([1, 6], dtype))
    assert lab.passes(source).report["ranges"] == {
        "tokens": "0 to 6 (it indexes a table of 7 rows)",
        "keep": "0 or 1 (the model uses it as a mask)",
    }
    lab.convert(source, INT8)  # Its calibration takes the same ids.


def test_an_index_that_the_graph_does_not_show_is_found_by_what_the_reference_accepts(lab, tf):
    source = lab.save(lambda ids: {"y": tf.gather(table(40, 4), 3 * ids)}, ids=IDS)
    assert lab.passes(source).report["ranges"]["ids"] == "0 to 13 (the reference rejects larger values)"


def test_audio_of_any_length(lab, tf):
    source = lab.save(lambda x: {"y": tf.reduce_mean(tf.signal.frame(x, 2048, 512) @ weights(2048, 4), 1)}, x=[1, None])
    assert "[1,4096]" in lab.passes(source, ON_BUILTIN).out


def test_samples_do_not_saturate_a_model_that_was_calibrated_on_bell_shaped_data(lab, tf, tmp_path):
    np.save(tmp_path / "real.npy", table(400, 1, 96))
    source = lab.save(lambda x: {"y": tf.nn.relu(x @ weights(96, 48)) @ weights(48, 16, seed=1)}, x=[1, 96])
    model = lab.convert(source, INT8, f"--calibration_data={tmp_path / 'real.npy'}")
    assert "saturate it" in lab.passes(source, ON_BUILTIN, "--min_sqnr_db=25", model=model).report["ranges"]["x"]
    lab.fails("mismatch", source, ON_BUILTIN, "--min_sqnr_db=25", "--input_ranges=x=-4:4", model=model)


def test_the_users_ranges_and_data_are_not_left_and_the_gap_is_reported(lab, tf, tmp_path):
    def save(gain):
        return lab.save(lambda x: {"y": tf.cond(tf.reduce_max(x) > 2, lambda: gain * x, lambda: -x)}, x=[1, 4])

    source, wrong = save(2.0), lab.convert(save(3.0))
    np.save(tmp_path / "quiet.npy", table(20, 1, 4) / 9)
    for flag in ("--input_ranges=x=-1:1", f"--input_data={tmp_path / 'quiet.npy'}"):
        outcome = lab.passes(source, flag, ON_BUILTIN, model=wrong)
        assert "Not reached: 1 of 2 results of comparisons, 1 of 2 branches." in outcome.out
        assert [gap["op"].split()[1] for gap in outcome.report["coverage"]["gaps"]] == ["GREATER", "IF"]
        assert "1 of 2 branches" in (outcome.reports / "report.html").read_text()
    assert "searched" not in outcome.report["samples"]


def test_the_search_is_seeded(lab, tf):
    source = lab.save(lambda x: {"y": tf.nn.relu6(x @ weights(8, 8) - 2)}, x=[1, 8])
    first, second = (lab.passes(source, ON_BUILTIN).report for _ in range(2))
    assert first["samples"]["searched"] and first["runs"] == second["runs"]


def test_a_tolerance_for_normal_samples_fails_no_large_one_and_hides_no_bug(lab, tf):
    def save(clamp):
        return lab.save(lambda x: {"y": clamp(x @ weights(64, 64)) @ weights(64, 8, seed=1)}, x=[1, 64])

    lab.passes(save(tf.nn.relu), "--atol=2e-6")
    lab.fails("mismatch", save(tf.nn.relu6), "--atol=1e-3", model=lab.convert(save(tf.nn.relu)))


def test_inputs_on_which_the_model_overflows_are_not_compared(lab, tf):
    lab.passes(lab.save(lambda x: {"y": tf.nn.softplus(8 * x), "z": tf.math.log(1 - tf.sigmoid(2 * x))}, x=[1, 16]))


def test_a_model_that_fails_to_run_only_on_a_rare_path(lab, tf):
    def shorten(tables, operator, tensors):
        rows = tensors[operator.inputs[0]]
        rows.shape, tables.buffers[rows.buffer].data = [400, 4], table(500, 4)[:400].view("uint8").ravel()

    source = lab.save(lambda ids: {"y": tf.gather(table(500, 4), ids)}, ids=IDS)
    outcome = lab.fails("run", source, ON_BUILTIN, model=edited(lab.convert(source), "GATHER", 0, shorten)[0])
    assert "searched sample" in outcome.out


def test_a_baseline_of_version_2_gets_a_wider_margin_only_where_the_samples_have_changed(lab, tf, tmp_path):
    def passes_with_loss(source):
        (output,) = lab.passes(source, INT8, ON_BUILTIN).report["runs"][0]["outputs"]
        tests = {"default": {"serving_default/y": {"sqnr_db": output["sqnr_db"] + 2}}}
        (tmp_path / "old.json").write_text(json.dumps({"version": 2, "tests": tests}))
        return lab.diff(source, INT8, ON_BUILTIN, f"--baseline={tmp_path / 'old.json'}").status == 0

    assert passes_with_loss(lab.save(lambda ids: {"y": tf.gather(table(500, 8), ids) @ weights(8, 8)}, ids=IDS))
    assert not passes_with_loss(lab.save(lambda x: {"y": x @ weights(8, 8)}, x=[1, 8]))


def test_a_threshold_far_outside_the_default_range(tf, caught):
    def net(limit, price):
        return tf.gather(table(4, 3), tf.reduce_sum(tf.cast(price / 100 > [0.5, limit, 20], "int32"), 1)) + price / 1e4

    caught(net, 5.0, 5.05, price=[1, 1])


def test_a_slope_that_starts_far_outside_the_default_range(tf, caught):
    caught(lambda slope, pcm: pcm - slope * tf.nn.relu(pcm - 8000), 0.5, 0.6, pcm=[1, 100])


def test_one_of_several_integer_codes(tf, caught):
    def net(code, store, x):
        return tf.cast(store == [10_115, code], "float32") @ table(2, 3) + x

    caught(net, 80_331, 80_313, store=([1, 1], "int32"), x=[1, 3])


def test_ids_outside_a_table_that_the_source_accepts(lab, tf, caught):
    rows = table(7, 4)
    *_, source = caught(lambda unknown, ids: tf.gather(rows, tf.where(ids < 7, ids, unknown)), 0, 1, ids=IDS)
    unguarded = lab.convert(lab.save(lambda ids: {"y": tf.gather(rows, ids)}, ids=IDS))
    lab.fails("run", source, ON_BUILTIN, model=unguarded)
    lab.passes(source, ON_BUILTIN, "--input_ranges=ids=0:6", model=unguarded)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_columns_that_index_different_tables(tf, caught, dtype):
    def net(large, row):
        first, _, amount = tf.unstack(row, axis=1)
        ids = tf.cast(first, "int32"), tf.cast(row[:, 1], "int32")
        return tf.gather(table(3, 4), ids[0]) + tf.gather(large, ids[1]) + tf.cast(amount, "float32")[:, None] / 100

    passed, *_ = caught(net, table(5000, 4), with_row_scaled(table(5000, 4), 4321), row=([1, 3], dtype))
    assert "some of its columns index tables" in passed.out


def test_a_row_that_the_type_of_the_ids_cannot_reach(lab, tf):
    def source_of(rows):
        return lab.save(lambda ids: {"y": tf.gather(rows, tf.cast(ids, "int32"))}, ids=([1, 5], "uint8"))

    wrong = lab.convert(source_of(with_row_scaled(table(300, 4), 280)))
    assert "Not reached: 1 of 300 table rows" in lab.passes(source_of(table(300, 4)), ON_BUILTIN, model=wrong).out


def test_a_row_that_only_an_argmax_reaches(tf, caught):
    rows = table(100, 2)
    caught(lambda rows, x: tf.gather(rows, tf.argmax(x, 1)), rows, with_row_scaled(rows, 99), x=[1, 100])


def test_a_count_and_a_masked_image_are_no_masks(lab, tf):
    def net(count, masked_image):
        return {"y": tf.where(count > 1, masked_image * tf.sigmoid(masked_image), 0)}

    assert "as a mask" not in lab.passes(lab.save(net, count=([1, 1], "int32"), masked_image=[1, 4]), ON_BUILTIN).out


def test_a_root_that_has_lost_its_clamp(tf, caught):
    caught(lambda clamp, x: tf.sqrt(clamp(3 + x @ weights(8, 4))), tf.nn.relu, tf.identity, x=[4, 8])


def test_a_rare_error_in_small_values_beside_large_ones(tf, caught):
    def net(limit, x):
        return tf.concat([320 + 100 * tf.tanh(x), tf.minimum(x @ table(8, 4) / 30, limit)], 1)

    caught(net, 0.4, 0.6, x=[1, 8])


def test_the_converters_softplus_fails_no_searched_sample(lab, tf):
    source = lab.save(lambda x: {"y": tf.math.log(tf.nn.softplus(x @ table(8, 4) * 0.7) + 1e-8)}, x=[1, 8])
    for seed in range(3):
        lab.passes(source, ON_BUILTIN, f"--seed={seed}", model=lab.convert(source))


def test_features_of_different_sizes_do_not_saturate_a_calibrated_model(lab, tf, tmp_path):
    means, spreads = np.float32([120, 20, 70, 95]), np.float32([12, 4, 9, 3])
    kernel = table(4, 32) / 2 / spreads[:, None]
    source = lab.save(lambda x: {"y": tf.nn.relu(x @ kernel - means @ kernel) @ weights(32, 3)}, x=[1, 4])
    np.savez(data := tmp_path / "data.npz", x=means + spreads * table(300, 1, 4))
    model = lab.convert(source, INT8, f"--calibration_data={data}")
    assert "by feature" in lab.passes(source, ON_BUILTIN, model=model).out
    lab.fails("mismatch", source, ON_BUILTIN, "--input_ranges=x=0:150", model=model)


def test_a_logarithm_that_underflows_only_in_the_source_fails_no_searched_sample(lab, tf):
    lab.passes(lab.save(lambda x: {"y": tf.math.log(tf.nn.softmax(x @ table(8, 30) * 2))}, x=[1, 8]), ON_BUILTIN)


def test_an_accumulator_that_only_a_steady_input_fills(lab, tf):
    def source_of(limit):
        module = tf.Module()
        module.total = tf.Variable([0.0])
        return lab.save(lambda x: {"y": module.total.assign(tf.minimum(module.total + x, limit)) + x}, module, x=[1])

    lab.passes(source_of(50.0), ON_BUILTIN)
    outcome = lab.fails("mismatch", source_of(50.0), ON_BUILTIN, model=lab.convert(source_of(40.0)), diagnose=True)
    assert "searched sample" in outcome.out and outcome.report["runs"][0]["diagnosis"]["op"]["kernel"] == "MINIMUM"


def test_a_threshold_on_a_product_of_large_values(tf, caught):
    caught(lambda area, size: tf.cast(size[:, :1] * size[:, 1:] < area, "float32") + size / 1e3, 1e5, 9e4, size=[1, 2])


def test_one_sample_may_reach_both_sides_of_a_clamp_and_of_a_comparison(lab, tf):
    source = lab.save(lambda x: {"y": tf.where(x > 0.2, x, tf.maximum(x, -0.3) * 2)}, x=[1, 200])
    assert lab.passes(source, ON_BUILTIN, "--input_ranges=x=-1:1").report["coverage"]["gaps"] == []


def test_a_wrong_sum_is_named_although_later_values_equal_others_by_chance(lab, tf):
    def source_of(exclusive):
        def call(ids):
            separators = tf.cumsum(tf.cast(ids == 7, "float32"), 1, exclusive=exclusive)
            return {"y": tf.minimum(separators, 1.0)[..., None] * table(4) + tf.gather(table(10, 4), ids)}

        return lab.save(call, ids=([1, 5], "int32"))

    outcome = lab.fails("mismatch", source_of(True), ON_BUILTIN, model=lab.convert(source_of(False)), diagnose=True)
    assert outcome.report["runs"][0]["diagnosis"]["op"]["kernel"] == "CUMSUM"


@pytest.fixture
def stateful(lab, tf):
    """Saves a model of `step(setting, x, state)`, which returns the output and the new state."""

    def save(step, setting):
        module = tf.Module()
        module.state = tf.Variable([0.0])

        def call(x):
            y, state = step(setting, x, module.state.read_value())
            module.state.assign(state)
            return {"y": y * np.linspace(1, 2, 1024, dtype="float32")}  # Many wrong values spare a test its reruns.

        return lab.save(call, module, x=[1])

    return save


@pytest.fixture
def caught_in_sequence(lab, stateful):
    def check(step, right, wrong):
        source = stateful(step, right)
        lab.passes(source, ON_BUILTIN)
        failed = lab.fails("mismatch", source, ON_BUILTIN, model=lab.convert(stateful(step, wrong)))
        return failed, source

    return check


def test_a_row_counts_only_if_no_select_hides_it(lab, tf, caught):
    def net(rows, x):
        return tf.where(tf.reduce_max(x, 1, keepdims=True) > 2, tf.gather(rows, tf.argmax(x, 1)), x[:, :2])

    rows = with_row_scaled(table(400, 2), 399)
    *_, source = caught(net, table(400, 2), rows, x=[1, 400])
    wrong = lab.convert(lab.save(lambda x: {"y": net(rows, x)}, x=[1, 400]))
    np.save(quiet := lab.folder / "quiet.npy", np.eye(400, dtype="float32")[[0, 1, 399], None])
    assert "1 of 400 table rows" in lab.passes(source, ON_BUILTIN, f"--input_data={quiet}", model=wrong).out


def test_the_channels_of_an_expert_that_is_computed_but_not_chosen_are_not_reached(lab, tf):
    def net(x):
        return {"y": x + tf.nn.relu(x @ weights(8, 8)) * tf.cast(x[:, :1] > 2, "float32")}

    source = lab.save(net, x=[1, 8])
    assert "8 of 8 ReLU channels" in lab.passes(source, ON_BUILTIN, "--input_ranges=x=-1:1").out
    assert "Not reached" not in lab.passes(source, ON_BUILTIN).out


def test_a_path_that_needs_four_conditions_at_once(tf, caught):
    def net(gain, x):
        first, second, third = tf.unstack(x @ table(6, 3), axis=1)
        return tf.where(((first > 9) & (second < -7) & (third > 4) & (third < 4.5))[:, None], gain * x, x)

    caught(net, 2.0, 3.0, x=[1, 6])


def test_a_threshold_that_has_moved_by_a_hundredth_behind_its_own_two_gates(tf, caught):
    def net(level, x):
        is_loud = tf.reduce_sum(x * x, 1, keepdims=True) > level
        return x + tf.where(is_loud, x, 0.0) * tf.cast(is_loud, "float32")

    caught(net, 99.0, 100.0, x=[1, 6])


def test_one_of_several_thresholds_in_a_constant(tf, caught):
    caught(lambda last, x: x + tf.cast(x @ table(6, 3) > [1, 2, last], "float32") @ table(3, 6), 9.0, 9.2, x=[1, 6])


def test_a_float_that_marks_a_missing_value(tf, caught):
    caught(lambda median, x: tf.where(x == -999, [1, 2, median], x) @ weights(3, 2), 3.0, 4.0, x=[1, 3])


def test_greater_in_place_of_greater_or_equal(tf, caught):
    caught(lambda compare, age: tf.where(compare(age, 65.0), age, -age), tf.greater_equal, tf.greater, age=[1, 2])
    caught(lambda compare, a, b: tf.where(compare(a * -1, b), a, 9 * a), tf.greater_equal, tf.greater, a=[4], b=[4])


def test_no_sample_is_exactly_on_a_threshold_that_round_off_decides(lab, tf):
    lab.passes(lab.save(lambda x: {"y": tf.where(x / 49 >= 1, x, -x)}, x=[1, 4]))


def test_a_count_that_is_off_by_one(tf, caught):
    def net(limit, x):
        return x + tf.cast(tf.reduce_sum(tf.cast(x > 3, "float32"), 1, keepdims=True) > limit, "float32")

    caught(net, 12.0, 13.0, x=[1, 40])


def test_two_ids_in_a_row(tf, caught):
    def net(gain, ids):
        has_pair = tf.reduce_any((ids[:, :-1] == 700) & (ids[:, 1:] == 901), 1, keepdims=True)
        return tf.reduce_mean(tf.gather(table(2000, 4), ids), 1) * tf.where(has_pair, gain, 1.0)

    caught(net, 2.0, 3.0, ids=([1, 6], "int32"))


def test_a_row_that_a_hash_of_two_inputs_selects(tf, caught):
    def net(rows, user, item):
        return tf.gather(rows, (user * 131 + item * 7 + 5) % 20_011)

    rows, one = table(20_011, 2), ([1], "int32")
    caught(net, rows, with_row_scaled(rows, 19_544), user=one, item=one)


def test_negative_integers(tf, caught):
    caught(lambda clamp, n: tf.cast(clamp(n), "float32"), lambda n: tf.maximum(n, 0), tf.identity, n=IDS)


def test_a_clamp_that_only_the_source_has(tf, caught):
    def net(clamp, x):
        return clamp(x @ weights(8, 8)) @ weights(8, 4)

    caught(net, lambda hidden: tf.minimum(hidden, 400.0), tf.identity, x=[1, 8])


def test_a_branch_that_only_the_reference_has(lab, tf, caught):
    def net(has_branch, x):
        return tf.cond(tf.reduce_mean(x / 100) > 2.5, lambda: x / 2, lambda: x * 3) if has_branch else x * 3

    *_, source = caught(net, True, False, x=[1, 8])
    wrong = lab.convert(lab.save(lambda x: {"y": net(False, x)}, x=[1, 8]))
    lab.fails("mismatch", None, ON_BUILTIN, f"--reference_tflite_model={lab.convert(source)}", model=wrong)
    lab.passes(source, ON_BUILTIN, "--input_ranges=x=-200:200", model=wrong)


def test_a_threshold_that_the_converter_rightly_drops_fails_no_sample(lab, tf):
    def net(x):
        hidden = tf.maximum(x @ weights(8, 8) + 0.1, 0.0)
        return {"y": tf.nn.softmax(hidden @ weights(8, 4) * tf.minimum(tf.constant(2.5), 3.5)), "z": tf.sin(hidden)}

    assert lab.passes(lab.save(net, x=[1, 8])).report["samples"]["searched"] > 20


def test_a_length_that_only_the_source_treats_differently(tf, caught):
    def net(has_limit, x):
        total = tf.reduce_sum(x * x, 1)
        return tf.where(tf.shape(x)[1] == 600, total / 2, total) if has_limit else total

    caught(net, True, False, x=[1, None, 2])


def test_a_long_window(tf, caught):
    caught(lambda window, x: tf.reduce_sum(tf.square(x[:, -window:]), 1), 2000, 1900, x=[1, None, 2])


def test_a_word_that_the_file_lacks_or_maps_wrongly(lab, tf):
    def save(ids):
        module, words = tf.Module(), [f"word{number}" for number in range(len(ids))]
        module.ids = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, ids), -1)
        return lab.save(lambda word: {"id": module.ids.lookup(word)}, module, word=([1], "string"))

    ids = np.arange(5000)
    lab.passes(source := save(ids), ON_BUILTIN)
    for wrong in (ids[:-1], np.where(ids == 3000, 0, ids)):
        lab.fails("mismatch", source, ON_BUILTIN, model=lab.convert(save(wrong)))


def test_a_word_that_the_source_compares_with(tf, caught):
    caught(lambda word, country, x: tf.where(country == word, x, -x), "US", "us", country=([2], "string"), x=[2])


def test_a_count_of_quiet_calls(tf, caught_in_sequence):
    def step(limit, x, quiet):
        quiet = (quiet + 1) * tf.cast(tf.abs(x) < 0.003, "float32")
        return x + tf.cast(quiet < limit, "float32"), quiet

    caught_in_sequence(step, 12.0, 8.0)


def test_the_second_threshold_of_a_latch_is_found_and_replays(lab, tf, caught_in_sequence):
    def step(release, x, is_on):
        is_on = tf.where(is_on > 0.5, tf.cast(x > release, "float32"), tf.cast(x > 10, "float32"))
        return x / 10 + is_on, is_on

    failed, source = caught_in_sequence(step, 4.0, 4.2)
    lab.passes(source, ON_BUILTIN, f"--replay={failed.reports / 'failing_sample.npz'}")


def test_the_state_after_a_reset(tf, caught_in_sequence):
    def step(start, x, alarms):
        return x / 10 + alarms, tf.where((x < -20) & (alarms > 10), start, alarms + tf.cast(x > 10, "float32"))

    caught_in_sequence(step, 0.0, 1.0)


def test_a_count_of_pulses(tf, caught_in_sequence):
    def step(least, x, state):
        is_high, was_high = tf.cast(x > 11.5, "float32"), state % 2
        pulses = (state - was_high) / 2 + is_high * (1 - was_high)
        return x / 100 + tf.cast(pulses >= least, "float32") * pulses, 2 * pulses + is_high

    caught_in_sequence(step, 6.0, 8.0)


def test_a_timer_that_a_rare_input_starts(tf, caught_in_sequence):
    def step(calls, x, left):
        return x + tf.cast(left > 0.5, "float32"), tf.where(x > 7, calls, tf.nn.relu(left - 1))

    caught_in_sequence(step, 30.0, 20.0)


def test_a_wrong_row_that_cancels_out_with_itself(tf, caught):
    def pairs(rows, ids):
        return tf.square(tf.reduce_sum(tf.gather(rows, ids), 1))

    caught(pairs, table(5000, 4), with_row_scaled(table(5000, 4), 3377), ids=IDS)


def test_tables_that_each_serve_a_range_of_ids(lab, tf):
    def net(ids):
        low, high = tf.gather(table(20, 4), tf.minimum(ids, 19)), tf.gather(table(300, 4), tf.maximum(ids - 20, 0))
        return {"y": tf.where(ids[..., None] < 20, low, high)}

    assert lab.passes(lab.save(net, ids=IDS), ON_BUILTIN).report["ranges"]["ids"].startswith("0 to 319")


def test_a_table_with_as_many_rows_as_there_are_words(lab, tf):
    def net(word):
        row = tf.argmax(tf.cast(word[:, None] == tf.constant(["", "cup", "pint"]), "int32"), 1)
        return {"y": tf.gather(table(3), row)}

    lab.passes(lab.save(net, word=([4], "string")), ON_BUILTIN, '--input_values=word=["cup","pint","quart"]')


def test_thresholds_behind_a_computed_divisor(tf, caught):
    def net(slopes, x, damp):
        return tf.reduce_sum(tf.nn.relu(x / (1 + 0.1 * tf.abs(damp)) - [0, 9, 125, 225]) * slopes, 1)

    caught(net, [1, 2, 3, 4.0], [1, 2, 3, 5.0], x=[1, 1], damp=[1, 1])


def test_the_last_bucket_of_a_logarithm(tf, caught):
    def net(last, x):
        return x % 1 + tf.cast(tf.minimum(tf.cast(tf.math.log(tf.abs(x) + 1), "int32"), last), "float32") * 1000

    caught(net, 11, 8, x=[1])


def test_a_late_iteration_of_a_loop(tf, caught):
    def net(rows, count, x):
        def step(index, total):
            return index + 1, total + x * tf.gather(rows, index)

        return tf.while_loop(lambda index, _: index < tf.minimum(count[0], 168), step, (0, x))[1]

    caught(net, table(168, 2), with_row_scaled(table(168, 2), 150), count=([1], "int32"), x=[2])


def test_the_lowest_values_of_an_integer_type(tf, caught):
    def net(takes_magnitude, pcm):
        x = tf.cast(pcm, "float32") / 32_768
        return x * tf.where((tf.abs(x) if takes_magnitude else x) > 0.999, 1.15, 1.0)

    caught(net, True, False, pcm=([1, 16], "int16"))


def test_a_period_that_only_the_source_has(tf, caught_in_sequence):
    def step(has_warm_up, x, calls):
        y = x + calls / 1000
        return tf.where(calls > 150, y / 2, y) if has_warm_up else y, calls + 1

    caught_in_sequence(step, True, False)


def test_a_calibrated_model_skips_a_cached_sequence_as_a_whole(lab, tf, stateful):
    source = stateful(lambda rate, x, mean: (x + mean, mean + rate * (x - mean)), 0.5)
    flags = [f"--tensorflow_model={source}", f"--tflite_model={lab.convert(source)}", "--num_runs_per_pass=20"]
    assert lab.cli("reference", *flags, f"--output_file={lab.folder / 'reference'}").status == 0
    lab.passes(source, ON_BUILTIN, f"--reference_cache={lab.folder / 'reference'}", model=lab.convert(source, INT8))


def test_searched_samples_are_cached_with_the_reference_and_need_no_tensorflow(lab, tf):
    def source_of(gain):
        return lab.save(lambda x: {"y": tf.where(tf.reduce_sum(x, 1) > 40, gain, 1.0) * x}, x=[1, 4])

    source, cache = source_of(2.0), lab.folder / "reference"
    flags = [f"--tensorflow_model={source}", "--num_runs_per_pass=20"]
    right, wrong = (f"--tflite_model={lab.convert(each)}" for each in (source, source_of(3.0)))
    assert lab.cli("reference", *flags, right, f"--output_file={cache}").status == 0
    # Neither TensorFlow nor a new search can run.
    program = (
        "import sys; sys.modules['tensorflow'] = None; from tflite_testing._reference import reference; "
        "reference.explore_model = None; from tflite_testing._cli.main import run_program; run_program()"
    )
    command = [sys.executable, "-c", program, "diff", *flags, f"--reference_cache={cache}", "--nodiagnose"]
    passed, failed = (subprocess.run([*command, model], capture_output=True, text=True) for model in (right, wrong))
    assert (passed.returncode, passed.stderr) == (0, "") and "found by search" in passed.stdout
    assert failed.returncode == 1 and "searched sample" in failed.stdout


def test_a_source_that_is_compiled_with_xla_gets_no_invalid_ids(lab, tf):
    look_up = tf.function(lambda ids: tf.gather(table(7, 4), ids), jit_compile=True, autograph=False)
    lab.passes(lab.save(lambda ids: {"y": look_up(ids)}, ids=IDS))


def test_a_bug_without_a_goal_is_found_among_the_spare_draws(tf, caught):
    def nearest_town(towns, x):
        return tf.nn.softmax(-tf.reduce_sum(tf.square(x[:, None] - towns), -1))

    towns = np.array([(x, y) for x in range(-12, 13, 4) for y in range(-12, 13, 4)], "float32")
    passed, failed, _ = caught(nearest_town, towns, towns[[*range(40), 41, 40, *range(42, 49)]], x=[1, 2])
    assert passed.report["samples"]["searched"] < failed.report["samples"]["searched"] < 20


def test_a_detector_of_pure_tones_gets_one(tf, caught):
    basis = np.cos(np.outer(np.arange(200), [0.5, 0.9, 1.4, 2.0])).astype("float32") / 100

    def net(keys, x):
        power = tf.square(x @ basis)
        is_pure = tf.reduce_max(power, 1) > 1.6 * tf.reduce_mean(tf.square(x), 1) + 1e-5
        return x[:, 0] + tf.reduce_sum(power * keys, 1) * tf.cast(is_pure, "float32")

    caught(net, [1, 2, 3, 4.0], [1, 2, 4, 3.0], x=[1, 200])


def test_one_piece_of_a_piecewise_linear_curve(tf, caught):
    def net(shares, x):
        return tf.reduce_sum(tf.clip_by_value((x - [900, 1000, 1010, 1020]) / [100, 10, 10, 100], 0, 1) * shares, 1)

    caught(net, [1, 2, 3, 4.0], [1, 3, 2, 4.0], x=[1, 1])


def test_a_count_that_a_long_silence_should_have_cleared(tf, caught_in_sequence):
    def step(clears, x, state):
        is_loud, spoken, silent = tf.cast(x > 2, "float32"), state // 100, state % 100
        spoken, silent = tf.minimum(spoken + is_loud, 20), (silent + 1) * (1 - is_loud)
        is_over = tf.cast(silent >= 40, "float32")
        return x / 100 + is_over * spoken, 100 * spoken * (1 - clears * is_over) + silent * (1 - is_over)

    caught_in_sequence(step, 1.0, 0.0)


def test_an_image_of_another_aspect_ratio(tf, caught):
    def net(ratio, x):
        return tf.reduce_mean(x, (1, 2)) + tf.cast(tf.shape(x)[1] > ratio * tf.shape(x)[2], "float32")

    caught(net, 3, 4, x=[1, None, None, 2])


def test_a_count_that_needs_every_comparison_to_hold(tf, caught):
    def net(most, x):
        votes = tf.reduce_sum(tf.cast(x * table(12) > 2, "int32"), 1)
        return x / 100 + tf.cast(tf.minimum(votes, most), "float32")

    caught(net, 12, 11, x=[1, 12])


def test_a_row_behind_a_mask_with_a_new_axis(tf, caught):
    def net(rows, ids, x):
        return tf.gather(rows, ids) * tf.cast(x > 40, "float32")[..., None]

    caught(net, table(900, 4), with_row_scaled(table(900, 4), 733), ids=IDS, x=[1, 3])


def test_a_loop_that_does_not_run_reaches_nothing(lab, tf):
    def net(x):
        def step(count, total):
            return count + 1, total + tf.gather(table(5, 5), tf.argmax(total, 1))

        return {"y": tf.while_loop(lambda count, total: (count < 2) & (tf.reduce_max(total) > 9), step, (0, x))[1]}

    source = lab.save(net, x=[1, 5])
    gaps = lab.passes(source, ON_BUILTIN, "--input_ranges=x=-1:1").report["coverage"]["gaps"]
    assert {gap["kind"]: gap["missed"] for gap in gaps} == {"choice": 5}
    assert lab.passes(source, ON_BUILTIN).report["coverage"]["gaps"] == []


@pytest.mark.parametrize(("size", "is_picked"), [(100, True), (500_000, False)])
def test_a_spare_draw_may_keep_the_round_off_of_a_huge_input(size, is_picked):
    spare = Spare(Found((Phase({"size": np.int32([size])}),), np.empty(0, int)), [{"y": np.float32([1.02])}])
    assert bool(differing([spare], lambda _: [{"y": np.float32([1])}], is_rounded=False)) == is_picked
