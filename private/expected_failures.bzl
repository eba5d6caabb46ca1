"""Assigns the entries of `expected_failures` to a model's tests."""

load(":checks.bzl", "choice", "did_you_mean", "expect", "refuse")

_KINDS = ["convert", "run", "mismatch", "vacuous"]
_EXAMPLE = '{"mlir-quant*": "mismatch: int8 degrades the softmax"}'

def _matches(pattern, text):
    """Returns whether `text` matches a glob with `*` and `?`."""
    ends = [0]
    for symbol in pattern.elems():
        if symbol == "*":
            ends = list(range(ends[0], len(text) + 1)) if ends else []
        else:
            ends = [end + 1 for end in ends if end < len(text) and symbol in ("?", text[end])]
    return len(text) in ends

def _entry(value):
    """Validates a value of `expected_failures`, and returns it as "kind: reason" or "mismatch(outputs): reason"."""
    kind, _, reason = expect("expected_failures", value, ["string"], _EXAMPLE).partition(":")
    names = ""
    if "(" in kind:  # An output's name may hold a colon.
        kind, _, rest = value.partition("(")
        names, _, rest = rest.partition(")")
        reason = rest.strip()[1:] if rest.strip().startswith(":") else ""
        if kind.strip().lower() != "mismatch" or not names.strip(" ,"):
            refuse("expected_failures", '%r: only a mismatch names outputs, as in "mismatch(boxes, scores): why".' % value)
        names = "(%s)" % names.strip()
    if not reason.strip():
        refuse("expected_failures", "%r is not a kind (%s) and a reason. Write it as %s." % (value, ", ".join(_KINDS), _EXAMPLE))
    return "%s%s: %s" % (choice("expected_failures", kind, _KINDS), names, reason.strip())

def expected_failure_by_suffix(expected_failures, suffixes):
    """Finds the expected failure of each test. If two keys match a test, the one that matches fewer tests wins.

    Args:
      expected_failures: The macro's argument.
      suffixes: The suffixes of all its tests.

    Returns:
      A dict from suffix to "kind: reason", for the tests that have one.
    """
    candidates = {}
    for key, value in expect("expected_failures", expected_failures, ["dict"], _EXAMPLE).items():
        pattern = expect("expected_failures", key, ["string"], _EXAMPLE).strip().lower() or "default"
        matched = [suffix for suffix in suffixes if _matches(pattern, suffix.lower())]
        if not matched:
            refuse("expected_failures", "the key %r matches no test's suffix. %s" % (key, did_you_mean(pattern, suffixes)))
        for suffix in matched:
            candidates.setdefault(suffix, []).append((len(matched), _entry(value), key))
    for suffix, entries in candidates.items():
        ranked = sorted(entries)
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0] and ranked[0][1] != ranked[1][1]:
            refuse("expected_failures", "%r and %r both match %r. Make one of them more specific." % (ranked[0][2], ranked[1][2], suffix))
    return {suffix: min(entries)[1] for suffix, entries in candidates.items()}
