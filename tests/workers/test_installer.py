import subprocess
import sys
from pathlib import Path

import pytest

from tflite_testing._workers.installer import InstallError, install_once


def test_a_folder_is_filled_once_and_a_failure_leaves_none(tmp_path):
    folder = tmp_path / "runtime"

    def fail(installer):
        (folder / "half").touch()
        installer.run("finish", "sh", "-c", "echo no room; exit 3")

    with pytest.raises(InstallError) as failure:
        install_once("a runtime", folder, fail)
    assert (failure.value.purpose, failure.value.last_lines, folder.exists()) == ("finish", ["no room"], False)
    (folder / "left by a kill").mkdir(parents=True)
    install_once("a runtime", folder, lambda installer: (folder / "whole").touch())
    install_once("a runtime", folder, fail)
    assert {path.name for path in folder.iterdir()} == {"whole", ".complete"}


def test_bazel_can_import_the_runtimes_installer_on_a_bare_python():
    program = "import sys; sys.path.insert(0, sys.argv[1]); import tflite_testing._workers.runtimes.install"
    subprocess.run([sys.executable, "-I", "-S", "-c", program, Path(__file__).parents[2]], check=True)
