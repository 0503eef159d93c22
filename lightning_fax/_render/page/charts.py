"""The page's drawings, as inline SVG, which stays sharp in print."""

import math
from collections.abc import Mapping, Sequence

from lightning_fax._render.page.markup import Markup, element
from lightning_fax._util.text import plain, short_names

_RIGHT, _WRONG = "#0072b2", "#d55e00"
_COLOURS = (_RIGHT, _WRONG, "#8a94a0")
_WITH_COUNTS = 24  # classes up to which a cell of the matrix has room for its count
_MATRIX_WIDTH = 920


def interval(
    value: float | None,
    ends: Sequence[float],
    before: float | None = None,
    scale: Sequence[float] = (0, 1),
) -> Markup | None:
    """A dot on its interval, and a ring where it was before."""
    if value is None:
        return None

    def at(position: float) -> str:
        return f"{3 + 94 * (position - scale[0]) / ((scale[1] - scale[0]) or 1):.1f}%"

    return element(
        "svg",
        (
            element("line", x1=x, x2=x, y1=0, y2="100%", class_="grid")
            for x in ("3%", "50%", "97%")
        ),
        element("line", x1=at(ends[0]), x2=at(ends[1]), y1="50%", y2="50%", class_="range"),
        None
        if before is None
        else element("circle", cx=at(before), cy="50%", r=3.5, class_="before"),
        element("circle", cx=at(value), cy="50%", r=3.5, class_="now"),
        class_="interval",
        aria_hidden="true",
    )


def axis(scale: Sequence[float] = (0, 1)) -> Markup:
    """The heading of a column of intervals."""
    low, high = scale
    return element(
        "span",
        (element("span", f"{end:.3g}") for end in (low, (low + high) / 2, high)),
        class_="axis",
    )


def matrix(counts: Sequence[Sequence[int]], names: Sequence[str], shown: Sequence[int]) -> Markup:
    """The rows and columns ``shown``. A cell's shade is its share of its whole row."""
    size, labels = len(shown), short_names(names, 26)
    font = 13.0 if size <= _WITH_COUNTS else max(7.5, min(11, 620 / size))
    margin = 0.6 * font * max(len(labels[k]) for k in shown) + 30
    side = min(46.0, (_MATRIX_WIDTH - margin) / size)
    font, extent = min(font, side), margin + side * size
    parts = [
        element("rect", x=margin, y=margin, width=side * size, height=side * size, class_="frame")
    ]
    for i, true in enumerate(shown):
        middle, total = margin + (i + 0.5) * side, sum(counts[true])
        if i and size > _WITH_COUNTS and i % 10 == 0:
            edge = margin + i * side
            parts.append(
                element(
                    "path",
                    d=f"M4 {edge:.1f}H{extent:.1f}M{edge:.1f} 4V{extent:.1f}",
                    class_="grid",
                )
            )
        parts += [
            element("text", labels[true], x=margin - 5, y=middle, text_anchor="end"),
            element("text", labels[true], x=5 - margin, y=middle, transform="rotate(-90)"),
        ]
        for j, predicted in enumerate(shown):
            if not (count := counts[true][predicted]):
                continue
            shade = math.sqrt(count / total)  # so that a few mistakes still show
            place = {"x": margin + j * side, "y": margin + i * side, "width": side, "height": side}
            tip = element(
                "title", f"{labels[true]} \u2192 {labels[predicted]}: {count:,} of {total:,}"
            )
            parts.append(
                element(
                    "rect", tip, **place, fill=_RIGHT if i == j else _WRONG, fill_opacity=shade
                )
            )
            if size <= _WITH_COUNTS:
                fitting, tone = (
                    min(font, 1.6 * side / len(str(count))),
                    "count light" if shade > 0.75 else "count",
                )
                parts.append(
                    element(
                        "text",
                        count,
                        x=margin + (j + 0.5) * side,
                        y=middle,
                        font_size=fitting,
                        class_=tone,
                    )
                )
    centre = (margin + extent) / 2
    parts += [
        element("text", "predicted", x=centre, y=8, class_="title"),
        element("text", "true", x=-centre, y=8, transform="rotate(-90)", class_="title"),
    ]
    box = {"viewBox": f"0 0 {extent + 1:.0f} {extent + 1:.0f}", "width": round(extent + 1)}
    return element(
        "svg",
        parts,
        **box,
        font_size=font,
        class_="matrix",
        role="img",
        aria_label="The confusion matrix",
    )


