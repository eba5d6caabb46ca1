import pytest


def test_a_case_with_a_false_proof_is_refused(tf, tmp_path):
    from benchmarks.verdicts.building import Bug, FalseProof, RareModel, build_rare
    from benchmarks.verdicts.cases import MANIFEST

    def limiter(net, x):
        return tf.minimum(x, net.pick("limit", 10.0, 8.0))

    def proven_by(value):
        return RareModel(limiter, {"x": tf.TensorSpec([1])}, [Bug("limit", [{"x": [value]}], "MINIMUM")])

    build_rare(proven_by(9), tmp_path / "case")
    assert (tmp_path / "case" / MANIFEST).exists()
    with pytest.raises(FalseProof, match=r"limit: the wrong file differs by only 0\.50%"):
        build_rare(proven_by(8.04), tmp_path / "case")
    assert not (tmp_path / "case" / MANIFEST).exists()
