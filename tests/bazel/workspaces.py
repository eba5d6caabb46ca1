"""Scratch workspaces under real Bazel. They all use the Python environment that runs these tests."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import textwrap
import venv
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).absolute().parents[2]
BAZELW = runpy.run_path(str(ROOT / "bazelw"))

_MACROS = '"make_tflite_files", "tflite_contract_test", "tflite_device", "tflite_fuzz_test", "tflite_model_test"'
LOAD = f'load("@rules_tflite//:tflite_rules.bzl", {_MACROS})\n'
ONE_TEST = 'conversion_modes = [""], delegates = [""]'

# These servers live for minutes: the optimizing compiler would cost more than it saves.
_STARTUP = ["--nohome_rc", "--host_jvm_args=-XX:TieredStopAtLevel=1", "--max_idle_secs=300"]
_BAZELRC = """
common --incompatible_strict_action_env
common --color=no --curses=no --noshow_progress --nogenerate_json_trace_profile
# The sandbox hides /tmp, where these tests keep their interpreters.
common --sandbox_add_mount_pair=/tmp
"""


@dataclass
class TestResult:
    __test__ = False

    passed: bool
    log: str


@dataclass
class Run:
    """What one Bazel command did. Tests and executed actions are named by label."""

    status: int
    out: str
    err: str
    tests: dict[str, TestResult]
    executed: set[str]
    executed_here: set[str]

    def verdicts(self, prefix=""):
        return {
            label.removeprefix(prefix): test.passed for label, test in self.tests.items() if label.startswith(prefix)
        }

    def succeeded(self):
        red_logs = [test.log for test in self.tests.values() if not test.passed]
        assert self.status == 0, "\n".join([self.err, *red_logs])
        return self


class Workspace:
    """A folder with a Bazel server of its own, which `with` stops."""

    def __init__(self, folder, *, interpreter=sys.executable):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._state = self.folder.with_name(
            f"{self.folder.name}.bazel".encode("ascii", "ignore").decode().replace(" ", "")
        )
        self._state.mkdir()
        self._interpreter = interpreter
        self._set_defaults()

    def _set_defaults(self):
        self.rc_lines = []
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        self.environment["RULES_TFLITE_INTERPRETER"] = str(self._interpreter or "")
        # A server keeps the zone in which it started, and `summary` must read its times in one that is not UTC.
        self.environment["TZ"] = "Asia/Tokyo"

    def reset(self):
        """Removes every file and setting, and returns this workspace. The server and the tools that it built stay."""
        for path in self.folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        self._set_defaults()
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.bazel("clean", "--expunge")

    def write(self, path, content):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())

    def copy_testdata(self, name, path=None):
        source, destination = ROOT / "testdata" / name, self.folder / (path or name)
        destination.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, destination)

    def use_rules(self, more="", rules=ROOT):
        """Writes a WORKSPACE file that names the rules and their default environment, and then `more`."""
        self.write(".bazelrc", "common --noenable_bzlmod --repository_disable_download\n")
        self.write(
            "WORKSPACE",
            f'local_repository(name = "rules_tflite", path = "{rules}")\n'
            'load("@rules_tflite//:repositories.bzl", "rules_tflite_dependencies", "tflite_environment")\n'
            f"rules_tflite_dependencies()\n{textwrap.dedent(more)}",
        )

    def bazel(self, command, *arguments):
        rc, events, spawns = (self._state / name for name in ("bazelrc", "events.json", "spawns.json"))
        rc.write_text(_BAZELRC + "\n".join(self.rc_lines))
        events.write_text("")
        spawns.write_text("")
        logs = [f"--build_event_json_file={events}", f"--execution_log_json_file={spawns}"]
        startup = [*_STARTUP, f"--bazelrc={rc}", f"--output_base={self._state / 'output'}"]
        result = subprocess.run(
            [
                sys.executable,
                ROOT / "bazelw",
                *startup,
                command,
                *(logs if command in ("build", "test") else []),
                *arguments,
            ],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            errors="replace",
            timeout=1500,
        )
        return Run(result.returncode, result.stdout, result.stderr, self._tests(events), *_executed(spawns))

    def _tests(self, events):
        tests = {}
        for event in map(json.loads, events.read_text(encoding="utf-8").splitlines()):
            if "testResult" in event:
                label = event["id"]["testResult"]["label"]
                log = (
                    self.folder / "bazel-testlogs" / label.partition("//")[2].replace(":", "/").lstrip("/") / "test.log"
                )
                text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
                tests[label] = TestResult(event["testResult"]["status"] == "PASSED", text)
        return tests


def _executed(spawns):
    """The targets with an action that came from no cache, and those of them with one that no remote worker ran."""
    text = spawns.read_text(encoding="utf-8").strip()
    labels, here = set(), set()
    while text:
        spawn, end = json.JSONDecoder().raw_decode(text)
        text = text[end:].lstrip()
        if not spawn.get("cacheHit"):
            labels.add(spawn["targetLabel"])
            here.update([spawn["targetLabel"]] * (spawn["runner"] != "remote"))
    return labels, here


def conda_program(name, version):
    """Returns the path of a program from conda-forge, which is installed on first use."""
    return BAZELW["install"](name, version) / "bin" / name


def python_for_older_litert():
    """Returns a Python for e2e/models/environments/older_litert.txt, whose LiteRT has no wheel past 3.12."""
    return sys.executable if sys.version_info < (3, 13) else str(conda_program("python", "3.12.*"))


def layered_environment(folder):
    """A new virtual environment that sees this one's packages, so TensorFlow is not installed again."""
    venv.create(folder, symlinks=True)
    packages = [entry for entry in sys.path if entry and any(Path(entry).glob("*.dist-info"))]
    (site_packages(folder) / "base.pth").write_text("\n".join(packages) + "\n")
    return Path(folder) / "bin/python"


def site_packages(environment):
    (folder,) = Path(environment).glob("lib/python*/site-packages")
    return folder


def copy_of_checkout(folder):
    """The project's files as they are now, without what git ignores."""
    listing = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in map(os.fsdecode, listing.split(b"\0")[:-1]):
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder
