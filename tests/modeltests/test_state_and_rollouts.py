import shlex

import numpy as np

MIX = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32) / 5


def trainable(lab, rate):
    tf = lab.tf
    module = tf.Module()
    module.w = tf.Variable(MIX[:4, :2])

    def train(x, y):
        error = x @ module.w - y
        module.w.assign(module.w - rate * tf.matmul(x, error, transpose_a=True))
        return {"loss": tf.reduce_mean(error**2)}

    def save(path):
        with tf.control_dependencies(
            [tf.raw_ops.Save(filename=path, tensor_names=["w"], data=[module.w.read_value()])]
        ):
            return {"path": tf.identity(path)}

    def restore(path):
        module.w.assign(tf.reshape(tf.raw_ops.Restore(file_pattern=path, tensor_name="w", dt=tf.float32), [4, 2]))
        return {"w": module.w.read_value()}

    signatures = {
        "train": lab.trace(train, x=[3, 4], y=[3, 2]),
        "infer": lab.trace(lambda x: {"y": x @ module.w}, x=[1, 4]),
        "save": lab.trace(save, path=([], "string")),
        "restore": lab.trace(restore, path=([], "string")),
    }
    return lab.save_module(module, signatures)


def test_training_in_sequence_with_inference(lab, tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    source = trainable(lab, 0.1)
    outcome = lab.passes(source, "--conversion_mode=with-flex")
    assert "The signature save was skipped" in outcome.out
    assert "The signature restore was skipped" in outcome.out
    assert {output["signature"] for output in outcome.report["runs"][0]["outputs"]} == {"train", "infer"}
    assert not list((tmp_path / "cwd").iterdir())
    hasty = lab.convert(trainable(lab, 0.11), "--conversion_mode=with-flex")
    assert "Output y of infer differs" in lab.fails("mismatch", source, model=hasty).out


def leaky(lab, leak):
    module = lab.tf.Module()
    module.last = lab.tf.Variable(np.zeros(4, np.float32))

    def call(x):
        y = x * 2 + module.last * leak
        module.last.assign(x)
        return {"y": y}

    return lab.save(call, module, x=[4])


def test_state_that_only_a_second_call_shows(lab):
    source, model = lab.save(lambda x: {"y": x * 2}, x=[4]), lab.convert(leaky(lab, 0.5))
    outcome = lab.fails("mismatch", source, "--delegate=none", model=model, diagnose=True)
    assert "on an interpreter that had been called before" in outcome.out
    run = outcome.report["runs"][0]
    assert run["diagnosis"]["cause"] == "state"
    words = shlex.split(run["replay"])
    assert words[-1].startswith("--replay=")
    assert lab.cli(*words[words.index("diff") :], "--nodiagnose").status == 1


def streaming(lab, memory=1.0):
    def step(frame, state):
        new_state = lab.tf.tanh(frame + (state * memory) @ MIX)
        return {"state_out": new_state, "y": new_state @ MIX}

    return lab.save(step, frame=[1, 32], state=[1, 32])


def test_a_rollout_feeds_each_side_its_own_outputs(lab):
    rollout = ["--feedback=state_out = state:0", "--steps=12", "--num_runs=4", "--input_ranges=state=0:0"]
    source = streaming(lab)
    outcome = lab.passes(source, *rollout)
    assert outcome.report["runs"][0]["calls"] == 4 * 12 + 1
    assert len(outcome.report["runs"][0]["outputs"][0]["error_by_step"]) == 12
    # From a state of zeros, a single call cannot show this fault.
    forgetful = lab.convert(streaming(lab, 0.99))
    lab.passes(source, "--input_ranges=state=0:0", model=forgetful)
    outcome = lab.fails("mismatch", source, *rollout, model=forgetful)
    errors = outcome.report["runs"][0]["outputs"][0]["error_by_step"]
    assert errors[0] < 1e-6 < 1e-3 < errors[-1]
    assert "error by step" in outcome.out


def test_a_mask_one_longer_than_the_cache_takes_its_nth_shape(lab):
    tf = lab.tf

    def decode(token, cache, mask):
        cache = tf.concat([cache, token], 0)
        return {"cache_out": cache, "y": tf.reduce_sum(tf.matmul(mask, cache), 0)}

    source = lab.save(decode, token=[1, 4], cache=[None, 4], mask=[1, None])
    rollout = ["--feedback=cache_out=cache", "--steps=3", "--num_runs=3"]
    assert "dim_sizes" in lab.refuses(source, *rollout)
    lab.passes(source, *rollout, "--dim_sizes=cache=2,4, mask=1,3 : 1,4 : 1,5")


def test_a_rollout_takes_the_nth_recorded_sample(lab, tmp_path):
    frames = np.random.default_rng(1).normal(size=(5, 1, 32))
    state, ys = np.zeros((1, 32)), []
    for frame in frames:
        state = np.tanh(frame + state @ MIX)
        ys.append(state @ MIX)
    np.savez(tmp_path / "in.npz", frame=frames)
    np.savez(tmp_path / "out.npz", y=ys)
    flags = [f"--input_data={tmp_path / 'in.npz'}", f"--expected_outputs={tmp_path / 'out.npz'}"]
    flags += ["--ignore_outputs=state_out", "--feedback=state_out=state", "--steps=5"]
    lab.passes(None, *flags, model=lab.convert(streaming(lab)))
    lab.fails("mismatch", None, *flags, model=lab.convert(streaming(lab, 0.99)))


def test_wrong_feedback_is_refused(lab):
    source = streaming(lab)
    assert "Did you mean state_out" in lab.refuses(source, "--feedback=state_ot=state")
    assert "two outputs feed" in lab.refuses(source, "--feedback=state_out=state,y=state")
