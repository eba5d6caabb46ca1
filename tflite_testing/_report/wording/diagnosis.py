"""The sentences of a diagnosis: the side at fault, the first wrong op, quantization noise, and workarounds."""

import json
import shlex
from collections.abc import Sequence

from tflite_testing._core.tensors import format_shape

_MAX_LISTED_OPS = 6
_Shape = tuple[int, ...]


def op_and_layer(subgraph: int, index: int, kernel: str, layer: str) -> str:
    place = f" of subgraph {subgraph}" if subgraph else ""
    return f"Op#{index} {kernel}{place}, from the layer {layer}"


def op_list(ops: Sequence[tuple[int, str]]) -> str:
    names = [f"Op#{index} {kernel}" for index, kernel in ops]
    return ", ".join(names if len(names) <= _MAX_LISTED_OPS else [*names[: _MAX_LISTED_OPS - 1], "...", names[-1]])


def cannot_tell(reason: str) -> str:
    return f"The first wrong op is unknown: {reason}."


def only_round_off(reference: str) -> str:
    return f"on the same inputs, each op agrees with {reference} but for round-off, which later ops may amplify"


def no_op_explains(reference: str) -> str:
    return f"no op's output, put in the place of {reference}'s, explains the difference"


def no_noise_explains(reference: str) -> str:
    return f"the noise of the ops that {reference} has too does not explain the difference"


def search_timed_out(seconds: float) -> str:
    return f"the search did not end within {seconds:g} seconds"


def search_crashed(crash: str) -> str:
    return f"the search {crash}"


def search_failed(error: str) -> str:
    return f"the search failed ({error})"


# Which side is at fault.


def swapped_outputs(holders: Sequence[tuple[str, str]]) -> str:
    pairs = "; ".join(f"{name} holds the reference's {other}" for name, other in holders)
    return f"The outputs are swapped: {pairs}."


def check_output_order() -> str:
    return "Check their names and order in the signature or output_layer."


def leftover_state(in_reference_too: bool) -> str:
    evidence = (
        "Both models agree on this sample when they start afresh"
        if in_reference_too
        else "The same sample is right on a new interpreter"
    )
    return f"{evidence}, so the cause is state that an earlier call left behind."


def stateful_ops(ops: str) -> str:
    return f"These ops keep state between calls: {ops}."


def xnnpack_agrees() -> str:
    return "XNNPACK agrees with the reference, so the conversion is right and the builtin kernel is at fault."


def device_at_fault(device: str, is_float16: bool, right_in_float32: bool | None) -> str:
    """`right_in_float32` is None if the device was not tried in a second precision."""
    start = f"{device} is at fault" + ("" if right_in_float32 is None or right_in_float32 else ", in float32 too")
    right = "in float32 the same kernels agree" if right_in_float32 else "the builtin kernels agree"
    return f"{'The cause is float16' if is_float16 else start}: {right} with the reference."


def reference_is_quantized() -> str:
    return "The reference is quantized and the model is not, so the reference's rounding may be all that differs."


def known_bug(name: str, title: str, cause: str) -> str:
    return f"The model holds the pattern of a known fault, {name}: {title}. {cause}"


def known_workaround(workaround: str) -> str:
    return f"Way around: {workaround}"


# The first wrong op.


def first_wrong_op(op: str) -> str:
    return f"The first wrong op is {op}."


def first_wrong_op_among(count: int, ops: str) -> str:
    return f"The first wrong op is one of {count}: {ops}."


def op_errors(going_in: float, coming_out: float, last_layer: str | None) -> str:
    """`last_layer` is given if the errors are those of several ops."""
    start = "Its" if last_layer is None else f"They end in the layer {last_layer}. Their"
    return f"{start} relative error is {going_in:.2g} going in and {coming_out:.2g} coming out."


def subgraph_not_compared() -> str:
    return "The fault is in its operands or in the subgraph that it calls, whose ops were not compared."


