"""Checks a model against each term of a contract. A term's check is the function of the same name."""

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
from tflite_testing._inspect.contract import SIDES, Contract, ExpectedSignature, ExpectedTensor, TermVerdict
from tflite_testing._inspect.device_trial import call_somehow, describe_failure, ready, try_on
from tflite_testing._inspect.macs import count_macs, format_cost, heaviest_lines, one_call, unknown_lines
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
_DELEGATION_TIMEOUT_SECONDS = 600

_SHOWN_OF_EACH_KIND = 3


def check(
    model: InspectedModel, contract: Contract, workers: Workers, options: DeviceOptions
) -> dict[str, TermVerdict]:
    """Returns the verdict on each term that the contract gives, by the term's name."""
    contract = _with_exact_op_names(contract, model, workers.worker())
    of_the_file = (allowed_ops, denied_ops, allow_flex, allow_custom_ops, max_size_bytes, fully_quantized)
    checks: dict[str, Callable[..., TermVerdict]] = {
        term.__name__: term for term in (*of_the_file, expected_signatures)
    }
    for in_a_worker in (min_delegated_fraction, max_macs, max_op_versions, max_runtime_version, summary):
        checks[in_a_worker.__name__] = functools.partial(in_a_worker, workers=workers)
    for on_device in (devices, max_arena_bytes):
        checks[on_device.__name__] = functools.partial(on_device, workers=workers, options=options)
    return {name: checks[name](model, getattr(contract, name)) for name in contract.given()}


def render(model: InspectedModel, verdicts: dict[str, TermVerdict]) -> str:
    broken = sum(not verdict.holds for verdict in verdicts.values())
    subject = f"{model.name} ({counted(len(model.all_ops()), 'op')})"
    terms = counted(len(verdicts), "term")
    lines = [f"FAIL: {subject} breaks {broken} of {terms}." if broken else f"PASS: {subject} keeps {terms}.", ""]
    for name, verdict in sorted(verdicts.items(), key=lambda item: item[1].holds):
        lines.append(f"{'ok' if verdict.holds else 'BROKEN':<8}{name}: {verdict.headline}")
        lines += [f"{'':<10}{detail}" for detail in verdict.details]
    return "\n".join(map(one_line, lines))


def _with_exact_op_names(contract: Contract, model: InspectedModel, worker: Worker) -> Contract:
    """The terms, with every op named as a model's operator table would name it."""
    known = [*BUILTIN_NAMES.values(), *(code.name for code in model.op_codes)]
    written = (*contract.allowed_ops, *contract.denied_ops, *contract.max_op_versions)
    if flex_names := [name for name in written if _loose(name).startswith("flex") and name not in known]:
        if has_tensorflow():
            known += worker.call(flex_op_names)
        elif unknown := [name for name in flex_names if _loose(name) not in map(_loose, known)]:
            raise TensorFlowMissing(
                f"The model has no {unknown[0]}, and only TensorFlow can tell whether that op exists. Write "
                f"{_CUSTOM_PREFIX}{unknown[0]} to skip this check of its spelling, or install it. {install_advice()}"
            )

    allowed = tuple(_exact(name, known, "allowed_ops") for name in contract.allowed_ops)
    denied = tuple(_exact(name, known, "denied_ops") for name in contract.denied_ops)
    if both := sorted(set(allowed) & set(denied)):
        raise RequestError(f"allowed_ops and denied_ops both name {', '.join(both)}. Keep each in one of them.")
    versions: dict[str, int] = {}
    for name, version in contract.max_op_versions.items():
        exact = _exact(name, known, "max_op_versions")
        if versions.setdefault(exact, version) != version:
            raise RequestError(f"max_op_versions gives {exact} two values, {versions[exact]} and {version}. Keep one.")
    return replace(contract, allowed_ops=allowed, denied_ops=denied, max_op_versions=versions)


def _exact(name: str, known: list[str], term: str) -> str:
    if name.lower().startswith(_CUSTOM_PREFIX) and (custom := name[len(_CUSTOM_PREFIX) :].strip()):
        return next((other for other in known[len(BUILTIN_NAMES) :] if other.lower() == custom.lower()), custom)
    if name in known:
        return name
    if match := next((other for other in known if _loose(other) == _loose(name)), None):
        return match
    raise RequestError(
        f"{term}: there is no op {name!r}. {nearest(name, known)} "
        f"For a custom op that the model does not hold, write {_CUSTOM_PREFIX}{name}."
    )


