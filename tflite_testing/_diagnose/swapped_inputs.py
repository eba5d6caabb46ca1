"""Tests whether a model is correct once its inputs are given under each other's names."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import replace

from tflite_testing._core.errors import ModelError
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import Diagnosis
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.protocol import Device
from tflite_testing._diagnose.case import FailingCase, FailingGraph, op_and_layer, run_fresh, run_in_sequence
from tflite_testing._diagnose.distance import MAX_CORRECT_FLOAT_ERROR, output_error

_MAX_ORDERS = 120  # Every order of 5 inputs, or every exchange of two among 16.

Order = dict[str, str]  # For each input that is moved: the input whose values it gets.


def other_orders(case: FailingCase) -> list[Order]:
    """Returns ways to exchange the inputs that have one type and shape, starting with those that move the fewest."""
    return list(itertools.islice(_orders(case.inputs), _MAX_ORDERS))


def _orders(inputs: Tensors) -> Iterator[Order]:
    kinds = {name: (value.dtype, value.shape) for name, value in inputs.items()}
    names = [name for name in kinds if list(kinds.values()).count(kinds[name]) > 1]
    for count in range(2, min(len(names), 6) + 1):
        for moved in itertools.combinations(names, count):
            for others in itertools.permutations(moved):
                order = dict(zip(moved, others, strict=True))
                if all(name != other and kinds[name] == kinds[other] for name, other in order.items()):
                    yield order


def run_in_other_orders(case: FailingCase, device: Device, seconds: float) -> list[tuple[Order, Tensors]]:
    """Returns the model's outputs for each other order of the inputs that may be right, for at most `seconds`."""
    deadline, results = time.monotonic() + seconds, []
    for order in itertools.takewhile(lambda _: time.monotonic() < deadline, other_orders(case)):
        earlier = tuple(
            (link, _reordered(inputs, order) if link.model_key == case.link.model_key else inputs)
            for link, inputs in case.earlier_calls
        )
        with contextlib.suppress(ModelError):
            reordered = replace(case, inputs=_reordered(case.inputs, order), earlier_calls=earlier)
            if not _spoils_a_right_call(case, device, order):
                results.append((order, run_in_sequence(reordered, device)))
    return results


def _spoils_a_right_call(case: FailingCase, device: Device, order: Order) -> bool:
    """Returns whether an order changes outputs that are right. It can then fit the failing call only by chance."""
    for inputs in case.right_inputs:
        right, moved = (run_fresh(replace(case, inputs=each), device) for each in (inputs, _reordered(inputs, order)))
        if output_error(moved, right, right) > MAX_CORRECT_FLOAT_ERROR:
            return True
    return False


def _reordered(inputs: Tensors, order: Order) -> Tensors:
    return {name: inputs[order.get(name, name)] for name in inputs}


def swapped_inputs_diagnosis(case: FailingCase, order: Order) -> Diagnosis:
    """Diagnoses a model that is correct with its inputs in this order. It names the op, if only one reads them."""
    found = Diagnosis("swapped inputs", (Fact("swapped_inputs", takers=list(order.items())), Fact("check_input_order")))
    graph = FailingGraph(case)
    tensors = {graph.inputs[name] for name in order}
    for op in graph.ops:
        if op.code.name == "QUANTIZE" and op.inputs[0] in tensors:
            tensors.update(op.outputs)
    readers = [op for op in graph.ops if op.code.name != "QUANTIZE" and tensors.intersection(op.inputs)]
    if len(readers) != 1:
        return found
    reader = graph.wrong_op(readers[0])
    return replace(found.with_facts(Fact("only_reader", op=op_and_layer(reader))), op=reader)
