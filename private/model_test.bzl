"""`tflite_model_test`: its attributes, their documentation, and the flags that they become."""

load(":checks.bzl", "expect", "refuse")
load(":common_attributes.bzl", "common_attributes")
load(":devices.bzl", "parse_devices")
load(":frameworks.bzl", "source_framework")
load(":model_flags.bzl", "flags_by_group", "write")
load(":model_targets.bzl", "declare_model_targets")
load(":modes.bzl", "parse_delegates", "parse_modes")
load(":source_files.bzl", "files_label")

# The attributes that decide which targets are declared. Every other one is in the table of options below, and becomes a flag.
_TARGET_ATTRIBUTES = ["tags", "framework", "conversion_modes", "delegates", "devices", "expected_failures", "tflite_model_file", "baseline", "contracts", "environment", "runtimes"]

def _check_models(model_file, tensorflow_model_file, tflite_model_file, reference_tflite_model, expected_outputs, reference_function, input_data):
    if reference_function and (reference_tflite_model or expected_outputs):
        refuse("reference_function", "%s also sets the reference. Keep one of them." % ("expected_outputs" if expected_outputs else "reference_tflite_model"))
    if reference_tflite_model and expected_outputs:
        refuse("expected_outputs", "reference_tflite_model also sets the reference. Keep one of them.")
    if expected_outputs and not input_data:
        refuse("expected_outputs", "they need input_data, the samples that they belong to.")
    if model_file and tensorflow_model_file:
        refuse("model_file", "tensorflow_model_file names another model. Keep one of them.")
    if not model_file and not tensorflow_model_file and not tflite_model_file:
        refuse("model_file", "it is missing. Set it to the source model, or set tflite_model_file to test a converted one.")

