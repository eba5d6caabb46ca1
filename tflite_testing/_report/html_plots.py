"""Draws the HTML report's plots as inline SVG. Errors span many powers of ten, and may be 0 or infinite."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from tflite_testing._core.results import Bin
from tflite_testing._report.html import tag

_HEIGHT = 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 14, 22, 36
_AXIS_Y = _HEIGHT - _BOTTOM
_MOST_TICKS = 7
_MOST_DOTS = 400
_MOST_BINS = 9
_GAUGE_WIDTH = 150
_GAUGE_DECADES = 3


@dataclass(frozen=True)
class Point:
    """One error in a plot. `x` is the index of a sample, an op or a step, and `label` is its tooltip."""

    x: int
    error: float
    label: str


def gauge(ratio: float, verdict: str) -> Element:
    """Draws a bar for the ratio of an error to its limit, on a log scale with the limit in the middle."""
    decades = _GAUGE_DECADES if math.isnan(ratio) else math.log10(max(ratio, 1e-300))
    length = max(3.0, _GAUGE_WIDTH * min(1.0, (decades + _GAUGE_DECADES) / (2 * _GAUGE_DECADES)))
    return _svg(
        _GAUGE_WIDTH,
        16,
        f"The error is {ratio:.3g} times its limit",
        tag("rect.track", y=4, width=_GAUGE_WIDTH, height=8, rx=4),
        tag(f"rect.{'bad' if verdict == 'mismatch' else 'good'}", y=4, width=length, height=8, rx=4),
        tag("line.limit", x1=_GAUGE_WIDTH / 2, x2=_GAUGE_WIDTH / 2, y1=0, y2=16),
    )


def error_plot(points: Sequence[Point], x_title: str, width: int, marked: Point | None = None) -> Element:
    """Plots errors by their index on a log scale, and highlights the `marked` point.

    Zero gets a grid line of its own at the bottom, and infinity gets one at the top.
    """
    axis = _ErrorAxis([point.error for point in points] + ([marked.error] if marked else []))
    xs = [point.x for point in points] + ([marked.x] if marked else [])
    first, span = min(xs), max(max(xs) - min(xs), 1)

    def x_of(x: int) -> float:
        return _LEFT + 8 + (x - first) / span * (width - _LEFT - _RIGHT - 16)

    parts = list(axis.grid(width))
    step = _tick_step(span)
    for x in range(math.ceil(first / step) * step, max(xs) + 1, step):
        parts.append(tag("text.middle", str(x), x=x_of(x), y=_AXIS_Y + 15))
    parts.append(tag("text.middle", x_title, x=(width + _LEFT) / 2, y=_HEIGHT - 4))
    # The line skips exact ops, such as those on shapes, because their zeros would make it zigzag.
    line = " ".join(f"{x_of(point.x):.1f},{axis.y_of(point.error):.1f}" for point in points if point.error)
    parts.append(tag("polyline.trace", points=line))
    for point in points[:: math.ceil(len(points) / _MOST_DOTS)]:
        title = tag("title", f"{point.label}: {point.error:.3g}")
        parts.append(tag("circle.dot", title, cx=x_of(point.x), cy=axis.y_of(point.error), r=2.5))
    if marked:
        parts += _marker(x_of(marked.x), marked.label, width)
        parts.append(tag("circle.bad", cx=x_of(marked.x), cy=axis.y_of(marked.error), r=5))
    return _svg(width, _HEIGHT, f"Error by {x_title}", *parts)


def histogram(bins: Sequence[Bin], tolerance: float | None, width: int) -> Element:
    """Draws a histogram of errors and marks the tolerance. Heights are logarithmic, so one value in a million shows."""
    bins = _fit_bins(bins, tolerance)
    slot = (width - 2 * _RIGHT) / max(len(bins), 4)
    tallest = math.log1p(max(bucket.count for bucket in bins)) or 1
    parts = [tag("line.grid", x1=0, x2=width, y1=_AXIS_Y, y2=_AXIS_Y)]
    for position, bucket in enumerate(bins):
        left, height = _RIGHT + position * slot, math.log1p(bucket.count) / tallest * (_AXIS_Y - _TOP - 12)
        errors = f"up to {bucket.high:g}" if bucket.high else "of 0"
        title = tag("title", f"{bucket.count:,} values with an error {errors}")
        parts.append(tag("rect.bar", title, x=left + slot * 0.06, width=slot * 0.88, y=_AXIS_Y - height, height=height))
        if bucket.count:
            parts.append(tag("text.middle", _short_count(bucket.count), x=left + slot / 2, y=_AXIS_Y - height - 4))
        if not bucket.high:
            parts.append(tag("text.middle", "equal", x=left + slot / 2, y=_AXIS_Y + 15))
        else:
            parts.append(
                tag("text.middle", _power_of_ten(round(math.log10(bucket.high))), x=left + slot, y=_AXIS_Y + 15)
            )
    if tolerance and (offset := _position_in_bins(bins, tolerance)) is not None:
        parts += _marker(_RIGHT + offset * slot, f"tolerance {tolerance:.2g}", width)
    parts.append(tag("text.middle", "absolute error", x=width / 2, y=_HEIGHT - 4))
    return _svg(width, _HEIGHT, "Histogram of errors", *parts)


class _ErrorAxis:
    """A vertical log axis, with an extra grid line for zero and one for infinity if those errors occur."""

    def __init__(self, errors: list[float]) -> None:
        logs = [math.log10(error) for error in errors if 0 < error < math.inf] or [0]
        self._low = math.floor(min(logs))
        self._step = max(1, math.ceil((max(logs) - self._low) / (_MOST_TICKS - 2)))
        self._high = self._low + self._step * max(1, math.ceil((max(logs) - self._low) / self._step))
        self._bottom = self._low - self._step if 0 in errors else self._low
        self._top = self._high if all(map(math.isfinite, errors)) else self._high + self._step

    def y_of(self, error: float) -> float:
        if error == 0:
            return self._y(self._bottom)
        return self._y(math.log10(error) if math.isfinite(error) else self._top)

    def grid(self, width: int) -> Iterator[Element]:
        for level in range(self._bottom, self._top + 1, self._step):
            label = "0" if level < self._low else "inf" if level > self._high else _power_of_ten(level)
            yield tag("line.grid", x1=_LEFT, x2=width - _RIGHT, y1=self._y(level), y2=self._y(level))
            yield tag("text.end", label, x=_LEFT - 6, y=self._y(level) + 4)

    def _y(self, level: float) -> float:
        return _AXIS_Y - (level - self._bottom) / (self._top - self._bottom) * (_AXIS_Y - _TOP)


def _fit_bins(bins: Sequence[Bin], tolerance: float | None) -> list[Bin]:
    """Merges the bins of the smallest errors if there are too many bins, and adds empty bins up to the tolerance."""
    equal, rest = [bucket for bucket in bins if not bucket.high], [bucket for bucket in bins if bucket.high]
    if len(rest) >= _MOST_BINS:
        smallest, rest = rest[: 2 - _MOST_BINS], rest[2 - _MOST_BINS :]
        rest.insert(0, Bin(0, smallest[-1].high, sum(bucket.count for bucket in smallest)))
    while tolerance and rest and rest[-1].high < tolerance < math.inf and len(rest) < _MOST_BINS - 1:
        rest.append(Bin(rest[-1].high, rest[-1].high * 10, 0))
    return equal + rest


def _position_in_bins(bins: Sequence[Bin], error: float) -> float | None:
    """Returns where an error lies on the histogram's axis, in bin widths from the left, or None if it is outside."""
    for position, bucket in enumerate(bins):
        if 0 < bucket.low < error <= bucket.high:
            return position + math.log(error / bucket.low, bucket.high / bucket.low)
    return None


def _marker(x: float, label: str, width: int) -> list[Element]:
    """Draws a dashed vertical line, with its label on the side that has more room."""
    anchor = "end" if x > width / 2 else "start"
    return [tag("line.marker", x1=x, x2=x, y1=_TOP - 6, y2=_AXIS_Y), tag(f"text.bad.{anchor}", label, x=x, y=11)]


def _tick_step(span: int) -> int:
    """Returns the smallest of 1, 2, 5, 10, 20 and so on that divides the span into at most ten intervals."""
    return next(step * 10**power for power in range(12) for step in (1, 2, 5) if span / (step * 10**power) <= 10)


def _power_of_ten(exponent: int) -> str:
    return f"{10.0**exponent:g}" if -2 <= exponent <= 3 else f"1e{exponent}"


def _short_count(count: int) -> str:
    if count >= 1e6:
        return f"{count / 1e6:.1f}M"
    return f"{count / 1e3:.0f}k" if count >= 1e4 else f"{count:,}"


def _svg(width: int, height: int, label: str, *parts: Element) -> Element:
    return tag("svg", *parts, viewBox=f"0 0 {width} {height}", width=width, role="img", aria_label=label)
