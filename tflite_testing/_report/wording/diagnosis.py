"""The sentences of a diagnosis: which component is wrong, the first wrong op, quantization noise, and workarounds."""

import json
import shlex
from collections.abc import Sequence

from tflite_testing._core.prose import first_few
from tflite_testing._core.tensors import format_shape

_MAX_LISTED_OPS = 6
_Shape = tuple[int, ...]


def op_and_layer(subgraph: int, index: int, kernel: str, layer: str, origin: str) -> str:
    place = f" of subgraph {subgraph}" if subgraph else ""
    return f"Op#{index} {kernel}{place}, from {source_layer(layer, origin)}"


def source_layer(layer: str, origin: str) -> str:
    return f"{layer} ({origin})" if origin else f"the layer {layer}"


def op_list(ops: Sequence[tuple[int, str]]) -> str:
    names = [f"Op#{index} {kernel}" for index, kernel in ops]
    return ", ".join(names if len(names) <= _MAX_LISTED_OPS else [*names[: _MAX_LISTED_OPS - 1], "...", names[-1]])


# Why the first wrong op is unknown. The texts in lower case are the `reason` of the first.


def cannot_tell(reason: str) -> str:
    return f"The first wrong op is unknown: {reason}."


def only_round_off(reference: str) -> str:
    return f"on the same inputs, each op matches {reference} except for round-off, which later ops may amplify"


def no_op_explains(reference: str) -> str:
    return f"no single op's output reproduces the difference when it is substituted into {reference}"


def no_noise_explains(reference: str) -> str:
    return f"the quantization noise of the ops that also exist in {reference} does not explain the difference"


def search_timed_out(seconds: float) -> str:
    return f"the search did not finish within {seconds:g} seconds"


def search_crashed(crash: str) -> str:
    return f"the search {crash}"


def search_failed(error: str) -> str:
    return f"the search failed ({error})"


# Which component is wrong


def swapped_outputs(holders: Sequence[tuple[str, str]]) -> str:
    pairs = "; ".join(f"{name} holds the reference's {other}" for name, other in holders)
    return f"The outputs are swapped: {pairs}."


def check_output_order() -> str:
    return "Check their names and order in the signature or output_layer."


def swapped_inputs(takers: Sequence[tuple[str, str]]) -> str:
    pairs = " and ".join(f"{name} gets the values of {other}" for name, other in takers)
    return f"The inputs are swapped: the model is correct if {pairs}."


def check_input_order() -> str:
    return "Check their names and order in the signature or input_layer."


def only_reader(op: str) -> str:
    return f"Only {op}, reads these inputs, so exchanging its operands fixes the model too."


def wrong_order_fails(op: str) -> str:
    return f"With the inputs as they are named, {op} fails."


def wrong_update_of_state(variables: Sequence[str], call: int, failing_call: int, signature: str | None) -> str:
    """Says where a wrong op's result is kept. `signature` is the wrong call's, if the failing call has another."""
    where = f", to the signature {signature}" if signature else ""
    return (
        f"The wrong result is stored in the model's state ({', '.join(variables)}). That first happens in call "
        f"{call}{where}, and the failing sample is call {failing_call} on the same interpreter."
    )


def wrong_use_of_state(call: int) -> str:
    return f"The state is correct up to call {call} on one interpreter, which is the first call with wrong outputs."


def wrong_initial_state(variables: Sequence[str]) -> str:
    return (
        f"The model's state starts from other values than the reference's ({', '.join(variables)}). From the same "
        "state, every call agrees."
    )


def leftover_state(in_reference_too: bool) -> str:
    evidence = (
        "Both models agree on this sample when their state is reset"
        if in_reference_too
        else "The same sample passes on a new interpreter"
    )
    return f"{evidence}, so the cause is state that an earlier call left behind."


def stateful_ops(ops: str) -> str:
    return f"These ops keep state between calls: {ops}."


def no_op_computes(outputs: Sequence[str]) -> str:
    return f"No op computes {', '.join(outputs)}: the converter has put a constant or an input in its place."


def xnnpack_agrees() -> str:
    return "XNNPACK agrees with the reference, so the conversion is correct and the builtin kernel is at fault."


