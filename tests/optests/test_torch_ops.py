"""`generate --framework=torch`: its archives, its known failures, and the batches in which it converts."""

import re
import textwrap
from pathlib import Path

import pytest

from tflite_testing._core.errors import RequestError
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS
from tflite_testing._optests.archive.zip_file import Archive
from tflite_testing._optests.torch_ops import generation, known_failures
from tflite_testing._optests.torch_ops.known_failures import FailedSample
from tflite_testing._workers.pool import Workers
from tflite_testing._workers.runtimes.install import runtime_python

ROOT = Path(__file__).parents[2]
NEAREST = "nn.functional.upsample_nearest"


@pytest.fixture(scope="module")
def jobs():
    with Workers() as workers:
        yield workers.pool(1)


def generate(jobs, folder, *ops, **options):
    order = generation.TorchOrder(folder, runtime_python("torch"), ops, **options)
    return generation.generate(order, jobs, lambda *_: None)


def contents(path):
    with Archive(path) as archive:
        return archive.contents()


def test_an_op_has_cases_of_every_type_and_its_bugs_are_known(jobs, cli, tmp_path):
    assert not generate(
        jobs, tmp_path, "Add", f"torch.{NEAREST}", "bernoulli", "empty", delegates=["", "xnnpack"]
    ).failures
    added = contents(tmp_path / "torch.add.zip")
    types = {label.rpartition("=")[2] for label in [*(entry.label for entry in added.entries), *added.unconverted]}
    assert types == {"float32", "int32", "int64", "int16", "int8", "uint8", "bool", "quantized"}
    for op, word in {"bernoulli": "random", "empty": "uninitialized"}.items():
        left_out = contents(tmp_path / f"torch.{op}.zip")
        assert not left_out.entries and all(word in reason for reason in left_out.reasons.values())
    assert cli("run", tmp_path).status == 0
    strict = cli("run", tmp_path, "--noignore_known_bugs")
    assert (
        strict.status == 1 and f"FAIL torch.{NEAREST} (mismatch)" in strict.out and "half_pixel_centers" in strict.out
    )
    assert "No case has a model" in cli("run", tmp_path / "torch.empty.zip").text


def test_a_stale_or_missing_known_failure_fails(jobs, cli, tmp_path, monkeypatch):
    wrong = [("convert", 0), ("mismatch", 1), ("run", 99)]
    listed = [FailedSample("Why.", "t", symptom, "*", "float32", number) for symptom, number in wrong]
    monkeypatch.setattr(known_failures, "read", lambda: listed)
    failures = generate(jobs, tmp_path, "t", "lgamma").failures
    assert {failure.key for failure in failures if failure.symptom == "stale"} == {
        "sample=0,type=float32",
        "sample=99,type=float32",
    }
    assert any(failure.symptom == "convert" and "aten.lgamma" in failure.text for failure in failures)
    ran = cli("run", tmp_path / "torch.t.zip")
    assert ran.status == 1 and "FAIL torch.t (stale)" in ran.out and "2 failed" in ran.out


def test_shards_merging_and_resuming_give_the_same_cases(jobs, tmp_path):
    generate(jobs, tmp_path, "t", "cos", merged="second.zip", shard=(1, 2))
    generate(jobs, tmp_path, "t")
    first = (tmp_path / "torch.t.zip").read_bytes()
    assert contents(tmp_path / "second.zip") == contents(tmp_path / "torch.t.zip")
    assert generate(jobs, tmp_path, "t", "cos", resume=True).archives == {tmp_path / "torch.cos.zip"}
    generate(jobs, tmp_path, "t")
    assert (tmp_path / "torch.t.zip").read_bytes() == first


def test_an_unknown_op_gets_a_suggestion(jobs, tmp_path):
    with pytest.raises(RequestError, match=r"Did you mean nn\.functional\.max_pool2d"):
        generate(jobs, tmp_path, "max_pool2d")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--framework=jax"], "there is no framework"),
        (["--resume"], "only to --framework=torch"),
        (["--framework=PyTorch", "--conversion_modes=all"], "only to --framework=tensorflow"),
        (["--framework=torch", "--zip_to_output=all.zip", "--resume"], "one .zip file"),
        (["--framework=torch", "--framework_python=/bin/false"], "cannot run a PyTorch model"),
    ],
)
def test_a_wrong_request_is_refused(cli, tmp_path, flags, words):
    outcome = cli("generate", tmp_path / "out", *flags)
    assert outcome.status == 2 and words in outcome.text and not (tmp_path / "out").exists()


def test_a_batch_gives_the_models_of_single_conversions_and_one_bad_function_hides_no_other(torch_worker):
    code = """
        import torch
        import torch.nn.functional as F
        from tflite_testing._frameworks.torch import batches

        batches.prepare_process()
        import litert_torch

        x, weight = torch.randn(1, 2, 4, 4), torch.randn(3, 2, 3, 3)
        calls = [
            lambda x: [F.conv2d(x, weight).relu()],
            lambda x: [x.lgamma()],
            lambda x: [x.mul_(2).softmax(1)],
            lambda x: [x if x.sum() > 0 else -x],
        ]
        functions = [batches.Function(call, (x,), 1) for call in calls]
        for count in (3, 4):  # The last one spoils the tracing of them all.
            results = batches.convert_each(functions[:count])
            kinds = [type(result).__name__ for result in results]
            assert kinds == ["bytes", "ConversionFailed", "bytes", "InputsRejected"][:count], kinds
            assert "aten.lgamma" in results[1].message
        for place, model in enumerate(batches.convert_each([functions[0], functions[2]])):
            single = litert_torch.convert(*batches.as_module([functions[2 * place]])).model_content()
            assert model == bytes(single), place

        import os
        crashed = list(batches._finished([lambda: b"before", os.abort, lambda: b"after"]))
        assert crashed[::2] == [b"before", b"after"] and crashed[1].crashed
    """
    torch_worker.call(exec, textwrap.dedent(code), {})


def test_every_wrong_value_is_a_known_bug_and_is_on_the_page():
    failures = list(known_failures.read())
    assert known_failures.text_of(failures) == known_failures.PATH.read_text(encoding="utf-8")
    page = (ROOT / "docs/generated/torch_op_coverage.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"^\| `([\w.]+)` \|(.*)", page, re.MULTILINE))
    wrong = [failure for failure in failures if failure.symptom in ("mismatch", "crash")]
    assert wrong and {failure.op for failure in failures} <= rows.keys()
    assert all(failure.reason in KNOWN_BUGS and f"[{failure.reason}]" in rows[failure.op] for failure in wrong)
