"""The rows of the summary: one for each run in a report."""

from dataclasses import dataclass, replace
from typing import Any

from tflite_testing._core.accuracy import SHARE_METRICS
from tflite_testing._options.modes import BUILTIN

NOT_RUN, UNCONFIRMED = "not run", "unconfirmed"


@dataclass(frozen=True)
class Row:
    """`verdict` is a report's, error, NOT_RUN or UNCONFIRMED. `accuracy` has the metric and both sides."""

    model: str
    mode: str = ""
    device: str = ""
    verdict: str = "error"
    size: int | None = None
    db: float | None = None
    is_unmeasured: bool = False
    accuracy: tuple[str, float, float] | None = None
    cause: str = ""
    caveats: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[str, str, str]:
        return self.model, self.mode, self.device

    @property
    def passed(self) -> bool:
        return self.verdict in ("pass", "expected failure")

    @property
    def is_a_share(self) -> bool:
        return self.accuracy is not None and self.accuracy[0] in SHARE_METRICS


def rows_of(report: dict[str, Any]) -> list[Row]:
    """Returns the rows of a report that `read_reports` has checked."""
    whole = Row(
        report["name"],
        report["mode"] or "default",
        verdict=report["verdict"],
        size=report.get("model_bytes"),
        caveats=tuple(report.get("caveats", ())),
    )
    return [_of_run(whole, report, run) for run in report["runs"]] or [replace(whole, cause=_cause(report, {}))]


def _of_run(whole: Row, report: dict[str, Any], run: dict[str, Any]) -> Row:
    outputs = run["outputs"]
    figures = (float(one["sqnr_db"]) for one in outputs if one["sqnr_db"] is not None and not one.get("unmeasured"))
    accuracy = next(filter(None, (one.get("accuracy") for one in outputs)), None)
    is_sound = not (report["findings"] or run["findings"]) and whole.verdict != "unexpected pass"
    return replace(
        whole,
        device="builtin kernels" if run["delegate"] == BUILTIN else run["delegate"],
        verdict="pass" if is_sound else whole.verdict,
        db=min(figures, default=None),
        is_unmeasured=any(one.get("unmeasured") for one in outputs),
        accuracy=accuracy and (accuracy["metric"], float(accuracy["model"]), float(accuracy["reference"])),
        cause="" if is_sound else _cause(report, run),
    )


def _cause(report: dict[str, Any], run: dict[str, Any]) -> str:
    if report["verdict"] == "expected failure":
        return report["expected_failure"]["message"]
    if report["verdict"] == "unexpected pass":
        return "Its entry in expected_failures is stale."
    finding, diagnosis = [*run.get("findings", ()), *report["findings"]][0], run.get("diagnosis")
    said = finding["message"].partition("\n")[0].split("; ")[0].rstrip(".")
    if not diagnosis or diagnosis["cause"] == "unknown":
        return f"{finding['kind']}: {said}."
    op, how = diagnosis["op"], diagnosis.get("quantization")
    where = (
        ""
        if not op
        else f", at Op#{op['index']} {op['kernel']} ({op['layer']})"
        if op["index"] >= 0
        else ", at an input"
    )
    return f"{diagnosis['cause']}{f' ({how})' if how else ''}{where}: {said}."
