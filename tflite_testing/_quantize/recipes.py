"""Quantizes a float model with ai-edge-quantizer, inside the worker."""

import contextlib
import importlib
import io
import json
import re
import threading
from types import SimpleNamespace
from typing import Any

from tflite_testing._core.errors import ConversionFailed, RequestError, nearest
from tflite_testing._frameworks.tensorflow import calibration
from tflite_testing._frameworks.tensorflow.converter_errors import CALIBRATING, summarize
from tflite_testing._frameworks.tensorflow.source import Source
from tflite_testing._options.conversion import ConversionOptions, Recipe
from tflite_testing._options.table import InputOptions
from tflite_testing._quantize.float_layers import FloatLayers
from tflite_testing._quantize.lookups import with_embedding_lookups
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.add_ons import QUANTIZER, import_add_on

_UNTOUCHED = "no_quantize"
_FORM = 'It should be a JSON list of rules, each with "regex", "operation", "algorithm_key" and "op_config".'


def read_rules(recipe: Recipe) -> list[dict[str, Any]]:
    """Raises RequestError if the quantizer does not take them."""
    try:
        rules = _named_rules(recipe.name) if recipe.content is None else json.loads(recipe.content)
        _manager(rules)
        idle = [number for number, rule in enumerate(rules, 1) if _suits_no_op(rule)]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise RequestError(f"--quantization_recipe: {recipe.name} is no recipe: {problem}. {_FORM}") from None
    if not rules:
        raise RequestError(f"--quantization_recipe: {recipe.name} is empty. {_FORM}")
    if idle:
        raise RequestError(
            f"--quantization_recipe: the quantizer supports rule {idle[0]} of {recipe.name} for no op. "
            'Check its values, such as "num_bits": 8 and "granularity": "CHANNELWISE".'
        )
    return rules


def quantize(
    float_model: bytes, rules: list[dict[str, Any]], source: Source, options: ConversionOptions, inputs: InputOptions
) -> tuple[bytes, bool]:
    """The model, which needs signatures, and whether it was calibrated."""
    flatbuffer = Flatbuffer.read(float_model)
    float_layers = FloatLayers(flatbuffer, options.float_layers, source)
    rules = rules + [
        {"regex": f"(^|;){re.escape(name)};", "operation": "*", "algorithm_key": _UNTOUCHED}
        for name in float_layers.tensor_names()
    ]
    manager = _manager(rules)

    def quantizes(operation: str, name: str) -> bool:
        return manager.get_quantization_configs(operation, f"{name};")[0] != _UNTOUCHED

    flatbuffer = with_embedding_lookups(
        flatbuffer, lambda name: quantizes("EMBEDDING_LOOKUP", name) and not quantizes("GATHER", name)
    )
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # Its progress bars would put times into a build's log.
            quantizer = _part("quantizer").Quantizer(bytes(flatbuffer.content), rules)
            ranges = _ranges(flatbuffer, rules, source, inputs) if quantizer.need_calibration else None
            result = quantizer.quantize(ranges, enable_progress_bar=False, enable_progress_report=False)
    except (RequestError, ConversionFailed, OSError, MemoryError):
        raise
    except Exception as error:  # It raises many types.
        calibration.require_valid_samples(source, inputs)
        message = f"ai-edge-quantizer failed: {summarize(str(error))}\nTry another recipe, or --float_layers."
        raise ConversionFailed(message, f"{type(error).__name__}: {error}") from None
    model = bytes(result.quantized_model)
    float_layers.require_in_float(model)
    return model, ranges is not None


def _part(name: str) -> Any:
    import_add_on(QUANTIZER)
    importlib.import_module("tqdm").tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a worker leaks.
    return importlib.import_module(f"{QUANTIZER}.{name}")


def _manager(rules: list[dict[str, Any]]) -> Any:
    manager = _part("recipe_manager").RecipeManager()
    manager.load_quantization_recipe(rules)
    return manager


def _suits_no_op(rule: dict[str, Any]) -> bool:
    """The quantizer passes over such a rule in silence, if it is for every op."""
    manager = _manager([rule | {"regex": ""}])
    algorithms = {manager.get_quantization_configs(op, "")[0] for op in _part("qtyping").TFLOperationName}
    return rule["algorithm_key"] != _UNTOUCHED and algorithms == {_UNTOUCHED}


def _named_rules(name: str) -> Any:
    try:
        return _part("utils.recipe_utils").resolve_recipe(name.lower())
    except ValueError:
        known = [one for one in dir(_part("recipe")) if re.search("_wi[0-9]", one)]
        raise RequestError(
            f"--quantization_recipe: {name!r} is neither a file nor a recipe's name. {nearest(name, known)}"
        ) from None


def _ranges(model: Flatbuffer, rules: list[dict[str, Any]], source: Source, inputs: InputOptions) -> Any:
    """Returns each tensor's range over all samples, with any other statistics that the recipe's algorithms need."""
    calibration.require_builtin_ops(model)
    print(CALIBRATING)
    manager = _manager(rules)

    def statistics(ops: Any, **keywords: Any) -> dict[str, dict[str, Any]]:
        calibrator = _part("calibrator").Calibrator(bytes(model.content), num_threads=1, **keywords)
        for key, sample in calibration.samples_for(source, inputs):
            calibrator.calibrate({key: [sample]}, ops)
        return calibrator.get_model_qsvs()

    # By itself the quantizer averages the samples' ranges, which clips about half of them.
    ranges = statistics(manager, qsv_update_func=_part("utils.qsv_utils").min_max_update)
    # It keeps only what the first op at a tensor collects, so such an algorithm gets a pass over its own ops.
    for algorithm in filter(_needs_more_than_ranges, dict.fromkeys(rule["algorithm_key"] for rule in rules)):
        for name, collected in statistics(_only(algorithm, manager)).items():
            ranges[name] = collected | ranges[name]
    return ranges


def _needs_more_than_ranges(algorithm: str) -> bool:
    """Tells whether it collects statistics of its own, as GPTQ does with its Hessians."""
    algorithms, averaging = _part("algorithm_manager"), _part("utils.qsv_utils").moving_average_update
    ops = algorithms.get_supported_ops(algorithm) if algorithm != _UNTOUCHED else ()
    return any(algorithms.get_update_qsv_func(algorithm, op) is not averaging for op in ops)


def _only(algorithm: str, manager: Any) -> Any:
    """Returns a recipe manager that leaves the ops of all other algorithms untouched."""

    def configs(operation: str, scope: str) -> tuple[str, Any]:
        chosen, config = manager.get_quantization_configs(operation, scope)
        return chosen if chosen == algorithm else _UNTOUCHED, config

    return SimpleNamespace(get_quantization_configs=configs)
