"""Reading and altering archives, for the tests of op tests."""

import zipfile
from pathlib import Path

from tflite_testing._tflite.flatbuffer import Flatbuffer

HERE = Path(__file__).absolute().parent
ROOT = HERE.parent.parent
DECLARED, FAULTY, SESSION_STYLE = (
    f"--op_test_files={HERE / 'sets' / name}.py" for name in ("declared", "faulty", "session_style")
)
ONE_VARIANT = ("--conversion_modes=default", "--delegates=none")


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(path, contents):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return path


def manifest(path):
    return members(path)["manifest.txt"].decode().splitlines()


def models(path):
    contents = members(path)
    return [contents[f"{line.split()[0]}.bin"] for line in manifest(path)]


def op_names(model):
    return [op.code.name for op in Flatbuffer.read(model).all_ops()]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
