"""Load-time checks of macro attributes. Each error names the attribute and says what to write instead."""

def refuse(argument, problem):
    """Fails loading, with a message that names the attribute `argument` and its `problem`."""
    fail("%s: %s" % (argument, problem))

def _distance(left, right):
    """Returns the number of single-character edits between two strings."""
    row = list(range(len(right) + 1))
    for i in range(len(left)):
        previous, row = row, [i + 1]
        for j in range(len(right)):
            row.append(min(previous[j + 1] + 1, row[j] + 1, previous[j] + int(left[i] != right[j])))
    return row[-1]

def did_you_mean(word, known):
    """Returns a sentence that suggests the name in `known` nearest to `word`, or lists them all if none is near."""
    distance, nearest = min([(_distance(word.lower(), name), name) for name in known])
    if distance <= max(2, len(word) // 3):
        return "Did you mean %r?" % nearest
    return "The choices are %s." % ", ".join([repr(name) for name in known])

def expect(argument, value, types, example):
    """Returns `value`, or fails unless its type is one of `types`. The error shows `example` as a valid value."""
    if type(value) not in types:
        refuse(argument, "%r is of type %s. Write it as %s." % (value, type(value), example))
    return value

def words(argument, value):
    """Returns the stripped items of a list of strings, or of one string with commas."""
    example = '["a", "b"] or "a,b"'
    items = value.split(",") if type(value) == "string" else expect(argument, value, ["list", "tuple"], example)
    return [item.strip() for item in items if expect(argument, item, ["string"], example).strip()]

def choice(argument, word, known, aliases = {}):
    """Returns the name in `known` that `word` spells, in any letter case. Otherwise fails, and suggests the nearest."""
    name = expect(argument, word, ["string"], repr(known[0])).strip().lower().replace("_", "-")
    name = aliases.get(name, name)
    if name not in known:
        refuse(argument, "there is no %r. %s" % (word, did_you_mean(name, [other or "default" for other in known])))
    return name

def whole_number(argument, value, minimum):
    """Returns `value`, or fails unless it is an int of at least `minimum`."""
    if type(value) != "int" or value < minimum:
        refuse(argument, "%r is not an integer of at least %d." % (value, minimum))
    return value
