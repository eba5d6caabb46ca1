"""Lets bzlmod run without a module registry, by replacing each module that Bazel itself names with an empty one."""

import re
import shutil

from workspaces import BAZELW

# Bazel 9 only raises the versions of these, and refuses an override for them.
_VERSION_ONLY = "repo_name = None"
_PLATFORMS = 'use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")\n'
_SH_BINARY = "def sh_binary(name, **kwargs):\n    native.filegroup(name = name)\n"


def offline_options(folder, bazel_version):
    """Writes the empty modules into `folder`, and gives the lines of a bazelrc that use them."""
    install_base = BAZELW["install_base"](BAZELW["install"]("bazel", bazel_version))
    declarations = re.findall(r"bazel_dep\(.*?\)", (install_base / "embedded_tools/MODULE.bazel").read_text())
    names = [line.split('"')[1] for line in declarations if _VERSION_ONLY not in line]
    files = {f"{name}/MODULE.bazel": f'module(name = "{name}")\n' for name in names}
    files["platforms/MODULE.bazel"] += _PLATFORMS
    files |= {"rules_shell/shell/BUILD": "", "rules_shell/shell/sh_binary.bzl": _SH_BINARY}
    shutil.copytree(install_base / "platforms", folder / "platforms")
    (folder / "registry").mkdir()
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return [
        f"common --registry={(folder / 'registry').as_uri()} --lockfile_mode=off",
        *(f"common --override_module={name}={folder / name}" for name in names),
        *(["common --incompatible_autoload_externally="] if bazel_version.startswith("9") else []),
    ]
