"""`tflite_device`, and the handling of the `devices` attribute that several macros have."""

load(":arguments.bzl", "path_argument")
load(":checks.bzl", "choice", "did_you_mean", "expect", "refuse", "words")
load(":common_attributes.bzl", "common_attributes")
load(":runtimes.bzl", "runtime_marker")

# Each device's runtime. A test checks that the names match those in _devices/table.py.
DEVICES = {"arm64": "arm64", "gpu": "gpu", "gpu_fp16": "gpu", "micro": "micro"}
DEVICE_MODES = ["", "mlir-quant"]

_RESERVED_NAMES = DEVICES.keys() + ["conversion", "machine", "none", "xnnpack"]

# Bazel cannot track the state of a user's machine, and connecting to it needs the user's network and keys.
_MACHINE_TAGS = ["external", "local", "no-cache", "no-remote"]
_MACHINE_VARIABLES = ["DOCKER_CONTEXT", "DOCKER_HOST", "HOME", "KUBECONFIG", "PATH", "SSH_AUTH_SOCK", "XDG_RUNTIME_DIR"]

def _device_impl(ctx):
    description = ctx.actions.declare_file(ctx.label.name + ".tflite_device")
    ctx.actions.write(description, json.encode({"command": ctx.attr.command, "name": ctx.label.name, "precision": ctx.attr.precision}))
    return [DefaultInfo(files = depset([description]))]

_device = rule(implementation = _device_impl, attrs = {"command": attr.string_list(), "precision": attr.string()})

def tflite_device(name, command, precision = None, *, tags = [], **kwargs):
    """Describes a machine of your own, such as a board or a container. Pass its label in a macro's `devices`.

    The machine needs only Python, NumPy, and either ai-edge-litert or tflite-runtime. Nothing is written to it.
    Tests on it are never cached, and do not run remotely or in the sandbox.

    Args:
      name: The device's name, which becomes the suffix of its tests' names.
      command: A command that starts Python on the machine, such as `["ssh", "board", "python3"]` or
        `["docker", "run", "--rm", "-i", "image", "python3"]`. It must forward extra arguments and standard input.
      precision: The precision in which the machine computes floats: `"float32"` or `"float16"`. Default: measured
        for each model.
      tags: Tags for this target.
      **kwargs: Common rule attributes, such as `visibility`.
    """
    example = '["ssh", "board", "python3"]'
    if name.lower() in _RESERVED_NAMES or "/" in name:
        refuse("name", "%r cannot be the suffix of a test's name. Choose a name without a slash, other than %s." % (name, ", ".join(_RESERVED_NAMES)))
    if not [expect("command", word, ["string"], example) for word in expect("command", command, ["list", "tuple"], example)]:
        refuse("command", "it is empty. Write it as %s." % example)
    attributes = common_attributes(tags, kwargs, ["command", "precision"], has_tests = False).helper | {"tags": tags}
    precision = "" if precision == None else choice("precision", precision, ["float32", "float16"], {"fp16": "float16", "fp32": "float32"})
    _device(name = name, command = command, precision = precision, **attributes)

def _parse_device(item):
    if type(item) == "Label" or item.startswith((":", "//", "@")):
        label = native.package_relative_label(item)
        return struct(name = label.name, arguments = [path_argument("--device_file=", label)], tags = _MACHINE_TAGS, env_inherit = _MACHINE_VARIABLES)
    name = item.lower().replace("-", "_")
    if name not in DEVICES:
        refuse("devices", "there is no %r. %s For a tflite_device, give its label, as in %r." % (item, did_you_mean(name, DEVICES.keys()), ":" + item))
    return struct(name = name, arguments = ["--device=" + name, runtime_argument(name)], tags = ["no-remote-exec"], env_inherit = [])

def runtime_argument(device):
    """Returns the argument that makes the runtime of one of `DEVICES` an input of a test."""
    return path_argument("--device_runtimes=", runtime_marker(DEVICES[device]))

def parse_devices(devices):
    """Parses a macro's `devices` attribute.

    Args:
      devices: None, a list or one string with commas.

    Returns:
      A struct for each distinct device: its `name`, and the `arguments`, `tags` and `env_inherit` of a test on it.
    """
    items = [] if devices == None else devices if type(devices) in ("list", "tuple") else [devices]
    found = {}
    for item in [word for item in items for word in ([item] if type(item) == "Label" else words("devices", item))]:
        device = _parse_device(item)
        if found.setdefault(device.name, device) != device:
            refuse("devices", "two of them are named %r, which would give two tests one name. Rename one." % device.name)
    return found.values()

def device_modes(devices, modes):
    """Returns the conversion modes in `modes` that run on devices. Fails if there are devices and no such mode."""
    chosen = [mode for mode in modes if mode in DEVICE_MODES]
    if devices and not chosen:
        refuse("devices", 'they run only the modes "default" and "mlir-quant". Add one of those to conversion_modes.')
    return chosen

def on_devices(attributes, devices):
    """Returns a test's attributes, with the tags and environment variables that `devices` need added."""
    added = {
        key: {item: None for items in [attributes.get(key) or []] + [getattr(device, key) for device in devices] for item in items}.keys()
        for key in ("env_inherit", "tags")
    }
    return attributes | added
