"""Validates the attributes of `tflite_model_test`, and turns them into the tools' flags.

A *writer* does that for one kind of value. It takes the attribute's name, its value, and a struct with the macro's
`name` and `helper` attributes, and returns a list of flags.
"""

load(":arguments.bzl", "each_array_argument", "each_path_argument", "path_argument")
load(":checks.bzl", "choice", "expect", "refuse", "whole_number", "words")
load(":conversion.bzl", "inference_flags")
load(":shell_words.bzl", "shell_arguments")
load(":source_files.bzl", "files_label")
load(":source_model.bzl", "source_arguments")

_SEQUENCES = ["list", "tuple"]
_NUMBERS = ["int", "float"]
_DYNAMIC_DIMENSIONS = ["none", "-1", "?"]

def _entries(argument, value, example):
    return [(expect(argument, name, ["string"], example).strip(), entry) for name, entry in expect(argument, value, ["dict"], example).items()]

def _names(argument, value, _macro):
    return ["--%s=%s" % (argument, word) for word in words(argument, value or [])]

def _joined_names(argument, value, _macro):
    names = words(argument, value or [])
    return ["--%s=%s" % (argument, ",".join(names))] if names else []

def _switch(argument, value, _macro):
    return ["--" + argument] if expect(argument, value, ["bool"], "True") else []

def _switch_off(argument, value, _macro):
    return [] if expect(argument, value, ["bool"], "False") else ["--no" + argument]

def _integer(minimum, flag = None):
    return lambda argument, value, _macro: ["--%s=%d" % (flag or argument, whole_number(argument, value, minimum))]

def _by_name(example, to_text = None):
    """Returns a writer for a dict. `to_text(name, entry)` formats an entry that is not already a string."""

    def write(argument, value, _macro):
        return [
            "--%s=%s=%s" % (argument, name, to_text(name, entry) if to_text else expect(argument, entry, ["string"], example).strip())
            for name, entry in _entries(argument, value, example)
        ]

    return write

def _by_output(to_text):
    """Returns a writer for one value, or a dict of values by output. `to_text(argument, value)` formats a value."""

    def write(argument, value, macro):
        if type(value) != "dict":
            return ["--%s=%s" % (argument, to_text(argument, value))]
        return _by_name('{"output": ...}', lambda _name, entry: to_text(argument, entry))(argument, value, macro)

    return write

def _number(argument, value):
    return str(expect(argument, value, _NUMBERS, 'a number, or a dict of them such as {"boxes": 0.1}'))

def _non_negative(argument, value):
    text = _number(argument, value)
    if value < 0:
        refuse(argument, "%s is negative. Give 0 or more." % value)
    return text

def _fraction(argument, value):
    text = _non_negative(argument, value)
    if value > 1:
        refuse(argument, "%s is greater than 1. Give a fraction from 0 to 1." % value)
    return text

def _count(argument, value):
    return str(whole_number(argument, value, 1))

def _truth(argument, value):
    return str(expect(argument, value, ["bool"], 'True or {"output": True}')).lower()

def _model(argument, value, macro):
    return [path_argument("--%s=" % argument, files_label(argument, value, "%s_%s" % (macro.name, argument), macro.helper))] if value else []

def _source(framework, data, environment):
    def write(argument, value, macro):
        return source_arguments(argument, value, framework, data, environment, "%s_%s" % (macro.name, argument), macro.helper) if value else []

    return write

def _files(each):
    """Returns a writer that gives a flag for each file of a label, or of a list of labels."""

    def write(argument, value, macro):
        return [
            each("--%s=" % argument, files_label(argument, label, "%s_%s_%d" % (macro.name, argument, index), macro.helper))
            for index, label in enumerate(value if type(value) in _SEQUENCES else [value])
        ]

    return write

def _shape(argument, shape, allow_dynamic):
    """Returns one shape as text such as `1,None,3`, given such text or a list of sizes."""
    expect(argument, shape, ["string"] + _SEQUENCES, '"1,8,8,3" or [1, 8, 8, 3]')
    sizes = words(argument, shape.strip().strip("[]()")) if type(shape) == "string" else [str(size).strip() for size in shape]
    for size in sizes:
        if not (size.isdigit() or (allow_dynamic and size.lower() in _DYNAMIC_DIMENSIONS)):
            hint = ", with None, -1 or ? for a dynamic dimension" if allow_dynamic else ""
            refuse(argument, "%r in the shape %r is not a size. Write a shape as \"1,8,8,3\"%s." % (size, shape, hint))
    return ",".join(sizes)

def _shapes(argument, value, allow_dynamic):
    """Returns a list of shapes, given `"1,2:3"`, `["1,2", "3"]` or `[[1, 2], [3]]`. A flat list of sizes is one shape."""
    expect(argument, value, ["string"] + _SEQUENCES, '"1,8:1,4" or ["1,8", "1,4"]')
    if type(value) == "string":
        value = value.split(":")
    elif not value or any([size == None or type(size) == "int" for size in value]):
        value = [value]
    return [_shape(argument, shape, allow_dynamic) for shape in value]

