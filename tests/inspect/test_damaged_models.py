import collections
import json
import random
import struct

import pytest

from tflite_testing import analyze
from tflite_testing._core.errors import RequestError
from tflite_testing._core.strict_json import dumps
from tflite_testing._inspect.json_format import describe
from tflite_testing._inspect.model import InspectedModel
from tflite_testing._inspect.text_format import render
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.pool import Workers

COMMANDS = [("analyze", f"--format={name}") for name in ("json", "text", "mlir")] + [("contract", "--noallow_flex")]


def corrupted(content, rng):
    damaged = bytearray(content)
    at = rng.randrange(8, len(content) - 4)
    kind = rng.randrange(4)
    if kind == 0:
        for _ in range(rng.randint(1, 8)):
            damaged[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    elif kind == 1:
        word = rng.choice([0, 1, 999_999, 2**31 - 1, 2**31, 2**32 - 1, rng.randrange(len(content))])
        struct.pack_into("<I", damaged, at - at % 4, word)
    elif kind == 2:
        damaged[at : at + 16] = rng.choice([bytes(16), rng.randbytes(16)])
    else:
        del damaged[at : at + rng.choice([1, 4, len(content)])]
    return bytes(damaged)


@pytest.mark.parametrize(("command", "flag"), COMMANDS)
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: content[:6], "not a TFLite model"),
        (lambda content: content[: len(content) // 2], "truncated"),
        (lambda content: b"\x89PNG\r\n\x1a\n" + content, "not a TFLite model"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_cause(cli, models, tmp_path, command, flag, spoil, cause):
    path = tmp_path / "spoilt.tflite"
    path.write_bytes(spoil(models.dense.read_bytes()))
    shown = cli(command, path, flag)
    assert (shown.status, shown.out) == (2, "")
    assert str(path) in shown.err
    assert cause in shown.err


@pytest.mark.parametrize("name", ["flex", "no_inputs"])
def test_a_cut_at_any_byte_is_refused_unless_it_takes_only_padding(models, name):
    content = getattr(models, name).read_bytes()
    whole = analyze(content)
    for length in range(len(content)):
        try:
            cut = analyze(content[:length])
        except ValueError:
            continue
        assert len(content) - length < 4
        assert cut["subgraphs"] == whole["subgraphs"]


def test_a_thousand_corrupted_models_as_json_and_text(models, tmp_path):
    rng = random.Random(7)
    sound = [path.read_bytes() for path in (models.two_signatures, models.flex, models.loop, models.int8)]
    path = tmp_path / "corrupt.tflite"
    statuses = collections.Counter()
    with Workers() as workers:
        for _ in range(1000):
            path.write_bytes(corrupted(rng.choice(sound), rng))
            try:
                model = InspectedModel.read(path)
                assert json.loads(dumps(describe(model, workers)))["subgraphs"]
                assert "Subgraph#0" in render(model, workers)
                statuses["shown"] += 1
            except RequestError as error:
                assert str(path) in str(error)
                statuses["refused"] += 1
    assert len(statuses) == 2


@pytest.mark.parametrize("format_name", ["text", "mlir"])
def test_corrupted_models_that_pass_verification(cli, models, tmp_path, format_name):
    rng = random.Random(format_name)
    path = tmp_path / "corrupt.tflite"
    reached = 0
    while reached < 5:
        path.write_bytes(corrupted(models.loop.read_bytes(), rng))
        shown = cli("analyze", path, f"--format={format_name}")
        assert shown.out if shown.status == 0 else shown.status == 2 and str(path) in shown.err
        assert "Traceback" not in shown.text
        reached += shown.status == 0 or "cannot show" in shown.err


def test_a_crash_of_tensorflows_analyzer_is_a_message(cli, models):
    def branch_to_nowhere(model):
        model.subgraphs[0].operators[0].builtinOptions = None

    path = models.edit(models.loop, branch_to_nowhere)
    assert "WHILE(" in cli("analyze", path).out
    shown = cli("analyze", path, "--format=mlir")
    assert shown.status == 2
    assert "TensorFlow's analyzer was killed by SIGSEGV" in shown.err


def test_an_index_past_a_list_is_not_followed(models):
    def stray_tensor(model):
        model.subgraphs[0].operators[0].outputs = [len(model.subgraphs[0].tensors)]

    def stray_subgraph(model):
        model.signatureDefs[0].subgraphIndex = 1

    def stray_code(model):
        model.subgraphs[0].operators[0].opcodeIndex = 9

    for change, what in ((stray_tensor, "tensor 7"), (stray_subgraph, "subgraph 1"), (stray_code, "operator code 9")):
        with pytest.raises(RequestError, match=f"refers to {what}"):
            Flatbuffer.read(models.edit(models.dense, change))
