"""usage: tflite-testing summary FOLDER... [FLAGS]

Prints one table of all the model tests whose reports lie under the folders, such as bazel-testlogs.
Bazel keeps old logs, so a pass counts only if it is known to be of the last `bazel test`.
The exit status is 0 whatever the verdicts.
"""

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import caller_path
from tflite_testing._options.parsing import parse_choice


def define_flags(flags: FlagValues) -> None:
    flag_tools.string(flags, "format", "markdown, for a pull request, or html, which is one page.", "markdown")
    flag_tools.repeated(flags, "against", "The folder of an earlier run: add what has changed since.")
    flag_tools.string(
        flags,
        "build_event_json_file",
        "The file that `bazel test` wrote for this flag. It confirms cached passes, and lists what did not build.",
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
