import pytest


@pytest.fixture
def summary(cli, models, tmp_path):
    path = tmp_path / "résumé of model.txt"
    assert cli("contract", models.dense, f"--summary={path}", "--update_summary").status == 0
    return path


def test_a_change_is_shown_as_a_diff_until_it_is_accepted(cli, models, summary):
    check = ("contract", models.int8_edges, f"--summary={summary}")
    before = summary.read_bytes()
    outcome = cli(*check, "--test_label=//app:contract")
    assert (outcome.status, summary.read_bytes()) == (1, before)
    assert "- FULLY_CONNECTED version 1: 2\n" in outcome.out
    assert "+ FULLY_CONNECTED version 4: 2\n" in outcome.out
    assert "+ serving_default input x: int8[1,64] scale" in outcome.out
    assert "bazel run //app:contract.update" in outcome.out
    assert "Wrote" in cli(*check, "--update_summary").out
    assert cli(*check).status == 0


def test_an_update_does_not_tolerate_the_other_terms(cli, models, summary):
    assert cli("contract", models.flex, f"--summary={summary}", "--update_summary", "--noallow_flex").status == 1


def test_other_weights_leave_the_summary_as_it_is(cli, models, summary):
    def retrained(model):
        largest = max(model.buffers, key=lambda buffer: 0 if buffer.data is None else len(buffer.data))
        largest.data = largest.data[::-1].copy()

    assert cli("contract", models.edit(models.dense, retrained), f"--summary={summary}").status == 0


def test_what_editors_and_checkouts_do_is_no_change(cli, models, summary):
    text = summary.read_text().replace("  ", "\t").replace("\n", " \r\n")
    summary.write_bytes(f"\ufeff# Owned by the camera team.\r\n{text}\r\n".encode())
    assert cli("contract", models.dense, f"--summary={summary}").status == 0
    assert "is up to date" in cli("contract", models.dense, f"--summary={summary}", "--update_summary").out


def test_an_empty_summary_fails_and_a_missing_one_an_error(cli, models, summary):
    summary.write_text("")
    assert cli("contract", models.dense, f"--summary={summary}").status == 1
    summary.unlink()
    assert cli("contract", models.dense, f"--summary={summary}").status == 2


def test_an_update_settles_a_merge_conflict(cli, models, summary):
    sound = summary.read_text()
    summary.write_text(f"<<<<<<< ours\n{sound}=======\n{sound}>>>>>>> theirs\n")
    assert cli("contract", models.dense, f"--summary={summary}").status == 1
    cli("contract", models.dense, f"--summary={summary}", "--update_summary")
    assert summary.read_text() == sound


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"My notes\n", "is not a summary"),
        (b"# My notes\n", "is not a summary"),
        (b"\x1c\0\0\0TFL3\xff", "is not a summary"),
        (b"How a summary starts:\ntflite-testing summary, version 1\n", "is not a summary"),
        (b"\x1c\0\0\0TFL3\ntflite-testing summary, version 1\n", "is not a summary"),
        (b"tflite-testing summary, version 1\nThat is how ours starts.\n", "would lose its line"),
        (b"tflite-testing summary, version 2\n", "of version 2, and this release reads version 1"),
    ],
)
def test_another_file_is_never_overwritten(cli, models, summary, content, message):
    summary.write_bytes(content)
    outcome = cli("contract", models.dense, f"--summary={summary}", "--update_summary")
    assert (outcome.status, summary.read_bytes()) == (2, content)
    assert message in outcome.err


def test_a_name_cannot_add_lines(cli, models, summary):
    def two_lines(model):
        model.signatureDefs[0].inputs[0].name = b"x\nops:"

    model = models.edit(models.dense, two_lines)
    cli("contract", model, f"--summary={summary}", "--update_summary")
    assert r"serving_default input x\nops:: float32[1,64]" in summary.read_text()
    assert cli("contract", model, f"--summary={summary}").status == 0