def curve(values: Sequence[float], broken: Sequence[bool], best: int) -> Markup:
    """Each round's value. A ring is a round that breaks a constraint."""
    low, high, last = min(values), max(values), len(values) - 1
    points = [
        (60 + 680 * n / (last or 1), 140 - 120 * (v - low) / ((high - low) or 1))
        for n, v in enumerate(values)
    ]
    levels = {low: 140, high: 20} if high > low else {low: 140}
    ticks = {n: str(n) for n in (0, last) if abs(points[n][0] - points[best][0]) > 60} | {
        best: f"best: {best}"
    }
    return element(
        "svg",
        (element("path", d=f"M55 {y}H745", class_="grid") for y in levels.values()),
        (
            element("text", f"{value:.3f}", x=50, y=y, text_anchor="end")
            for value, y in levels.items()
        ),
        element("path", d=f"M{points[best][0]:.1f} 10V150", class_="marker"),
        element("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in points)),
        (
            element("circle", cx=x, cy=y, r=3, class_="before" if ring else "now")
            for (x, y), ring in zip(points, broken, strict=True)
        ),
        (
            element("text", label, x=points[n][0], y=162, text_anchor="middle")
            for n, label in ticks.items()
        ),
        viewBox="0 0 780 175",
        class_="curve",
        role="img",
        aria_label="The objective in each round",
    )


def lines(
    series: Mapping[str, Sequence[Sequence[float]]],
    x_title: str,
    y_title: str,
    marked: float | None = None,
    diagonal: bool = False,
) -> Markup:
    """Curves through points (x, y), the first one in blue. ``marked`` is an x to draw a dashed line at."""
    points = (
        [(0, 0), (1, 1)] if diagonal else [point for curve in series.values() for point in curve]
    )
    (left, right), (low, high) = (
        (min(values), max(values)) for values in zip(*points, strict=True)
    )

    def at(x: float, y: float) -> tuple[float, float]:
        return 70 + 370 * (x - left) / ((right - left) or 1), 235 - 220 * (y - low) / (
            (high - low) or 1
        )

    parts = [element("path", d="M70 235L440 15", class_="marker")] if diagonal else []
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y = left + share * (right - left), low + share * (high - low)
        across, up = 70 + 370 * share, 235 - 220 * share
        parts += [
            element("path", d=f"M65 {up}H445M{across} 10V240", class_="grid"),
            element("text", f"{y:.{2 if diagonal else 3}f}", x=60, y=up, text_anchor="end"),
            element("text", f"{x:.2f}", x=across, y=251, text_anchor="middle"),
        ]
    if marked is not None:
        parts.append(element("path", d=f"M{at(marked, low)[0]:.1f} 10V240", class_="marker"))
    for number, ((title, curve), colour) in reversed(
        list(enumerate(zip(series.items(), _COLOURS, strict=False)))
    ):
        placed = [at(*point) for point in curve]
        path = "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in placed)
        parts += (
            [element("path", d=path, fill="none", stroke=colour, stroke_width=2)] if placed else []
        )
        parts += [element("circle", cx=x, cy=y, r=3, fill=colour) for x, y in placed]
        if len(series) > 1:
            key = element("circle", cx=82, cy=26 + 17 * number, r=4, fill=colour)
            parts += [key, element("text", title, x=92, y=26 + 17 * number)]
    parts += [
        element("text", plain(x_title, 60), x=255, y=271, text_anchor="middle"),
        element(
            "text", plain(y_title, 36), x=-125, y=10, transform="rotate(-90)", text_anchor="middle"
        ),
    ]
    label = f"{y_title} against {x_title}"
    return element(
        "svg", parts, viewBox="0 0 460 282", class_="lines", role="img", aria_label=label
    )
