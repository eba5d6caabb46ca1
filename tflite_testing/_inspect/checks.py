"""Runs the checks of a contract on a model. Each field of `Contract` is checked by the function of the same name."""

import functools
import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from operator import methodcaller

from tflite_testing._core.errors import Crash, ModelError, RequestError, nearest
from tflite_testing._core.prose import counted, one_line
from tflite_testing._core.tensors import Signature, TensorSpec, format_shape, is_inexact
from tflite_testing._devices.host.devices import Xnnpack
from tflite_testing._devices.micro import Micro
from tflite_testing._devices.table import find_devices
from tflite_testing._frameworks.tensorflow.analyzer import flex_op_names
from tflite_testing._frameworks.tensorflow.importing import (
    TensorFlowMissing,
    has_tensorflow,
    install_advice,
)
from tflite_testing._inspect.contract import SIDES, CheckResult, Contract, ExpectedSignature, ExpectedTensor
from tflite_testing._inspect.costs import CostMeter, machines_to_time, max_heap_bytes, max_instructions, max_latency_ms
from tflite_testing._inspect.device_trial import describe_failure, invoke_with_synthetic_inputs, prepare_device, try_on
from tflite_testing._inspect.macs import count_macs, describe_call, format_cost, heaviest_lines, unknown_lines
from tflite_testing._inspect.model import InspectedModel, bytes_by_kind, format_size
from tflite_testing._inspect.runtime_versions import RuntimeNeeds, first_release, format_release, runtime_needs
from tflite_testing._inspect.summary import summary
from tflite_testing._options.conversion import XNNPACK
from tflite_testing._options.parsing import Release, tensor_name
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import BUILTIN_NAMES, Flatbuffer, Op, Tensor
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.pool import Workers
from tflite_testing._workers.worker import Worker

_CUSTOM_PREFIX = "custom:"
_LARGEST_CONSTANTS_SHOWN = 5
_SHOWN_OF_EACH_KIND = 3
_DELEGATION_TIMEOUT_SECONDS = 600


def check(
    model: InspectedModel, contract: Contract, workers: Workers, options: DeviceOptions
) -> dict[str, CheckResult]:
    """Runs every check that the contract sets, and returns the results by check name."""
    if contract.max_latency_ms:
        machines_to_time(options)  # Reports a usage error before any slow check.
    contract = _with_exact_op_names(contract, model, workers.worker())
    file_checks = (allowed_ops, denied_ops, allow_flex, allow_custom_ops, max_size_bytes, fully_quantized)
    checks: dict[str, Callable[..., CheckResult]] = {
        function.__name__: function for function in (*file_checks, expected_signatures)
    }
    for function in (min_delegated_fraction, max_macs, max_op_versions, max_runtime_version, summary):
        checks[function.__name__] = functools.partial(function, workers=workers)
    for device_check in (devices, max_arena_bytes, max_latency_ms):
        checks[device_check.__name__] = functools.partial(device_check, workers=workers, options=options)
    meter = CostMeter(model, workers, options)
    checks["max_instructions"] = lambda _, limit: max_instructions(meter, limit)
    checks["max_heap_bytes"] = lambda _, limit: max_heap_bytes(meter, limit)
    return {name: checks[name](model, getattr(contract, name)) for name in contract.given()}


def render(model: InspectedModel, results: dict[str, CheckResult]) -> str:
    """Formats the results for the terminal: the overall verdict, then each check, with the failed ones first."""
    failed = sum(not result.passed for result in results.values())
    subject = f"{model.name} ({counted(len(model.all_ops()), 'op')})"
    checks = counted(len(results), "check")
    if failed:
        lines = [f"FAIL: {subject} fails {failed} of {checks}.", ""]
    else:
        lines = [f"PASS: {subject} passes {len(results)} of {checks}.", ""]
    for name, result in sorted(results.items(), key=lambda item: item[1].passed):
        lines.append(f"{'ok' if result.passed else 'FAIL':<8}{name}: {result.headline}")
        lines += [f"{'':<10}{detail}" for detail in result.details]
    return "\n".join(map(one_line, lines))


