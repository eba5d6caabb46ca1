import dataclasses

import pytest


@pytest.fixture
def benchmark(tf, monkeypatch):
    """The benchmark, cut down to one fault in the flatbuffer and one in the source."""
    from benchmarks.planted_faults import __main__, planting, subjects

    unet = subjects.SUBJECTS["unet"]
    small = dataclasses.replace(unet, faults={planting.WRONG_PADDING: 1}, mistakes=unet.mistakes[:1])
    monkeypatch.setitem(subjects.SUBJECTS, "unet", small)
    return __main__


def test_the_benchmark_counts_what_is_caught_and_located(benchmark, capfd):
    assert benchmark.main(["--models", "unet", "--seeds", "1"]) == 0
    assert "| All | 2 | 2 | 2 |" in capfd.readouterr().out


def test_the_benchmark_fails_when_bugs_are_not_located(benchmark, capfd, monkeypatch):
    diff = benchmark.Experiment._diff
    monkeypatch.setattr(benchmark.Experiment, "_diff", lambda *arguments: diff(*arguments, "--nodiagnose"))
    assert benchmark.main(["--models", "unet", "--seeds", "0"]) == 1
    assert "| All | 2 | 2 | 0 |" in capfd.readouterr().out
