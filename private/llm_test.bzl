"""`tflite_llm_test`."""

load(":arguments.bzl", "checkpoint_argument", "optional_path_argument", "path_argument")
load(":checks.bzl", "expect", "refuse", "whole_number", "words")
load(":common_attributes.bzl", "common_attributes")
load(":model_targets.bzl", "baseline_arguments", "baseline_path", "program_attributes")
load(":runtimes.bzl", "runtime_marker")
load(":source_files.bzl", "files_label")
load(":tool_genrule.bzl", "tool_genrule")
load(":tool_test.bzl", "baseline_update", "tool_test")
load(":tools.bzl", "environment_label", "tool_label")

_FLOAT = "float"
_DEFAULT_RECIPES = [_FLOAT, "dynamic_wi8_afp32"]
_ATTRIBUTES = [
    "allow_unsafe_torch",
    "audit",
    "baseline",
    "cache_length",
    "environment",
    "max_kl",
    "max_perplexity_increase",
    "min_top1_agreement",
    "prefill_lengths",
    "quantization_recipe",
    "reference_tflite_model",
    "steps",
    "text",
    "tflite_model_file",
]

def _file_argument(attribute, flag, label):
    return [] if label == None else [path_argument(flag, expect(attribute, label, ["string", "Label"], '":a_label"'))]

def _recipes(value):
    """Returns the argument for each recipe, by the name that its targets get."""
    recipes = {}
    for recipe in words("quantization_recipe", value):
        is_file = recipe.lower().endswith(".json") or recipe.startswith((":", "//", "@"))
        stem = native.package_relative_label(recipe).name.rpartition("/")[2].removesuffix(".json") if is_file else recipe.lower()
        if stem in recipes:
            refuse("quantization_recipe", "two of them are named %r. Remove or rename one." % stem)
        recipes[stem] = path_argument("--quantization_recipe=", recipe) if is_file else "--quantization_recipe=" + recipe
    return recipes or refuse("quantization_recipe", "it is empty. Name a recipe, such as %r." % _DEFAULT_RECIPES[1])

def _sizes(prefill_lengths, cache_length):
    lengths = [] if prefill_lengths == None else prefill_lengths if type(prefill_lengths) in ("list", "tuple") else [prefill_lengths]
    arguments = ["--prefill_lengths=%d" % whole_number("prefill_lengths", length, 2) for length in lengths]
    return arguments + ([] if cache_length == None else ["--cache_length=%d" % whole_number("cache_length", cache_length, 4)])

def _conversion(name, recipe, arguments, environment, helper):
    """Declares a conversion that records its failure for the test, and returns the labels of its bundle and status."""
    bundle, status = ["%s_conversions/%s.%s" % (name, recipe, suffix) for suffix in ("litertlm", "status")]
    tool_genrule(
        name = "%s_%s_conversion" % (name, recipe),
        tool = tool_label("convert", environment),
        arguments = arguments,
        outs = [bundle, status],
        output_arguments = {"--output_file=": bundle, "--status_file=": status},
        message = "Converting the language model",
        **helper
    )
    shipped = "%s_%s.litertlm" % (name, recipe)
    tool_genrule(
        name = "%s_%s_bundle" % (name, recipe),
        tool = tool_label("convert", environment),
        arguments = [path_argument("--ship=", bundle), path_argument("--status_file=", status)],
        outs = [shipped],
        output_arguments = {"--output_file=": shipped},
        message = "Copying the tested bundle",
        **helper
    )
    return struct(bundle = bundle, status = status)

