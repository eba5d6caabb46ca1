"""The manual's commands run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/commands.md", "docs/tolerances.md", "docs/tuning.md"])
def test_the_commands_run(page, cli, tmp_path, monkeypatch):
    (tmp_path / "testdata").symlink_to(ROOT / "testdata")
    monkeypatch.setenv("BUILD_WORKING_DIRECTORY", str(tmp_path))
    commands = [line for line in "".join(blocks(ROOT / page, "sh")).splitlines() if line.startswith("tflite-testing")]
    assert commands
    for command in commands:
        outcome = cli(*shlex.split(command)[1:])
        assert outcome.status == 0, outcome.text


@pytest.mark.parametrize("page", ["docs/commands.md", "docs/architecture.md"])
def test_the_python_examples_run(page, tf, monkeypatch):
    monkeypatch.chdir(ROOT)
    (example,) = blocks(ROOT / page, "python")
    assert "assert" in example
    exec(example, {})


def test_the_recipes_own_verdict_works():
    import numpy as np

    names = {}
    exec(blocks(ROOT / "docs/recipes.md", "python")[0], names)
    faces = {"output_0": np.array([[0.0, 0.0, 10.0, 10.0]]), "output_1": np.array([0.9])}
    assert names["same_faces"](faces, faces | {"output_0": faces["output_0"] + 0.5})[0]
    assert not names["same_faces"](faces, faces | {"output_0": faces["output_0"] + 2})[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor
