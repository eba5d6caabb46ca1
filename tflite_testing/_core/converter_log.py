"""Helpers for all converters and quantizers, which make a log reproducible and shorten its errors."""

import os
import re

# Temporary folders start with this, so that their random names can be removed from a log.
SCRATCH_PREFIX = "tflite_source_"
# A worker prints this marker, so that its parent can attribute a crash to the calibrator.
CALIBRATING = "Calibrating and quantizing."
CALIBRATION_ADVICE = "The float conversion worked. --quantization=dynamic and float16 need no calibration."
NO_REASON = "The converter gave no reason."
_MAX_LINES = 3
_MAX_LINE_LENGTH = 300
_NOISE = (
    (r"(?m)^(WARNING: All log messages before absl::InitializeLog|INFO: Created TensorFlow Lite).*\n", ""),
    (r"(?m)^([IWEF])\d{4} [\d:.]+ +\d+ ", r"\1 "),
    (r"(?m)^\d{4}-\d\d-\d\d [\d:.]+: ", ""),
    (rf"/[^\n'\":]*?/{SCRATCH_PREFIX}\w+", "<scratch>"),
    (r"/[^\n'\":]*?/(site|dist)-packages/", ""),
    (r'(?<=")/[^"\n]*/(?=[^"/\n]+\.py")|(?<=\s)/\S*/(?=[^/\s]+\.py\b)', ""),  # Where the model was written.
    # A .pt2 file has the stack traces of the machine that exported it. Only a quoted path can have a space.
    (r"""(?<=["'])(/|[A-Za-z]:\\)([^\n'"]*[/\\])?(?=[^\n'"/\\]+\.py\b)""", ""),
    (r"(?<![^\s(\[=])/(\S*/)?(?=[^\s/]+\.py\b)", ""),
    (r" in binary running on \S+?\. ", ". "),
    (r"\b0x[0-9a-f]{9,}\b", "0x..."),
)


def scrub(log: str) -> str:
    """Removes timestamps, addresses and local paths from a log, so that it is reproducible as a build output."""
    for pattern, replacement in _NOISE:
        log = re.sub(pattern, replacement, log)
    return log.replace(os.path.join(os.getcwd(), ""), "") if os.getcwd() != "/" else log


def first_errors(error_text: str) -> str:
    """Returns the first few errors in a converter's output, or its first few lines if none is marked as an error."""
    lines = [line.strip() for line in scrub(error_text).splitlines() if line.strip()]
    errors = [_without_location(line.partition("error: ")[2]) for line in lines if "error: " in line]
    shown = list(dict.fromkeys(errors or lines))[:_MAX_LINES]
    truncated = (line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]}..." for line in shown)
    return "\n".join(truncated) or NO_REASON


def _without_location(line: str) -> str:
    """Shortens an MLIR location: `loc(fused["Relu:", "block/relu@f"]): text` becomes `block/relu: text`."""
    match = re.match(r"loc\((.*?)\): (.*)", line)
    if not match:
        return line
    # TensorFlow ends an op's type with a colon, and litert-torch its list of classes with a semicolon.
    nodes = [name for name in re.findall(r'"([^"@]+)[^"]*"', match[1]) if not name.endswith((":", ";"))]
    return f"{nodes[0]}: {match[2]}" if nodes else match[2]