def tflite_llm_test(
        name,
        model,
        text = None,
        *,
        tflite_model_file = None,
        quantization_recipe = None,
        prefill_lengths = None,
        cache_length = None,
        steps = None,
        max_kl = None,
        min_top1_agreement = None,
        max_perplexity_increase = None,
        baseline = None,
        reference_tflite_model = None,
        audit = True,
        allow_unsafe_torch = False,
        environment = None,
        tags = [],
        size = "large",
        **kwargs):
    """Tests a language model against its checkpoint: its graph, its quality, and its bundle in LiteRT-LM.

    Declares the test `<name>`, and for each recipe the tested file `<name>_<recipe>.litertlm`. With `baseline`, it also
    declares `<name>.update`, which writes that file.

    Args:
      name: The test's name.
      model: A Hugging Face checkpoint: a folder in this package, or a target with the files of one folder.
      text: A UTF-8 file with text like that of your users. Its first lines are also chat prompts. Default: a short
        English text.
      tflite_model_file: Your own `.litertlm` or `.tflite` file to test, or a list of them to compare. Default: convert
        `model`.
      quantization_recipe: The conversions to test and compare, as one string or a list: `float`, names of
        ai-edge-quantizer's recipes, or labels of JSON files. Default: `["float", "dynamic_wi8_afp32"]`.
      prefill_lengths: How many tokens each prefill signature takes, such as `[32, 128]`. Default: 128.
      cache_length: How many tokens the cache holds. Default: 1024.
      steps: How many tokens of the text to predict. Default: 256.
      max_kl: The largest mean KL divergence from the source's predictions, in nats. Default: 1.
      min_top1_agreement: The smallest fraction of tokens for which the model has the source's first choice.
      max_perplexity_increase: The largest rise of the perplexity over the source's, such as `0.05` for 5%.
      baseline: A checked-in JSON file with quality figures, which may not get worse.
      reference_tflite_model: The float file that a quantized `tflite_model_file` was made from. The audit needs it only
        if the converter changed the checkpoint's weights.
      audit: Set to `False` to accept weights that a quantizer has changed on purpose. The graph is then not verified.
      allow_unsafe_torch: Set to `True` to run Python code that is stored in the checkpoint.
      environment: The `tflite_environment` that converts and runs the model.
      tags: The test's tags.
      size: The test's size.
      **kwargs: Common test attributes, such as `visibility` and `timeout`.
    """
    common = common_attributes(tags, kwargs | {"size": size}, _ATTRIBUTES, shards = False)
    source = [
        checkpoint_argument("--model=", files_label("model", model, name + "_model_files", common.helper)),
        optional_path_argument(
            "--framework_runtimes=",
            environment_label("pytorch_runtime", environment),
            local_if = environment_label("needs_pytorch_runtime", environment),
        ),
    ]
    if expect("allow_unsafe_torch", allow_unsafe_torch, ["bool"], "True or False"):
        source.append("--allow_unsafe_torch")

    arguments = source + [path_argument("--framework_runtimes=", runtime_marker("litert_lm"))]
    if tflite_model_file != None:
        for attribute, value in {"cache_length": cache_length, "prefill_lengths": prefill_lengths, "quantization_recipe": quantization_recipe}.items():
            if value != None:
                refuse(attribute, "it is for a conversion, but tflite_model_file is tested as it is. Keep one of them.")
        files = tflite_model_file if type(tflite_model_file) in ("list", "tuple") else [tflite_model_file]
        for file in files or refuse("tflite_model_file", "it is empty. Name a file, or leave it out."):
            arguments += _file_argument("tflite_model_file", "--tflite_model=", file)
    else:
        in_float = _conversion(name, _FLOAT, source + _sizes(prefill_lengths, cache_length), environment, common.helper)
        arguments.append(path_argument("--conversion_status=", in_float.status))
        for recipe, flag in _recipes(_DEFAULT_RECIPES if quantization_recipe == None else quantization_recipe).items():
            converted = in_float
            if recipe != _FLOAT:
                converted = _conversion(name, recipe, source + [path_argument("--tflite_model=", in_float.bundle), flag], environment, common.helper)
                arguments.append(path_argument("--conversion_status=", converted.status))
            arguments.append(path_argument("--tflite_model=", converted.bundle))

    arguments += _file_argument("text", "--text=", text)
    arguments += _file_argument("reference_tflite_model", "--reference_tflite_model=", reference_tflite_model)
    if steps != None:
        arguments.append("--steps=%d" % whole_number("steps", steps, 8))
    for limit, value in {"max_kl": max_kl, "max_perplexity_increase": max_perplexity_increase, "min_top1_agreement": min_top1_agreement}.items():
        if value != None:
            arguments.append("--%s=%s" % (limit, expect(limit, value, ["float", "int", "string"], "0.9")))
    if not expect("audit", audit, ["bool"], "True or False"):
        arguments.append("--noaudit")

    # The engine's runtime is on the machine that runs Bazel.
    attributes = common.test | {"tags": depset(common.test["tags"] + ["no-remote-exec"]).to_list()}
    tool_test(name = name, tool = tool_label("llm", environment), arguments = arguments + baseline_arguments(baseline), **attributes)
    if baseline != None:
        baseline_update(name = name + ".update", tests = [":" + name], baseline_path = baseline_path(baseline), **program_attributes(common))