def _with_exact_op_names(contract: Contract, model: InspectedModel, worker: Worker) -> Contract:
    """Returns the contract with each op name spelled as in a model's operator table, as CONV_2D for Conv2D."""
    known = [*BUILTIN_NAMES.values(), *(code.name for code in model.op_codes)]
    written = (*contract.allowed_ops, *contract.denied_ops, *contract.max_op_versions)
    if flex_names := [name for name in written if _normalized(name).startswith("flex") and name not in known]:
        if has_tensorflow():
            known += worker.call(flex_op_names)
        elif unknown := [name for name in flex_names if _normalized(name) not in map(_normalized, known)]:
            raise TensorFlowMissing(
                f"The model has no {unknown[0]}, and only TensorFlow can tell whether that op exists. Write "
                f"{_CUSTOM_PREFIX}{unknown[0]} to skip the spelling check, or install TensorFlow. {install_advice()}"
            )

    allowed = tuple(_exact_op_name(name, known, "allowed_ops") for name in contract.allowed_ops)
    denied = tuple(_exact_op_name(name, known, "denied_ops") for name in contract.denied_ops)
    if both := sorted(set(allowed) & set(denied)):
        raise RequestError(f"allowed_ops and denied_ops both name {', '.join(both)}. Keep each in one of them.")
    versions: dict[str, int] = {}
    for name, version in contract.max_op_versions.items():
        exact = _exact_op_name(name, known, "max_op_versions")
        if versions.setdefault(exact, version) != version:
            raise RequestError(f"max_op_versions gives {exact} two values, {versions[exact]} and {version}. Keep one.")
    return replace(contract, allowed_ops=allowed, denied_ops=denied, max_op_versions=versions)


def _exact_op_name(name: str, known: list[str], check_name: str) -> str:
    """Returns the entry of `known` that a user's op name refers to. A `custom:` name need not be in `known`."""
    if name.lower().startswith(_CUSTOM_PREFIX) and (custom := name[len(_CUSTOM_PREFIX) :].strip()):
        return next((other for other in known[len(BUILTIN_NAMES) :] if other.lower() == custom.lower()), custom)
    if name in known:
        return name
    if match := next((other for other in known if _normalized(other) == _normalized(name)), None):
        return match
    raise RequestError(
        f"{check_name}: there is no op {name!r}. {nearest(name, known)} "
        f"For a custom op that is not in the model, write {_CUSTOM_PREFIX}{name}."
    )


def _normalized(name: str) -> str:
    """Returns an op name in a form for matching, in which `Conv2D`, `CONV_2D` and `tfl.conv_2d` are equal."""
    return name.lower().removeprefix("tfl.").replace("_", "")


def allowed_ops(model: InspectedModel, names: Collection[str]) -> CheckResult:
    return _require_none([op for op in model.all_ops() if not _is_among(op, names)], "outside the allowed list")


def denied_ops(model: InspectedModel, names: Collection[str]) -> CheckResult:
    return _require_none([op for op in model.all_ops() if _is_among(op, names)], "on the denied list")


def allow_flex(model: InspectedModel, _: bool) -> CheckResult:
    return _require_none([op for op in model.all_ops() if op.code.is_flex], "dependent on the Flex delegate")


def allow_custom_ops(model: InspectedModel, _: bool) -> CheckResult:
    return _require_none([op for op in model.all_ops() if op.code.custom is not None and not op.code.is_flex], "custom")


def _is_among(op: Op, names: Collection[str]) -> bool:
    """Returns whether `names` includes the op. The name CUSTOM matches every custom and Flex op."""
    return op.code.name in names or op.code.builtin in names


def max_op_versions(model: InspectedModel, limits: dict[str, int], workers: Workers) -> CheckResult:
    """Checks that no op needs a newer version than `limits` allows for its name."""
    needs = runtime_needs(model, workers)
    limited = {op: limit for op in needs.codes if (limit := limits.get(op.code.name, limits.get(op.code.builtin)))}
    too_new = [op for op, limit in limited.items() if needs.codes[op].version > limit]
    if needs.unknown_reason and limited and not too_new:
        needs.require_versions("max_op_versions")
        return CheckResult(False, f"the op versions that the model needs cannot be known: {needs.unknown_reason}")
    return _require_none(
        too_new, "too new", lambda op: f"{_name_and_version(op, needs)}, where the limit is {limited[op]}"
    )