def device_at_fault(device: str, is_float16: bool, right_in_float32: bool | None) -> str:
    """Says that a device causes the failure. `right_in_float32` is None if it was not also tried in float32."""
    if is_float16:
        conclusion = "The cause is float16"
    elif right_in_float32 is None or right_in_float32:
        conclusion = f"{device} is at fault"
    else:
        conclusion = f"{device} is at fault, even in float32"
    evidence = "in float32, the same kernels agree" if right_in_float32 else "the builtin kernels agree"
    return f"{conclusion}: {evidence} with the reference."


def reference_is_quantized() -> str:
    return "The reference is quantized and the model is not, so the reference's rounding may be the only difference."


def known_bug(name: str, title: str, cause: str) -> str:
    return f"The model matches a known bug, {name}: {title}. {cause}"


def known_workaround(workaround: str) -> str:
    return f"Workaround: {workaround}"


# The first wrong op


def first_wrong_op(op: str) -> str:
    return f"The first wrong op is {op}."


def first_wrong_op_among(count: int, subgraph: int, ops: str) -> str:
    place = f" of subgraph {subgraph}" if subgraph else ""
    return f"The first wrong op is one of these {count}{place}: {ops}."


def op_errors(going_in: float, coming_out: float, last_layer: str | None) -> str:
    """States the error before and after one op, or before and after a group of ops that ends in `last_layer`."""
    start = "Its" if last_layer is None else f"They end in {last_layer}. Their"
    return f"{start} relative error is {going_in:.2g} at the input and {coming_out:.2g} at the output."


def subgraph_not_compared() -> str:
    return "The bug is in its inputs or in a subgraph that it calls, where the search found no wrong op."


def inside_subgraph(subgraph: int, role: str, op: str, iteration: int | None) -> str:
    """Says which op calls a subgraph. `role` is "body", "condition", "then" or "else"."""
    part = f'"{role}" branch' if role in ("then", "else") else role
    when = f" It first goes wrong in iteration {iteration}." if iteration else ""
    return f"Subgraph {subgraph} is the {part} of {op}.{when}"


def op_has_wrong_shape(shape: _Shape, right: _Shape) -> str:
    return f"Its output has the shape {format_shape(shape)}, not {format_shape(right)}."


def op_confirmed(reference: str) -> str:
    return f"This op alone explains the mismatch: with its output, {reference} gives the same wrong result."


def op_has_folded_layers(layers: list[str]) -> str:
    return f"The converter folded {first_few(layers, 4)} into this op, so the difference may come from there too."


def op_outputs_in_wrong_order() -> str:
    return "Its outputs are in the wrong order."


def op_gives_another_step(reference: str, tensor: str) -> str:
    return f"Its output equals {reference}'s {tensor}, which belongs to a different step of the computation."


def step_is_missing(reference: str, reached: str, op: str, layer: str) -> str:
    return (
        f"Its output equals {reference}'s {reached}, so the op itself is correct, but the next op is missing: "
        f"{op}, from the layer {layer}."
    )


def op_explains_a_part() -> str:
    return "It explains only part of the difference, so other ops are wrong too."


def wrong_only_with(ops: str, device: str | None) -> str:
    return f"It goes wrong only if {ops} runs on {device or 'the delegate'} too."


# A failure to run


def failing_op(op: str) -> str:
    return f"The op that fails is {op}."


def failing_inner_op(op: str, layer: str) -> str:
    return f"In the subgraph that it calls, the op that fails is {op}, from the layer {layer}."


def fails_only_on(device: str, other: str) -> str:
    return f"{device} caused the failure: the same ops run on {other}."


def fails_only_with(ops: str) -> str:
    return f"It fails only together with {ops}."


def failing_op_scales(inputs: Sequence[float], outputs: Sequence[float]) -> str:
    input_scales, output_scales = (", ".join(f"{scale:.2g}" for scale in side) for side in (inputs, outputs))
    return f"Its quantization scales are {input_scales} at the input and {output_scales} at the output."


def later_op_fails(op: str) -> str:
    return f"That wrong output makes {op} fail. Given the reference's value instead, that op runs."


