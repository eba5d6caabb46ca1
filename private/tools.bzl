"""The tools, declared in //tools for the default environment and in each environment's repository for that one."""

load(":checks.bzl", "expect")
load(":framework_runtime.bzl", "framework_python")
load(":frameworks.bzl", "FRAMEWORKS")
load(":python_tool.bzl", "python_tool")

# Each tool's entry point and its part of the library, so that an edit reruns only the actions it can affect.
_TOOLS = {
    "analyze": ("//tools:analyze.py", "analysis"),
    "contract_test": ("//tools:contract_test.py", "analysis"),
    "convert": ("//tools:convert.py", "conversion"),
    "diff_test": ("//tools:diff_test.py", "model_tests"),
    "fuzz": ("//tools:fuzz.py", "model_tests"),
    "generate": ("//tools:generate.py", "op_tests"),
    "llm": ("//tools:llm.py", "model_tests"),
    "reference": ("//tools:reference.py", "reference"),
    "release": ("//tools:release.py", "sign_off"),
    "shrink": ("//tools:shrink.py", "model_tests"),
    "summary": ("//tools:summary.py", "model_tests"),
    "tune": ("//tools:tune.py", "sign_off"),
    "zip_test": ("//tools:zip_test.py", "op_tests"),
}

def declare_tools(prefix = "", environment = None):
    """Declares every tool for `environment`, with `prefix` before each name."""
    for name, (main, library) in _TOOLS.items():
        python_tool(
            name = prefix + name,
            main = Label(main),
            srcs = [Label("//tflite_testing:" + library)],
            environment = environment,
            visibility = ["//visibility:public"],
        )
    for framework in FRAMEWORKS:
        framework_python(
            name = "%s%s_python" % (prefix, framework),
            environment = environment,
            runtime = environment_label(framework + "_runtime", environment),
            tags = ["manual"],  # So that `//...` fetches no runtime.
            visibility = ["//visibility:public"],
        )

def environment_label(name, environment = None):
    """Returns the label of a target in the repository of the `environment` that a user gave, or of the default one."""
    if environment == None:
        return Label("@tflite_default_environment//:" + name)
    expect("environment", environment, ["string", "Label"], '"@<the name of a tflite_environment>"')
    return native.package_relative_label(environment).same_package_label(name)

def tool_label(name, environment = None):
    """Returns the label of a tool, built for the `environment` that a user gave or for the default one."""
    return Label("//tools:" + name) if environment == None else environment_label("tools/" + name, environment)