def max_runtime_version(model: InspectedModel, limit: Release, workers: Workers) -> CheckResult:
    """Checks that the runtime release `limit` is new enough for the model's op versions and tensor types."""
    needs = runtime_needs(model, workers)
    releases = {op: first_release(code) for op, code in needs.codes.items() if code.custom is None}
    if needs.at_least and needs.at_least > limit:
        return CheckResult(
            False,
            f"the model needs runtime {format_release(needs.at_least)}, and the limit is {format_release(limit)}",
            _ops_needing_newer_runtime(limit, needs)
            or ("That comes from the min_runtime_version in the model's metadata.",),
        )
    if needs.unknown_reason:
        needs.require_versions("max_runtime_version")
        return CheckResult(False, f"the runtime that the model needs cannot be known: {needs.unknown_reason}")
    # A converter skips ops with no known release when it records min_runtime_version. So the record covers those ops
    # only if it comes from a converter that is newer than our table.
    undated = [op for op, release in releases.items() if release is None]
    newest_known = max(filter(None, releases.values()), default=(0, 0, 0))
    if undated and not (needs.recorded and needs.recorded > newest_known):
        return _require_none(undated, "of no known runtime release", lambda op: _name_and_version(op, needs))
    headline = f"the model needs runtime {needs.release}" if needs.release else "there is no builtin op"
    return CheckResult(True, headline)


def _ops_needing_newer_runtime(limit: Release, needs: RuntimeNeeds) -> tuple[str, ...]:
    """Lists the ops that need a runtime newer than `limit`, each with the feature that needs the newest release."""
    reasons = {}
    for op, code in needs.codes.items():
        release, reason = first_release(code) or limit, _name_and_version(op, needs)
        if op in needs.by_types and needs.by_types[op][0] > release:
            release, reason = needs.by_types[op][0], f"{code.name} with {needs.by_types[op][1]}"
        if release > limit:
            reasons[op] = f"{reason}, new in {format_release(release)}"
    lines = _op_lines(list(reasons), reasons.__getitem__)
    release, reason = needs.by_types.get(None, (limit, ""))
    return (*lines, f"The model has {reason}, new in {format_release(release)}") if release > limit else lines


def _name_and_version(op: Op, needs: RuntimeNeeds) -> str:
    needed = needs.codes[op].version
    text = f"{op.code.name} version {needed}"
    return text if needed == op.code.version else f"{text} (the file says {op.code.version})"


def max_size_bytes(model: InspectedModel, limit: int) -> CheckResult:
    """Checks the model's size, including external weights. A failure lists the largest constants."""
    outside = f" ({model.size - len(model.content):,} in external buffers)" if model.external_buffers else ""
    headline = f"the model has {model.size:,} bytes{outside}, and the limit is {limit:,}"
    if model.size <= limit:
        return CheckResult(True, headline, value=model.size)
    kinds = (f"{kind.replace('_', ' ')} {format_size(size)}" for kind, size in bytes_by_kind(model).items() if size)
    return CheckResult(False, headline, (", ".join(kinds), *_largest_constants(model)), model.size)


def _largest_constants(model: InspectedModel) -> list[str]:
    first_readers: dict[tuple[int, int], tuple[Tensor, Op]] = {}
    for op in model.all_ops():
        for tensor in model.tensors_of(op, op.inputs):
            first_readers.setdefault((tensor.buffer, tensor.external_buffer), (tensor, op))
    by_size = sorted(first_readers.values(), key=lambda pair: -model.constant_size(pair[0]))
    return [
        f"{format_size(size)}: {tensor.dtype}{format_shape(tensor.shape)} "
        f"of {op.code.name} {op.position}, layer {op.layer}"
        for tensor, op in by_size[:_LARGEST_CONSTANTS_SHOWN]
        if (size := model.constant_size(tensor))
    ]


def max_macs(model: InspectedModel, limit: int, workers: Workers) -> CheckResult:
    """Checks the multiply-accumulates of the most expensive signature. Fails if any op cannot be counted."""
    count = count_macs(model, workers, always_run=True)
    cost = count.largest
    headline = f"the count is {format_cost(cost)} for {describe_call(count)}, and the limit is {limit:,}"
    details = [f"Cannot count {line}" for line in unknown_lines(model, cost)]
    if cost.at_least > limit:
        details += heaviest_lines(model, cost)
    return CheckResult(cost.total is not None and cost.total <= limit, headline, tuple(details), cost.total)


def fully_quantized(model: InspectedModel, _: bool) -> CheckResult:
    """Checks that the model is quantized, and that no op computes in float."""
    in_float = [op for op in model.all_ops() if _computes_in_float(model, op)]
    if not in_float and not any(tensor.is_quantized for tensor in model.all_tensors()):
        return CheckResult(False, "the model has no quantized tensor")
    return _require_none(in_float, "left in float")


