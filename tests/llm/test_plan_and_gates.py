"""The plan of calls, the quality figures and their limits, without a model."""

import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tflite_testing._core.errors import RequestError
from tflite_testing._llm.checks.chat import other_answer
from tflite_testing._llm.checks.gates import QualityBaseline, limit_findings
from tflite_testing._llm.checks.graph import Decoder, TokenCall, TokenSignature
from tflite_testing._llm.checks.logits import Quality, _compare
from tflite_testing._llm.checks.plan import plan_sequences
from tflite_testing._llm.checks.text import read_text
from tflite_testing._llm.options import QualityOptions

GOOD = Quality(tokens=256, kl=0.02, top1_agreement=0.94, perplexity=10.1, source_perplexity=10.0)


def decoder(cache, lengths):
    def signature(key, length):
        return TokenSignature(key, length, cache, {}, {}, None)

    return Decoder(signature("decode", 1), tuple(signature(f"prefill_{size}", size) for size in sorted(lengths)))


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(4, 300), st.sets(st.integers(2, 300), max_size=3), st.integers(2, 400), st.sampled_from([[], [1]]))
def test_a_plan_writes_each_position_once_uses_every_signature_and_fills_the_cache(cache, lengths, size, start):
    model, text = decoder(cache, {min(length, cache) for length in lengths}), list(range(10, 10 + size))
    sequences = plan_sequences([model], text, start, 64, None)
    for sequence in sequences:
        written = [position for call in sequence.calls for position in range(call.start, call.start + call.count)]
        assert written == list(range(len(sequence.tokens) - sequence.measures_quality))
        assert all(call.start + call.signature.length <= cache for call in sequence.calls)
        assert sequence.calls[-1].is_step and list(sequence.tokens[: len(start)]) == start
    assert {call.signature.key for part in sequences for call in part.calls} >= {p.key for p in model.prefills}
    assert sequences[-1].calls[-1].start == cache - 1
    measured = [part.tokens[call.start + 1] for part in sequences if part.measures_quality for call in part.steps]
    assert len(set(measured)) == len(measured) <= 64 and len(measured) >= min(64, size * 3 // 4 - 1)


def test_a_long_cache_is_filled_by_prefill():
    sequences = plan_sequences([decoder(4096, [128])], list(range(100)), [], 16, None)
    assert len(sequences[-1].calls) < 50


def test_the_figures_have_their_textbook_values():
    call = TokenCall(decoder(4, []).decode, 0)
    steps = [
        _compare(0, call, np.log(np.float32([0.75, 0.25])), np.log(np.float32([0.25, 0.75])) + 3, 0),
        _compare(0, call, np.log(np.float32([0.75, 0.25])), np.log(np.float32([0.75, 0.25])), 1),
        _compare(1, call, np.float32([9, 0]), np.float32([0, 9]), None),
    ]
    expected = {"tokens": 2, "kl": math.log(3) / 4, "top1_agreement": 0.5, "perplexity": 4}
    assert vars(Quality.of(steps)) == pytest.approx(expected | {"source_perplexity": (16 / 3) ** 0.5}, rel=1e-5)


@pytest.mark.parametrize(
    ("limits", "figures"),
    [
        ({}, []),
        ({"max_kl": 0.01}, ["kl"]),
        ({"min_top1_agreement": 0.95}, ["top1_agreement"]),
        ({"max_perplexity_increase": 0}, ["perplexity_increase"]),
        ({"min_top1_agreement": 0.94, "max_perplexity_increase": 0.02}, []),
    ],
)
def test_limits(limits, figures):
    assert [finding.fact["figure"] for finding in limit_findings(GOOD, QualityOptions(**limits))] == figures


def test_a_stored_baseline_passes_noise_and_fails_a_loss_another_text_and_another_model():
    baseline = QualityBaseline(Path(__file__).with_name("baseline_v1.json"), will_update=False)
    assert not list(baseline.findings("int8", Quality(256, 0.023, 0.92, 10.2, 10.0), "abc"))
    assert len(list(baseline.findings("int8", Quality(256, 0.03, 0.9, 10.4, 10.0), "abc"))) == 3
    for label, digest in (("int4", "abc"), ("int8", "other")):
        assert [finding.kind for finding in baseline.findings(label, GOOD, digest)] == ["vacuous"]


def test_a_baseline_is_written_as_stored_and_replaces_no_other_file(tmp_path):
    QualityBaseline(path := tmp_path / "new.json", will_update=True).write({"int8": GOOD}, "abc")
    assert path.read_text() == Path(__file__).with_name("baseline_v1.json").read_text()
    path.write_text('{"version": 3}')
    with pytest.raises(RequestError, match="is not a baseline of a language model"):
        QualityBaseline(path, will_update=True)


@pytest.mark.parametrize(
    ("actual", "choices", "is_right"),
    [
        ("It is Paris", [[1], [2], [3], [0]], True),
        ("It is Rome", [[1], [2], [3], [0]], False),
        ("It is Rome is", [[1], [2], [3, 4], [0]], True),
        ("It is Rome", [[1], [2, 4], [3], [0]], False),
        ("It is", [[1], [2], [3, 0], [0]], True),
        ("It is", [[1], [2], [3], [0]], False),
        ("It is Paris is", [[1], [2], [3], [0, 2]], True),
        ("It is Paris is", [[1], [2], [3], [0]], False),
        ("", [[1], [0]], False),
    ],
)
def test_an_answer_may_part_from_the_graphs_only_at_a_tie(actual, choices, is_right):
    words = ["<end>", "It", " is", " Paris", " Rome"]

    def decode(sequences):
        return ["".join(words[token] for token in tokens) for tokens in sequences]

    assert (other_answer(actual, choices, frozenset([0]), decode) is None) == is_right


def test_a_text_from_windows_is_the_same_text(tmp_path):
    (path := tmp_path / "prompts.txt").write_bytes("\ufeff\r\nCafé?\r\n\r\n Why? \r\n".encode())
    assert read_text(path).content == "Café?\n\n Why?" and read_text(path).prompts == ["Café?", "Why?"]
    for content in ("Café".encode("utf-16"), "Cafe".encode("utf-16-le"), b" \n"):
        path.write_bytes(content)
        with pytest.raises(RequestError, match=r"not in UTF-8|is empty"):
            read_text(path)