def _loose(name: str) -> str:
    """`Conv2D`, `conv_2d` and `tfl.conv_2d` are all CONV_2D."""
    return name.lower().removeprefix("tfl.").replace("_", "")


def allowed_ops(model: InspectedModel, names: Collection[str]) -> TermVerdict:
    return _none_of([op for op in model.all_ops() if not _is_among(op, names)], "outside the list")


def denied_ops(model: InspectedModel, names: Collection[str]) -> TermVerdict:
    return _none_of([op for op in model.all_ops() if _is_among(op, names)], "on the list")


def allow_flex(model: InspectedModel, _: bool) -> TermVerdict:
    return _none_of([op for op in model.all_ops() if op.code.is_flex], "in need of the Flex delegate")


def allow_custom_ops(model: InspectedModel, _: bool) -> TermVerdict:
    return _none_of([op for op in model.all_ops() if op.code.custom is not None and not op.code.is_flex], "custom")


def _is_among(op: Op, names: Collection[str]) -> bool:
    """The name CUSTOM stands for every custom and Flex op."""
    return op.code.name in names or op.code.builtin in names


def max_op_versions(model: InspectedModel, limits: dict[str, int], workers: Workers) -> TermVerdict:
    needs = runtime_needs(model, workers)
    limited = {op: limit for op in needs.codes if (limit := limits.get(op.code.name, limits.get(op.code.builtin)))}
    too_new = [op for op, limit in limited.items() if needs.codes[op].version > limit]
    if needs.doubt and limited and not too_new:
        needs.require_versions("max_op_versions")
        return TermVerdict(False, f"the versions that its ops need cannot be known: {needs.doubt}")
    verdict = _none_of(too_new, "too new", lambda op: f"{_versioned(op, needs)}, where the limit is {limited[op]}")
    return verdict


def max_runtime_version(model: InspectedModel, limit: Release, workers: Workers) -> TermVerdict:
    needs = runtime_needs(model, workers)
    releases = {op: first_release(code) for op, code in needs.codes.items() if code.custom is None}
    if needs.at_least and needs.at_least > limit:
        return TermVerdict(
            False,
            f"the model needs runtime {format_release(needs.at_least)}, and the limit is {format_release(limit)}",
            _newer_than(limit, needs) or ("The model's own min_runtime_version says so.",),
        )
    if needs.doubt:
        needs.require_versions("max_runtime_version")
        return TermVerdict(False, f"the runtime that it needs cannot be known: {needs.doubt}")
    # A converter passes over the ops that it has no release for, so its record cannot vouch for them either,
    # unless it comes from a converter that is newer than our table.
    undated = [op for op, release in releases.items() if release is None]
    if undated and not (needs.recorded and needs.recorded > max(filter(None, releases.values()), default=(0, 0, 0))):
        return _none_of(undated, "of no known runtime release", lambda op: _versioned(op, needs))
    headline = f"the model needs runtime {needs.release}" if needs.release else "there is no builtin op"
    return TermVerdict(True, headline)


def _newer_than(limit: Release, needs: RuntimeNeeds) -> tuple[str, ...]:
    """Lists the ops that need a newer runtime, each with the reason that calls for the newest."""
    reasons = {}
    for op, code in needs.codes.items():
        release, reason = first_release(code) or limit, _versioned(op, needs)
        if op in needs.by_types and needs.by_types[op][0] > release:
            release, reason = needs.by_types[op][0], f"{code.name} with {needs.by_types[op][1]}"
        if release > limit:
            reasons[op] = f"{reason}, new in {format_release(release)}"
    lines = _op_lines(list(reasons), reasons.__getitem__)
    release, reason = needs.by_types.get(None, (limit, ""))
    return (*lines, f"The model has {reason}, new in {format_release(release)}") if release > limit else lines


def _versioned(op: Op, needs: RuntimeNeeds) -> str:
    needed = needs.codes[op].version
    return f"{op.code.name} version {needed}" + f" (the file says {op.code.version})" * (needed != op.code.version)


