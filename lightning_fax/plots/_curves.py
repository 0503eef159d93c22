"""Figures over the course of a run."""

import csv
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_fax._scoring.report import Report
from lightning_fax._util.checks import UsageError
from lightning_fax.plots import _style

_NOT_LOGGED = (None, "")  # a CSVLogger leaves the other metrics of a row empty


def rounds(report: Report) -> Figure:
    """Plot the validation objective in each round of SelMix, with a star on the result.

    If any round broke a constraint, a second panel shows by how much.

    Args:
        report: What ``fine_tune_head`` returned, or the ``report`` of a ``SelMixFineTune``.

    Returns:
        A matplotlib figure.

    Examples:
        >>> from lightning_fax import fine_tune_head, recipes
        >>> report = fine_tune_head(recipes.SmallConvNet(1), recipes.LongTailedDigits(), steps=10, verbose=False)
        >>> figure = rounds(report)
    """
    curves = [(_style.text(report.best.objective, 32), report.values, report.best.value)]
    if any(report.violations):
        curves.append(("violation", report.violations, report.best.violation))
    figure = _style.figure(6.4, 2.2 + 1.2 * len(curves))
    panels = figure.subplots(len(curves), squeeze=False, sharex=True)[:, 0]
    star = "best round" if report.offsets is None else "best round, with its offsets"
    for axes, (title, values, result) in zip(panels, curves, strict=True):
        _draw_curve(axes, dict(enumerate(values)), title, _style.AFTER)
        # Offsets move the result away from its round's own value.
        axes.plot(report.best_round, result, "*", color=_style.SECOND, markersize=13, label=star)
        axes.vlines(report.best_round, values[report.best_round], result, _style.SECOND, "dotted")
    panels[0].set_title("Validation data, round by round")
    panels[0].legend()
    panels[-1].set_xlabel("round")
    return figure


def alpha(
    history: str | os.PathLike[str] | Iterable[Mapping[str, Any]], metric: str = "val_accuracy"
) -> Figure:
    """Plot a logged metric above FaX's alpha, epoch by epoch.

    Args:
        history: The path of a ``CSVLogger``'s ``metrics.csv``, or rows like that file's, with the keys "epoch",
            "fax/alpha" and ``metric``.
        metric: The name under which your module logs the metric.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: If the history lacks the metric or alpha.
        OSError: If the file cannot be read.

    Examples:
        >>> figure = alpha([{"epoch": k, "fax/alpha": k / 4, "val_accuracy": 0.5 + k / 10} for k in range(4)])
    """
    if isinstance(history, str | os.PathLike):
        history = csv.DictReader(Path(history).read_text(encoding="utf-8-sig").splitlines())
    rows = list(history)
    figure = _style.figure(6.4, 4.6)
    upper, lower = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    title = _style.text(metric.removeprefix("fax/"), 32)
    _draw_curve(upper, _by_epoch(rows, metric), title, _style.AFTER)
    _draw_curve(lower, _by_epoch(rows, "fax/alpha"), "alpha", _style.SECOND)
    lower.set(xlabel="epoch", ylim=(-0.05, 1.05))
    return figure


def _by_epoch(rows: Sequence[Mapping[str, Any]], name: str) -> dict[float, float]:
    """Return the last value that was logged under ``name`` in each epoch."""
    values = {
        float(row["epoch"]): float(row[name])
        for row in rows
        if row.get("epoch") not in _NOT_LOGGED and row.get(name) not in _NOT_LOGGED
    }
    if not values:
        names = sorted({key for row in rows for key in row})
        raise UsageError(
            f"The history has no {name!r} with an epoch. It has {names}; `metric=` picks one."
        )
    return values


def _draw_curve(axes: Axes, points: Mapping[float, float], title: str, color: str) -> None:
    axes.plot(list(points), list(points.values()), ".-", color=color)
    axes.set_ylabel(title)
    axes.grid(alpha=0.3)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
