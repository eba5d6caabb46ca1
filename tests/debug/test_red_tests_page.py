import re
import shlex
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).absolute().parents[2] / "docs" / "red_tests.md"


def test_the_walk_through_lifts_a_ruined_model_above_the_floor(cli, tmp_path, monkeypatch):
    section = PAGE.read_text().partition("### Leaving layers in float")[2].partition("\n## ")[0]
    blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    write, ruined, cured = (shlex.split(line) for line in "".join(blocks).replace("\\\n", "").splitlines())
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, *write[1:]], check=True, timeout=600)

    before = cli(*ruined[1:])
    assert before.status == 1
    assert cured[-1] in before.out.split()
    left, total = map(int, re.search(r"Leaving (\d+) of its (\d+) ops", before.out).groups())
    assert left < total / 4

    after = cli(*cured[1:])
    assert after.status == 0, after.text
    assert "FULLY_CONNECTED (int8)" in after.out