def max_size_bytes(model: InspectedModel, limit: int) -> TermVerdict:
    outside = f" ({model.size - len(model.content):,} in external buffers)" * bool(model.external_buffers)
    headline = f"the model has {model.size:,} bytes{outside}, and the limit is {limit:,}"
    if model.size <= limit:
        return TermVerdict(True, headline)
    kinds = (f"{kind.replace('_', ' ')} {format_size(size)}" for kind, size in bytes_by_kind(model).items() if size)
    return TermVerdict(False, headline, (", ".join(kinds), *_largest_constants(model)))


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


def max_macs(model: InspectedModel, limit: int, workers: Workers) -> TermVerdict:
    count = count_macs(model, workers, distrust=True)
    cost = count.largest
    headline = f"the count is {format_cost(cost)} for {one_call(count)}, and the limit is {limit:,}"
    details = [f"Cannot count {line}" for line in unknown_lines(model, cost)]
    if cost.at_least > limit:
        details += heaviest_lines(model, cost)
    return TermVerdict(cost.total is not None and cost.total <= limit, headline, tuple(details))


def fully_quantized(model: InspectedModel, _: bool) -> TermVerdict:
    in_float = [op for op in model.all_ops() if _computes_in_float(model, op)]
    if not in_float and not any(tensor.is_quantized for tensor in model.all_tensors()):
        return TermVerdict(False, "the model has no quantized tensor")
    return _none_of(in_float, "left in float")


def _computes_in_float(model: InspectedModel, op: Op) -> bool:
    """Quantizing a float input and dequantizing an output are the model's edges, and do not count."""
    floats = {tensor.index for tensor in model.tensors_of(op, op.inputs + op.outputs) if is_inexact(tensor.dtype)}
    for entry in model.entries.values():
        if entry.subgraph == op.subgraph and op.code.builtin == "QUANTIZE":
            floats -= set(entry.inputs.values()) & set(op.inputs)
        if entry.subgraph == op.subgraph and op.code.builtin == "DEQUANTIZE":
            floats -= set(entry.outputs.values()) & set(op.outputs)
    return bool(floats)


def min_delegated_fraction(model: InspectedModel, least: float, workers: Workers) -> TermVerdict:
    if not model.all_ops():
        return TermVerdict(False, "the model has no op for XNNPACK to take")
    worker, loaded = workers.worker(XNNPACK), WorkerObject(Xnnpack().load, (model,))
    try:
        left = worker.call(methodcaller("undelegated_ops"), loaded, timeout=_DELEGATION_TIMEOUT_SECONDS)
    except ModelError as finding:
        return TermVerdict(
            False, "the model does not load, so XNNPACK takes none of it", tuple(finding.message.splitlines())
        )
    except Crash as crash:
        return TermVerdict(False, f"the runtime {crash} while it loaded the model with XNNPACK")
    taken = len(model.all_ops()) - len(left)
    share = taken / len(model.all_ops())
    headline = (
        f"XNNPACK takes {taken:,} of {counted(len(model.all_ops()), 'op')} ({math.floor(share * 1000) / 1000:g}), "
        f"and the minimum is {least:g}"
    )
    if share >= least:
        return TermVerdict(True, headline)
    return TermVerdict(False, f"{headline}. It leaves", _op_lines(left, _op_name))


def devices(model: InspectedModel, _: tuple[str, ...], workers: Workers, options: DeviceOptions) -> TermVerdict:
    trials = [try_on(device, model, workers) for device in find_devices(options, defaults=())]
    failing = [trial.device.name for trial in trials if not trial.runs_all]
    names = ", ".join(failing or (trial.device.name for trial in trials))
    details = (line for trial in trials for line in (trial.headline, *(f"  {one}" for one in trial.details)))
    if not model.all_ops():
        return TermVerdict(False, f"the model has no op to run on {names}")
    if failing and all(trial.runs_all or trial.is_inconclusive for trial in trials):
        return TermVerdict(
            False, f"no call succeeded on {names}, so it is unknown whether the model runs", tuple(details)
        )
    return TermVerdict(not failing, f"{'not ' * bool(failing)}every op runs on {names}", tuple(details))


