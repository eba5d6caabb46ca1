"""The steps of ./run_tests leave no test file out, and CI runs them all."""

import collections
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
choose_steps = runpy.run_path(str(ROOT / "run_tests"))["choose_steps"]


def steps_in_ci():
    (arguments,) = re.findall(r"^\./run_tests(.*)", (ROOT / ".ci/run").read_text(), re.MULTILINE)
    return choose_steps(arguments.split())


def test_ci_runs_the_everyday_steps_and_more():
    everyday = [step.__name__ for step in choose_steps([])]
    assert sorted(everyday) == ["lint", "rules", "types", "unit"]
    assert {step.__name__ for step in steps_in_ci()} == {*everyday, "consumers", "installs", "ops", "remote"}


def test_ci_runs_each_test_file_once(tmp_path):
    """pytest collects each step in a tree of stand-ins, since the real files would import TensorFlow."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", ":(glob)**/test_*.py"]
    files = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    assert "tests/test_steps.py" in files
    stray = "e2e/test_in_no_step.py"
    for name in (*files, stray):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("def test_it(): pass")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)

    runs = collections.Counter()
    for _, *arguments in (command for step in steps_in_ci() for command in step()):
        if arguments[:2] == ["-m", "pytest"]:
            collected = subprocess.check_output([sys.executable, *arguments, "--collect-only"], cwd=tmp_path, text=True)
            runs.update(re.findall(r"^(.*)::test_it$", collected, re.MULTILINE))
    assert {name: runs[name] for name in (*files, stray) if runs[name] != 1} == {stray: 0}
