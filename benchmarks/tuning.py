"""What `tune` costs and finds on MiniLM, which int8 ruins."""

import json
from pathlib import Path

from benchmarks.generation import measure
from benchmarks.model_tests import TOOL, example_source


def minilm(work: Path) -> dict[str, float]:
    source, tuned = example_source(work, "minilm"), work / "tuned.tflite"
    flags = [f"--tensorflow_model={source}", "--input_ranges=ids=0:30521,mask=0:1", "--num_runs=20", "--min_sqnr_db=20"]
    measure([*TOOL, "convert", *flags[:1], f"--output_file={work / 'minilm.tflite'}"])
    # The cheapest quantized test that calibrates: the search for the cause of its red verdict would flatter the ratio.
    red = ["sh", "-c", '"$@"; [ $? = 1 ]', "sh", *TOOL, "diff", *flags, "--quantization=int8", "--nodiagnose"]
    tune = [*TOOL, "tune", *flags, f"--output_file={tuned}", f"--report_dir={work / 'tuned'}"]
    cpu = measure(tune).cpu / measure(red).cpu
    runs = json.loads((work / "tuned/report.json").read_bytes())["runs"]
    return {
        "cpu": cpu,
        "size": tuned.stat().st_size / (work / "minilm.tflite").stat().st_size,
        "db": min(output["sqnr_db"] for run in runs for output in run["outputs"]),
    }
