"""Prints one table of the model tests and contracts that have reports under some folders, such as bazel-testlogs.

usage: tflite-testing summary FOLDER... [FLAGS]

Bazel keeps old logs, so a pass counts only if it is known to come from the last `bazel test`.
The exit status is 0 even if tests failed.
"""

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import caller_path
from tflite_testing._options.parsing import parse_choice


def define_flags(flags: FlagValues) -> None:
    flag_tools.string(
        flags, "format", "The output format: markdown (for a pull request) or html (one page).", "markdown"
    )
    flag_tools.repeated(flags, "against", "The folder of an earlier run. The table then shows what has changed.")
    flag_tools.string(
        flags,
        "build_event_json_file",
        "The file from `bazel test --build_event_json_file`. Confirms cached passes, and lists what did not build.",
    )


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._report import summary
    from tflite_testing._report.summary_search import current_rows, earlier_rows

    formats = {"markdown": summary.as_markdown, "html": summary.as_html}
    render = formats[parse_choice(flags.format.strip().lower(), formats, "--format: there is no format")]
    if not arguments:
        raise RequestError("Name a folder of reports, such as bazel-testlogs.")
    events, against = flag_tools.path(flags, "build_event_json_file"), flag_tools.paths(flags, "against")
    rows, notes = current_rows(list(map(caller_path, arguments)), events)
    print(render(summary.summarize(rows, earlier_rows(against) if against else None, notes)))
    return 0
