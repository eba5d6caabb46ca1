"""Regenerates the lock file of each device's runtime, from the table in this file."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from tflite_testing._devices.runtimes.install import PYTHON_VERSION

_FOLDER = Path("tflite_testing/_devices/runtimes")
_PYTHON = f"python {PYTHON_VERSION}.*"
_LITERT = ["ai-edge-litert", "ml-dtypes", "numpy"]
# For each runtime: the title shown during its install, each conda prefix's platform and specs, and its module's wheels.
_RUNTIMES: dict[str, dict[str, Any]] = {
    "gpu": {
        "title": "LiteRT's GPU accelerator and Mesa's lavapipe (150 MB to fetch)",
        "prefixes": {"python": ("linux-64", [_PYTHON, "mesa-lavapipe ==26.2.3", "libvulkan-loader"])},
        "machine": "x86_64",
        "wheels": _LITERT,
        "module": "ai_edge_litert.compiled_model",
    },
    "arm64": {
        "title": "LiteRT for Arm and QEMU (150 MB to fetch)",
        "prefixes": {
            "python": ("linux-aarch64", [_PYTHON, "libstdcxx"]),
            "qemu": ("linux-64", ["qemu-execve-aarch64 ==10.2.2", "sysroot_linux-aarch64 ==2.34"]),
        },
        "machine": "aarch64",
        "wheels": _LITERT,
        "module": "ai_edge_litert.interpreter",
    },
    "micro": {
        "title": "TFLite Micro (70 MB to fetch)",
        "prefixes": {"python": ("linux-64", [_PYTHON, "libstdcxx"])},
        "machine": "x86_64",
        "wheels": ["tflite-micro==0.dev20261023182759", "flatbuffers", "numpy", "pyyaml"],
        "module": "tflite_micro",
    },
}
_UNUSED = ("ca-certificates", "icu", "kernel-headers_", "ld_impl_", "libsqlite", "ncurses", "readline", "tk", "tzdata")


async def _conda_packages(platform: Any, specs: list[str]) -> dict[str, str]:
    import rattler

    # LiteRT for Arm needs a newer glibc than its wheel declares. It uses the emulated guest's, not the host's.
    glibc = "2.34" if any(spec.startswith("sysroot") for spec in specs) else "2.28"
    machine = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in (("__glibc", glibc), ("__linux", "4.18"), ("__unix", "0"))
    ]
    records = await rattler.solve(["conda-forge"], specs, platforms=[platform, "noarch"], virtual_packages=machine)
    needs_icu = any(record.name.normalized == "libxml2-16" for record in records)
    unused = tuple(name for name in _UNUSED if name != "icu" or not needs_icu)
    return {
        f"{record.subdir}/{record.file_name}": (record.sha256 or b"").hex()
        for record in sorted(records, key=lambda record: record.file_name)
        if not record.name.normalized.startswith(unused)
    }


def _wheels(names: list[str], machine: str) -> list[str]:
    """Returns pinned requirements with hashes for the wheels, at the versions of the default environment."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "-q", "--no-deps", "--generate-hashes"]
    command += ["--no-header", "--no-annotate", "-c", "private/environment/requirements.txt"]
    command += [f"--python-version={PYTHON_VERSION}", f"--python-platform={machine}-manylinux_2_28"]
    text = subprocess.run(command, input="\n".join(names), stdout=subprocess.PIPE, text=True, check=True).stdout
    return re.sub(r" \\\n +", " ", text).splitlines()


def main() -> None:
    for name, runtime in _RUNTIMES.items():
        machine = runtime["machine"]
        lock = {
            "title": runtime["title"],
            "module": runtime["module"],
            "prefixes": {key: asyncio.run(_conda_packages(*prefix)) for key, prefix in runtime["prefixes"].items()},
            "wheel_platforms": [f"manylinux{tag}_{machine}" for tag in ("2014", "_2_27", "_2_28")],
            "wheels": _wheels(runtime["wheels"], machine),
        }
        (_FOLDER / f"{name}.json").write_text(json.dumps(lock, indent=1) + "\n")


if __name__ == "__main__":
    main()