def max_arena_bytes(model: InspectedModel, limit: int, workers: Workers, options: DeviceOptions) -> TermVerdict:
    micro = ready(Micro(options), model, workers)
    arena = workers.worker(micro.name).call(_arena_bytes, micro, model, timeout=micro.timeout)
    if isinstance(arena, TermVerdict):
        return arena
    is_dynamic = any(None in (spec.shape or ()) for one in model.signatures().values() for spec in one.inputs.values())
    needs = f"TFLite Micro needs an arena of {counted(arena, 'byte')}{', with dynamic dimensions as 1' * is_dynamic}"
    return TermVerdict(arena <= limit, f"{needs}, and the limit is {limit:,}")


def _arena_bytes(micro: Micro, model: Flatbuffer) -> int | TermVerdict:
    """Returns the least arena in which the model runs, or the failure if it runs in none."""
    verb, past = "load", "loaded"
    try:
        loaded = micro.load(model)
        verb, past = "run", "ran"
        call_somehow(loaded, min(model.entries, key=lambda key: model.entries[key].subgraph))
    except (ModelError, Crash) as error:
        details = describe_failure(micro, error, past), 'devices = ["micro"] names every op that it lacks.'
        return TermVerdict(False, f"the model's arena cannot be measured, since it does not {verb}", details)
    arena = loaded.facts().arena_bytes
    assert arena is not None
    return arena


def expected_signatures(model: InspectedModel, expected: dict[str, ExpectedSignature]) -> TermVerdict:
    actual = model.signatures()
    # A model without signatures can still be held to its tensors, but it does not have the bare key.
    if not model.has_signatures and not any(expected.values()):
        return TermVerdict(False, "the model has no signatures", _as_written(actual))
    differences = list(_differences(expected, actual))
    if differences:
        return TermVerdict(False, counted(len(differences), "difference"), (*differences, *_as_written(actual)))
    if not model.has_signatures:
        return TermVerdict(
            True, "the inputs and outputs are as expected, by their tensors' names: there is no signature"
        )
    return TermVerdict(True, f"{', '.join(actual)} as expected")


def _differences(expected: dict[str, ExpectedSignature], actual: dict[str, Signature]) -> Iterator[str]:
    yield from (f"The signature {key} is missing." for key in expected if key not in actual)
    yield from (f"The signature {key} is not expected." for key in actual if key not in expected)
    for key, signature in actual.items():
        for side, tensors in expected.get(key, {}).items():
            specs = {tensor_name(name): spec for name, spec in getattr(signature, side).items()}
            for name in tensors | specs:
                if problem := _problem(tensors.get(name), specs.get(name)):
                    yield f"{key}: the {side.removesuffix('s')} {name} {problem}."


def _problem(expected: ExpectedTensor | None, spec: TensorSpec | None) -> str | None:
    if spec is None:
        return "is missing"
    if expected is None:
        return "is not expected"
    shape = "" if expected.shape is None else format_shape(None if isinstance(expected.shape, str) else expected.shape)
    if expected.dtype in (None, spec.dtype) and shape in ("", format_shape(spec.shape)):
        return None
    unranked = ", of unknown rank" * (spec.shape is None)
    return f"is {spec.describe()}{unranked}, not {expected.dtype or ''}{shape}"


def _as_written(signatures: dict[str, Signature]) -> tuple[str, ...]:
    value = {
        key: {side: {name: spec.describe() for name, spec in getattr(signature, side).items()} for side in SIDES}
        for key, signature in signatures.items()
    }
    return ("To accept the model as it is:", f"  expected_signatures = {json.dumps(value, ensure_ascii=False)}")


def _op_lines(ops: Sequence[Op], kind_of: Callable[[Op], str]) -> tuple[str, ...]:
    """Every kind of op, and the first few layers of each."""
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


def _none_of(ops: Sequence[Op], what: str, kind_of: Callable[[Op], str] = _op_name) -> TermVerdict:
    """The verdict of a term that `ops` break. `what` describes them, as in "on the list"."""
    if not ops:
        return TermVerdict(True, f"no op is {what}")
    return TermVerdict(
        False, f"{counted(len(ops), 'op')} {'is' if len(ops) == 1 else 'are'} {what}", _op_lines(ops, kind_of)
    )
