"""Figures with a row, or a row and a column, for each class."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lightning_fax._analysis.reports import Report, Scores
from lightning_fax._core.checks import UsageError
from lightning_fax.callbacks import SelMixFineTune
from lightning_fax.plots import _style

_MOST_NUMBERS = 12
_MOST_BY_CLASS = 40


def recall(before: Report | Scores, after: Scores | None = None) -> Figure:
    """Each class's recall with its 95% interval, before and after. Past 100 classes, the 100 lowest are shown.

    Args:
        before: A report, which is on validation data, or the scores before fine-tuning.
        after: With scores as ``before``: the scores after it.
    """
    stages, where = _stages(before, after)
    size, last = len(stages[0].confusion), stages[-1]
    order = list(range(size)) if size <= 20 else last.recall.argsort(stable=True)[: _style.MOST_LABELS].tolist()
    shown = f": the lowest {len(order)} of {size} classes" if len(order) < size else ""
    rows = [(scores.recall[order], scores.interval[order]) for scores in stages]
    figure, axes = _intervals(rows, f"Recall{where}{shown}")
    _style.label_classes(axes.yaxis, order, last.class_names)
    return figure


def cells(before: Report | Scores, after: Scores | None = None) -> Figure:
    """Each class's recall within each group, with its 95% interval and its number of samples, before and after.

    Empty cells are left out. Past 40 cells they are sorted by recall, and the 100 lowest are shown.

    Args:
        before: A report, which is on validation data, or the scores before fine-tuning.
        after: With scores as ``before``: the scores after it.
    """
    stages, where = _stages(before, after)
    found = [sorted(scores._cell_recalls(), key=lambda cell: cell.label) for scores in stages]
    if not all(found):
        raise UsageError("These scores have no groups. Pass `group_key=` or `groups=` where they are computed.")
    if len({tuple((cell.group, cell.label) for cell in stage) for stage in found}) > 1:
        raise UsageError("The two scores have different cells. Compare like with like.")
    last, by_class = found[-1], len(found[-1]) <= _MOST_BY_CLASS
    order = sorted(range(len(last)), key=lambda i: 0 if by_class else last[i].recall)[: _style.MOST_LABELS]
    shown = f": the lowest {len(order)} of {len(last)} cells" if len(order) < len(last) else ""
    rows = [
        (torch.tensor([stage[i].recall for i in order]), torch.tensor([stage[i].interval for i in order]))
        for stage in found
    ]
    figure, axes = _intervals(rows, f"Recall by group{where}{shown}")
    kept, size = [last[i] for i in order], 9 if len(order) <= 30 else 6.5
    axes.set_yticks(range(len(kept)), [f"{_style.text(c.name)} in {_style.text(c.group)}" for c in kept], fontsize=size)
    counts = axes.secondary_yaxis("right")
    counts.set_ticks(range(len(kept)), [f"{c.support:,}{' (thin)' * c.thin}" for c in kept], fontsize=size)
    counts.tick_params(length=0)
    counts.set_ylabel("samples")
    for row in range(1, len(kept) * by_class):
        if kept[row].label != kept[row - 1].label:
            axes.axhline(row - 0.5, color="0.85", linewidth=0.8)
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


def _stages(before: Report | Scores, after: Scores | None) -> tuple[list[Scores], str]:
    """Return one or two scores, and the title's words for their data."""
    if isinstance(before, Report):
        return [before.start, before.best], " on validation data"
    if after is not None and len(after.confusion) != len(before.confusion):
        raise UsageError(
            f"The two scores have {len(before.confusion)} and {len(after.confusion)} classes. Compare like with like."
        )
    return [before] if after is None else [before, after], ""


def _intervals(stages: Sequence[tuple[Tensor, Tensor]], title: str) -> tuple[Figure, Axes]:
    """Draw a row for each recall and its interval, from one stage or from two."""
    size, both = len(stages[0][0]), [("before", _style.BEFORE, -0.15), ("after", _style.AFTER, 0.15)]
    figure = _style.figure(6.4, 1.3 + size * (0.26 if size <= 30 else 0.125))
    axes, looks = figure.subplots(), both if len(stages) == 2 else [("recall", _style.AFTER, 0.0)]
    for (values, bounds), (label, color, shift) in zip(stages, looks, strict=True):
        rows = torch.arange(size) + shift
        axes.hlines(rows, *bounds.T, color=color, linewidth=1.2)
        axes.plot(values, rows, "o", color=color, markersize=5 if size <= 30 else 3, label=label)
    axes.set(xlim=(-0.02, 1.02), ylim=(size - 0.4, -0.6), xlabel="recall, with its 95% interval", title=title)
    axes.grid(axis="x", alpha=0.3)
    if len(stages) == 2:
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure, axes


def _side(num_classes: int) -> float:
    return 5.2 if num_classes <= 20 else 4 + 0.085 * min(num_classes, _style.MOST_LABELS)


def _matrix(axes: Axes, values: Tensor, names: Sequence[str] | None, unit: str, **colors: Any) -> None:
    axes.figure.colorbar(axes.imshow(values.numpy(), **colors), ax=axes, label=unit, shrink=0.7)
    for axis in (axes.xaxis, axes.yaxis):
        _style.label_classes(axis, range(len(values)), names)
