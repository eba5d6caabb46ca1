workspace(name = "rules_tflite")

load("//:repositories.bzl", "rules_tflite_dependencies", "tflite_environment")

rules_tflite_dependencies()

tflite_environment(
    name = "digits_data",
    requirements = "//examples/digits:data.txt",
)
