"""Generates archives of op tests from Python, as TensorFlow's `lite/testing/generate_examples_lib` does.

These functions run in the calling process. The command `tflite-testing generate` is faster, and survives a crash.
"""

from collections.abc import Sequence

from tflite_testing._optests.generate import in_process
from tflite_testing._optests.upstream import MultiGenState, Options
from tflite_testing.zip_test_utils import get_test_function

__all__ = ["MultiGenState", "Options", "generate_examples", "generate_multi_set_examples", "get_test_function"]


def generate_examples(options: Options) -> None:
    """Writes the archive `options.zip_to_output` into `options.output_path`. Its name selects the test set.

    Raises:
      RuntimeError: The set is unknown, a case did not convert, or TensorFlow rejected other cases than expected.
    """
    in_process.generate_set(options)


def generate_multi_set_examples(options: Options, test_sets: Sequence[str]) -> None:
    """Writes the named test sets into one archive. Each set gets its own shallow copy of `options`."""
    in_process.generate_merged(options, test_sets)