def _modes(conversion_modes, tflite_model_file, framework):
    if not tflite_model_file:
        return parse_modes(conversion_modes, framework)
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
        framework = None,
        conversion_modes = None,
        delegates = None,
        devices = None,
        expected_failures = {},
        tflite_model_file = None,
        reference_tflite_model = None,
        expected_outputs = None,
        reference_function = None,
        signatures = None,
        channels_last = None,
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
        contracts = [],
        py_srcs = None,
        custom_objects = None,
        allow_unsafe_keras = False,
        allow_unsafe_torch = False,
        host_custom_ops = None,
        num_threads = None,
        environment = None,
        runtimes = {},
        **kwargs):
    """Converts a model to TFLite in each conversion mode, and tests under each delegate that it matches its source.

    | Target | What it is |
    |---|---|
    | `<name>` | The suite of all the tests |
    | `<name>_<mode>[_xnnpack][_<runtime>]` | One test. The empty mode is written `default`. The part after `<name>_` is the test's *suffix* |
    | `<name>_<mode>_<device>` | With `devices`: a test on each device, in the modes `default` and `mlir-quant` |
    | `tflite_<name>[_<mode>]_model` | The model to ship: a `manual` genrule that copies the tested model to a `.fb` file of the same name. It fails if the conversion failed, or if the model needs `synthetic_calibration` |
    | `tflite_<name>[_<mode>]_model.tflite` | The same file, with the usual extension |
    | `<name>.release` | `bazel build` it to get a folder with the model and its sign-off. It builds only if the model's tests and contracts pass. The model is that of the `default` mode, or else of the first one |
    | `<name>.shrink` | `bazel run` it to reduce the first failing test, or the one named by `--test=SUFFIX`, to a minimal reproducer |
    | `<name>.tune` | `bazel run` it to find the smallest quantized model that meets the limits and passes the contracts. Not declared with `tflite_model_file` |
    | `<name>.update` | With `baseline`: `bazel run` it to record the current quality |

    Other targets that start with `<name>_` are private. If the model does not convert in one mode, only that mode's
    tests fail. An attribute that takes a list of names also accepts one comma-separated string.

    Args:
      name: The name of the test suite.
      tensorflow_model_file: An alias of `model_file`, for compatibility with TensorFlow's macro.
      input_layer: The names of the inputs. For PyTorch and ONNX, a list of all inputs gives their order in the TFLite
        model. Default: the model's inputs.
      input_layer_type: The type of each input, such as `float`, `int32` or `DT_STRING`. Default: read from the model.
      input_layer_shape: The shape of each input, as `"1,8,8,3:1,4"`, `["1,8,8,3", "1,4"]` or lists of sizes. `None`,
        `-1` or `?` is a dynamic dimension, and an empty shape is a scalar. Default: read from the model.
      output_layer: The names of the outputs. Default: the model's outputs.
      inference_type: `"float"` keeps the model in float. `"int8"` applies post-training quantization, with int8 inputs
        and outputs. `"quantized"` gives uint8 inputs and outputs, with ranges that you state in
        `extra_conversion_flags`.
      extra_conversion_flags: Flags for `//tools:convert`. Each entry is split into words as in a shell, and
        `$(location LABEL)` becomes that file's path. Nothing else is expanded or run.
      num_runs: The number of samples in each of the two passes. The first pass runs each sample on a fresh
        interpreter, and the second calls that interpreter again.
      tags: Tags for the tests. Execution tags, such as `no-remote`, apply to every target. `manual` excludes all the
        targets from `//...`.
      size: The size of the tests.
      model_file: The source model: a `.pt2` file from `torch.export.save`, an `.onnx` file, a binary or text GraphDef,
        a `.keras` or `.h5` file, a SavedModel (as a filegroup, a rule's directory output or a folder in this package),
        or a float `.tflite` to quantize. For an ONNX model's external weights, give a filegroup of all the files, or
        list the weights in `data`. A source file `<model>.data` or `<model>_data` in this package needs neither.
      framework: The source model's framework: `pytorch`, `onnx` or `tensorflow`. It decides the modes, and which
        runtime is fetched. Default: inferred from the suffix of `model_file`, or of its files if it is a rule declared
        earlier in this package, and otherwise `tensorflow`.
      conversion_modes: The modes to convert in: any of `""` (or `default`), `with-flex`, `forward-compat` and
        `mlir-quant`, which quantizes to int8. PyTorch and ONNX have only `default` and `mlir-quant`. Default: all the
        framework's modes.
      delegates: The delegates to test: any of `""` (or `none`), for the builtin kernels, and `xnnpack`. Default: both.
      devices: Devices to test on as well: any of `gpu`, `gpu_fp16`, `arm64` and `micro`, and labels of
        `tflite_device` targets. Default: none.
      expected_failures: Tests that are known to fail, such as
        `{"mlir-quant*": "mismatch(probs sqnr_db>=9): int8 softmax"}`. Each key is a test's suffix or a glob, and the
        more specific key wins. Each value is a kind of failure (`convert`, `run`, `mismatch` or `vacuous`) and a
        reason. `mismatch(a, b)` accepts a mismatch only in those outputs, and `mismatch(a sqnr_db>=9 top1>=0.95)` only
        down to those bounds. Such a test passes while it fails in that way. Any other result fails it, including a
        pass. A failing test prints an entry that you can paste here.
      tflite_model_file: An existing TFLite model to test. Nothing is converted, so there is only the `default` mode.
        Without a source model or another reference, it is compared with itself on the builtin kernels.
      reference_tflite_model: A TFLite model to compare with, instead of the source model.
      expected_outputs: Saved outputs for `input_data` to compare with, instead of the source model.
      reference_function: A Python function to compare with, as `"module:function"` from `py_srcs`. It takes a dict of
        input arrays and returns a dict of output arrays. Use it for a model from another framework, such as JAX.
      signatures: The signature keys to test. Default: all.
      channels_last: The inputs and outputs of a PyTorch or ONNX model that have their channels last (NHWC) in the
        TFLite model. A conversion gives them that layout. Default: inferred from the shapes.
      input_ranges: The range of each input's synthetic values, such as `{"ids": (0, 30521)}`. Integer ranges include
        both ends.
      dim_sizes: The full shapes to test for inputs with dynamic dimensions, such as `{"ids": ["1,7", "2,16"]}`. The
        n-th shapes of all inputs are used together.
      input_kinds: The kinds of synthetic samples: `random`, which always runs, `edge` for edge cases such as zeros and
        ties, and `nonfinite` for NaN and infinities. Default: `random`.
      seed: The random seed for synthetic samples. Default: 0.
      input_data: Real test data, used instead of random samples. One label or a list, of `.npz`, `.npy`, image or
        WAV files, or of folders or filegroups of them. Within a folder or filegroup, `2.npz` comes before `10.npz`, and
        a note lists any files that are skipped.
      calibration_data: The representative dataset for post-training quantization, in the same formats as
        `input_data`. Without it, the tests calibrate on synthetic samples, and an int8 or int16x8 model to ship does
        not build.
      synthetic_calibration: Build the model to ship even if it was calibrated on synthetic samples.
      input_values: The values to choose from for an input, as a file with one per line or as a list:
        `{"words": ":vocabulary.txt"}` or `{"words": ["a", "b"]}`.
      feedback: Outputs to feed back as inputs of the next call, as for a decoder's cache: `{"cache_out": "cache"}`.
        Such a series of calls is a *rollout*.
      steps: The number of calls in a rollout. Default: 10 with `feedback`, otherwise 1.
      rtol: The relative tolerance. Setting `rtol` or `atol` replaces the default comparison with
        `abs(error) <= atol + rtol * abs(reference)`. One value, or a dict by output name.
      atol: The absolute tolerance; see `rtol`. One value, or a dict by output name.
      min_sqnr_db: The minimum signal-to-quantization-noise ratio (SQNR) of a quantized output, in dB. One value, or a
        dict by output name. Default: 35 for float16, otherwise 15.
      top_k: Compare only the indices of an output's k largest scores, in any order. One value, or a dict by output
        name.
      max_mismatch_fraction: The fraction of an output's values that may differ. One value, or a dict by output name.
      allow_constant_outputs: Accept a reference output that is the same for every sample. A test in which no output
        varies otherwise fails as `vacuous`. One value, or a dict by output name.
      ignore_outputs: The names of outputs that are not compared.
      compare: Your own comparison function, as `"module:function"` from `py_srcs`.
      audit: Check that a quantized model's constants, graph structure and ops match the float model to within
        rounding. Turn it off for a quantizer that changes weights on purpose.
      labels: The name of the array in `input_data` that holds the ground-truth labels, as class indices or one-hot
        vectors. Images and WAV files are labelled by their folders.
      metric: The accuracy metric: `top1` (the default), `top5`, `mae`, or your own as `"module:function"` from
        `py_srcs`. One that is marked with `tflite_testing.dataset_metric`, such as mAP, gets all samples at once.
      max_accuracy_drop: How much worse the model's metric may be than the reference's. For `top1`, `0.01` is one
        percentage point.
      min_accuracy: The worst acceptable value of the metric, such as `0.95`.
      baseline: A checked-in file that records the model's quality, its accuracy and, on `arm64`, its instructions. The
        test fails if they get worse. `bazel run :<name>.update` writes it.
      contracts: Contracts from other packages that `<name>.release` and `<name>.tune` must pass. Those in this package
        whose `model` is the file to ship always count.
      py_srcs: The Python files that define `custom_objects`, `reference_function`, `compare` and `metric`.
      custom_objects: The custom layers and functions that a Keras file needs, as `{"Name": "module:attribute"}`.
      allow_unsafe_keras: Load a Keras file even if that runs code stored in it, such as a `Lambda` layer.
      allow_unsafe_torch: Load a `.pt2` file even if that could run code stored in it, such as a pickled object.
      host_custom_ops: Custom ops to run with the TensorFlow kernel of the same name.
      num_threads: The number of interpreter threads. Default: 1.
      environment: The `tflite_environment` that converts the model and runs the reference, such as `"@tf2_19"`. If
        it lacks the packages for a PyTorch or ONNX model, a pinned runtime provides them.
      runtimes: Other runtimes to test on, as `{"suffix": environment}`. Each test, except those on `devices`, is
        repeated with that environment's LiteRT or TensorFlow.
      **kwargs: Common rule attributes, such as `visibility`, `testonly` and `target_compatible_with`, apply to every
        target. `timeout`, `flaky`, `env`, `env_inherit`, `args` and `data` apply to the tests, and an ONNX model's
        conversions get `data` too. `shard_count` has no effect.
    """

    if tensorflow_model_file == model_file:
        tensorflow_model_file = None  # So that the flag is passed once.
    framework = source_framework(model_file or tensorflow_model_file, framework)
    write_source = write.source(framework, kwargs.get("data"), environment)

    # A test checks that this table matches the library's. The group says which tools get a flag: see `declare_model_targets`.
    options = {
        "model_file": (model_file, "source", write_source),
        "tensorflow_model_file": (tensorflow_model_file, "source", write_source),
        "input_layer": (input_layer, "source", write.joined_names),
        "input_layer_type": (input_layer_type, "source", write.input_types(input_layer)),
        "input_layer_shape": (input_layer_shape, "source", write.input_shapes(input_layer)),
        "output_layer": (output_layer, "source", write.joined_names),
        "signatures": (signatures, "source", write.names),
        "channels_last": (channels_last, "source", write.joined_names),
        "custom_objects": (custom_objects, "source", write.by_name('{"Name": "module:attribute"}')),
        "allow_unsafe_keras": (allow_unsafe_keras, "source", write.switch),
        "allow_unsafe_torch": (allow_unsafe_torch, "source", write.switch),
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
        "reference_tflite_model": (reference_tflite_model, "other_reference", write.model),
        "expected_outputs": (expected_outputs, "other_reference", write.arrays),
        "reference_function": (reference_function, "other_reference", write.function),
        "host_custom_ops": (host_custom_ops, "comparison", write.names),
        "num_threads": (num_threads, "comparison", write.integer(1)),
        "ignore_outputs": (ignore_outputs, "comparison", write.names),
        "compare": (compare, "comparison", write.function),
        "metric": (metric, "comparison", write.metric),
        "max_accuracy_drop": (max_accuracy_drop, "comparison", write.number),
        "min_accuracy": (min_accuracy, "comparison", write.number),
        "audit": (audit, "comparison", write.switch_off),
        "rtol": (rtol, "comparison", write.tolerance_by_output),
        "atol": (atol, "comparison", write.tolerance_by_output),
        "min_sqnr_db": (min_sqnr_db, "comparison", write.number_by_output),
        "top_k": (top_k, "comparison", write.count_by_output),
        "max_mismatch_fraction": (max_mismatch_fraction, "comparison", write.fraction_by_output),
        "allow_constant_outputs": (allow_constant_outputs, "comparison", write.truth_by_output),
    }
    common = common_attributes(tags, kwargs | {"size": size}, options.keys() + _TARGET_ATTRIBUTES, shards = False)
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
        modes = _modes(conversion_modes, tflite_model_file, framework),
        delegates = parse_delegates(delegates),
        devices = parse_devices(devices),
        runtimes = runtimes or {},
        expected_failures = expected_failures or {},
        baseline = baseline,
        contracts = expect("contracts", contracts or [], ["list", "tuple"], '["//app:contract"]'),
        environment = environment,
        common = common,
    )
