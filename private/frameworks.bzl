"""Tells which framework a source model belongs to.

The tools go by a file's content. But the modes and the runtime must be known when a macro declares its targets, so a
macro goes by names, and analysis checks that choice against the target's files.
"""

load(":checks.bzl", "choice")

TENSORFLOW = "tensorflow"

# The frameworks that need a runtime, unless the environment has the `packages`. A test checks this against the library.
FRAMEWORKS = {
    "onnx": {"packages": ["onnx", "onnxruntime", "onnx2tf"], "runtime": "onnx", "suffix": ".onnx", "title": "ONNX"},
    "pytorch": {"packages": ["torch", "litert-torch"], "runtime": "torch", "suffix": ".pt2", "title": "PyTorch"},
}
SAVED_MODEL_NAMES = ["saved_model.pb", "saved_model.pbtxt"]

_ALIASES = {"keras": TENSORFLOW, "tf": TENSORFLOW, "torch": "pytorch"}
_FILE_ATTRIBUTES = {"alias": ["actual"], "filegroup": ["srcs"]}  # Any other rule's files are its `outs` or its `out`.
_MAX_NESTING = 10  # Bounds a loop, since Starlark has no `while`.

def has_suffix(name, framework):
    """Returns whether a file's name ends in the suffix of one of `FRAMEWORKS`, in any letter case."""
    return name.lower().endswith(FRAMEWORKS[framework]["suffix"])

def frameworks_of_files(names):
    """Returns the `FRAMEWORKS` that have a model among the named files. A SavedModel's assets are not models."""
    if any([name.rpartition("/")[2] in SAVED_MODEL_NAMES for name in names]):
        return []
    return [framework for framework in FRAMEWORKS if any([has_suffix(name, framework) for name in names])]

def _parts(label):
    """Returns the labels that a rule declared so far in this package stands for, or else `label` itself."""
    rule = native.existing_rule(label.name) if label == native.package_relative_label(":" + label.name) else None
    values = [rule.get(key) for key in _FILE_ATTRIBUTES.get(rule["kind"], ["outs", "out"])] if rule else []
    items = [item for value in values for item in (value if type(value) in ("list", "tuple") else [value])]
    return [native.package_relative_label(item) for item in items if item and type(item) in ("string", "Label")] or [label]

def source_framework(model, framework):
    """Returns the framework of a macro's source model.

    Args:
      model: The macro's `model_file`, or None.
      framework: The macro's `framework`, or None to infer it from the model's label, or from the files of its rule.

    Returns:
      A key of `FRAMEWORKS`, or `TENSORFLOW`, which also stands for a .tflite source.
    """
    if framework != None:
        return choice("framework", framework, FRAMEWORKS.keys() + [TENSORFLOW], _ALIASES)
    labels = [native.package_relative_label(model)] if model and type(model) in ("string", "Label") else []
    for _ in range(_MAX_NESTING):
        parts = [part for label in labels for part in _parts(label)]
        if parts == labels:
            break
        labels = parts
    found = frameworks_of_files([label.name for label in labels])
    return found[0] if found else TENSORFLOW
