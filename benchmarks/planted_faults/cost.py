"""python -m benchmarks.planted_faults.cost: what locating a fault in MiniLM costs, beside a passing comparison."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.planted_faults.planting import SCALED_WEIGHT, plant, sites
from benchmarks.planted_faults.subjects import SUBJECTS

_COMMAND = (sys.executable, "-m", "tflite_testing")


def measure(arguments: list[str], expected_text: str, subcommand: str = "diff") -> tuple[float, float]:
    """The CPU seconds of a command, and the most gigabytes that all its processes held at once."""
    before, peak_kilobytes = resource.getrusage(resource.RUSAGE_CHILDREN), 0
    with tempfile.TemporaryFile("w+") as printed:
        process = subprocess.Popen([*_COMMAND, subcommand, *arguments], stdout=printed)
        while process.poll() is None:
            peak_kilobytes = max(peak_kilobytes, _resident_kilobytes(process.pid))
            time.sleep(0.05)
        printed.seek(0)
        if expected_text not in (text := printed.read()):
            sys.exit(f"Expected {expected_text!r} in:\n{text}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak_kilobytes / 1e6


def _resident_kilobytes(process: int) -> int:
    """Of a process and its descendants, as Linux reports it."""
    try:
        pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    except OSError:  # It has just ended.
        return 0
    return pages * resource.getpagesize() // 1000 + sum(_resident_kilobytes(int(child)) for child in children)


def main() -> None:
    subject = SUBJECTS["minilm"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, sound, faulty = f"--tensorflow_model={subject.write(folder, None)}", folder / "sound", folder / "faulty"
        subprocess.run([*_COMMAND, "convert", source, f"--output_file={sound}"], check=True, capture_output=True)
        last = sites(sound, SCALED_WEIGHT)[-1]
        faulty.write_bytes(plant(sound, SCALED_WEIGHT, last))
        flags = [source, "--delegate=none", "--num_runs_per_pass=20", f"--report_dir={folder}", *subject.input_flags]
        passing = measure([*flags, f"--tflite_model={sound}"], "PASS")
        locating = measure([*flags, f"--tflite_model={faulty}"], f"The first wrong op is Op#{last} ")
    print(f"Passing: {passing[0]:.1f} CPU seconds, {passing[1]:.2f} GB")
    print(
        f"Failing and locating: {locating[0]:.1f} CPU seconds ({locating[0] / passing[0]:.1f}x), {locating[1]:.2f} GB"
    )


if __name__ == "__main__":
    main()
