"""Writes private/op_tests_list.bzl, since a Bazel macro cannot read the op test files. Run by `./run_tests refresh`."""

from pathlib import Path

from tflite_testing._frameworks.tensorflow.importing import import_tensorflow
from tflite_testing._optests.define import registry

LIST = Path(__file__).absolute().parent.parent / "private/op_tests_list.bzl"


def render() -> str:
    import_tensorflow()
    lines = [
        '"""The shipped sets. Generated from testing/op_tests by `./run_tests refresh`."""',
        "",
        "SETS_BY_FAMILY = {",
    ]
    for file in registry.shipped_files():
        lines += [f'    "{file.stem}": [', *(f'        "{name}",' for name in sorted(registry.load([file]))), "    ],"]
    return "\n".join([*lines, "}", ""])


if __name__ == "__main__":
    LIST.write_text(render(), encoding="utf-8")
