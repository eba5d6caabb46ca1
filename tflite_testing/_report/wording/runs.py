"""The sentences about converting a model, matching its names with the reference's, its samples, and running it."""

from collections.abc import Sequence

from tflite_testing._compare.thresholds import FLOAT16_HEADROOM
from tflite_testing._core.prose import counted, first_few
from tflite_testing._core.tensors import format_shape
from tflite_testing._report.phrases import sample_kind_name

_LARGEST_FLOAT16 = 65504
_MOST_SHAPES = 6


# Converting


def conversion_failed(error: str, known_bug: Sequence[str], log: str) -> str:
    return "\n".join([error, *known_bug, log])


def overlay_saved(command: str, in_test_outputs: bool) -> str:
    return (
        f"To see each op's error on the graph, run this{' in the test outputs' if in_test_outputs else ''}: {command}"
    )


def log_saved(path: str, in_test_outputs: bool) -> str:
    where = ", among the test's outputs in bazel-testlogs" if in_test_outputs else ""
    return f"The whole log is in {path}{where}"


def mode_changed_nothing(mode: str) -> str:
    return f"The mode {mode} changed nothing: it gives the same file as the default mode."


def quantized_end(type: str, scale: float, zero_point: int) -> str:
    return f"{type}, scale {scale:.7g}, zero point {zero_point}"


# Matching names


def missing_signature(key: str, keys: Sequence[str]) -> str:
    return (
        f"The TFLite model has no signature {key}. It has {', '.join(keys)}. "
        "To test only those, name them in signatures."
    )


def extra_input(name: str, known: Sequence[str]) -> str:
    return f"The TFLite model has an input {name} that the reference lacks. The reference has {', '.join(known)}."


def missing_input(name: str) -> str:
    return f"The TFLite model has no input {name}."


def input_type_differs(name: str, model: str, reference: str) -> str:
    return f"The input {name} is {model} in the TFLite model, but {reference} in the reference."


def input_shape_differs(name: str, model: str, reference: str) -> str:
    return (
        f"{input_type_differs(name, model, reference)} Check that the file was converted from this model. "
        "If the app resizes the TFLite model's input to the reference's shape, give that shape as input_layer_shape."
    )


def input_narrowed(name: str, reference: str, model: str) -> str:
    return f"The input {name} is {reference} in the reference, but was tested as {model}, as in the TFLite model."


def missing_output(name: str, key: str, known: Sequence[str]) -> str:
    return (
        f"The TFLite model has no output {name} in {key}. It has {', '.join(known)}. "
        "To test only those, name them in output_layer."
    )


def extra_output(name: str, known: Sequence[str]) -> str:
    return (
        f"The TFLite model has an output {name} that the reference lacks. The reference has {', '.join(known)}. "
        "Name the outputs to test in output_layer."
    )


def signature_paired(reference: str, model: str) -> str:
    return f"The names differ, so the signature {reference} was paired with {model} in the TFLite model."


def tensor_paired(reference: str, model: str) -> str:
    return f"The names differ, so {reference} was paired with {model} in the TFLite model."


def interface_adapted(changes: Sequence[str]) -> str:
    return f"In the TFLite model, {first_few(changes, 8)}."


def tensor_adapted(name: str, model: str, dtype: str | None, is_channels_last: bool) -> str:
    forms = [form for form in (dtype, is_channels_last and "channels last") if form]
    if model == name:
        return f"{name} is {' and '.join(forms)}"
    return f"{name} is {model} ({', '.join(forms)})" if forms else f"{name} is {model}"


def state_is_lost(variables: Sequence[str], known_bug: Sequence[str]) -> str:
    lost = (
        f"The source updates {first_few(variables, 6)} in each call, and its outputs depend on that. The TFLite model "
        "has no state, so every call starts again from the first values, and only the first call can be right."
    )
    return "\n".join([lost, *known_bug])


def example_does_not_fit(name: str, value: int) -> str:
    return (
        f"The source's example has {value} in {name}, which the converter narrowed to int32. So the TFLite model "
        "cannot take such values. Reduce them before the model. If they cannot occur, give the range in input_ranges."
    )


# Samples


def unused_arrays(names: Sequence[str], has_labels: bool) -> str:
    hint = "" if has_labels else " If one holds the ground truth, name it as labels."
    return f"These arrays of input_data match no input, and were left out: {first_few(names, 8)}.{hint}"


