# Trains a classifier on real data, and checks the accuracy of its int8 model. The targets are manual, since they fetch the data.

load("//:tflite_rules.bzl", "tflite_model_test")

genrule(
    name = "data",
    srcs = ["write_data.py"],
    outs = [
        "calibration.npz",
        "scaled_twice.npz",
        "test.npz",
        "train.npz",
    ],
    cmd = "$(location @digits_data) $< $(RULEDIR)",
    tags = ["manual"],
    tools = ["@digits_data"],
)

genrule(
    name = "training",
    srcs = [
        "train.py",
        "train.npz",
    ],
    outs = ["classifier.keras"],
    cmd = "TF_CPP_MIN_LOG_LEVEL=2 $(location @tflite_default_environment) $(SRCS) $@",
    tags = ["manual"],
    tools = ["@tflite_default_environment"],
)

[
    tflite_model_test(
        name = name,
        calibration_data = calibration_data,
        conversion_modes = ["default"],
        inference_type = "int8",
        input_data = "test.npz",
        labels = "digit",
        max_accuracy_drop = 0.01,
        min_accuracy = 0.9,
        tags = ["manual"],
        tensorflow_model_file = "classifier.keras",
    )
    for name, calibration_data in [
        ("int8", "calibration.npz"),
        ("miscalibrated", "scaled_twice.npz"),  # Fails on purpose.
    ]
]
