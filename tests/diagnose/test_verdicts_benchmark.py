import pytest


def test_a_case_with_a_false_proof_is_refused(tf, tmp_path):
    from benchmarks.verdicts.building import Bug, FalseProof, RareModel, build_rare
    from benchmarks.verdicts.cases import MANIFEST, is_held_out

    def limiter(net, x):
        return tf.minimum(x, net.pick("limit", 10.0, 8.0))

    def proven_by(value, held_out=False):
        return RareModel(
            limiter, {"x": tf.TensorSpec([1])}, [Bug("limit", [{"x": [value]}], "MINIMUM")], None, held_out
        )

    build_rare(proven_by(9), tmp_path / "case")
    assert not is_held_out(tmp_path / "case")
    build_rare(proven_by(9, held_out=True), tmp_path / "case")
    assert is_held_out(tmp_path / "case")
    with pytest.raises(FalseProof, match=r"limit: the wrong file differs by only 0\.50%"):
        build_rare(proven_by(8.04), tmp_path / "case")
    assert not (tmp_path / "case" / MANIFEST).exists()


def test_without_a_flag_only_cases_of_elsewhere_are_held_out(tmp_path):
    from benchmarks.verdicts.cases import MANIFEST, is_held_out

    def count_held_out(part):
        folders = [tmp_path / part / f"model_{number}" for number in range(90)]
        for folder in folders:
            folder.mkdir(parents=True)
            (folder / MANIFEST).write_text('{"bugs": {}}')
        return sum(map(is_held_out, folders))

    assert count_held_out("rare") == 0
    assert 20 <= count_held_out("elsewhere") <= 40


def test_a_group_is_built_alone_and_a_kept_case_follows_its_model(tf, tmp_path):
    from benchmarks.verdicts.build import build
    from benchmarks.verdicts.cases import MANIFEST, built_models

    kept = tmp_path / "rare" / "sensor_thermocouple"
    kept.mkdir(parents=True)
    (kept / MANIFEST).write_text('{"bugs": {}, "held_out": true}')
    assert built_models(kept.parent, "held_out", []) == [kept]
    assert built_models(kept.parent, "development", []) == []

    assert build(tmp_path, ["rare"], "held_out", ["controller_pid"]) == []
    assert list(kept.parent.iterdir()) == [kept]
    assert built_models(kept.parent, "held_out", []) == []
    assert built_models(kept.parent, "development", []) == built_models(kept.parent, "all", []) == [kept]


def test_a_third_of_the_rare_models_is_held_out(tf):
    from benchmarks.verdicts import held_out_rare_models, rare_models

    assert not held_out_rare_models.MODELS.keys() & rare_models.MODELS.keys()
    assert 2 * len(held_out_rare_models.MODELS) >= len(rare_models.MODELS)
