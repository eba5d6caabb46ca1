"""The report's plots, as inline SVG. Errors span many powers of ten, and may be 0 or infinite."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from tflite_testing._core.results import Bin
from tflite_testing._report.html import tag

_HEIGHT = 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 14, 22, 36
_FLOOR = _HEIGHT - _BOTTOM
_MOST_TICKS = 7
_MOST_DOTS = 400
_MOST_BINS = 9
_GAUGE_WIDTH = 150
_GAUGE_DECADES = 3


@dataclass(frozen=True)
class Point:
    x: int
    error: float
    label: str


def gauge(ratio: float, verdict: str) -> Element:
    """A bar for an error as a multiple of its limit, on a log scale whose middle is the limit."""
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
    """Errors in order, on a log scale. 0 lies on a line of its own at the bottom, and infinity on one at the top."""
    levels = _Levels([point.error for point in points] + ([marked.error] if marked else []))
    xs = [point.x for point in points] + ([marked.x] if marked else [])
    first, span = min(xs), max(max(xs) - min(xs), 1)

    def x_of(x: int) -> float:
        return _LEFT + 8 + (x - first) / span * (width - _LEFT - _RIGHT - 16)

    parts = list(levels.grid(width))
    step = _round_step(span)
    for x in range(math.ceil(first / step) * step, max(xs) + 1, step):
        parts.append(tag("text.middle", str(x), x=x_of(x), y=_FLOOR + 15))
    parts.append(tag("text.middle", x_title, x=(width + _LEFT) / 2, y=_HEIGHT - 4))
    # The line passes over exact ops, such as those on shapes, whose zeros would cut it to pieces.
    line = " ".join(f"{x_of(point.x):.1f},{levels.y_of(point.error):.1f}" for point in points if point.error)
    parts.append(tag("polyline.trace", points=line))
    for point in points[:: math.ceil(len(points) / _MOST_DOTS)]:
        title = tag("title", f"{point.label}: {point.error:.3g}")
        parts.append(tag("circle.dot", title, cx=x_of(point.x), cy=levels.y_of(point.error), r=2.5))
    if marked:
        at, side = x_of(marked.x), "end" if x_of(marked.x) > width / 2 else "start"
        parts += [
            tag("line.marker", x1=at, x2=at, y1=_TOP - 6, y2=_FLOOR),
            tag("circle.bad", cx=at, cy=levels.y_of(marked.error), r=5),
            tag(f"text.bad.{side}", marked.label, x=at, y=11),
        ]
    return _svg(width, _HEIGHT, f"Error by {x_title}", *parts)


def histogram(bins: Sequence[Bin], tolerance: float | None, width: int) -> Element:
    """Heights are logarithmic, so that one bad value in a million still shows."""
    bins = _fitted(bins, tolerance)
    slot = (width - 2 * _RIGHT) / max(len(bins), 4)
    tallest = math.log1p(max(item.count for item in bins)) or 1
    parts = [tag("line.grid", x1=0, x2=width, y1=_FLOOR, y2=_FLOOR)]
    for position, item in enumerate(bins):
        left, height = _RIGHT + position * slot, math.log1p(item.count) / tallest * (_FLOOR - _TOP - 12)
        title = tag(
            "title", f"{item.count:,} values with an error " + (f"up to {item.high:g}" if item.high else "of 0")
        )
        parts.append(tag("rect.bar", title, x=left + slot * 0.06, width=slot * 0.88, y=_FLOOR - height, height=height))
        if item.count:
            parts.append(tag("text.middle", _short_count(item.count), x=left + slot / 2, y=_FLOOR - height - 4))
        if not item.high:
            parts.append(tag("text.middle", "equal", x=left + slot / 2, y=_FLOOR + 15))
        else:
            parts.append(tag("text.middle", _power(round(math.log10(item.high))), x=left + slot, y=_FLOOR + 15))
    if tolerance and (at := _place_among(bins, tolerance)) is not None:
        x = _RIGHT + at * slot
        parts.append(tag("line.marker", x1=x, x2=x, y1=_TOP - 6, y2=_FLOOR))
        parts.append(tag(f"text.bad.{'end' if x > width / 2 else 'start'}", f"tolerance {tolerance:.2g}", x=x, y=11))
    parts.append(tag("text.middle", "absolute error", x=width / 2, y=_HEIGHT - 4))
    return _svg(width, _HEIGHT, "Histogram of errors", *parts)


class _Levels:
    """The vertical axis: a level for each power of ten, and one more for 0 or for infinity where they occur."""

    def __init__(self, errors: list[float]) -> None:
        logs = [math.log10(error) for error in errors if 0 < error < math.inf] or [0]
        self._low = math.floor(min(logs))
        self._step = max(1, math.ceil((max(logs) - self._low) / (_MOST_TICKS - 2)))
        self._high = self._low + self._step * max(1, math.ceil((max(logs) - self._low) / self._step))
        self._bottom = self._low - self._step * (0 in errors)
        self._top = self._high + self._step * (not all(map(math.isfinite, errors)))

    def y_of(self, error: float) -> float:
        return self._y(self._bottom if error == 0 else math.log10(error) if math.isfinite(error) else self._top)

    def grid(self, width: int) -> Iterator[Element]:
        for level in range(self._bottom, self._top + 1, self._step):
            label = "0" if level < self._low else "inf" if level > self._high else _power(level)
            yield tag("line.grid", x1=_LEFT, x2=width - _RIGHT, y1=self._y(level), y2=self._y(level))
            yield tag("text.end", label, x=_LEFT - 6, y=self._y(level) + 4)

    def _y(self, level: float) -> float:
        return _FLOOR - (level - self._bottom) / (self._top - self._bottom) * (_FLOOR - _TOP)


def _fitted(bins: Sequence[Bin], tolerance: float | None) -> list[Bin]:
    """Joins the smallest errors into one bin where they span too much, and adds empty bins up to the tolerance."""
    equal, rest = [item for item in bins if not item.high], [item for item in bins if item.high]
    if len(rest) >= _MOST_BINS:
        smallest, rest = rest[: 2 - _MOST_BINS], rest[2 - _MOST_BINS :]
        rest.insert(0, Bin(0, smallest[-1].high, sum(item.count for item in smallest)))
    while tolerance and rest and rest[-1].high < tolerance < math.inf and len(rest) < _MOST_BINS - 1:
        rest.append(Bin(rest[-1].high, rest[-1].high * 10, 0))
    return equal + rest


def _place_among(bins: Sequence[Bin], error: float) -> float | None:
    """In widths of a bin, from the left of the first."""
    for position, item in enumerate(bins):
        if 0 < item.low < error <= item.high:
            return position + math.log(error / item.low, item.high / item.low)
    return None


def _round_step(span: int) -> int:
    return next(step * 10**power for power in range(12) for step in (1, 2, 5) if span / (step * 10**power) <= 10)


def _power(exponent: int) -> str:
    return f"{10.0**exponent:g}" if -2 <= exponent <= 3 else f"1e{exponent}"


def _short_count(count: int) -> str:
    return f"{count / 1e6:.1f}M" if count >= 1e6 else f"{count / 1e3:.0f}k" if count >= 1e4 else f"{count:,}"


def _svg(width: int, height: int, label: str, *parts: Element) -> Element:
    return tag("svg", *parts, viewBox=f"0 0 {width} {height}", width=width, role="img", aria_label=label)
