"""Command lines that mix text with the paths of targets.

A macro builds a list of arguments. Each is a string, or the result of a `*_argument` function below. Paths are
filled in at analysis time and everything is quoted, so neither make nor a shell ever expands a user's text.
"""

load(":frameworks.bzl", "FRAMEWORKS", "SAVED_MODEL_NAMES", "frameworks_of_files", "has_suffix")
load(":shell.bzl", "quote")

ARGUMENT_ATTRIBUTES = {
    "arguments": attr.string_list(doc = "One JSON object for each argument. Its numbers index `argument_targets`."),
    "argument_targets": attr.label_list(allow_files = True),
}

_SOURCE_FOLDER = """\
error: %s is a folder in the source tree, and Bazel does not detect changes inside source folders. \
Use a filegroup(srcs = glob(["%s/**"])) instead."""

def path_argument(prefix, label):
    """Returns one argument: `prefix`, then the path of the target's single file, folder or SavedModel."""
    return joined_argument([prefix, native.package_relative_label(label)])

def source_argument(prefix, label, framework):
    """Returns `path_argument` for a source model of `framework`, whose target may have other files, such as weights."""
    return struct(parts = [prefix, native.package_relative_label(label)], each = "source", framework = framework)

def checkpoint_argument(prefix, label):
    """Returns one argument: `prefix`, then the path of the folder that has a target's config.json."""
    return struct(parts = [prefix, native.package_relative_label(label)], each = "checkpoint")

def input_argument(label):
    """Returns an argument that expands to no word, and makes the target's files inputs."""
    return struct(parts = [native.package_relative_label(label)], each = "none")

def optional_path_argument(prefix, label, local_if):
    """Returns `each_path_argument` for a target that may have no file, and whose files exist only on this machine.

    Args:
      prefix: The text before each path.
      label: The target.
      local_if: A config_setting that matches if it has files. A genrule then does not run remotely.
    """
    return struct(parts = [prefix, label], each = "optional", local_if = local_if)

def each_path_argument(prefix, label):
    """Returns an argument that expands to `prefix` and a path, once for each file of the target."""
    return struct(parts = [prefix, native.package_relative_label(label)], each = "file")

def each_array_argument(prefix, label):
    """Returns `each_path_argument` for sample files, in the order in which the tools read a folder: 2 before 10."""
    return struct(parts = [prefix, native.package_relative_label(label)], each = "array")

def joined_argument(parts):
    """Returns one argument, joined from strings and `Label`s. Each label becomes a path as in `path_argument`."""
    return struct(parts = parts, each = None)

def encode_arguments(arguments):
    """Turns a macro's arguments into the values of `ARGUMENT_ATTRIBUTES`.

    Args:
      arguments: See the top of this file.

    Returns:
      Keyword arguments for a rule.
    """
    indices = {}
    encoded = []
    for argument in arguments:
        typed = joined_argument([argument]) if type(argument) == "string" else argument
        parts = [part if type(part) == "string" else indices.setdefault(part, len(indices)) for part in typed.parts]
        encoded.append(json.encode({"each": typed.each, "framework": getattr(typed, "framework", None), "parts": parts}))
    return {"argument_targets": indices.keys(), "arguments": encoded}

def _one_path(target, path_of):
    files = target[DefaultInfo].files.to_list()
    if len(files) == 1 and not files[0].basename.startswith("saved_model.pb"):
        return path_of(files[0])
    graphs = [path_of(file) for file in files if file.basename in SAVED_MODEL_NAMES]
    folders = {graph.rpartition("/")[0] or ".": None for graph in graphs}.keys()
    if len(folders) != 1:
        fail("%s must be one file, one folder or one SavedModel, but has %d files with %d saved_model.pb among them." % (
            target.label,
            len(files),
            len(graphs),
        ))
    return folders[0]

