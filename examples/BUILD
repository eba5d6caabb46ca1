# Every target here is manual, since it downloads weights. Name one to run it: bazel test //examples:resnet18

load("//:tflite_rules.bzl", "tflite_llm_test", "tflite_model_test")
load("//private:python_tool.bzl", "python_tool")

python_tool(
    name = "export",
    srcs = glob(["*.py"]) + ["//tflite_testing:conversion"],
    main = "export.py",
    tags = ["manual"],
)

[
    genrule(
        name = name + "_saved_model",
        outs = [
            name + "_model/saved_model.pb",
            name + "_model/variables/variables.data-00000-of-00001",
            name + "_model/variables/variables.index",
        ],
        cmd = "$(location :export) %s $(RULEDIR)/%s_model" % (name, name),
        message = "Fetching the weights of " + name,
        tags = [
            "manual",
            "no-sandbox",  # The weights are kept in the user's cache.
            "requires-network",
        ],
        tools = [":export"],
    )
    for name in [
        "resnet18",
        "minilm",
        "distilgpt2",
    ]
]

DEVICES = [
    "gpu",
    "gpu_fp16",
    "arm64",
    "micro",
]

tflite_model_test(
    name = "resnet18",
    devices = DEVICES,
    # LiteRT's GPU accelerator ignores the stride of an int8 1x1 convolution. Without this workaround, the GPU tests fail.
    extra_conversion_flags = ["--float_layers=*.downsample.*"],
    tags = ["manual"],
    tensorflow_model_file = ":resnet18_saved_model",
)

tflite_model_test(
    name = "minilm",
    expected_failures = {
        "mlir-quant*": "mismatch(sqnr_db>=-4): int8 degrades the attention mask and the layer norms",
    },
    tags = ["manual"],
    tensorflow_model_file = ":minilm_saved_model",
)

# Each side decodes 20 tokens on its own cache, which starts out empty.
tflite_model_test(
    name = "distilgpt2",
    dim_sizes = {"cache": ["12,12,0,64"]},
    expected_failures = {
        "mlir-quant*": "mismatch(logits sqnr_db>=-14, cache_out sqnr_db>=-6): int8 degrades the layer norms, and the error builds up in the cache",
    },
    feedback = {"cache_out": "cache"},
    num_runs = 2,
    steps = 20,
    tags = ["manual"],
    tensorflow_model_file = ":distilgpt2_saved_model",
)

python_tool(
    name = "fetch_smollm2",
    srcs = [
        "__init__.py",
        "weights.py",
        "//tflite_testing:conversion",
    ],
    main = "smollm2.py",
    tags = ["manual"],
)

genrule(
    name = "smollm2_checkpoint",
    outs = [
        "smollm2_files/config.json",
        "smollm2_files/generation_config.json",
        "smollm2_files/model.safetensors",
        "smollm2_files/special_tokens_map.json",
        "smollm2_files/tokenizer.json",
        "smollm2_files/tokenizer_config.json",
    ],
    cmd = "$(location :fetch_smollm2) $(RULEDIR)/smollm2_files",
    message = "Fetching SmolLM2",
    tags = [
        "manual",
        "no-sandbox",
        "requires-network",
    ],
    tools = [":fetch_smollm2"],
)

tflite_llm_test(
    name = "smollm2",
    cache_length = 256,
    model = ":smollm2_checkpoint",
    prefill_lengths = [32],
    quantization_recipe = [
        "dynamic_wi8_afp32",
        "dynamic_wi4b32_afp32",
    ],
    tags = ["manual"],
    text = "prompts.txt",
)
