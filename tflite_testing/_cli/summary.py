"""usage: tflite-testing summary FOLDER... [FLAGS]

Prints one table of all the model tests whose reports lie under the folders, such as bazel-testlogs.
The exit status is 0 whatever their verdicts.
"""

from absl.flags import FlagValues

from tflite_testing._base.errors import RequestError
from tflite_testing._base.files import caller_path
from tflite_testing._base.parsing import parse_choice
from tflite_testing._cli import flags as flag_tools


def define_flags(flags: FlagValues) -> None:
    flag_tools.string(flags, "format", "markdown, for a pull request, or html, which is one page.", "markdown")
    flag_tools.repeated(flags, "against", "The folder of an earlier run: add what has changed since.")


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._report import summary
    from tflite_testing._report.summary_rows import rows_under

    formats = {"markdown": summary.as_markdown, "html": summary.as_html}
    render = formats[parse_choice(flags.format.strip().lower(), formats, "--format: there is no format")]
    if not arguments:
        raise RequestError("Name a folder of reports, such as bazel-testlogs.")
    earlier = flag_tools.paths(flags, "against")
    print(render(summary.summarize(rows_under(map(caller_path, arguments)), rows_under(earlier) if earlier else None)))
    return 0