def op_has_wrong_shape(shape: _Shape, right: _Shape) -> str:
    return f"Its output has the shape {format_shape(shape)}, not {format_shape(right)}."


def op_confirmed(reference: str) -> str:
    return f"With its output in the place of {reference}'s, {reference} gives the same wrong answer."


def op_outputs_in_wrong_order() -> str:
    return "Its outputs are in the wrong order."


def op_gives_another_step(reference: str, tensor: str) -> str:
    return f"Its output is {reference}'s {tensor}, another step."


def step_is_missing(reference: str, reached: str, op: str, layer: str) -> str:
    return (
        f"Its output is {reference}'s {reached}, so it is right in itself, but the step after that is missing: "
        f"{op}, from the layer {layer}."
    )


def op_explains_a_part() -> str:
    return "It explains only a part of the difference, so other ops are wrong too."


def wrong_only_with(ops: str, device: str | None) -> str:
    return f"It goes wrong only if {ops} runs on {device or 'the delegate'} too."


# A failure to run.


def failing_op(op: str) -> str:
    return f"The op that fails is {op}."


def failing_inner_op(op: str, layer: str) -> str:
    return f"In the subgraph that it calls, it is {op}, from the layer {layer}."


def fails_only_on(device: str, other: str) -> str:
    return f"{device} alone fails here: the same ops run on {other}."


def fails_only_with(ops: str) -> str:
    return f"It fails only together with {ops}."


def failing_op_scales(inputs: Sequence[float], outputs: Sequence[float]) -> str:
    going_in, coming_out = (", ".join(f"{scale:.2g}" for scale in side) for side in (inputs, outputs))
    return f"Its scales are {going_in} going in and {coming_out} coming out."


def later_op_fails(op: str) -> str:
    return f"{op} then fails. With the reference's value in its place, that op runs."


# The range of float16.


def tensor_of_op(index: int, role: str, op: str) -> str:
    return f"T#{index}, {role} of {op}"


def value_span(low: float, high: float) -> str:
    return f"its value is {low:.5g}" if low == high else f"its values run from {low:.5g} to {high:.5g}"


def float16_overflow(tensor: str, span: str, limit: float, count: int, size: int) -> str:
    return (
        f"The first tensor that overflows is {tensor}: {span}, and the largest float16 is {limit:g} "
        f"({count:,} of {size:,} are past it)."
    )


def float16_underflow(tensor: str, count: int, size: int, least: float, smallest: float, normal: float) -> str:
    return (
        f"The first tensor that vanishes is {tensor}: {count:,} of its {size:,} values are as small as {least:.3g}. "
        f"The smallest float16 is {smallest:.1g}, and below {normal:.2g} it loses digits."
    )


def float16_overflow_inside(span: str, smallest: float, limit: float) -> str:
    return (
        f"A value inside that op leaves the range of float16, {smallest:.1g} to {limit:g}, as a long sum may: "
        f"it gives NaN or inf, where in float32 {span}."
    )


def rescale_for_float16(larger: bool) -> str:
    return f"Make those values {'larger, as with a larger epsilon' if larger else 'smaller'}, or compute in float32."


# Quantization noise.


def noise_ranking() -> str:
    return "The cause is quantization. With the noise of one op alone, the outputs would have:"


def noisy_layer(sqnr_db: float, index: int | None, kernel: str, layer: str) -> str:
    return f"  {sqnr_db:6.1f} dB  {'The input' if index is None else f'Op#{index} {kernel}'}  {layer}"


def ranking_cut_short(tried: int, total: int) -> str:
    return f"There was time to try {tried} ops of {total}, the likeliest first."


def clipped(op: str | None, layer: str, calibrated: Sequence[float], seen: Sequence[float], outside: float) -> str:
    """Without `op`, `layer` is an input."""
    subject = f"The output of {op}, from the layer {layer}," if op else f"The input {layer}"
    return (
        f"{subject} is clipped: it was calibrated on {calibrated[0]:.3g} to {calibrated[1]:.3g}, and in this sample it "
        f"runs from {seen[0]:.3g} to {seen[1]:.3g}, with {outside:.0%} outside."
    )


