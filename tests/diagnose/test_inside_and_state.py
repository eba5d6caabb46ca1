"""The search for the first wrong op follows loops, conditionals and variables."""

import dataclasses

import numpy as np
import pytest
from editing import weights

from tflite_testing._core.binding import bind
from tflite_testing._core.calls import Call
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._diagnose.case import FailingCase, run_in_sequence
from tflite_testing._diagnose.context import Originals
from tflite_testing._diagnose.diagnose import diagnose
from tflite_testing._frameworks.table import OpenSource, load_source
from tflite_testing._options.table import SourceOptions
from tflite_testing._tflite.cutting import outermost_caller
from tflite_testing._tflite.flatbuffer import Flatbuffer

KEY = "serving_default"
SHAPE = (1, 4)


def diagnoses(bench, source, wrong, keys=(KEY,)):
    """Diagnoses the last of a sequence of calls, against the source and against its float conversion."""
    reference, model = load_source(SourceOptions(source)), Flatbuffer.read(bench.convert(wrong))
    links, random = bind(reference.signatures(), model.signatures()).links, np.random.default_rng(0)
    calls = [(links[key], {"x": random.uniform(0.1, 1, SHAPE).astype("float32")}) for key in keys]
    expected = [reference.run(link.reference.key, inputs) for link, inputs in calls][-1]
    case = FailingCase(model, BuiltinKernels(), *calls[-1], expected, {}, ("y",))
    case = dataclasses.replace(case, earlier_calls=tuple(calls[:-1]), call=Call(fresh=len(keys) == 1))
    case = dataclasses.replace(case, actual=run_in_sequence(case, case.device))
    right = Flatbuffer.read(bench.convert(source))
    for originals in (Originals(OpenSource(SourceOptions(source))), Originals(None, lambda: right)):
        yield diagnose(case, bench.session, originals).diagnosis, model


def twins(bench, function, right, wrong):
    return diagnoses(
        bench, *(bench.saved_model(lambda x, part=part: {"y": function(part, x)}, SHAPE) for part in (right, wrong))
    )


def places(found):
    return [(fact["role"], fact["iteration"]) for fact in found.facts if fact.name == "inside_subgraph"]


def test_a_wrong_op_in_a_branch_of_a_late_iteration_is_named(bench, tf):
    def model(squash, x):
        def body(i, h, c):
            c = c + tf.cos(h + x) @ weights(4, 4)
            return i + 1, tf.cond(i > 2, lambda: squash(c) @ weights(4, 4, seed=1), lambda: c * 0.5), c

        return tf.exp(tf.while_loop(lambda i, h, c: i < 6, body, (0, tf.zeros(SHAPE), tf.zeros(SHAPE)))[1])

    for found, file in twins(bench, model, tf.tanh, tf.sin):
        assert (found.cause, found.op.kernel, places(found)) == ("conversion", "SIN", [("then", None), ("body", 4)])
        assert outermost_caller(file, 0, file.ops(found.op.subgraph)[found.op.index]).code.name == "WHILE"


def test_a_wrong_condition_is_named(bench, tf):
    def model(compare, x):
        return tf.while_loop(lambda i, _: compare(i, 3), lambda i, h: (i + 1, tf.sin(h) + x), (0, x))[1]

    for found, _ in twins(bench, model, tf.less, tf.less_equal):
        assert (found.op.kernel, places(found)) == ("LESS_EQUAL", [("condition", 4)])


def test_wrong_weights_in_a_branch_are_named(bench, tf):
    def model(seed, x):
        return tf.cond(tf.reduce_sum(x) < 0, lambda: tf.sin(x), lambda: tf.tanh(tf.exp(x) @ weights(4, 4, seed=seed)))

    for found, _ in twins(bench, model, 0, 1):
        assert (found.op.kernel, places(found)) == ("FULLY_CONNECTED", [("else", None)])


def test_a_wrong_op_in_a_loop_that_collects_its_results_is_named(bench, tf):
    def model(squash, x):
        return tf.scan(lambda h, item: squash(h + item * weights(3)), tf.transpose(x), tf.zeros(3))

    for found, _ in twins(bench, model, tf.tanh, tf.sin):
        assert found.op.kernel == "SIN"