def _one_per_input(input_layer, split, separator):
    """Returns a writer for a list with an entry for each input. `split(argument, value, names)` returns the entries."""

    def write(argument, value, _macro):
        names = words("input_layer", input_layer or [])
        items = split(argument, value, names)
        if names and items and len(items) != len(names):
            refuse(argument, "it has %d entries, and input_layer has %d. Give one for each input." % (len(items), len(names)))
        return ["--%s=%s" % (argument, separator.join(items))] if items else []

    return write

def _input_shapes(argument, value, names):
    # With exactly one input, an empty value is the shape of a scalar. Otherwise it means that no shape is given.
    return _shapes(argument, value, allow_dynamic = True) if value or len(names) == 1 else []

def _range(name, bounds):
    example = '{"ids": (0, 30521)}'
    if type(bounds) == "string":
        return bounds
    numbers = [expect("input_ranges", bound, _NUMBERS, example) for bound in expect("input_ranges", bounds, _SEQUENCES, example)]
    if len(numbers) != 2 or numbers[0] > numbers[1]:
        refuse("input_ranges", "%r for %r is not (low, high). Write it as %s." % (bounds, name, example))
    return "%s:%s" % tuple(numbers)

def _value_lists(argument, value, _macro):
    example = '{"words": ":vocabulary.txt"} or {"words": ["a", "b"]}'
    flags = []
    for name, values in _entries(argument, value, '{"words": ":vocabulary.txt"}'):
        prefix = "--%s=%s=" % (argument, name)
        is_list = type(expect(argument, values or None, ["string", "Label"] + _SEQUENCES, example)) in _SEQUENCES
        flags.append(prefix + json.encode(values) if is_list else path_argument(prefix, values))
    return flags

def _choices(known):
    def write(argument, value, macro):
        return _joined_names(argument, [choice(argument, word, known) for word in words(argument, value or [])], macro)

    return write

def _function(argument, value, _macro):
    if ":" not in expect(argument, value, ["string"], '"module:function"'):
        refuse(argument, "%r names no function. Write it as \"module:function\", with the module in py_srcs." % value)
    return ["--%s=%s" % (argument, value.strip())]

def _text(argument, value, _macro):
    return ["--%s=%s" % (argument, expect(argument, value, ["string"], '"a_name"').strip())]

def _metric(argument, value, macro):
    if ":" in expect(argument, value, ["string"], '"top1"'):
        return _function(argument, value, macro)
    return _text(argument, choice(argument, value, ["top1", "top5", "mae"], {"top-1": "top1", "top-5": "top5", "top_1": "top1", "top_5": "top5"}), macro)

write = struct(
    arrays = _files(each_array_argument),
    by_name = _by_name,
    choices = _choices,
    count_by_output = _by_output(_count),
    files = _files(each_path_argument),
    fraction_by_output = _by_output(_fraction),
    function = _function,
    inference_type = lambda _argument, value, _macro: inference_flags(value),
    input_shapes = lambda input_layer: _one_per_input(input_layer, _input_shapes, ":"),
    input_types = lambda input_layer: _one_per_input(input_layer, lambda argument, value, _names: words(argument, value or []), ","),
    integer = _integer,
    joined_names = _joined_names,
    metric = _metric,
    model = _model,
    names = _names,
    number = lambda argument, value, _macro: ["--%s=%s" % (argument, expect(argument, value, _NUMBERS, "0.01"))],
    number_by_output = _by_output(_number),
    ranges = _by_name('{"ids": (0, 30521)}', _range),
    shell_words = lambda argument, value, _macro: shell_arguments(argument, value or []),
    source = _source,
    switch = _switch,
    switch_off = _switch_off,
    text = _text,
    tolerance_by_output = _by_output(_non_negative),
    truth_by_output = _by_output(_truth),
    value_lists = _value_lists,
    whole_shapes = _by_name('{"ids": ["1,7", "2,16"]}', lambda _name, shapes: ":".join(_shapes("dim_sizes", shapes, allow_dynamic = False))),
)

def flags_by_group(options, name, helper):
    """Turns the options that are not None into flags, grouped by the tools that read them.

    Args:
      options: For each attribute name, a tuple of its value, its group of flags and its writer.
      name: The macro's name.
      helper: The common attributes of targets that a writer may declare.

    Returns:
      A struct with a list of flags for each group.
    """
    groups = {group: [] for _, group, _ in options.values()}
    for argument, (value, group, writer) in options.items():
        if value != None:
            groups[group] += writer(argument, value, struct(name = name, helper = helper))
    return struct(**groups)
