"""Regenerates the lock files of the devices' and frameworks' runtimes, from the table in this file.

python -m scripts.runtime_locks [NAME ...]
"""

import asyncio
import json
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_FOLDER = Path("tflite_testing/_workers/runtimes")
_LITERT = ["ai-edge-litert", "ml-dtypes", "numpy"]
_UNUSED = ("ca-certificates", "icu", "kernel-headers_", "ld_impl_", "libsqlite", "ncurses", "readline", "tk", "tzdata")
_LIMITS = ["backports-strenum<1.3", "ml-dtypes<0.6"]  # For the reasons in private/environment/requirements.in.
# Requirements that no conversion imports: those of PyTorch's CUDA build, and OpenCV, which needs the system's libGL.
_UNUSED_WHEELS = re.compile(r"nvidia-.*|cuda-.*|triton|opencv-python|pytest|pluggy|iniconfig")


@dataclass(frozen=True)
class _Runtime:
    """`title` is shown during the install, which ends by importing `modules`. Only those get bytecode.

    `conda` has the specs of the prefix with Python, and `tools` those of any other prefix. A device's `wheels` are all
    that it gets, at the versions of the default environment. A framework's come with their requirements.
    """

    title: str
    modules: str
    wheels: list[str]
    conda: list[str]
    is_framework: bool = False
    python: str = "3.11"
    machine: str = "x86_64"
    tools: dict[str, list[str]] = field(default_factory=dict)


_RUNTIMES = {
    "gpu": _Runtime(
        "LiteRT's GPU accelerator and Mesa's lavapipe (150 MB to fetch)",
        "ai_edge_litert.compiled_model",
        _LITERT,
        ["mesa-lavapipe ==26.2.3", "libvulkan-loader"],
    ),
    "arm64": _Runtime(
        "LiteRT for Arm and QEMU (150 MB to fetch)",
        "ai_edge_litert.interpreter",
        _LITERT,
        ["libstdcxx"],
        machine="aarch64",
        tools={
            "qemu": ["qemu-execve-aarch64 ==10.2.2", "sysroot_linux-aarch64 ==2.34"],
            "binutils": ["binutils_impl_linux-64 ==2.46.1"],  # To assemble the instruction counter.
        },
    ),
    "micro": _Runtime(
        "TFLite Micro (70 MB to fetch)",
        "tflite_micro",
        ["tflite-micro==0.dev20261023182759", "flatbuffers", "numpy", "pyyaml"],
        ["libstdcxx"],
    ),
    # PyPI's PyTorch is a CUDA build of several GB, and conda-forge has one for the CPU.
    "torch": _Runtime(
        "PyTorch 2.13 for the CPU and litert-torch 0.10 (450 MB to fetch, 2 GB on disk)",
        "litert_torch, networkx, scipy.cluster, torch._export.serde.serialize, torch._functorch.aot_autograd",
        # The exporter of language models does not import with later releases of transformers.
        # PyTorch's op database imports expecttest.
        ["litert-torch==0.10.0", "transformers==5.20.2", "torch==2.13.0", "expecttest==0.3.0"],
        ["pytorch ==2.13.0 cpu_generic*"],
        is_framework=True,
    ),
    "onnx": _Runtime(
        "ONNX Runtime 1.26 and onnx2tf 2.6 (200 MB to fetch, 0.7 GB on disk)",
        "onnxruntime, onnx.inliner, onnxsim, onnx2tf.onnx2tf, onnx2tf.tflite_builder",
        ["onnx2tf==2.6.9"],
        ["libstdcxx"],
        is_framework=True,
        python="3.12",
    ),
    "litert_lm": _Runtime(
        "LiteRT-LM 0.20 (70 MB to fetch)",
        "litert_lm",
        ["litert-lm-api==0.20.1"],
        ["libstdcxx"],
    ),
}


async def _conda_packages(machine: str, specs: list[str]) -> dict[str, str]:
    import rattler

    # LiteRT for Arm needs a newer glibc than its wheel declares. It uses the emulated guest's, not the host's.
    glibc = "2.34" if any(spec.startswith("sysroot") for spec in specs) else "2.28"
    system = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in (("__glibc", glibc), ("__linux", "4.18"), ("__unix", "0"))
    ]
    platforms: Any = ["linux-64" if machine == "x86_64" else f"linux-{machine}", "noarch"]
    records = await rattler.solve(["conda-forge"], specs, platforms=platforms, virtual_packages=system)
    needs_icu = any(record.name.normalized == "libxml2-16" for record in records)
    unused = tuple(name for name in _UNUSED if name != "icu" or not needs_icu)
    if specs[0].startswith("binutils"):  # It needs its linker, and links against no library.
        unused = (*(name for name in unused if name != "ld_impl_"), "sysroot_")
    return {
        f"{record.subdir}/{record.file_name}": (record.sha256 or b"").hex()
        for record in sorted(records, key=lambda record: record.file_name)
        if not record.name.normalized.startswith(unused)
    }


def _wheels(runtime: _Runtime, from_conda: set[str]) -> list[str]:
    """Returns a pinned requirement for each wheel, with the hashes of the files that fit the runtime's platform."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "-q", "--format=pylock.toml", "--only-binary=:all:"]
    command += [f"--python-version={runtime.python}", f"--python-platform={runtime.machine}-manylinux_2_28"]
    if runtime.is_framework:
        wanted = [*runtime.wheels, *_LIMITS]
    else:
        wanted = runtime.wheels
        command += ["--no-deps", "-c", "private/environment/requirements.txt"]
    text = subprocess.run(command, input="\n".join(wanted), stdout=subprocess.PIPE, text=True, check=True)
    pinned = []
    for package in text.stdout.split("[[packages]]")[1:]:
        name, version = re.findall(r'^(?:name|version) = "(.*)"', package, re.MULTILINE)
        hashes = [f"--hash=sha256:{digest}" for digest in re.findall(r'sha256 = "(\w+)"', package)]
        if name not in from_conda and not _UNUSED_WHEELS.fullmatch(name):
            pinned.append(" ".join([f"{name}=={version}", *hashes]))
    return pinned


def _lock(runtime: _Runtime) -> dict[str, Any]:
    python = asyncio.run(_conda_packages(runtime.machine, [f"python {runtime.python}.*", *runtime.conda]))
    tools = {prefix: asyncio.run(_conda_packages("x86_64", specs)) for prefix, specs in runtime.tools.items()}
    from_conda = {file.partition("/")[2].rsplit("-", 2)[0].replace("pytorch", "torch") for file in python}
    return {
        "title": runtime.title,
        "python": runtime.python,
        "module": runtime.modules,
        "prefixes": {"python": python, **tools},
        "wheel_platforms": [f"manylinux{tag}_{runtime.machine}" for tag in ("2014", "_2_24", "_2_27", "_2_28")],
        "wheels": _wheels(runtime, from_conda),
    }


if __name__ == "__main__":
    for name in sys.argv[1:] or _RUNTIMES:
        (_FOLDER / f"{name}.json").write_text(json.dumps(_lock(_RUNTIMES[name]), indent=1) + "\n")
