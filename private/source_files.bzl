"""Turns the ways in which users name models and data into labels."""

load(":checks.bzl", "expect")
load(":frameworks.bzl", "SAVED_MODEL_NAMES")

def _name_in_this_package(label):
    resolved = native.package_relative_label(label)
    return resolved.name if resolved == native.package_relative_label(":" + resolved.name) else None

def _files_under(folder):
    return native.glob([folder + "/**"], allow_empty = True)

def files_label(argument, value, group_name, helper):
    """Returns a label for the files that a user means by `value`.

    If `value` is a folder in this package (written without a colon), or the `saved_model.pb` in such a folder, this
    declares a filegroup of the folder's files.

    Args:
      argument: The macro's argument, for messages.
      value: A label, or a `select` of labels.
      group_name: The name of the filegroup or alias, if one is declared.
      helper: That target's common attributes.

    Returns:
      A label.
    """
    if type(value) == "select":
        native.alias(name = group_name, actual = value, **{key: helper[key] for key in ("tags", "testonly", "visibility") if key in helper})
        return ":" + group_name
    expect(argument, value or None, ["string", "Label"], 'one label, such as ":model.pb"')
    name = _name_in_this_package(value)
    if name == None or native.existing_rule(name):
        return value
    parent, _, basename = name.rpartition("/")
    if basename not in SAVED_MODEL_NAMES:
        # With a colon it may be a rule that is declared further down, which a folder of that name must not replace.
        files = [file for file in _files_under(name) if file != name] if value == name else []
    elif parent:
        files = _files_under(parent)
    else:
        files = native.glob([name, "variables/**", "assets/**"], allow_empty = True)
    if not files:
        return value
    native.filegroup(name = group_name, srcs = files, **helper)
    return ":" + group_name

def files_beside(label, endings):
    """Returns the labels of this package's source files whose names are that of `label` and one of the glob `endings`."""
    name = _name_in_this_package(label)
    return [":" + file for file in native.glob([name + ending for ending in endings], allow_empty = True)] if name else []

def is_missing_source_file(label):
    """Returns whether `label` names a file of this package that has not been written yet."""
    name = _name_in_this_package(label)
    return name != None and not native.glob([name], allow_empty = True)
