import subprocess
import sys


def test_int8_outputs_of_one_op_give_the_same_bytes_in_every_process(tf, cli, tmp_path):
    def split(x):
        return {f"part{index}": part for index, part in enumerate(tf.split(tf.tanh(x), 6, 1))}

    source = tmp_path / "source"
    tf.saved_model.save(tf.Module(), str(source), tf.function(split).get_concrete_function(tf.TensorSpec([2, 12])))
    words = ["convert", f"--tensorflow_model={source}", "--conversion_mode=mlir-quant", "--synthetic_calibration"]
    assert cli(*words, f"--output_file={tmp_path / 'here'}").status == 0
    subprocess.run([sys.executable, "-m", "tflite_testing", *words, f"--output_file={tmp_path / 'there'}"], check=True)
    assert (tmp_path / "here").read_bytes() == (tmp_path / "there").read_bytes()
    assert (
        cli("diff", f"--tensorflow_model={source}", f"--tflite_model={tmp_path / 'here'}", "--num_runs=5").status == 0
    )