def noisy_weights(index: int, sqnr_db: float, reference: str) -> str:
    return (
        f"Op#{index} scores {sqnr_db:.1f} dB against {reference} on the same inputs, and rounding its output is not "
        "the reason: look at its weights or constants, and their scales."
    )


def forced_scale(op: str, tensor: str, is_constant: bool, large: float, small: float, step: float) -> str:
    return (
        f"The scale is forced by {op}. Its {'constant' if is_constant else 'operand'} {tensor} reaches {large:.3g}, "
        f"so values of up to {small:.3g} get steps of {step:.3g}."
    )


def coarse_steps(index: int, input_name: str | None, step: float, median: float, largest: float) -> str:
    rounds = f"The input {input_name} is rounded" if input_name else f"Op#{index} rounds its output"
    return (
        f"{rounds} to steps of {step:.3g}, while the median size of its values is {median:.3g} and the largest is "
        f"{largest:.3g}."
    )


# Workarounds, each of which was tried.


def calibrate_on_such_samples(has_data: bool) -> str:
    how = "Add such samples to calibration_data" if has_data else "Calibrate on such samples (calibration_data)"
    return f"{how}, or scale the inputs as they were for calibration."


def noise_is_spread(has_data: bool) -> str:
    real = "" if has_data else " Calibrating on real samples (calibration_data) may help."
    return f"The noise is spread too widely for a few float layers to cure it.{real}"


def new_conversion() -> str:
    return "A new conversion of the source"


def ops_left_in_float(count: int, total: int) -> str:
    return f"Leaving {count} of its {total} ops in float"


def other_conversion(without: Sequence[str], float_io: bool) -> str:
    """`without` holds names of options."""
    names = {"recipe": "--quantization_recipe", "stated_ranges": "the stated ranges", "float_layers": "--float_layers"}
    changes = f", without {' and '.join(names[option] for option in without)}" if without else ""
    changes += ", with float inputs and outputs" if float_io else ""
    return f"Another conversion{changes}{',' * bool(changes)}"


def workaround_passes(what: str, sqnr_db: float | None, in_macro: bool, setting: str | None) -> str:
    """`setting` is "flags" or "mode" if a line follows that says how to get it."""
    line = f"{what} was tried, and passes{'' if sqnr_db is None else f' at {sqnr_db:.1f} dB'}."
    if not in_macro:
        return f"{line} Convert with:" if setting else line
    line += " Of the macro's other tests, it was tried on builtin kernels and XNNPACK in this mode."
    return line + {None: "", "mode": " Set:", "flags": " Put this in extra_conversion_flags:"}[setting]


def workaround_flags(flags: Sequence[str], in_macro: bool) -> str:
    return f"  {json.dumps(shlex.join(flags), ensure_ascii=False) if in_macro else shlex.join(flags)}"


def workaround_mode(mode: str) -> str:
    return f'  conversion_modes = ["{mode}"]'


# The reference's own round-off.


def draws_random_numbers(ops: Sequence[str], output: str) -> str:
    return f"The model draws random numbers ({', '.join(ops)}). If {output} depends on them, use ignore_outputs."


def reference_moves(framework: str, by: float) -> str:
    return f"{framework} itself moves by {by:.2g} when its inputs move by one unit in the last place"


def not_round_off(error: float, measured: str) -> str:
    return f"The error of {error:.2g} is not round-off: {measured}." if error else f"{measured}."


def within_round_off(error: float, framework: str, measured: str, output: str, atol: float | None) -> str:
    """`atol` is None if it would pass a wrong model too."""
    if atol is None:
        advice = "A tolerance that large would pass a wrong model too. Test an earlier tensor, with output_layer."
    else:
        advice = f'To accept it, add atol = {{"{output}": {atol:g}}} or --atol={output}={atol:g}.'
    return f"The error of {error:.2g} is within {framework}'s own noise: {measured}. {advice}"
