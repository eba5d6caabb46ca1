load("//:tflite_rules.bzl", "tflite_fuzz_test", "tflite_model_test")
load("//private:op_tests.bzl", "shipped_op_tests", "torch_op_tests")
load("//private:python_tool.bzl", "python_tool")
load("//private:tool_test.bzl", "tool_test")

python_tool(
    name = "generate_examples",
    srcs = ["//tflite_testing:op_tests"] + glob(["op_tests/*.py"]),
    main = "generate_examples.py",
    visibility = ["//visibility:public"],
)

tflite_model_test(
    name = "simple_diff_test",
    size = "small",
    input_layer = "a,b,c,d",
    input_layer_shape = "1,8,8,3:1,8,8,3:1,8,8,3:1,8,8,3",
    input_layer_type = "float,float,float,float",
    output_layer = "x,y",
    tensorflow_model_file = "//testdata:multi_add.pb",
)

tflite_fuzz_test(
    name = "random_graphs_test",
    size = "medium",
    graphs = 300,
    shard_count = 2,
)

shipped_op_tests(name = "zip_tests")

torch_op_tests(
    name = "torch_op_tests",
    # Between them, these have every outcome and every type.
    quick_ops = [
        "add",
        "bernoulli",
        "cumsum",
        "eq",
        "nn.functional.conv2d",
        "nn.functional.interpolate.nearest",
        "nn.functional.layer_norm",
        "nn.functional.linear",
        "nn.functional.max_pool2d",
        "scatter_add",
        "softmax",
        "topk",
    ],
    shards = 16,
)

python_tool(
    name = "pages",
    srcs = [
        "//:scripts/bug_links.py",
        "//:scripts/markdown.py",
        "//:scripts/op_test_reach.py",
        "//tflite_testing:op_tests",
    ],
    main = "//:scripts/op_test_pages.py",
)

tool_test(
    name = "pages_test",
    size = "medium",
    arguments = [
        "testing",
        "--check",
    ],
    data = [
        ":zip_tests_archives",
        "//:docs/generated/device_coverage.md",
        "//:docs/generated/known_bugs.md",
        "//:docs/generated/op_coverage.md",
    ],
    tool = ":pages",
)

# For `bazel run`. It is declared as a test only so that it finds the archives in the same way as pages_test.
tool_test(
    name = "update_pages",
    arguments = ["testing"],
    data = [":zip_tests_archives"],
    tags = ["manual"],
    tool = ":pages",
)
