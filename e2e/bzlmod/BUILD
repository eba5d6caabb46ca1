load("@tflite//:tflite_rules.bzl", "tflite_contract_test", "tflite_model_test")

tflite_model_test(
    name = "green",
    size = "small",
    conversion_modes = ["default"],
    tensorflow_model_file = "//models/graphs:tanh.pbtxt",
)

tflite_model_test(
    name = "on_devices",
    size = "medium",
    devices = [
        "gpu_fp16",
        "micro",
    ],
    tags = ["manual"],
    tensorflow_model_file = "@tflite//testdata:small_conv.pb",
)

tflite_contract_test(
    name = "fits_devices",
    devices = ["gpu"],
    max_arena_bytes = 20000,
    model = ":tflite_on_devices_model",
    tags = ["manual"],
)

# The TFLite model is that of another graph.
tflite_model_test(
    name = "red",
    size = "small",
    delegates = ["none"],
    tags = ["manual"],
    tensorflow_model_file = "//models/graphs:tanh.pbtxt",
    tflite_model_file = "//models/graphs:tflite_made_by_genrule_model",
)
