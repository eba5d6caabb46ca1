load("@tflite//:tflite_rules.bzl", "tflite_model_test")

# These are manual, so that `//...` fetches no runtime.

genrule(
    name = "export_encoder",
    srcs = ["export_encoder.py"],
    outs = ["encoder.pt2"],
    cmd = "$(location @tflite//tools:pytorch_python) $< $@",
    tags = [
        "manual",
        "no-remote-exec",
    ],
    tools = ["@tflite//tools:pytorch_python"],
)

tflite_model_test(
    name = "encoder",
    model_file = "encoder.pt2",
    tags = ["manual"],
)

genrule(
    name = "export_detector",
    srcs = ["export_detector.py"],
    outs = [
        "detector.onnx",
        "detector.onnx.data",
    ],
    cmd = "$(location @tflite//tools:onnx_python) $< $(location detector.onnx)",
    tags = [
        "manual",
        "no-remote-exec",
    ],
    tools = ["@tflite//tools:onnx_python"],
)

tflite_model_test(
    name = "detector",
    model_file = ":export_detector",
    tags = ["manual"],
)
