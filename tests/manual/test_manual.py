"""The manual's commands run, its links resolve, and the report's schema describes every field."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from pages import assert_shows, blocks, commands

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_COMMANDS = [f"docs/{name}.md" for name in ("ci", "commands", "cost", "debugging", "devices", "quantization")]


def examples(page):
    return [text for language, text in blocks(ROOT / page) if language == "python"]


@pytest.mark.parametrize("page", ["README.md", *WITH_COMMANDS])
def test_the_commands_run_and_print_what_is_shown(page, cli, tmp_path, monkeypatch):
    (tmp_path / "testdata").symlink_to(ROOT / "testdata")
    monkeypatch.chdir(tmp_path)
    outcomes = []
    for command, shown in commands(blocks(ROOT / page)):
        program, *words = shlex.split(command)
        if program == "python":
            subprocess.run([sys.executable, *words], check=True)
        elif program == "tflite-testing":
            outcomes.append(outcome := cli(*words))
            assert outcome.status == ("FAIL" in shown), outcome.text
            assert_shows(outcome.out, shown)
    assert outcomes


@pytest.mark.parametrize("page", ["docs/commands.md", "docs/architecture.md"])
def test_the_python_examples_run(page, tf, monkeypatch):
    monkeypatch.chdir(ROOT)
    (example,) = examples(page)
    assert "assert" in example
    exec(example, {})


def test_the_custom_comparison_works():
    import numpy as np

    names = {}
    exec(examples("docs/comparison.md")[0], names)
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


def test_the_schema_describes_every_field():
    fields = []

    def collect(schema):
        fields.extend(schema.get("properties", {}).items())
        return schema

    json.loads((ROOT / "docs/report.schema.json").read_text(encoding="utf-8"), object_hook=collect)
    assert len(fields) > 100
    assert [name for name, field in fields if not field.get("description")] == []
