"""What a converter's log loses before it becomes a build output."""

import pytest

from tflite_testing._core.converter_log import scrub


@pytest.mark.parametrize(
    ("log", "scrubbed"),
    [
        ('File "/home/a user/my net/model.py", line 7, in forward', 'File "model.py", line 7, in forward'),
        (r'File "C:\Users\a user\model.py", line 7', 'File "model.py", line 7'),
        ('loc("/model.py":7:0): no', 'loc("model.py":7:0): no'),
        ("Caused by: (/home/user/model.py:7 in forward)", "Caused by: (model.py:7 in forward)"),
        ('File "/venv/lib/site-packages/torch/nn/conv.py", line 5', 'File "torch/nn/conv.py", line 5'),
        ('The node "/encoder/layer.0/Add" of tools/export.py', 'The node "/encoder/layer.0/Add" of tools/export.py'),
    ],
)
def test_a_stack_trace_keeps_no_absolute_path(log, scrubbed):
    assert scrub(log) == scrubbed