def image_scaling(name: str, layout: str, scale: str, is_given: bool) -> str:
    hint = "" if is_given else " To change that, give input_ranges."
    return f"Each image was fed to {name} {layout}. Its pixel values were scaled to the range {scale}.{hint}"


def narrow_calibration(name: str, source: tuple[float, float], calibrated: tuple[float, float]) -> str:
    return (
        f"The source model expects {name} from {source[0]:.5g} to {source[1]:.5g}, but the TFLite model was "
        f"calibrated on only {calibrated[0]:.3g} to {calibrated[1]:.3g}. If that is intended, set input_ranges to it."
    )


def wide_calibration(name: str, calibrated: tuple[float, float], seen: tuple[float, float]) -> str:
    return (
        f"The input {name} was calibrated on {calibrated[0]:.3g} to {calibrated[1]:.3g}, but the test data spans only "
        f"{seen[0]:.3g} to {seen[1]:.3g}, which wastes most of its quantized values. Check that calibration_data "
        "is preprocessed like the test data."
    )


def long_call_sequence(calls: int) -> str:
    return f"The reference is stateful, so one interpreter was called {calls} times in a row."


def quantized_on_synthetic_inputs() -> str:
    return "Synthetic inputs say little about a quantized model's accuracy. Give real samples as input_data."


def edge_cases_saturate(kinds: Sequence[str]) -> str:
    names = " and ".join(map(sample_kind_name, kinds))
    return f"The {names} samples were checked only for NaN and inf, because integer activations saturate by design."


def no_nonfinite_sample() -> str:
    return "No sample with NaN or inf was generated, because that needs a float input that has no range."


def shapes_tried(inputs: Sequence[tuple[str, Sequence[Sequence[int]]]], count: int) -> str:
    tried = "; ".join(f"{name} {' '.join(map(format_shape, shapes[:_MOST_SHAPES]))}" for name, shapes in inputs)
    return f"Input shapes tested: {tried}{' and more' if count > _MOST_SHAPES else ''}."


def failing_sample_is_real() -> str:
    return "The saved failing sample holds your real data. Check it before you share it."


# Running


def run_error(error: str, when: str) -> str:
    return f"{error.rstrip('.')} ({when})."


def run_crash(crash: str, hung: bool, when: str) -> str:
    hint = " If the model is just slow, raise --run_timeout." if hung else ""
    return f"The interpreter {crash} {when}.{hint}"


def while_loading(again: bool) -> str:
    return "while loading the model again" if again else "while loading the model"


def unsupported_ops(device: str, kernels: Sequence[str], reasons: Sequence[str], has_packed_weights: bool) -> str:
    kinds = ", ".join(dict.fromkeys(kernels))
    lines = [f"{device} cannot run {counted(len(kernels), 'op')} of the model: {kinds}.", *reasons]
    if has_packed_weights:
        lines.append(
            "It has no kernels for float16 or dynamic-range weights. Convert in float, or with --quantization=int8."
        )
    return "\n".join(lines)


def device_took_no_op(device: str) -> str:
    return f"The test proves nothing about {device}, because no op was delegated to it."


def shapes_from_file(device: str) -> str:
    return (
        f"{device} takes each tensor's shape from the file, which stores 1 for every dynamic dimension. "
        "If that is too small, set static input shapes with input_layer_shape."
    )


def fewer_samples(taken: int, total: int, asked: bool) -> str:
    why = "as --device_samples asks" if asked else "because it is slow. To change that, set --device_samples"
    return f"This device ran only {taken:,} of {total:,} samples, {why}."


def fewer_shapes(resizes: bool) -> str:
    if resizes:
        return "This device ran only the samples with a batch size of 1. To test other shapes, give dim_sizes."
    return "This device cannot resize inputs, so it ran only the samples in which each dynamic dimension is 1."


def overflow_unknown() -> str:
    return "The risk of float16 overflow is unknown, because the host cannot run the model."


def near_overflow(role: str, op: str, peak: float, others: int) -> str:
    how = "exceeds" if peak > _LARGEST_FLOAT16 else f"is within a factor of {FLOAT16_HEADROOM} of"
    later = f" {counted(others, 'later tensor')} also came that close to the limit, or exceeded it." if others else ""
    return (
        f"In float32, {role} of {op} reaches {peak:.5g}, which {how} the largest float16, {_LARGEST_FLOAT16}.{later} "
        "Other inputs, or another driver, may overflow."
    )
