"""`tflite_model_test`: its arguments, their documentation, and the flags that they become."""

load(":checks.bzl", "refuse")
load(":common_attributes.bzl", "common_attributes")
load(":devices.bzl", "parse_devices")
load(":model_flags.bzl", "flags_by_group", "write")
load(":model_targets.bzl", "declare_model_targets")
load(":modes.bzl", "parse_delegates", "parse_modes")
load(":source_files.bzl", "files_label")

# The keywords that choose targets. Every other one is in the table of options below, and becomes a flag.
_TARGET_KEYWORDS = ["tags", "conversion_modes", "delegates", "devices", "expected_failures", "tflite_model_file", "baseline", "environment", "runtimes"]

def _check_models(model_file, tensorflow_model_file, tflite_model_file, reference_tflite_model, expected_outputs, reference_function, input_data):
    if reference_function and (reference_tflite_model or expected_outputs):
        refuse("reference_function", "%s is a reference too. Keep one of them." % ("expected_outputs" if expected_outputs else "reference_tflite_model"))
    if reference_tflite_model and expected_outputs:
        refuse("expected_outputs", "reference_tflite_model is a reference too. Keep one of them.")
    if expected_outputs and not input_data:
        refuse("expected_outputs", "they need input_data, the samples that they belong to.")
    if model_file and tensorflow_model_file:
        refuse("model_file", "tensorflow_model_file names another model. Keep one of them.")
    if not model_file and not tensorflow_model_file and not tflite_model_file:
        refuse("model_file", "it is missing. Only a test of a tflite_model_file does without.")

def _modes(conversion_modes, tflite_model_file):
    if not tflite_model_file:
        return parse_modes(conversion_modes)
    if conversion_modes != None and parse_modes(conversion_modes) != [""]:
        refuse("conversion_modes", "with tflite_model_file nothing is converted. Remove one of the two.")
    return [""]

