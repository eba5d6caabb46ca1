"""Splits converter flags into arguments as a genrule's shell would, without running anything in them."""

load(":arguments.bzl", "joined_argument")
load(":checks.bzl", "expect", "refuse")

_LOCATION_FUNCTIONS = ["location", "locations", "execpath", "execpaths", "rootpath", "rootpaths"]

def _symbols(argument, text):
    """Returns the characters of `text`, with a `Label` for each `$(location ...)`, and `$` for `$$`."""
    symbols = []
    position = 0
    for index, character in enumerate(text.elems()):
        if index < position:
            continue
        position = index + (2 if text[index:index + 2] == "$$" else 1)
        function, _, rest = text[index + 2:].partition(" ")
        if text[index:index + 2] == "$(" and function in _LOCATION_FUNCTIONS:
            if ")" not in rest:
                refuse(argument, "%r does not close its $(%s." % (text, function))
            symbols.append(native.package_relative_label(rest.partition(")")[0].strip()))
            position = text.index(")", index) + 1
        else:
            symbols.append(character)
    return symbols

def _split(argument, text):
    """Splits `text` into words by a shell's quoting rules. Each word is a list of characters and `Label`s."""
    words = []
    word = None
    open_quote = None
    escaped = False
    for symbol in _symbols(argument, text):
        parts = [symbol]
        if escaped:
            escaped = False
            if open_quote and symbol not in ('"', "\\", "$", "`"):
                parts = ["\\", symbol]
        elif symbol == "\\" and open_quote != "'":
            escaped, parts = True, []
        elif symbol == open_quote or (not open_quote and symbol in ("'", '"')):
            open_quote, parts = None if open_quote else symbol, []
        elif not open_quote and symbol in (" ", "\t", "\r", "\n"):
            word = None
            continue
        if word == None:
            word = []
            words.append(word)
        word.extend(parts)
    if open_quote or escaped:
        refuse(argument, "%r ends inside a quotation or after a backslash. Close it as in a shell." % text)
    return words

def _joined(symbols):
    parts = [""]
    for symbol in symbols:
        if type(symbol) == "string":
            parts[-1] += symbol
        else:
            parts += [symbol, ""]
    return parts[0] if len(parts) == 1 else joined_argument(parts)

def shell_arguments(argument, flags):
    """Splits a list of strings, each with one or more flags, into arguments of the kind that arguments.bzl takes."""
    example = '["--quantization=float16"]'
    entries = [flags] if type(flags) == "string" else expect(argument, flags, ["list", "tuple"], example)
    return [_joined(word) for entry in entries for word in _split(argument, expect(argument, entry, ["string"], example))]
