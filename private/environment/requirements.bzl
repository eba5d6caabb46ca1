"""Reads a requirements file with those that it includes, and has Bazel watch every file that it names."""

_MAX_LINES = 1000000  # Bounds a loop, since Starlark has no `while`.
_BYTE_ORDER_MARK = "\357\273\277"
_ARCHIVES = (".whl", ".tar.gz", ".zip")

def _lines(repository_ctx, path, is_constraint):
    """Returns the lines of a requirements file without comments, last line first, to be used as a stack."""
    text = repository_ctx.read(path, watch = "yes").removeprefix(_BYTE_ORDER_MARK).replace("\r\n", "\n").replace("\\\n", " ")
    texts = [(" " + line).replace("\t", " ").partition(" #")[0].strip() for line in text.split("\n")]
    return [struct(text = text, file = path, is_constraint = is_constraint) for text in reversed(texts) if text]

def _option(text, short, long):
    """Returns the value in `-r a`, `-ra`, `--requirement a` or `--requirement=a`, or None for any other line."""
    for name in (long, short):
        if text.startswith(name):
            return text[len(name):].lstrip(" =").strip("\"'")
    return None

def _local_path(text):
    """Returns the path as written in `./a.whl`, `name @ file:a.whl`, `-e ../a[b]` or `-f wheels`, or else None."""
    written_path = _option(text, "-f", "--find-links") or _option(text, "-e", "--editable")
    if written_path == None and not text.startswith("-"):
        written_path = text.partition(" --")[0].partition(";")[0].rpartition("@ ")[2].strip()
        written_path = written_path if "/" in written_path or written_path == "." or written_path.endswith(_ARCHIVES) else None
    if not written_path or "://" in written_path.removeprefix("file://"):
        return None
    return written_path.rpartition("[")[0] if written_path.endswith("]") else written_path

def _with_absolute_path(repository_ctx, line):
    """Returns the line's text with any local path made absolute.

    A relative path is looked up next to the requirements file first, and then in the workspace root.
    """
    written_path = _local_path(line.text)
    if written_path:
        name = written_path.removeprefix("file://").removeprefix("file:").replace("%20", " ")
        for path in (line.file.dirname.get_child(name), repository_ctx.workspace_root.get_child(name)):
            repository_ctx.watch(path)
            if path.exists:
                if path.is_dir and _option(line.text, "-f", "--find-links"):
                    repository_ctx.watch_tree(path)
                before, _, after = line.text.partition(" --hash")[0].rpartition(written_path)
                rest = "".join(line.text.partition(" --hash")[1:])
                return before.rstrip("\"'") + "file://" + str(path).replace(" ", "%20") + after.lstrip("\"'") + rest
    return line.text

def read_requirements(repository_ctx, path, anchor = False):
    """Reads a requirements file, and replaces each `-r` or `-c` line with the lines of the file that it names.

    Args:
      repository_ctx: The repository rule's context.
      path: The first file.
      anchor: Whether to make the paths of wheels and folders absolute.

    Returns:
      Two texts: the requirements, and the constraints.
    """
    pending, seen, found = _lines(repository_ctx, path, False), {(str(path), False): None}, {False: [], True: []}
    for _ in range(_MAX_LINES):
        if not pending:
            break
        line = pending.pop()
        constraints = _option(line.text, "-c", "--constraint")
        name = constraints or _option(line.text, "-r", "--requirement")
        if not name or "://" in name:
            found[line.is_constraint].append(_with_absolute_path(repository_ctx, line) if anchor else line.text)
            continue
        included, is_constraint = line.file.dirname.get_child(name), line.is_constraint or bool(constraints)
        repository_ctx.watch(included)
        if not included.exists:
            fail("tflite_environment %s: %s includes %s, which does not exist." % (repository_ctx.attr.apparent_name, line.file, name))
        if (str(included), is_constraint) not in seen:
            seen[str(included), is_constraint] = None
            pending += _lines(repository_ctx, included, is_constraint)
    return ["".join([text + "\n" for text in found[kind]]) for kind in (False, True)]

def pinned_names(requirements):
    """Returns the normalized names of the packages that a text from `read_requirements` pins with `==`."""
    names = [line.partition("==")[0].partition("[")[0] for line in requirements.splitlines() if "==" in line]
    return [name.strip().lower().replace("_", "-").replace(".", "-") for name in names]
