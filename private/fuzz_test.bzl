"""`tflite_fuzz_test`."""

load(":arguments.bzl", "path_argument")
load(":checks.bzl", "choice", "expect", "refuse", "whole_number")
load(":common_attributes.bzl", "common_attributes")
load(":devices.bzl", "on_devices", "parse_devices")
load(":modes.bzl", "parse_delegates")
load(":source_model.bzl", "runtime_arguments")
load(":tool_test.bzl", "tool_test")
load(":tools.bzl", "tool_label")

_QUANTIZATIONS = ["dynamic", "float16", "int8", "int16x8"]
_ATTRIBUTES = ["graphs", "seed", "framework", "quantization", "delegates", "delegate_library", "devices", "known_faults", "environment", "runtime"]

def _file_argument(attribute, flag, label):
    return [] if label == None else [path_argument(flag, expect(attribute, label, ["string", "Label"], '":a_label"'))]

def tflite_fuzz_test(
        name,
        graphs = 1000,
        seed = 0,
        *,
        framework = None,
        quantization = None,
        delegates = None,
        delegate_library = None,
        devices = None,
        known_faults = None,
        environment = None,
        runtime = None,
        tags = [],
        size = "large",
        **kwargs):
    """Converts and checks random graphs, and fails if they reveal a bug that is not already known.

    A reproducer for each bug is saved in the test's outputs. With `shard_count`, the same graphs are divided among the
    shards.

    Args:
      name: The test's name.
      graphs: The number of random graphs to generate.
      seed: The random seed. The same seed gives the same graphs.
      framework: Whose converter to test: `tensorflow`, or `pytorch` for litert-torch. Default: `tensorflow`.
      quantization: The post-training quantization to apply: `dynamic`, `float16`, `int8` or `int16x8`. Default: none.
      delegates: The delegates to test: any of `""` (or `none`), for the builtin kernels, and `xnnpack`. Default: both,
        unless `delegate_library` or `devices` is set.
      delegate_library: The label of your own delegate, as a shared library, to test instead of `delegates`.
      devices: The devices to test: any of `gpu`, `gpu_fp16`, `arm64` and `micro`, and labels of `tflite_device` targets.
      known_faults: A text file that names more bugs to accept as known, one per line.
      environment: The `tflite_environment` that converts and runs the graphs.
      runtime: Another `tflite_environment`, whose LiteRT or TensorFlow runs the converted graphs instead.
      tags: The test's tags.
      size: The test's size.
      **kwargs: Common test attributes, such as `shard_count` and `timeout`.
    """
    common = common_attributes(tags, kwargs | {"size": size}, _ATTRIBUTES)
    arguments = ["--graphs=%d" % whole_number("graphs", graphs, 1), "--seed=%d" % whole_number("seed", seed, 0)]
    if framework != None:
        framework = choice("framework", framework, ["pytorch", "tensorflow"], {"tf": "tensorflow", "torch": "pytorch"})
        arguments += ["--framework=" + framework] + runtime_arguments(framework, environment)
    if quantization != None:
        arguments.append("--quantization=" + choice("quantization", quantization, _QUANTIZATIONS))
    if delegates != None:
        if delegate_library != None:
            refuse("delegate_library", "it cannot be combined with delegates. Keep one of them.")
        arguments.append("--delegate=" + ",".join([delegate or "none" for delegate in parse_delegates(delegates)]))
    arguments += _file_argument("delegate_library", "--delegate=", delegate_library)
    arguments += _file_argument("known_faults", "--known_faults=", known_faults)
    arguments += _file_argument("runtime", "--runtime_python=", runtime)
    used_devices = parse_devices(devices)
    arguments += [argument for device in used_devices for argument in device.arguments]
    tool_test(name = name, tool = tool_label("fuzz", environment), arguments = arguments, **on_devices(common.test, used_devices))
