"""Builds the rules for ai-edge-quantizer, from the user's recipe or from --quantization."""

import copy
import importlib
import json
import re
import threading
from typing import Any

from tflite_testing._core.errors import RequestError, nearest
from tflite_testing._options.conversion import ConversionOptions, Recipe
from tflite_testing._workers.add_ons import QUANTIZER, import_add_on

Rules = list[dict[str, Any]]

NO_QUANTIZE = "no_quantize"
# Like TensorFlow's quantizer, the "legacy" recipe leaves weights with fewer than 1,024 elements in float.
_RECIPE_BY_QUANTIZATION = {
    "dynamic": "dynamic_legacy_wi8_afp32",
    "int8": "static_wi8_ai8",
    "int16x8": "static_wi8_ai16",
}
_FLOAT16_RULE = {
    "regex": ".*",
    "operation": "*",
    "algorithm_key": "float_casting",
    "op_config": {"weight_tensor_config": {"num_bits": 16, "dtype": "FLOAT"}, "compute_precision": "FLOAT"},
}
_RECIPE_FORMAT = 'It should be a JSON list of rules, each with "regex", "operation", "algorithm_key" and "op_config".'


def rules_for(options: ConversionOptions) -> Rules:
    """Returns the quantizer's rules for the recipe or the quantization in `options`.

    Raises RequestError for an invalid recipe.
    """
    if options.recipe:
        return _read_rules(options.recipe)
    assert options.quantization is not None
    if options.quantization == "float16":
        return [_FLOAT16_RULE]
    rules = _named_rules(_RECIPE_BY_QUANTIZATION[options.quantization])
    if options.calibrates:  # The integer kernel of BATCH_MATMUL returns zeros if its weights have a scale per channel.
        rules = [*rules, product := copy.deepcopy(rules[0]) | {"operation": "BATCH_MATMUL"}]
        product["op_config"]["weight_tensor_config"]["granularity"] = "TENSORWISE"
    return rules


def interface_rules(options: ConversionOptions) -> Rules:
    """Returns the rules that give the inputs and outputs their requested types. A recipe sets those types itself."""
    if not options.calibrates:
        return []
    return [_interface_rule("INPUT", options.input_type), _interface_rule("OUTPUT", options.output_type)]


def _interface_rule(operation: str, dtype: str) -> dict[str, Any]:
    # A rule's priority depends on where its regex first appears, so match everything with "" instead of ".*".
    rule: dict[str, Any] = {"regex": "", "operation": operation}
    if dtype == "float32":
        return rule | {"algorithm_key": NO_QUANTIZE}
    (static,) = _named_rules(_RECIPE_BY_QUANTIZATION["int16x8" if dtype == "int16" else "int8"])
    if dtype == "uint8":
        static = copy.deepcopy(static)
        static["op_config"]["activation_tensor_config"]["dtype"] = "UINT"
    return static | rule


def _read_rules(recipe: Recipe) -> Rules:
    try:
        rules = _named_rules(recipe.name) if recipe.content is None else json.loads(recipe.content)
        recipe_manager(rules)
        unsupported = [number for number, rule in enumerate(rules, 1) if _applies_to_no_op(rule)]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise RequestError(
            f"--quantization_recipe: {recipe.name} is not a valid recipe: {problem}. {_RECIPE_FORMAT}"
        ) from None
    if not rules:
        raise RequestError(f"--quantization_recipe: {recipe.name} is empty. {_RECIPE_FORMAT}")
    if unsupported:
        raise RequestError(
            f"--quantization_recipe: no op supports the settings of rule {unsupported[0]} of {recipe.name}. "
            'Check its values, such as "num_bits": 8 and "granularity": "CHANNELWISE".'
        )
    return rules


def quantizer_module(name: str) -> Any:
    """Imports a module of ai-edge-quantizer, installing the package first if needed."""
    import_add_on(QUANTIZER)
    importlib.import_module("tqdm").tqdm.set_lock(threading.RLock())  # A worker would leak tqdm's default semaphore.
    return importlib.import_module(f"{QUANTIZER}.{name}")


def recipe_manager(rules: Rules) -> Any:
    """Returns an ai-edge-quantizer RecipeManager that is loaded with `rules`."""
    manager = quantizer_module("recipe_manager").RecipeManager()
    manager.load_quantization_recipe(rules)
    return manager


def _applies_to_no_op(rule: dict[str, Any]) -> bool:
    """Returns whether no op supports the rule's settings.

    The quantizer silently skips such a rule if its operation is "*".
    """
    manager = recipe_manager([rule | {"regex": ""}])
    algorithms = {manager.get_quantization_configs(op, "")[0] for op in quantizer_module("qtyping").TFLOperationName}
    return rule["algorithm_key"] != NO_QUANTIZE and algorithms == {NO_QUANTIZE}


def _named_rules(name: str) -> Any:
    """Returns the rules of a built-in recipe of ai-edge-quantizer, or raises RequestError if the name is unknown."""
    try:
        return quantizer_module("utils.recipe_utils").resolve_recipe(name.lower())
    except ValueError:
        known = [recipe for recipe in dir(quantizer_module("recipe")) if re.search("_wi[0-9]", recipe)]
        raise RequestError(
            f"--quantization_recipe: {name!r} is neither a file nor a recipe's name. {nearest(name, known)}"
        ) from None