def test_a_loop_that_gets_the_wrong_operand_is_named_itself(bench, tf):
    def model(order, x):
        first, second = (tf.sin(x), tf.cos(x))[::order]
        return tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.tanh(h)), (0, first))[1] + second * first

    for found, _ in twins(bench, model, 1, -1):
        assert found.op.kernel == "WHILE"
        assert found.find("subgraph_not_compared")


def stateful_twins(bench, tf, step, right, wrong, calls, start=(0.0, 0.0)):
    def saved(part, first):
        state, count = tf.Variable(tf.fill(SHAPE, first)), tf.Variable(0)
        return bench.saved_model(lambda x: {"y": step(part, x, state, count)}, SHAPE, state=state, count=count)

    return diagnoses(bench, saved(right, start[0]), saved(wrong, start[1]), [KEY] * calls)


def test_a_wrong_update_long_before_the_failing_call_is_named(bench, tf):
    def step(period, x, state, count):
        total = state * tf.cast(count > 0, "float32") + x
        state.assign(total)
        count.assign((count + 1) % period)
        return total

    for found, _ in stateful_twins(bench, tf, step, 50, 9, calls=30):
        assert (found.cause, found.op.kernel) == ("conversion", "FLOOR_MOD")
        assert found.find("wrong_update_of_state")["call"] == 9


def test_a_wrong_update_inside_a_conditional_is_named(bench, tf):
    def step(squash, x, state, count):
        result = state + x
        tf.cond(count.assign_add(1) > 2, lambda: state.assign(squash(result)), lambda: state.assign(result))
        return result * 2

    (from_source, _), (from_file, _) = stateful_twins(bench, tf, step, tf.tanh, tf.sin, calls=5)
    assert (from_file.op.kernel, places(from_file)) == ("SIN", [("then", None)])
    assert from_file.find("wrong_update_of_state")["call"] == 3
    assert from_source.op.kernel == "IF"


def test_a_wrong_use_of_correct_state_is_named(bench, tf):
    def step(squash, x, state, count):
        result = x + squash(state)
        state.assign_add(x)
        return result

    for found, _ in stateful_twins(bench, tf, step, tf.tanh, tf.sin, calls=4):
        assert (found.op.kernel, found.find("wrong_use_of_state")["call"]) == ("SIN", 2)


def test_a_wrong_initial_state_is_not_put_on_the_op_that_reads_it(bench, tf):
    def step(_, x, state, count):
        return tf.sin(state.assign_add(x))

    for found, _ in stateful_twins(bench, tf, step, None, None, calls=3, start=(0.0, 1.0)):
        assert found.op is None
        assert found.find("wrong_initial_state")


def test_a_wrong_update_by_another_signature_is_named(bench, tf):
    def saved(squash):
        module, path = tf.Module(), bench.path("")
        module.state = tf.Variable(tf.zeros(SHAPE))

        def store(x):
            module.state.assign(squash(x))
            return {"y": -x}

        functions = {"store": store, "use": lambda x: {"y": x * module.state}}
        spec = tf.TensorSpec(SHAPE, name="x")
        signatures = {
            key: tf.function(one, autograph=False).get_concrete_function(spec) for key, one in functions.items()
        }
        tf.saved_model.save(module, str(path), signatures)
        return path

    for found, _ in diagnoses(bench, saved(tf.tanh), saved(tf.sin), ["use", "store", "use"]):
        assert (found.op.kernel, found.find("wrong_update_of_state")["signature"]) == ("SIN", "store")


@pytest.mark.parametrize("flags", [[], ["--quantization=float16"]], ids=["float", "audited"])
def test_a_whole_test_names_the_op_in_a_loop_and_passes_a_correct_one(lab, tf, flags):
    def saved(squash):
        def body(i, h):
            return i + 1, squash(h @ weights(4, 4)) * 2

        return lab.save(lambda x: {"y": tf.while_loop(lambda i, _: i < 3, body, (0, x))[1]}, x=list(SHAPE))

    source = saved(tf.tanh)
    lab.passes(source, *flags)
    outcome = lab.fails("mismatch", source, model=lab.convert(saved(tf.sin), *flags), diagnose=True)
    assert outcome.report["runs"][0]["diagnosis"]["op"]["kernel"] == "SIN"