# The range of float16


def tensor_of_op(index: int, role: str, op: str) -> str:
    return f"T#{index}, {role} of {op}"


def value_span(low: float, high: float) -> str:
    return f"its value is {low:.5g}" if low == high else f"its values range from {low:.5g} to {high:.5g}"


def float16_overflow(tensor: str, span: str, limit: float, count: int, size: int) -> str:
    return (
        f"The first tensor that overflows is {tensor}: {span}, and the largest float16 is {limit:g} "
        f"({count:,} of {size:,} values exceed it)."
    )


def float16_underflow(tensor: str, count: int, size: int, least: float, smallest: float, normal: float) -> str:
    return (
        f"The first tensor that underflows is {tensor}: {count:,} of its {size:,} values are as small as {least:.3g}. "
        f"The smallest float16 is {smallest:.1g}, and values below {normal:.2g} lose precision."
    )


def float16_overflow_inside(span: str, smallest: float, limit: float) -> str:
    return (
        f"An intermediate value of that op, such as a long sum, leaves the range of float16 ({smallest:.1g} to "
        f"{limit:g}). The op gives NaN or inf, while in float32 {span}."
    )


def rescale_for_float16(larger: bool) -> str:
    change = "larger, for example with a larger epsilon" if larger else "smaller"
    return f"Make those values {change}, or compute in float32."


# Quantization noise


def noise_ranking() -> str:
    return "The cause is quantization. Output SQNR on the worst sample if only this op is quantized (lower is worse):"


def noisy_layer(sqnr_db: float, index: int | None, kernel: str, layer: str) -> str:
    source = "The input" if index is None else f"Op#{index} {kernel}"
    return f"  {sqnr_db:6.1f} dB  {source}  {layer}"


def ranking_cut_short(tried: int, total: int) -> str:
    return f"There was time to measure only {tried} of {total} ops, starting with the most likely causes."


def clipped(op: str | None, layer: str, calibrated: Sequence[float], seen: Sequence[float], outside: float) -> str:
    """Says that a tensor exceeds its calibrated range. If `op` is None, `layer` is the name of a model input."""
    subject = f"The output of {op}, from the layer {layer}," if op else f"The input {layer}"
    return (
        f"{subject} is clipped: it was calibrated on {calibrated[0]:.3g} to {calibrated[1]:.3g}, but in this sample it "
        f"ranges from {seen[0]:.3g} to {seen[1]:.3g}. {outside:.0%} of its values are outside the calibrated range."
    )


def inherited_range(op: str, layer: str, given: Sequence[float], seen: Sequence[float]) -> str:
    return (
        f"{op}, from the layer {layer}, shares its input's scale, so its output is clipped to {given[0]:.3g} to "
        f"{given[1]:.3g}. In this sample it ranges from {seen[0]:.3g} to {seen[1]:.3g}. The quantizer did not "
        "calibrate that output, so more calibration data does not help."
    )


def coarse_inside_op(index: int, sqnr_db: float, has_weights: bool) -> str:
    """Says that rounding inside an op is too coarse, where the audit has found its constants correct."""
    cause = (
        "Its constants are rounded correctly, but too coarsely for this op, as when a few outliers set the scale"
        if has_weights
        else "The loss comes from rounding inside the op, or in the ops just before it"
    )
    return f"Op#{index} has an SQNR of {sqnr_db:.1f} dB against the float op on the same inputs. {cause}."


def kernels_round_apart(device: str, op: str) -> str:
    return (
        f"The cause is quantization. The kernels of {device} pass the audit, and only round differently from the "
        f"builtin kernels, which do better on this sample. The model amplifies that difference, up to {op}."
    )


def noisy_weights(index: int, sqnr_db: float, reference: str) -> str:
    return (
        f"Op#{index} has an SQNR of {sqnr_db:.1f} dB against {reference} on the same inputs. Rounding its output does "
        "not explain that, so look at its weights or constants, and at their scales."
    )


