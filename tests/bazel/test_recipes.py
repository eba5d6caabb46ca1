import re

from pages import blocks
from workspaces import LOAD, ROOT


def test_the_stanzas_of_the_manual_load(shared_workspace):
    names = ("ci", "comparison", "debugging", "devices", "other_models", "test_data")
    pages, named = [ROOT / f"docs/{name}.md" for name in names], set()
    workspace = shared_workspace.reset()
    workspace.use_rules()
    for page in pages:
        stanzas = "".join(text for language, text in blocks(page) if language == "starlark")
        workspace.write(f"{page.stem}/BUILD", LOAD + stanzas)
        named |= {f"//{page.stem}:{name}" for name in re.findall(r' name = "(\w+)"', stanzas)}
    assert len(named) > 15 and named <= set(workspace.bazel("query", "//...").succeeded().out.split())
