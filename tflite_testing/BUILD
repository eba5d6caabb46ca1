# Each tool gets the library less the parts that it never imports, so that an edit to those reruns nothing of its.

package(default_visibility = ["//visibility:public"])

_INSPECTING = [
    "_cli/analyze.py",
    "_cli/contract.py",
    "_inspect/**",
]

_FAULTS = []

_MODEL_TESTS = [
    "_audit/**",
    "_check/**",
    "_cli/tune.py",
    "_cli/diff.py",
    "_cli/fuzz.py",
    "_cli/python_*.py",
    "_cli/shrink.py",
    "_cli/summary.py",
    "_cli/tune.py",
    "_diagnose/**",
    "_fuzz/**",
    "_modeltest/**",
    "_run/**",
    "_shrink/**",
    "_tune/**",
    "detections.py",
]

_OP_TESTS = [
    "_cli/generate.py",
    "_cli/run.py",
    "_optests/**",
    "generate_examples_lib.py",
    "op_test.py",
    "zip_test_utils.py",
]

_REFERENCE = [
    "_cli/reference*.py",
    "_reference/**",
]

_RUNNING = [
    "_compare/**",
    "_devices/**",
    "flex.py",
]

# Some of them choose the samples to calibrate on.
_THRESHOLDS = [
    "_compare/__init__.py",
    "_compare/thresholds.py",
]

[
    filegroup(
        name = name,
        srcs = glob(
            [
                "**/*.py",
                "_devices/runtimes/*.json",
                "_devices/runtimes/*.txt",
            ],
            exclude = unused,
        ) + (_THRESHOLDS if "_compare/**" in unused else []),
    )
    for name, unused in {
        "analysis": _FAULTS + _MODEL_TESTS + _OP_TESTS + _REFERENCE,
        "conversion": _FAULTS + _INSPECTING + _MODEL_TESTS + _OP_TESTS + _REFERENCE + _RUNNING + ["_report/**"],
        "model_tests": _INSPECTING + _OP_TESTS,
        "op_tests": _INSPECTING + _MODEL_TESTS + _REFERENCE,
        "reference": _FAULTS + _INSPECTING + _MODEL_TESTS + _OP_TESTS + ["_report/**"],
    }.items()
]