def _source_path(target, framework, path_of):
    """Returns the path of a target's source model, after checking that the macro has assumed the right framework."""
    files = target[DefaultInfo].files.to_list()
    found = frameworks_of_files([file.basename for file in files])
    if found and framework not in found:
        fail("model_file: %s has a %s file, which the macro could not tell from its label. Set framework = %r." % (
            target.label,
            FRAMEWORKS[found[0]]["suffix"],
            found[0],
        ))
    if framework not in FRAMEWORKS:
        return _one_path(target, path_of)
    models = [file for file in files if len(files) == 1 or has_suffix(file.basename, framework)]
    if len(models) != 1:
        fail("model_file: %s has %d files, and %d of them end in %s. Name the model's own file, and give any weights as data." % (
            target.label,
            len(files),
            len(models),
            FRAMEWORKS[framework]["suffix"],
        ))
    return path_of(models[0])

def _checkpoint_path(target, path_of):
    files = target[DefaultInfo].files.to_list()
    if len(files) == 1 and files[0].basename != "config.json":  # A folder.
        return path_of(files[0])
    configs = sorted([path_of(file) for file in files if file.basename == "config.json"], key = len)
    if not configs:
        fail("model: %s has %d files, and no config.json. Give all the files of a Hugging Face checkpoint." % (target.label, len(files)))
    return configs[0].rpartition("/")[0] or "."

def _natural_order(file):
    """Returns a sort key for a file: its path, with each run of digits padded to the same width."""
    pieces = [""]
    for character in file.short_path.elems():
        if character.isdigit() == pieces[-1].isdigit():
            pieces[-1] += character
        else:
            pieces.append(character)
    return "".join(["0" * (20 - len(piece)) + piece if piece.isdigit() else piece for piece in pieces])

def _words(argument, targets, path_of):
    if not argument["each"]:
        return ["".join([part if type(part) == "string" else _one_path(targets[part], path_of) for part in argument["parts"]])]
    if argument["each"] == "none":
        return []
    prefix, index = argument["parts"]
    if argument["each"] == "source":
        return [prefix + _source_path(targets[index], argument["framework"], path_of)]
    if argument["each"] == "checkpoint":
        return [prefix + _checkpoint_path(targets[index], path_of)]
    files = targets[index][DefaultInfo].files.to_list()
    if argument["each"] == "array":
        files = sorted(files, key = _natural_order)
    if not files and argument["each"] != "optional":
        fail("%s, given for %s, has no files. Check its srcs." % (targets[index].label, prefix.strip("-=")))
    return [prefix + path_of(file) for file in files]

def argument_words(ctx, path_of):
    """Returns the words of the arguments of a rule that has `ARGUMENT_ATTRIBUTES`. See `argument_lines`."""
    return [word for argument in ctx.attr.arguments for word in _words(json.decode(argument), ctx.attr.argument_targets, path_of)]

def files_by_flag(ctx):
    """Returns a tuple for each target in a rule's arguments: the name of its flag, its label and its files."""
    found = []
    for parts in [json.decode(argument)["parts"] for argument in ctx.attr.arguments]:
        flag = parts[0].lstrip("-").partition("=")[0] if type(parts[0]) == "string" else ""
        targets = [ctx.attr.argument_targets[part] for part in parts if type(part) == "int"]
        found += [(flag, target.label, target[DefaultInfo].files.to_list()) for target in targets]
    return found

def argument_lines(ctx, path_of):
    """Returns shell lines that set "$@" to the rule's arguments, followed by the script's own.

    Args:
      ctx: The context of a rule that has `ARGUMENT_ATTRIBUTES`.
      path_of: A function from a file to its path where the script will run.

    Returns:
      A list of lines.
    """
    targets, words = ctx.attr.argument_targets, argument_words(ctx, path_of)

    # Bazel misses edits inside a source folder, which would leave a stale cached pass. Analysis cannot tell a folder
    # from a file, so the script checks when it runs.
    named_files = [target[DefaultInfo].files.to_list() for target in targets]
    guards = [
        "[ ! -d %s ] || { echo %s >&2; exit 2; }" % (quote(path_of(files[0])), quote(_SOURCE_FOLDER % (files[0].short_path, files[0].owner.name)))
        for files in named_files
        if len(files) == 1 and files[0].is_source
    ]
    return guards + [" \\\n  ".join(["set --"] + [quote(word) for word in words] + ['"$@"'])]
