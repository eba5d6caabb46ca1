"""The repositories that hold the runtimes of devices and frameworks. Bazel fetches one only when a target needs it.

As with an environment, a test's input is one marker file, which identifies the runtime and contains no path.
"""

_RUNTIMES = ["gpu", "arm64", "micro", "torch", "onnx", "litert_lm"]
_SOURCES = ["_workers/installer.py", "_workers/runtimes/install.py", "_workers/runtimes/client.txt", "_workers/runtimes/instruction_counter.s"]
_PROGRAM = """
import sys
sys.path.insert(0, sys.argv[1])
from tflite_testing._workers.runtimes.install import install_for_bazel
install_for_bazel(*sys.argv[2:])
"""

def _runtime_impl(repository_ctx):
    name = repository_ctx.attr.runtime

    # Looking a label up can restart this function, so that comes before any work.
    paths = [repository_ctx.path(Label("//tflite_testing:" + file)) for file in _SOURCES + ["_workers/runtimes/%s.json" % name]]
    for path in paths:
        repository_ctx.watch(path)
    repository_ctx.report_progress("Installing from conda-forge and PyPI")
    python = repository_ctx.getenv("RULES_TFLITE_PYTHON") or "python3"

    # The program prints what it installs, and writes the marker last. A pyenv shim picks its Python by the working directory.
    root = paths[0].dirname.dirname.dirname
    command = [python, "-I", "-B", "-c", _PROGRAM, root, name, repository_ctx.path(name), repository_ctx.path(name + ".identity")]
    repository_ctx.file("BUILD", 'exports_files(["%s.identity"])\n' % name, executable = False)
    result = repository_ctx.execute(command, timeout = 3600, quiet = False, working_directory = str(repository_ctx.workspace_root))
    if result.return_code:
        fail("Could not install the %s runtime with %s, which must be Python 3.10 or later.\n%s" % (name, python, result.stderr))

_runtime = repository_rule(implementation = _runtime_impl, attrs = {"runtime": attr.string(mandatory = True)})

def runtime_marker(name):
    """Returns the label of the marker file of a runtime."""
    return Label("@tflite_%s_runtime//:%s.identity" % (name, name))

def declare_runtimes(is_declared = lambda name: False):
    """Declares the repository of each runtime, unless `is_declared` is true of its name."""
    for runtime in _RUNTIMES:
        if not is_declared("tflite_%s_runtime" % runtime):
            _runtime(name = "tflite_%s_runtime" % runtime, runtime = runtime)
