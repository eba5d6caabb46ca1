"""Distributes a macro's tags and `**kwargs` among the targets that it declares."""

load(":checks.bzl", "did_you_mean", "refuse")

_FOR_EVERY_TARGET = [
    "compatible_with",
    "deprecation",
    "exec_compatible_with",
    "exec_properties",
    "features",
    "restricted_to",
    "target_compatible_with",
    "testonly",
    "visibility",
]
_FOR_SUITES = ["compatible_with", "deprecation", "restricted_to", "target_compatible_with", "visibility"]
_FOR_TESTS = ["args", "data", "env", "env_inherit", "flaky", "local", "shard_count", "size", "timeout"]
_EXECUTION_TAGS = ("block-", "cpu:", "no-", "requires-", "resources:", "supports-")

def common_attributes(tags, kwargs, own_attributes = [], has_tests = True, shards = True):
    """Splits a macro's common attributes by the kind of target that gets them, and fails on an unknown one.

    Args:
      tags: The macro's tags. Tests get them all; helpers get the execution tags, and are `manual`.
      kwargs: The macro's `**kwargs`, with `size` if it has one.
      own_attributes: The names of the macro's own attributes, to suggest for a misspelt one.
      has_tests: Whether the attributes of tests are allowed.
      shards: Whether the macro's tests can be sharded. If not, `shard_count` is accepted and has no effect.

    Returns:
      A struct of keyword arguments for each kind of target: `test`, `helper` and `suite`.
    """
    known = _FOR_EVERY_TARGET + (_FOR_TESTS if has_tests else [])
    for key in kwargs:
        if key not in known:
            refuse(key, "there is no such attribute. " + did_you_mean(key, own_attributes + known))
    if type(tags) not in ("list", "tuple"):
        refuse("tags", "%r is not a list." % (tags,))
    execution_tags = [tag for tag in tags if tag == "local" or tag.startswith(_EXECUTION_TAGS)]
    return struct(
        test = {key: kwargs[key] for key in kwargs if shards or key != "shard_count"} | {"tags": list(tags)},
        helper = {key: kwargs[key] for key in _FOR_EVERY_TARGET if key in kwargs} | {"tags": execution_tags + ["manual"]},

        # Any other tag on a suite would filter its tests.
        suite = {key: kwargs[key] for key in _FOR_SUITES if key in kwargs} | {"tags": [tag for tag in tags if tag == "manual"]},
    )
