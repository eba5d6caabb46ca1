"""Command lines that mix text with the paths of targets.

A macro gives a list of arguments. Each is a string, or comes from a `*_argument` function below. Paths are
filled in at analysis time and everything is quoted, so no text of a user's is ever expanded by make or a shell.
"""

load(":shell.bzl", "quote")

ARGUMENT_ATTRIBUTES = {
    "arguments": attr.string_list(doc = "One JSON object for each argument. Its numbers index `argument_targets`."),
    "argument_targets": attr.label_list(allow_files = True),
}

_SOURCE_FOLDER = """\
error: %s is a folder in the source tree, and Bazel does not see changes inside one. \
Name a filegroup(srcs = glob(["%s/**"])) instead."""

def path_argument(prefix, label):
    """One argument: `prefix`, then the path of a target's one file or folder, or of the SavedModel that it holds."""
    return joined_argument([prefix, native.package_relative_label(label)])

def each_path_argument(prefix, label):
    """An argument for each file of a target: `prefix`, then the file's path."""
    return struct(parts = [prefix, native.package_relative_label(label)], each = "file")

def each_array_argument(prefix, label):
    """The same for samples. The files come in the order in which the tools read a folder: 2 before 10."""
    return struct(parts = [prefix, native.package_relative_label(label)], each = "array")

def joined_argument(parts):
    """One argument, joined from strings and from `Label`s that stand for paths as in `path_argument`."""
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
        encoded.append(json.encode({"each": typed.each, "parts": parts}))
    return {"argument_targets": indices.keys(), "arguments": encoded}

def _one_path(target, path_of):
    files = target[DefaultInfo].files.to_list()
    if len(files) == 1 and not files[0].basename.startswith("saved_model.pb"):
        return path_of(files[0])
    graphs = [path_of(file) for file in files if file.basename in ("saved_model.pb", "saved_model.pbtxt")]
    folders = {graph.rpartition("/")[0] or ".": None for graph in graphs}.keys()
    if len(folders) != 1:
        fail("%s must be one file, one folder or one SavedModel, but has %d files with %d saved_model.pb among them." % (
            target.label,
            len(files),
            len(graphs),
        ))
    return folders[0]

def _natural_order(file):
    """The path with each run of digits padded to one width."""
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
    prefix, index = argument["parts"]
    files = targets[index][DefaultInfo].files.to_list()
    if argument["each"] == "array":
        files = sorted(files, key = _natural_order)
    if not files:
        fail("%s, given for %s, has no files. Check its srcs." % (targets[index].label, prefix.strip("-=")))
    return [prefix + path_of(file) for file in files]

def argument_lines(ctx, path_of):
    """Shell lines that put a rule's arguments before the script's own, in "$@".

    Args:
      ctx: The context of a rule that has `ARGUMENT_ATTRIBUTES`.
      path_of: A function from a file to its path where the script will run.

    Returns:
      A list of lines.
    """
    targets = ctx.attr.argument_targets
    words = [word for argument in ctx.attr.arguments for word in _words(json.decode(argument), targets, path_of)]

    # Analysis cannot tell a source folder from a file. An edit inside one would leave a cached pass that is false.
    named_files = [target[DefaultInfo].files.to_list() for target in targets]
    guards = [
        "[ ! -d %s ] || { echo %s >&2; exit 2; }" % (quote(path_of(files[0])), quote(_SOURCE_FOLDER % (files[0].short_path, files[0].owner.name)))
        for files in named_files
        if len(files) == 1 and files[0].is_source
    ]
    return guards + [" \\\n  ".join(["set --"] + [quote(word) for word in words] + ['"$@"'])]