def _computes_in_float(model: InspectedModel, op: Op) -> bool:
    """Returns whether the op has a float tensor, other than a model input it quantizes or an output it dequantizes."""
    floats = {tensor.index for tensor in model.tensors_of(op, op.inputs + op.outputs) if is_inexact(tensor.dtype)}
    for entry in model.entries.values():
        if entry.subgraph == op.subgraph and op.code.builtin == "QUANTIZE":
            floats -= set(entry.inputs.values()) & set(op.inputs)
        if entry.subgraph == op.subgraph and op.code.builtin == "DEQUANTIZE":
            floats -= set(entry.outputs.values()) & set(op.outputs)
    return bool(floats)


def min_delegated_fraction(model: InspectedModel, minimum: float, workers: Workers) -> CheckResult:
    """Checks that at least the fraction `minimum` of the model's ops is delegated to XNNPACK."""
    if not model.all_ops():
        return CheckResult(False, "the model has no op to delegate to XNNPACK")
    worker, loaded = workers.worker(XNNPACK), WorkerObject(Xnnpack().load, (model,))
    try:
        undelegated = worker.call(methodcaller("undelegated_ops"), loaded, timeout=_DELEGATION_TIMEOUT_SECONDS)
    except ModelError as finding:
        return CheckResult(
            False, "the model does not load, so no op is delegated to XNNPACK", tuple(finding.message.splitlines())
        )
    except Crash as crash:
        return CheckResult(False, f"the runtime {crash} while it loaded the model with XNNPACK")
    delegated = len(model.all_ops()) - len(undelegated)
    fraction = delegated / len(model.all_ops())
    headline = (
        f"{delegated:,} of {counted(len(model.all_ops()), 'op')} delegated to XNNPACK "
        f"({math.floor(fraction * 1000) / 1000:g}), and the minimum is {minimum:g}"
    )
    if fraction >= minimum:
        return CheckResult(True, headline, value=fraction)
    return CheckResult(False, f"{headline}. Not delegated:", _op_lines(undelegated, _op_name), fraction)


def devices(model: InspectedModel, _: tuple[str, ...], workers: Workers, options: DeviceOptions) -> CheckResult:
    """Checks that each device in `options` runs every op of the model, with no fallback to the CPU."""
    trials = [try_on(device, model, workers) for device in find_devices(options, defaults=())]
    failing = [trial.device.name for trial in trials if not trial.runs_all]
    names = ", ".join(failing or (trial.device.name for trial in trials))
    details = []
    for trial in trials:
        details += [trial.headline, *(f"  {line}" for line in trial.details)]
    if not model.all_ops():
        return CheckResult(False, f"the model has no op to run on {names}")
    if failing and all(trial.runs_all or trial.is_inconclusive for trial in trials):
        return CheckResult(
            False, f"no call succeeded on {names}, so it is unknown whether the model runs", tuple(details)
        )
    headline = f"not every op runs on {names}" if failing else f"every op runs on {names}"
    on_cpu = [
        trial.total - trial.delegated for trial in trials if trial.device.falls_back and trial.delegated is not None
    ]
    return CheckResult(not failing, headline, tuple(details), max(on_cpu, default=None))


def max_arena_bytes(model: InspectedModel, limit: int, workers: Workers, options: DeviceOptions) -> CheckResult:
    """Checks that the model runs on TFLite Micro in a tensor arena of at most `limit` bytes."""
    micro = prepare_device(Micro(options), model, workers)
    arena = workers.worker(micro.name).call(_arena_bytes, micro, model, timeout=micro.timeout)
    if isinstance(arena, CheckResult):
        return arena
    needs = f"TFLite Micro needs an arena of {counted(arena, 'byte')}"
    inputs = [spec for signature in model.signatures().values() for spec in signature.inputs.values()]
    if any(None in (spec.shape or ()) for spec in inputs):
        needs += ", with dynamic dimensions as 1"
    return CheckResult(arena <= limit, f"{needs}, and the limit is {limit:,}", value=arena)


