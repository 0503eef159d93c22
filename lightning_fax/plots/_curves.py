"""Figures over the course of a run."""

import csv
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_fax._scoring.scores import Report
from lightning_fax._util.checks import UsageError
from lightning_fax.plots import _style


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
    broken = any(report.violations)
    figure = _style.figure(6.4, 4.6 if broken else 3.4)
    panels = figure.subplots(1 + broken, squeeze=False, sharex=True)[:, 0]
    curves = [
        (report.values, report.best.value, _style.text(report.best.objective, 32)),
        (report.violations, report.best.violation, "violation"),
    ]
    kept = "best round" if report.offsets is None else "best round, with its offsets"
    for axes, (values, result, label) in zip(panels, curves, strict=False):
        axes.plot(values, ".-", color=_style.AFTER)
        axes.plot(report.best_round, result, "*", color=_style.SECOND, markersize=13, label=kept)
        axes.vlines(report.best_round, values[report.best_round], result, _style.SECOND, "dotted")
        axes.set_ylabel(label)
        axes.grid(alpha=0.3)
    panels[0].set_title("Validation data, round by round")
    panels[0].legend()
    panels[-1].set_xlabel("round")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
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
    panels = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    for axes, name, color in zip(
        panels, (metric, "fax/alpha"), (_style.AFTER, _style.SECOND), strict=True
    ):
        logged = [
            row for row in rows if all(row.get(key) not in (None, "") for key in ("epoch", name))
        ]
        if not logged:
            names = sorted({key for row in rows for key in row})
            raise UsageError(
                f"The history has no {name!r} with an epoch. It has {names}; `metric=` picks one."
            )
        by_epoch = {float(row["epoch"]): float(row[name]) for row in logged}
        axes.plot(list(by_epoch), list(by_epoch.values()), ".-", color=color)
        axes.set_ylabel(_style.text(name.removeprefix("fax/"), 32))
        axes.grid(alpha=0.3)
    panels[1].set(xlabel="epoch", ylim=(-0.05, 1.05))
    panels[1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure
