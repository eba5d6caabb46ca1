"""`tflite_fuzz_test`."""

load(":arguments.bzl", "path_argument")
load(":checks.bzl", "choice", "expect", "refuse", "whole_number")
load(":common_attributes.bzl", "common_attributes")
load(":devices.bzl", "on_devices", "parse_devices")
load(":modes.bzl", "parse_delegates")
load(":tool_test.bzl", "tool_test")
load(":tools.bzl", "tool_label")

_QUANTIZATIONS = ["dynamic", "float16", "int8", "int16x8"]
_KEYWORDS = ["graphs", "seed", "quantization", "delegates", "delegate_library", "devices", "known_faults", "environment", "runtime"]

def _file_argument(keyword, flag, label):
    return [] if label == None else [path_argument(flag, expect(keyword, label, ["string", "Label"], '":a_label"'))]

def tflite_fuzz_test(
        name,
        graphs = 1000,
        seed = 0,
        *,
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
    """Converts and checks random graphs, and fails if they show a fault that is not known.

    It leaves a reproducer for each fault among the test's outputs. With `shard_count`, the shards share the same graphs
    between them.

    Args:
      name: The test's name.
      graphs: How many graphs to draw.
      seed: The same seed gives the same graphs.
      quantization: One of `dynamic`, `float16`, `int8` and `int16x8`. Default: none.
      delegates: Any of `""` (or `none`) and `xnnpack`. Default: both, unless there is a library or a device.
      delegate_library: A delegate of your own, as a shared library, in the place of `delegates`.
      devices: Any of `gpu`, `gpu_fp16`, `arm64` and `micro`, and labels of `tflite_device`.
      known_faults: A text file with the names of further faults that you know of, one on each line.
      environment: The Python environment that converts and runs the graphs.
      runtime: Another environment, whose LiteRT or TensorFlow runs them.
      tags: For the test.
      size: The test's size.
      **kwargs: The attributes of every test, such as `shard_count` and `timeout`.
    """
    common = common_attributes(tags, kwargs | {"size": size}, _KEYWORDS)
    arguments = ["--graphs=%d" % whole_number("graphs", graphs, 1), "--seed=%d" % whole_number("seed", seed, 0)]
    if quantization != None:
        arguments.append("--quantization=" + choice("quantization", quantization, _QUANTIZATIONS))
    if delegates != None:
        if delegate_library != None:
            refuse("delegate_library", "delegates says where to run too. Keep one of them.")
        arguments.append("--delegate=" + ",".join([delegate or "none" for delegate in parse_delegates(delegates)]))
    arguments += _file_argument("delegate_library", "--delegate=", delegate_library)
    arguments += _file_argument("known_faults", "--known_faults=", known_faults)
    arguments += _file_argument("runtime", "--runtime_python=", runtime)
    used_devices = parse_devices(devices)
    arguments += [argument for device in used_devices for argument in device.arguments]
    tool_test(name = name, tool = tool_label("fuzz", environment), arguments = arguments, **on_devices(common.test, used_devices))
