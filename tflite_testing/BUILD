# Each tool gets the library without the parts that it never imports, so editing those parts does not rerun the tool.

package(default_visibility = ["//visibility:public"])

_INSPECTING = [
    "_cli/analyze.py",
    "_cli/contract.py",
    "_inspect/**",
]

_MODEL_TESTS = [
    "_audit/**",
    "_check/**",
    "_cli/diff.py",
    "_cli/fuzz.py",
    "_cli/llm.py",
    "_cli/python_*.py",
    "_cli/shrink.py",
    "_cli/summary.py",
    "_diagnose/**",
    "_frameworks/tensorflow/random_graphs/**",
    "_fuzz/**",
    "_llm/checks/**",
    "_modeltest/**",
    "_run/**",
    "_shrink/**",
    "detections.py",
]

# These run both model tests and contracts.
_SIGN_OFF = [
    "_cli/release.py",
    "_cli/tune.py",
    "_release/**",
    "_tune/**",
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

# A source that is a TFLite file runs on the host, so every tool has that device.
_OTHER_DEVICES = [
    "_devices/cost.py",
    "_devices/gpu.py",
    "_devices/machines.py",
    "_devices/micro.py",
    "_devices/remote/**",
    "_devices/table.py",
    "_workers/runtimes/*.json",
    "_workers/runtimes/*.s",
    "_workers/runtimes/*.txt",
    "flex.py",
]

# Without its lock file, a tool cannot download a framework's runtime. The rules give it the runtime's repository.
_FRAMEWORK_LOCKS = [
    "_workers/runtimes/litert_lm.json",
    "_workers/runtimes/onnx.json",
    "_workers/runtimes/torch.json",
]

# Conversions need these too, since some thresholds choose the calibration samples.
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
                "_optests/torch_ops/*.txt",
                "_workers/runtimes/*.json",
                "_workers/runtimes/*.s",
                "_workers/runtimes/*.txt",
            ],
            exclude = unused + _FRAMEWORK_LOCKS + ([] if name == "sign_off" else _SIGN_OFF),
        ) + (_THRESHOLDS if "_compare/**" in unused else []),
    )
    for name, unused in {
        "analysis": _MODEL_TESTS + _OP_TESTS + _REFERENCE + ["_known_bugs/**"],
        "conversion": _INSPECTING + _MODEL_TESTS + _OP_TESTS + _OTHER_DEVICES + _REFERENCE + [
            "_compare/**",
            "_report/**",
        ],
        "model_tests": _INSPECTING + _OP_TESTS,
        "op_tests": _INSPECTING + _MODEL_TESTS + _REFERENCE,
        "reference": _INSPECTING + _MODEL_TESTS + _OP_TESTS + _OTHER_DEVICES + ["_report/**"],
        "sign_off": _OP_TESTS,
    }.items()
]
