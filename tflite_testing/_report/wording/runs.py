"""Converting a model, pairing its names with the reference's, its samples, and running it on a device."""

from collections.abc import Sequence

from tflite_testing._compare.thresholds import FLOAT16_HEADROOM
from tflite_testing._core.prose import counted, first_few
from tflite_testing._core.tensors import format_shape

_LARGEST_FLOAT16 = 65504
_MOST_SHAPES = 6


# Converting


def conversion_failed(error: str, known_bug: Sequence[str], log: str) -> str:
    return "\n".join([error, *known_bug, log])


def log_saved(path: str, in_test_outputs: bool) -> str:
    return f"The whole log is in {path}" + (", among the test's outputs in bazel-testlogs" if in_test_outputs else "")


def mode_changed_nothing(mode: str) -> str:
    return f"The mode {mode} changed nothing: these are the default mode's bytes."


def quantized_end(type: str, scale: float, zero_point: int) -> str:
    return f"{type}, scale {scale:.7g}, zero point {zero_point}"


# Pairing names


def missing_signature(key: str, keys: Sequence[str]) -> str:
    return (
        f"The TFLite model has no signature {key}; it has {', '.join(keys)}. "
        "To test only those, name them in `signatures`."
    )


def extra_input(name: str, known: Sequence[str]) -> str:
    return f"The TFLite model takes an input {name} that the reference lacks (it has {', '.join(known)})."


def missing_input(name: str) -> str:
    return f"The TFLite model has no input {name}."


def input_type_differs(name: str, model: str, reference: str) -> str:
    return f"The input {name} is {model} in the TFLite model, and {reference} in the reference."


def input_shape_differs(name: str, model: str, reference: str) -> str:
    return f"{input_type_differs(name, model, reference)} If the app resizes it, give that shape as input_layer_shape."


def input_narrowed(name: str, reference: str, model: str) -> str:
    return f"The input {name} is {reference}, but {model} in the TFLite model."


def missing_output(name: str, key: str, known: Sequence[str]) -> str:
    return (
        f"The TFLite model has no output {name} in {key}; it has {', '.join(known)}. "
        "To test only those, name them in output_layer."
    )


def extra_output(name: str, known: Sequence[str]) -> str:
    return (
        f"The TFLite model has an output {name} that the reference lacks (it has {', '.join(known)}). "
        "Name the outputs to test in output_layer."
    )


def signature_paired(reference: str, model: str) -> str:
    return f"The keys differ, so the signature {reference} was paired with {model}."


def tensor_paired(reference: str, model: str) -> str:
    return f"The names differ, so {reference} was paired with the TFLite model's {model}."


# Samples


def unused_arrays(names: Sequence[str], has_labels: bool) -> str:
    hint = "" if has_labels else " If one holds the true answers, name it as labels."
    return f"These arrays of input_data are for no input, and were left out: {first_few(names, 8)}.{hint}"


def image_scaling(name: str, layout: str, scale: str, is_given: bool) -> str:
    hint = "" if is_given else " To change that, give input_ranges."
    return f"Each picture went into {name} {layout}, and from black to white it was scaled to {scale}.{hint}"


def narrow_calibration(name: str, source: tuple[float, float], calibrated: tuple[float, float]) -> str:
    return (
        f"The source takes {name} from {source[0]:.5g} to {source[1]:.5g}, but the TFLite model was calibrated on "
        f"only {calibrated[0]:.3g} to {calibrated[1]:.3g}. If that is meant, say so with input_ranges."
    )


def long_call_sequence(calls: int) -> str:
    return f"The reference keeps state, so one interpreter was called {calls} times in a row."


def quantized_on_synthetic_inputs() -> str:
    return "This is a quantized verdict on synthetic inputs. Real ones (input_data) would say more."


def edge_cases_saturate(kinds: Sequence[str]) -> str:
    return (
        f"Integer activations saturate by design, so {' and '.join(kinds)} samples were checked only for NaN and inf."
    )


def no_nonfinite_sample() -> str:
    return "No nonfinite sample was drawn: the model has no float input without a range."


def shapes_tried(inputs: Sequence[tuple[str, Sequence[Sequence[int]]]], count: int) -> str:
    tried = "; ".join(f"{name} {' '.join(map(format_shape, shapes[:_MOST_SHAPES]))}" for name, shapes in inputs)
    return f"Shapes: {tried}{' and more' if count > _MOST_SHAPES else ''}."


def failing_sample_is_real() -> str:
    return "The saved failing sample holds your real data. Check before you share it."


# Running


def run_error(error: str, when: str) -> str:
    return f"{error.rstrip('.')} ({when})."


def run_crash(crash: str, hung: bool, when: str) -> str:
    return f"The interpreter {crash} {when}." + (" If it is only slow, raise --run_timeout." if hung else "")


def while_loading(again: bool) -> str:
    return "while loading the model again" if again else "while loading the model"


def unsupported_ops(device: str, kernels: Sequence[str], reasons: Sequence[str], has_packed_weights: bool) -> str:
    kinds = ", ".join(dict.fromkeys(kernels))
    lines = [f"{device} cannot run {counted(len(kernels), 'op')} of the model: {kinds}.", *reasons]
    if has_packed_weights:
        lines.append(
            "It has no kernels for float16 or dynamic-range weights. Convert in float, or --quantization=int8."
        )
    return "\n".join(lines)


def device_took_no_op(device: str) -> str:
    return f"The test is vacuous: {device} took no op, so it says nothing about that device."


def shapes_from_file(device: str) -> str:
    return (
        f"{device} takes each tensor's shape from the file, which stores 1 for every dynamic dimension. "
        "If that is too small, fix the inputs' shapes with input_layer_shape."
    )


def fewer_samples(taken: int, total: int, asked: bool) -> str:
    why = "As asked" if asked else "Since it is slow"
    return f"{why}, it took only {taken} of {total:,} samples (--device_samples)."


def fewer_shapes(resizes: bool) -> str:
    if resizes:
        return "It took only the samples with a batch of one. To try other shapes, give dim_sizes."
    return "It cannot resize, so it took only the samples in which each dynamic dimension is 1."


def overflow_unknown() -> str:
    return "The host cannot run the model, so nothing is known of how near it comes to overflow."


def near_overflow(role: str, op: str, peak: float, others: int) -> str:
    how = "is past" if peak > _LARGEST_FLOAT16 else f"is within a factor of {FLOAT16_HEADROOM} of"
    later = f" {counted(others, 'later tensor')} came as near, or went past it." if others else ""
    return (
        f"In float32, {role} of {op} reaches {peak:.5g}, which {how} the largest float16, {_LARGEST_FLOAT16}.{later} "
        "Other inputs, or another driver, may overflow."
    )
