"""Runs `tflite-testing` with the given arguments, but without measuring coverage or searching for inputs."""

from unittest import mock

from tflite_testing._cli.main import run_program
from tflite_testing._core.runner import SpecialValues
from tflite_testing._reference import recorder, reference

if __name__ == "__main__":
    # The workers are forked, so they get these replacements too.
    with (
        mock.patch.object(reference, "explore_model", return_value=None),
        mock.patch.object(recorder, "suspect_rows", return_value={}),
        mock.patch.object(recorder, "lost_values", return_value=SpecialValues()),
    ):
        run_program()
