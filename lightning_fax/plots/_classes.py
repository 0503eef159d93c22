"""Figures with a row, or a row and a column, for each class."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lightning_fax._core.checks import UsageError
from lightning_fax._reports import Report, Scores
from lightning_fax.callbacks import SelMixFineTune
from lightning_fax.plots import _style

_MOST_NUMBERS = 12


def recall(before: Report | Scores, after: Scores | None = None) -> Figure:
    """Each class's recall with its 95% interval, before and after. Past 100 classes, the 100 lowest are shown.

    Args:
        before: A report, which is on validation data, or the scores before fine-tuning.
        after: With scores as ``before``: the scores after it.
    """
    title = "Recall on validation data" if isinstance(before, Report) else "Recall"
    before, after = (before.start, before.best) if isinstance(before, Report) else (before, after)
    size = len(before.confusion)
    if after is not None and len(after.confusion) != size:
        raise UsageError(f"The two scores have {size} and {len(after.confusion)} classes. Compare like with like.")
    order = (
        list(range(size))
        if size <= 20
        else (after or before).recall.argsort(stable=True)[: _style.MOST_LABELS].tolist()
    )
    figure = _style.figure(6.4, 1.3 + len(order) * (0.26 if len(order) <= 30 else 0.125))
    axes = figure.subplots()
    series = [("before", before, _style.BEFORE, -0.15), ("after", after, _style.AFTER, 0.15)]
    for label, scores, color, shift in series if after else [("recall", before, _style.AFTER, 0.0)]:
        assert scores is not None
        rows, (low, high) = torch.arange(len(order)) + shift, scores.interval[order].T
        axes.hlines(rows, low, high, color=color, linewidth=1.2)
        axes.plot(scores.recall[order], rows, "o", color=color, markersize=5 if len(order) <= 30 else 3, label=label)
    _style.label_classes(axes.yaxis, order, before.class_names)
    shown = f": the lowest {len(order)} of {size} classes" if len(order) < size else ""
    axes.set(
        xlim=(-0.02, 1.02), ylim=(len(order) - 0.4, -0.6), xlabel="recall, with its 95% interval", title=title + shown
    )
    axes.grid(axis="x", alpha=0.3)
    if after is not None:
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def confusion(scores: Report | Scores) -> Figure:
    """The confusion matrix, coloured by each true class's shares. Up to 12 classes, cells show their counts.

    Args:
        scores: The scores, or a report for those of its best round.
    """
    scores = scores.best if isinstance(scores, Report) else scores
    counts = scores.confusion
    figure = _style.figure(_side(len(counts)) + 1, _side(len(counts)))
    axes, shares = figure.subplots(), counts / scores.support[:, None]
    _matrix(axes, shares, scores.class_names, "share of the true class", cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted class", ylabel="true class", title="Confusion matrix")
    for row, column in counts.nonzero().tolist() if len(counts) <= _MOST_NUMBERS else ():
        color = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(int(counts[row, column])), ha="center", va="center", fontsize=8, color=color)
    return figure


def pairs(selmix: SelMixFineTune) -> Figure:
    """The latest round's gain matrix, and the distribution that pairs are drawn from."""
    if not isinstance(selmix, SelMixFineTune):
        raise UsageError(f"`pairs` needs the SelMixFineTune callback: a {type(selmix).__name__} keeps no gains.")
    gain, distribution, report = selmix.gain, selmix.pair_distribution, selmix.report
    if gain is None or distribution is None or report is None:
        raise UsageError("This SelMixFineTune has not measured a round yet. Run `fit` first.")
    figure = _style.figure(2 * _side(len(gain)) + 1, _side(len(gain)))
    (left, right), names, reach = figure.subplots(1, 2), report.best.class_names, float(gain.abs().max()) or 1.0
    _matrix(left, gain, names, "gain", cmap="RdBu", vmin=-reach, vmax=reach)
    _matrix(right, distribution, names, "probability", cmap="Blues", vmin=0)
    left.set(xlabel="partner", ylabel="anchor", title="Gain of each pair")
    right.set(xlabel="partner", title="Pair distribution")
    return figure


def _side(num_classes: int) -> float:
    return 5.2 if num_classes <= 20 else 4 + 0.085 * min(num_classes, _style.MOST_LABELS)


def _matrix(axes: Axes, values: Tensor, names: Sequence[str] | None, unit: str, **colors: Any) -> None:
    axes.figure.colorbar(axes.imshow(values.numpy(), **colors), ax=axes, label=unit, shrink=0.7)
    for axis in (axes.xaxis, axes.yaxis):
        _style.label_classes(axis, range(len(values)), names)
