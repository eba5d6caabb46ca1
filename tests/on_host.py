import shutil
import subprocess

import pytest

from tflite_testing._devices.table import find_devices
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer


def start(model, delegate="none", keep_tensors=False, **options):
    """A model, by its path or its bytes, loaded on a device in this process."""
    (device,) = find_devices(DeviceOptions(delegate, **options))
    return device.load(Flatbuffer.read(model), keep_tensors)


def compile_library(source, library):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True, timeout=60)
    return library
