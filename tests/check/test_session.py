import dataclasses
import os
import signal
import time

import numpy as np
import pytest
from graph_text import one_op_graph

from tflite_testing._core.errors import Crash
from tflite_testing._devices.host.devices import BuiltinKernels, Xnnpack
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions, VerdictOptions
from tflite_testing._reference.reference import open_reference
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._run.comparison import compare_outputs, output_criteria
from tflite_testing._run.session import Session
from tflite_testing._tflite.flatbuffer import Flatbuffer


@pytest.fixture(scope="module")
def session(tf):
    with Session() as session:
        yield session


def graph(op):
    return SourceOptions(one_op_graph(op).encode())


def converted(session, source, inputs=None, **options):
    return session.convert(source, ConversionOptions(**options), inputs or InputOptions())


def model_of(session, op):
    return converted(session, OpenSource(graph(op))).model


def check(session, source, model, device=None):
    model = Flatbuffer.read(model)
    reference = open_reference(session.worker(), ReferenceRequest(source), model)
    return session.compare(model, reference, device or Xnnpack())


def process_ids(session):
    return [worker.call(os.getpid) for worker in (session.worker(), session.worker_for(Xnnpack()))]


def test_models_in_memory_are_checked_by_the_same_workers(session):
    before = process_ids(session)
    tanh, sin = model_of(session, "Tanh"), model_of(session, "Sin")
    verdicts = [check(session, graph(op), model).passed for op in ("Tanh", "Sin") for model in (tanh, sin)]
    assert verdicts == [True, False, False, True]
    assert process_ids(session) == before


def test_an_overwritten_source_gets_its_own_verdict(session, tmp_path):
    path, model, verdicts = tmp_path / "graph.pbtxt", model_of(session, "Sin"), []
    for op in ("Sin", "Cos", "Sin"):  # Of one size, and with one time.
        path.write_text(one_op_graph(op))
        os.utime(path, (0, 0))
        verdicts.append(check(session, SourceOptions(path), model).passed)
    assert verdicts == [True, False, True]


def test_an_overwritten_model_gets_its_own_verdict(session, tmp_path):
    path, verdicts = tmp_path / "model.tflite", []
    for op in ("Sin", "Cos", "Sin"):
        path.write_bytes(model_of(session, op))
        os.utime(path, (0, 0))
        verdicts.append(check(session, graph("Sin"), path).passed)
    assert verdicts == [True, False, True]


def test_a_crashed_worker_is_replaced_and_loads_its_source_again(session):
    source = OpenSource(graph("Tanh"))
    model = converted(session, source).model
    for worker in (session.worker(), session.worker_for(Xnnpack())):
        with pytest.raises(Crash):
            worker.call(os.abort)
    assert converted(session, source).model == model
    assert check(session, source.options, model).passed


def test_so_is_one_that_was_killed_while_idle(session):
    model = model_of(session, "Tanh")
    for process_id in process_ids(session):
        os.kill(process_id, signal.SIGKILL)
    time.sleep(0.5)
    assert check(session, graph("Tanh"), model).passed


def test_one_recording_can_be_compared_by_other_limits(session):
    strict = check(session, graph("Tanh"), model_of(session, "Sin"), BuiltinKernels())
    loose = VerdictOptions(limits={"atol": {"result": 0.1}})
    criteria = output_criteria(loose, strict.reference, strict.model, None)
    (output,) = compare_outputs(strict.device_run, strict.reference, criteria, loose).outputs
    assert output.rule == "tolerance"
    schedule = strict.reference.schedule
    inputs = np.stack([[*schedule.inputs(call).values()] for call in schedule.calls()])
    beyond_atol = np.sum(np.abs(np.tanh(inputs) - np.sin(inputs)) > 0.1)  # Only searched samples have such values.
    assert 0 < output.differing_values <= beyond_atol < strict.comparison.outputs[0].differing_values
    assert not strict.passed


def test_a_result_cannot_be_changed(session):
    result = check(session, graph("Tanh"), model_of(session, "Tanh")).result()
    for part in (result, *result.outputs):
        with pytest.raises(dataclasses.FrozenInstanceError):
            part.findings = ()
    assert not any(isinstance(value, list) for value in vars(result).values())


def calibration_identities(stages):
    return {digest: id(model) for digest, model in stages.calibrated.items()}


def test_quantizations_of_one_source_share_its_calibration(session):
    def calibration():
        return session.worker().call(calibration_identities, source.stages)

    source = OpenSource(graph("Tanh"))
    converted(session, source, quantization="int8")
    first = calibration()
    variants = [{"quantization": "int16x8"}, {"quantization": "int8", "input_type": "int8"}]
    shared = [converted(session, source, **options).model for options in variants]
    assert calibration() == first and len(first) == 1
    converted(session, source, InputOptions(input_ranges={"x": (-4, 4)}), quantization="int8")
    assert calibration().keys() != first.keys()
    assert shared == [converted(session, OpenSource(graph("Tanh")), **options).model for options in variants]


def test_custom_ops_hold_for_one_conversion(session):
    definition = (
        "name: 'Wobble' input_arg: { name: 'x' type: DT_FLOAT } output_arg: { name: 'y' type: DT_FLOAT } "
        "attr: { name: 'T' type: 'type' }"
    )
    for _ in range(2):
        model = converted(session, OpenSource(graph("Wobble")), allow_custom_ops=True, custom_opdefs=(definition,))
        assert [op.code.name for op in Flatbuffer.read(model.model).all_ops()] == ["Wobble"]
    with pytest.raises(Exception, match="Wobble"):
        converted(session, OpenSource(graph("Wobble")), allow_custom_ops=True)