def _arena_bytes(micro: Micro, model: Flatbuffer) -> int | CheckResult:
    """Returns the size of the smallest arena in which the model runs, or a failed result if it does not run."""
    verb, past = "load", "loaded"
    try:
        loaded = micro.load(model)
        verb, past = "run", "ran"
        invoke_with_synthetic_inputs(loaded, min(model.entries, key=lambda key: model.entries[key].subgraph))
    except (ModelError, Crash) as error:
        details = describe_failure(micro, error, past), 'Add devices = ["micro"] to list the unsupported ops.'
        return CheckResult(False, f"the model's arena cannot be measured, since it does not {verb}", details)
    arena = loaded.facts().arena_bytes
    assert arena is not None
    return arena


def expected_signatures(model: InspectedModel, expected: dict[str, ExpectedSignature]) -> CheckResult:
    """Checks that the model has exactly the expected signatures, with the expected inputs and outputs."""
    actual = model.signatures()
    # A model without signatures can be checked by its tensors, but fails a check that names only signature keys.
    if not model.has_signatures and not any(expected.values()):
        return CheckResult(False, "the model has no signatures", _suggestion_lines(actual))
    differences = list(_signature_differences(expected, actual))
    if differences:
        return CheckResult(False, counted(len(differences), "difference"), (*differences, *_suggestion_lines(actual)))
    if not model.has_signatures:
        return CheckResult(
            True, "the inputs and outputs are as expected (matched by tensor name, as the model has no signature)"
        )
    return CheckResult(True, f"{', '.join(actual)} as expected")


def _signature_differences(expected: dict[str, ExpectedSignature], actual: dict[str, Signature]) -> Iterator[str]:
    yield from (f"The signature {key} is missing." for key in expected if key not in actual)
    yield from (f"The signature {key} is not expected." for key in actual if key not in expected)
    for key, signature in actual.items():
        for side, tensors in expected.get(key, {}).items():
            specs = {tensor_name(name): spec for name, spec in getattr(signature, side).items()}
            for name in tensors | specs:
                if problem := _tensor_mismatch(tensors.get(name), specs.get(name)):
                    yield f"{key}: the {side.removesuffix('s')} {name} {problem}."


def _tensor_mismatch(expected: ExpectedTensor | None, spec: TensorSpec | None) -> str | None:
    """Returns how a tensor differs from what is expected, such as "is missing", or None if it matches."""
    if spec is None:
        return "is missing"
    if expected is None:
        return "is not expected"
    shape = "" if expected.shape is None else format_shape(None if isinstance(expected.shape, str) else expected.shape)
    if expected.dtype in (None, spec.dtype) and shape in ("", format_shape(spec.shape)):
        return None
    unranked = ", of unknown rank" if spec.shape is None else ""
    return f"is {spec.describe()}{unranked}, not {expected.dtype or ''}{shape}"


def _suggestion_lines(signatures: dict[str, Signature]) -> tuple[str, ...]:
    """Returns lines that show the `expected_signatures` value which would accept these signatures."""
    value = {
        key: {side: {name: spec.describe() for name, spec in getattr(signature, side).items()} for side in SIDES}
        for key, signature in signatures.items()
    }
    return ("To accept the model as it is:", f"  expected_signatures = {json.dumps(value, ensure_ascii=False)}")


def _op_lines(ops: Sequence[Op], kind_of: Callable[[Op], str]) -> tuple[str, ...]:
    """Returns lines that group the ops by `kind_of`, with each group's count and its first few layers."""
    kinds: dict[str, list[Op]] = {}
    for op in ops:
        kinds.setdefault(kind_of(op), []).append(op)
    lines = []
    for kind, group in kinds.items():
        lines.append(f"{kind}: {counted(len(group), 'op')}")
        lines += [f"  {op.position}, layer {op.layer or '(unnamed)'}" for op in group[:_SHOWN_OF_EACH_KIND]]
        if len(group) > _SHOWN_OF_EACH_KIND:
            lines.append(f"  and {len(group) - _SHOWN_OF_EACH_KIND:,} more")
    return tuple(lines)


def _op_name(op: Op) -> str:
    return op.code.name


def _require_none(ops: Sequence[Op], what: str, kind_of: Callable[[Op], str] = _op_name) -> CheckResult:
    """Returns a result that passes only if `ops` is empty. `what` describes such ops, as in "too new"."""
    if not ops:
        return CheckResult(True, f"no op is {what}")
    return CheckResult(
        False, f"{counted(len(ops), 'op')} {'is' if len(ops) == 1 else 'are'} {what}", _op_lines(ops, kind_of)
    )