def forced_scale(op: str, tensor: str, is_constant: bool, large: float, small: float, step: float) -> str:
    return (
        f"{op}, mixes values up to {large:.3g} (its {'constant' if is_constant else 'input'} {tensor}) with values "
        f"below {small:.3g}. They share one scale, {step:.3g}, so the small ones are lost."
    )


def coarse_steps(index: int, input_name: str | None, step: float, median: float, largest: float) -> str:
    subject = f"The input {input_name}" if input_name else f"The output of Op#{index}"
    return (
        f"{subject} is rounded to multiples of {step:.3g} (its scale). In this sample, the median magnitude of its "
        f"values is {median:.3g}, and the largest is {largest:.3g}."
    )


# Advice on quantization, and workarounds that were tested


def calibrate_on_such_samples(has_data: bool) -> str:
    how = "Add such samples to" if has_data else "Calibrate on such samples by giving them as"
    return f"{how} calibration_data (the representative dataset), or scale the inputs as they were for calibration."


def noise_is_spread(has_data: bool) -> str:
    hint = "" if has_data else " A representative dataset of real samples (calibration_data) may help."
    return f"The noise is spread too widely to fix by keeping a few layers in float.{hint}"


def new_conversion() -> str:
    return "converting the source model again"


def file_is_not_from_source() -> str:
    return "A new conversion does not have this failure, so the file may be stale, edited, or from another converter."


def drop_own_file() -> str:
    return "To try that here, leave out the TFLite file (--tflite_model), so that the test converts the source."


def ops_left_in_float(count: int, total: int) -> str:
    return f"keeping {count} of {total} ops in float (not counting QUANTIZE and DEQUANTIZE)"


def other_conversion(without: Sequence[str], float_io: bool) -> str:
    """Describes a conversion with other options. `without` names the conversion options that were dropped."""
    names = {"recipe": "--quantization_recipe", "stated_ranges": "the stated ranges", "float_layers": "--float_layers"}
    changes = []
    if without:
        changes.append(f"without {' and '.join(names[option] for option in without)}")
    if float_io:
        changes.append("with float inputs and outputs")
    return f"a different conversion ({', '.join(changes)})" if changes else "a different conversion"


def workaround_passes(what: str, sqnr_db: float | None, in_macro: bool, setting: str | None) -> str:
    """Says that a workaround passes the test. `setting` is "flags" or "mode" if the next line gives that setting."""
    quality = "" if sqnr_db is None else f" at {sqnr_db:.1f} dB"
    text = f"Workaround (tested): {what} passes{quality}."
    if not in_macro:
        return f"{text} Convert with:" if setting else text
    text += " It also passes in this mode on builtin kernels and XNNPACK. The macro's remaining tests were not run."
    return text + {None: "", "mode": " Set:", "flags": " Put this in extra_conversion_flags:"}[setting]


def workaround_flags(flags: Sequence[str], in_macro: bool) -> str:
    words = shlex.join(flags)
    return f"  {json.dumps(words, ensure_ascii=False) if in_macro else words}"


def workaround_mode(mode: str) -> str:
    return f'  conversion_modes = ["{mode}"]'


# The reference's numerical sensitivity


def draws_random_numbers(ops: Sequence[str], output: str) -> str:
    return f"The model generates random numbers ({', '.join(ops)}). If {output} depends on them, use ignore_outputs."


def reference_moves(framework: str, by: float) -> str:
    return f"{framework}'s own result changes by {by:.2g} when the inputs change by one unit in the last place"


def not_round_off(error: float, measured: str) -> str:
    return f"The error of {error:.2g} is not round-off: {measured}." if error else f"{measured}."


def error_is_tiny(fraction: float) -> str:
    return f"it is only {fraction:.1g} of the output's magnitude"


def within_round_off(error: float, measured: str, output: str, atol: float | None) -> str:
    """Says that round-off explains an error. `atol` is None if a tolerance that large would pass a wrong model too."""
    if atol is None:
        advice = "A tolerance that large would pass a wrong model too, so test an earlier tensor with output_layer."
    else:
        advice = f'To accept this round-off, add --atol={output}={atol:g}, or atol = {{"{output}": {atol:g}}} in Bazel.'
    return f"The error of {error:.2g} is round-off: {measured}. {advice}"