def tflite_model_test(
        name,
        tensorflow_model_file = None,
        input_layer = None,
        input_layer_type = None,
        input_layer_shape = None,
        output_layer = None,
        inference_type = "float",
        extra_conversion_flags = [],
        num_runs = 20,
        tags = [],
        size = "large",
        *,
        model_file = None,
        conversion_modes = None,
        delegates = None,
        devices = None,
        expected_failures = {},
        tflite_model_file = None,
        reference_tflite_model = None,
        expected_outputs = None,
        reference_function = None,
        signatures = None,
        input_ranges = None,
        dim_sizes = None,
        input_kinds = None,
        seed = None,
        input_data = None,
        calibration_data = None,
        synthetic_calibration = False,
        input_values = None,
        feedback = None,
        steps = None,
        rtol = None,
        atol = None,
        min_sqnr_db = None,
        top_k = None,
        max_mismatch_fraction = None,
        allow_constant_outputs = None,
        ignore_outputs = None,
        compare = None,
        audit = True,
        labels = None,
        metric = None,
        max_accuracy_drop = None,
        min_accuracy = None,
        baseline = None,
        py_srcs = None,
        custom_objects = None,
        allow_unsafe_keras = False,
        host_custom_ops = None,
        num_threads = None,
        environment = None,
        runtimes = {},
        **kwargs):
    """Converts a model in each mode, and tests under each delegate that it still computes the same.

    | Target | What it is |
    |---|---|
    | `<name>` | The suite of all the tests |
    | `<name>_<mode>[_xnnpack][_<runtime>]` | A test; the empty mode is written `default`. What follows `<name>_` is its suffix |
    | `<name>_<mode>_<device>` | With `devices`: a test on each, in the modes `default` and `mlir-quant` |
    | `tflite_<name>[_<mode>]_model` | A `manual` genrule that writes the tested bytes to a `.fb` of the same name. It fails if the conversion did, or if it needs `synthetic_calibration` |
    | `tflite_<name>[_<mode>]_model.tflite` | The same bytes, under the usual extension |
    | `<name>.shrink` | `bazel run` it to shrink the first test that fails, or the one given as `--test=SUFFIX`, to a reproducer |
    | `<name>.tune` | With a source to convert: `bazel run` it to find the smallest quantization that meets the limits |
    | `<name>.update` | With `baseline`: `bazel run` it to record today's quality |

    Other targets that start with `<name>_` are private. A mode that cannot convert turns its own tests red, and no
    others. Wherever a list of names is asked for, one string with commas does too.

    Args:
      name: The suite's name.
      tensorflow_model_file: Another name for `model_file`, as in TensorFlow's own macro.
      input_layer: The inputs' names. This and the next three are optional where the model says.
      input_layer_type: A type for each input, such as `float`, `int32` or `DT_STRING`.
      input_layer_shape: A shape for each input: `"1,8,8,3:1,4"`, `["1,8,8,3", "1,4"]` or lists of sizes. `None`, `-1`
        or `?` is a dynamic dimension, and an empty shape is a scalar.
      output_layer: The outputs' names.
      inference_type: `"float"`; `"int8"`, which is calibrated, with int8 inputs and outputs; or `"quantized"`, for
        uint8 ones with stated ranges.
      extra_conversion_flags: Flags of `//tools:convert`. Each entry is split into words as a shell would, and
        `$(location LABEL)` is that file's path. Nothing else is expanded or run.
      num_runs: The number of samples in each of the two passes.
      tags: Tags of the tests. Execution tags, such as `no-remote`, reach every target. `manual` keeps all of them out
        of `//...`.
      size: The tests' size.
      model_file: The source model: a binary or text GraphDef, a `.keras` or `.h5` file, a SavedModel (as a filegroup,
        a rule's directory output or a folder of this package), or a float `.tflite` to quantize.
      conversion_modes: Any of `""` (or `default`), `with-flex`, `forward-compat` and `mlir-quant`. Default: all.
      delegates: Any of `""` (or `none`), which is the builtin kernels, and `xnnpack`. Default: both.
      devices: Any of `gpu`, `gpu_fp16`, `arm64` and `micro`, and labels of `tflite_device`. Default: none.
      expected_failures: `{"mlir-quant*": "mismatch(probs sqnr_db>=9): int8 softmax"}`. A key is a test's suffix or a glob of
        them; of two that fit, the narrower wins. A value is a kind (`convert`, `run`, `mismatch` or `vacuous`) and a
        reason. `mismatch(a, b)` accepts only those outputs, and `mismatch(a sqnr_db>=9 top1>=0.95)` only that much loss.
        The test passes while that failure stands, and fails on anything else, a pass too. A failing test prints its entry.
      tflite_model_file: Test this file, and convert nothing. There is then only the `default` mode. With no source
        and no other reference, it is compared with itself on builtin kernels.
      reference_tflite_model: Compare with this TFLite model, not with the source.
      expected_outputs: Compare with these recorded outputs of `input_data`, not with the source.
      reference_function: Compare with this Python function, as `"module:function"` from `py_srcs`. It takes a dict of
        arrays and gives one. For a model from PyTorch, JAX or ONNX.
      signatures: The signature keys to test. Default: all.
      input_ranges: Bounds of the values drawn, as `{"ids": (0, 30521)}`; inclusive for integers.
      dim_sizes: Whole shapes for dynamic inputs, as `{"ids": ["1,7", "2,16"]}`. The n-th of each are taken together.
      input_kinds: Any of `random`, `edge` and `nonfinite`. Default: `random`.
      seed: The seed of the synthetic samples.
      input_data: Real samples to test on: one label or a list, of `.npz`, `.npy` and image files, or of folders or
        filegroups of them. Within one of those, `2.npz` comes before `10.npz`, and a note names the files that are left out.
      calibration_data: The representative dataset: real samples to calibrate quantization on, in the same forms.
        Without it the tests calibrate on synthetic samples, and an int8 or int16x8 file to ship does not build.
      synthetic_calibration: Build the file to ship even if its ranges come from synthetic samples.
      input_values: Values to draw an input from: `{"words": ":vocabulary.txt"}` or `{"words": ["a", "b"]}`.
      feedback: A rollout: `{"cache_out": "cache"}` feeds that output to the next call as that input.
      steps: The number of calls in a rollout.
      rtol: With `atol`, replaces the default rule by atol + rtol * |reference|. This and the next five are each one
        value, or a dict by output name.
      atol: See `rtol`.
      min_sqnr_db: The least signal-to-noise ratio of a quantized output, in dB.
      top_k: Judge an output by its k largest places, compared as sets.
      max_mismatch_fraction: The fraction of an output's values that may differ.
      allow_constant_outputs: Accept a reference that never varies, which otherwise fails as `vacuous`.
      ignore_outputs: Outputs to leave unjudged.
      compare: Your own verdict, as `"module:function"` from `py_srcs`.
      audit: Check a quantized model's constants, wiring and ops to within rounding. Turn it off for a quantizer that
        changes weights on purpose.
      labels: The name of the array in `input_data` that holds the true answers, as indices or one-hot. Pictures go
        by their folders.
      metric: `top1` (the default), `top5`, `mae`, or your own as `"module:function"` from `py_srcs`.
      max_accuracy_drop: How much worse than the reference's the metric may be. `0.01` is one point of `top1`.
      min_accuracy: The worst that the metric may be.
      baseline: A checked-in record of quality and accuracy. The test fails on a fall below it. `<name>.update` writes it.
      py_srcs: Python files for `custom_objects`, `reference_function`, `compare` and `metric`.
      custom_objects: What a Keras file needs in order to load, as `{"Name": "module:attribute"}`.
      allow_unsafe_keras: Load a Keras file that runs code, such as a `Lambda` layer.
      host_custom_ops: Custom ops to run on TensorFlow's kernel of the same name.
      num_threads: The interpreter's threads. Default: one.
      environment: The `tflite_environment` that converts and gives the reference, such as `"@tf2_19"`.
      runtimes: `{"suffix": environment}`. Every test is repeated on that environment's LiteRT or TensorFlow.
      **kwargs: `visibility`, `testonly`, `target_compatible_with` and their like reach every target. `timeout`,
        `flaky`, `env`, `env_inherit`, `args` and `data` reach the tests. `shard_count` has no effect.
    """

    if tensorflow_model_file == model_file:
        tensorflow_model_file = None  # So that the flag is passed once.

    # A test holds this table equal to the library's. The group says which tools get a flag: see `declare_model_targets`.
    options = {
        "model_file": (model_file, "source", write.model("model")),
        "tensorflow_model_file": (tensorflow_model_file, "source", write.model("model")),
        "input_layer": (input_layer, "source", write.joined_names),
        "input_layer_type": (input_layer_type, "source", write.input_types(input_layer)),
        "input_layer_shape": (input_layer_shape, "source", write.input_shapes(input_layer)),
        "output_layer": (output_layer, "source", write.joined_names),
        "signatures": (signatures, "source", write.names),
        "custom_objects": (custom_objects, "source", write.by_name('{"Name": "module:attribute"}')),
        "allow_unsafe_keras": (allow_unsafe_keras, "source", write.switch),
        "py_srcs": (py_srcs, "source", write.files),
        "input_ranges": (input_ranges, "source", write.ranges),
        "dim_sizes": (dim_sizes, "source", write.whole_shapes),
        "input_values": (input_values, "source", write.value_lists),
        "seed": (seed, "source", write.integer(0)),
        "inference_type": (inference_type, "conversion", write.inference_type),
        "extra_conversion_flags": (extra_conversion_flags, "conversion", write.shell_words),
        "synthetic_calibration": (synthetic_calibration, "conversion", write.switch),
        "calibration_data": (calibration_data, "calibration", write.arrays),
        "num_runs": (num_runs, "samples", write.integer(1, flag = "num_runs_per_pass")),
        "input_kinds": (input_kinds, "samples", write.choices(["random", "edge", "nonfinite"])),
        "feedback": (feedback, "samples", write.by_name('{"cache_out": "cache"}')),
        "steps": (steps, "samples", write.integer(1)),
        "input_data": (input_data, "samples", write.arrays),
        "labels": (labels, "samples", write.text),
        "reference_tflite_model": (reference_tflite_model, "other_reference", write.model("reference_tflite_model")),
        "expected_outputs": (expected_outputs, "other_reference", write.arrays),
        "reference_function": (reference_function, "other_reference", write.function),
        "host_custom_ops": (host_custom_ops, "judging", write.names),
        "num_threads": (num_threads, "judging", write.integer(1)),
        "ignore_outputs": (ignore_outputs, "judging", write.names),
        "compare": (compare, "judging", write.function),
        "metric": (metric, "judging", write.metric),
        "max_accuracy_drop": (max_accuracy_drop, "judging", write.number),
        "min_accuracy": (min_accuracy, "judging", write.number),
        "audit": (audit, "judging", write.switch_off),
        "rtol": (rtol, "judging", write.tolerance_by_output),
        "atol": (atol, "judging", write.tolerance_by_output),
        "min_sqnr_db": (min_sqnr_db, "judging", write.number_by_output),
        "top_k": (top_k, "judging", write.count_by_output),
        "max_mismatch_fraction": (max_mismatch_fraction, "judging", write.fraction_by_output),
        "allow_constant_outputs": (allow_constant_outputs, "judging", write.truth_by_output),
    }
    common = common_attributes(tags, kwargs | {"size": size}, options.keys() + _TARGET_KEYWORDS, shards = False)
    _check_models(model_file, tensorflow_model_file, tflite_model_file, reference_tflite_model, expected_outputs, reference_function, input_data)
    declare_model_targets(
        name = name,
        flags = flags_by_group(options, name, common.helper),
        facts = struct(
            audits = audit != False,
            has_reference_model = bool(reference_tflite_model),
            has_source = bool(model_file or tensorflow_model_file),
        ),
        given_model = files_label("tflite_model_file", tflite_model_file, name + "_tflite_model_file", common.helper) if tflite_model_file else None,
        modes = _modes(conversion_modes, tflite_model_file),
        delegates = parse_delegates(delegates),
        devices = parse_devices(devices),
        runtimes = runtimes or {},
        expected_failures = expected_failures or {},
        baseline = baseline,
        environment = environment,
        common = common,
    )
