"""usage: tflite-testing tune --tensorflow_model=SOURCE [THE FLAGS OF diff] --output_file=model.tflite

Finds the smallest quantized model that meets the limits, such as --min_sqnr_db and --max_accuracy_drop, on every
device named. It runs kinds of quantization and layers left in float on half of the samples, and the winner on the rest.
Exit status: 0 the winner is written, 1 nothing meets the limits, 2 the request is wrong.
"""

import os
from pathlib import Path

from absl.flags import FlagValues

from tflite_testing._cli import conversion_flags, diff
from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli.output_files import check_model_output
from tflite_testing._core.errors import ModelError
from tflite_testing._core.files import write_bytes


def define_flags(flags: FlagValues) -> None:
    diff.define_flags(flags)
    flag_tools.string(flags, "output_file", "Where the winner goes.", "tuned.tflite")


on_wrong_flags = diff.on_wrong_flags


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._cli.build_lines import build_lines
    from tflite_testing._report.files import withdraw_reports, write_reports
    from tflite_testing._report.lines import caveat_sentences
    from tflite_testing._run.session import Session
    from tflite_testing._tune.candidates import quantization_flags
    from tflite_testing._tune.table import Table, title
    from tflite_testing._tune.tuner import Tuner

    withdraw_reports(flag_tools.path(flags, "report_dir"))
    flag_tools.refuse_arguments(arguments)
    request = diff.read_request(flags)
    output = Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), flags.output_file.strip())
    check_model_output(flags, output)
    output.parent.mkdir(parents=True, exist_ok=True)  # So that a wrong folder is refused before the work.
    with Session(share_tensorflow=True, echo_logs=flags.verbose) as session:
        tuner = Tuner(request, session, Table().show)
        print(*(f"Note: {note}\n" for note in tuner.notes), sep="", end="")
        tuned = tuner.tune()
    if (best := tuned.candidate) is None or best.model is None:
        print("\nFAIL: no quantized form of the model runs. Nothing was written.")
        return ModelError.exit_status
    if tuned.test:
        write_bytes(output, bytes(best.model.content))
        write_reports(tuned.test, request.results.report_dir, None, request)
        caveats = caveat_sentences(tuned.test)
        print(f"\nPASS: {title(best)} meets the limits. Wrote {output} ({best.size:,} bytes).{caveats}")
    else:
        print(f"\nFAIL: nothing meets the limits, so nothing was written. The best is {title(best)}.")
    words = [*conversion_flags.other_than_quantization(flags, best.options), *quantization_flags(best.options)]
    print(*build_lines(request, words), sep="\n")
    return 0 if tuned.test else ModelError.exit_status
