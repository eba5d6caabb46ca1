"""Installs a requirements file into a virtual environment inside a repository.

Bazel records a repository as fetched only once its rule has returned, so an interrupted install is redone.
"""

load(":requirements.bzl", "read_requirements")

_SUPPORTED_PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]
_SUPPORTED_PLATFORMS = ["Linux x86_64", "Linux aarch64", "Darwin arm64"]
_PROBE = "import platform as p, sys; print('%d.%d' % sys.version_info[:2]); print(p.system() + ' ' + p.machine())"
_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"
_CHOOSE_PYTHON = "Name another with --repo_env=RULES_TFLITE_PYTHON=/path/to/python3.12."

# uv installs TensorFlow several times faster than pip does, but reads none of pip's settings.
_PIP_SETTINGS = {"cert": "SSL_CERT_FILE", "index-url": "UV_DEFAULT_INDEX"}

def _fail(repository_ctx, message):
    fail("tflite_environment %s: %s" % (repository_ctx.attr.apparent_name, message))

def execute(repository_ctx, purpose, command, environment = {}):
    """Runs a command and returns its output, or fails with the last lines that it printed.

    Args:
      repository_ctx: The repository rule's context.
      purpose: What the command is for; it completes "could not ...".
      command: The program and its arguments.
      environment: Variables to add to the caller's.

    Returns:
      Standard output.
    """

    # A pyenv shim picks its Python by the working directory.
    result = repository_ctx.execute(
        command,
        environment = environment,
        timeout = 3600,
        working_directory = str(repository_ctx.workspace_root),
    )
    if result.return_code:
        _fail(repository_ctx, "could not %s.\n%s" % (purpose, "\n".join((result.stdout + result.stderr).splitlines()[-15:])))
    return result.stdout

def find_python(repository_ctx, name):
    """Finds a Python that is given as a command, an absolute path or a path in the workspace.

    Args:
      repository_ctx: The repository rule's context.
      name: What the user gave.

    Returns:
      The path of the interpreter itself, not of a shim such as pyenv's.
    """
    path = repository_ctx.workspace_root.get_child(name) if "/" in name else repository_ctx.which(name)
    if not path or not path.exists:
        _fail(repository_ctx, "there is no Python at %r. Correct the path, or install Python %s to %s." % (
            name,
            _SUPPORTED_PYTHONS[0],
            _SUPPORTED_PYTHONS[-1],
        ))
    return execute(repository_ctx, "start %s" % path, [path, "-c", "import sys; print(sys.executable)"]).strip()

def _check_default_lock_fits(repository_ctx, python):
    version, platform = execute(repository_ctx, "start %s" % python, [python, "-c", _PROBE]).splitlines()
    if platform not in _SUPPORTED_PLATFORMS:
        _fail(repository_ctx, "the pinned TensorFlow and LiteRT exist for %s, and this is %s. %s" % (
            ", ".join(_SUPPORTED_PLATFORMS),
            platform,
            "Give rules_tflite_dependencies your own requirements or interpreter.",
        ))
    if version not in _SUPPORTED_PYTHONS:
        _fail(repository_ctx, "%s is Python %s, and the supported ones are %s. %s" % (
            python,
            version,
            ", ".join(_SUPPORTED_PYTHONS),
            _CHOOSE_PYTHON,
        ))

def _pip_settings_for_uv(repository_ctx, pip):
    lines = execute(repository_ctx, "read pip's settings", pip + ["config", "list"]).splitlines()
    values = {line.partition("=")[0]: line.partition("=")[2].strip("'") for line in lines}
    settings = {}
    for section in ("global", "install", ":env:"):  # Later sections take precedence.
        for option, variable in _PIP_SETTINGS.items():
            if "%s.%s" % (section, option) in values and variable not in repository_ctx.os.environ:
                settings[variable] = values["%s.%s" % (section, option)]
    return settings

def install(repository_ctx):
    """Installs the rule's requirements, with their bytecode.

    Args:
      repository_ctx: The repository rule's context.

    Returns:
      The path of the new environment's interpreter.
    """
    attributes = repository_ctx.attr
    requirements = repository_ctx.path(attributes.requirements or attributes._default_requirements)
    wanted, constraints = read_requirements(repository_ctx, requirements, anchor = True)
    hashes = ["--require-hashes"] if "--hash=" in wanted else []
    repository_ctx.watch(attributes._installer_requirements)
    repository_ctx.watch(attributes._add_ons)
    python = find_python(repository_ctx, attributes.python or repository_ctx.getenv("RULES_TFLITE_PYTHON") or "python3")
    if not attributes.requirements:
        _check_default_lock_fits(repository_ctx, python)

    # The environment links to this file, and must be rebuilt if the file changes or is removed.
    repository_ctx.watch(repository_ctx.path(python).realpath)

    # Progress messages show only on a terminal, and a CI log should say what the wait is for too.
    what = attributes.requirements or "TensorFlow and LiteRT (1.8 GB)"
    notice = "rules_tflite: installing %s for %s, once." % (what, python)
    repository_ctx.execute(["sh", "-c", 'echo "$0" >&2', notice], quiet = False)

    repository_ctx.report_progress("Getting the installer from PyPI")
    installer = repository_ctx.path("installer")
    execute(repository_ctx, "create a virtual environment (on Debian, install python3-venv)", [python, "-m", "venv", installer])
    pip = [installer.get_child("bin/python"), "-I", "-m", "pip"]
    execute(repository_ctx, "install uv", pip + ["install", "--require-hashes", "-r", attributes._installer_requirements])

    repository_ctx.report_progress("Installing %s and compiling bytecode" % what)
    execute(repository_ctx, "create a virtual environment", [python, "-m", "venv", "--without-pip", repository_ctx.path("venv")])
    interpreter = repository_ctx.path("venv/bin/python")
    uv = [installer.get_child("bin/uv"), "pip", "install", "--directory", installer, "--python", interpreter]
    settings = _pip_settings_for_uv(repository_ctx, pip)
    for option, text in (("requirements", wanted), ("constraints", constraints)):
        repository_ctx.file(installer.get_child(option + ".txt"), text, executable = False, legacy_utf8 = False)
    files = ["-r", "requirements.txt"] + (["-c", "constraints.txt"] if constraints else [])
    execute(repository_ctx, "install %s" % requirements, uv + hashes + ["--compile-bytecode"] + files, settings)
    if not attributes.requirements:  # See add_ons.py.
        packages = execute(repository_ctx, "start its Python", [interpreter, "-c", _PACKAGES]).strip()
        add_on_flags = ["--no-deps", "--require-hashes", "--compile-bytecode", "--target", packages + "/tflite_testing_add_ons"]
        execute(repository_ctx, "install ai-edge-quantizer and tf-keras", uv + add_on_flags + ["-r", attributes._add_ons], settings)
    repository_ctx.delete(installer)
    return interpreter
