"""Figures with a row, or a row and a column, for each class."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lightning_fax._data.groups import describe
from lightning_fax._scoring.report import Report
from lightning_fax._scoring.scores import Scores
from lightning_fax._selmix.callback import SelMixFineTune
from lightning_fax._util.checks import UsageError
from lightning_fax.plots import _style

_MOST_NUMBERS = 12  # with more classes, the confusion matrix has no room for its counts
# With more rows than these, a figure is sorted by recall.
_CLASSES_IN_ORDER = 20
_CELLS_IN_ORDER = 40


def recall(before: Report | Scores, after: Scores | None = None) -> Figure:
    """Plot each class's recall with its 95% interval, for one model or for two.

    With more than 20 classes they are sorted by recall, and at most the lowest 100 are shown.

    Args:
        before: A ``Report``, which gives the validation scores before and after fine-tuning, or one model's ``Scores``.
        after: If ``before`` is ``Scores``, a second model's scores to show beside them.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: If the two scores have different numbers of classes.

    Examples:
        >>> from torch import nn
        >>> from lightning_fax import evaluate
        >>> scores = evaluate(nn.Identity(), [(torch.randn(200, 2), torch.arange(200) % 2)])
        >>> figure = recall(scores)
    """
    stages = _stages(before, after)
    last = stages[-1]
    shown = _shown_rows(last.recall, _CLASSES_IN_ORDER)
    figure, axes = _draw_intervals([(s.recall[shown], s.interval[shown]) for s in stages])
    axes.set_title(_title("Recall", before, len(last.recall), "classes"))
    _style.label_classes(axes.yaxis, shown, last.class_names)
    return figure


def cells(before: Report | Scores, after: Scores | None = None) -> Figure:
    """Plot each class's recall within each group, with its 95% interval and sample count, for one model or for two.

    A cell is one class within one group, and empty cells are left out. With more than 40 cells they are sorted by
    recall, and at most the lowest 100 are shown.

    Args:
        before: A ``Report``, which gives the validation scores before and after fine-tuning, or one model's ``Scores``.
        after: If ``before`` is ``Scores``, a second model's scores to show beside them.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: If the scores have no groups, or the two scores have different classes or cells.

    Examples:
        >>> from torch import nn
        >>> from lightning_fax import evaluate
        >>> batch = (torch.randn(200, 2), torch.arange(200) % 2, ["north"] * 100 + ["south"] * 100)
        >>> figure = cells(evaluate(nn.Identity(), [batch], group_key=2))
    """
    stages = [
        sorted(scores.details.cells(), key=lambda cell: cell.label)
        for scores in _stages(before, after)
    ]
    if not all(stages):
        raise UsageError(
            "These scores have no groups. Pass `group_key=` or `groups=` where they are computed."
        )
    if len({tuple((cell.group, cell.label) for cell in stage) for stage in stages}) > 1:
        raise UsageError(
            "The two scores have different cells. Compute both with the same classes and groups."
        )
    recalls = torch.tensor([[cell.recall for cell in stage] for stage in stages])
    intervals = torch.tensor([[cell.interval for cell in stage] for stage in stages])
    shown = _shown_rows(recalls[-1], _CELLS_IN_ORDER)
    figure, axes = _draw_intervals(list(zip(recalls[:, shown], intervals[:, shown], strict=True)))
    axes.set_title(_title("Recall by group", before, len(stages[-1]), "cells"))

    rows = [stages[-1][index] for index in shown]
    names = [f"{_style.text(cell.name)} in {_style.text(cell.group)}" for cell in rows]
    _style.label(axes.yaxis, names)
    right = axes.secondary_yaxis("right", ylabel="samples")
    right.tick_params(length=0)
    counts = [f"{cell.support:,}{' (thin)' if cell.thin else ''}" for cell in rows]
    _style.label(right.yaxis, counts)

    if len(rows) <= _CELLS_IN_ORDER:  # a line parts each class from the next
        for row in range(1, len(rows)):
            if rows[row].label != rows[row - 1].label:
                axes.axhline(row - 0.5, color="0.85", linewidth=0.8)
    return figure


def confusion(scores: Report | Scores) -> Figure:
    """Plot the confusion matrix, with each entry coloured by its share of the true class.

    With up to 12 classes, the counts are written in too.

    Args:
        scores: A model's ``Scores``, or a ``Report`` for the validation scores after fine-tuning.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: If a sample has several labels.

    Examples:
        >>> from torch import nn
        >>> from lightning_fax import evaluate
        >>> scores = evaluate(nn.Identity(), [(torch.randn(200, 2), torch.arange(200) % 2)])
        >>> figure = confusion(scores)
    """
    scores = _stages(scores, None)[-1]
    if scores.multilabel:
        raise UsageError(
            "With several labels a sample there is no confusion matrix. Use `plots.recall`."
        )
    counts = scores.confusion
    shares = counts / counts.sum(1, keepdim=True)
    side = _matrix_side(len(counts))
    figure = _style.figure(side + 1, side)
    axes = figure.subplots()
    unit = "share of the true class"
    _draw_matrix(axes, shares, scores.class_names, unit, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted class", ylabel="true class", title="Confusion matrix")
    if len(counts) <= _MOST_NUMBERS:
        for row, column in counts.nonzero().tolist():
            count = str(int(counts[row, column]))
            color = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, count, ha="center", va="center", fontsize=8, color=color)
    return figure


def pairs(selmix: SelMixFineTune) -> Figure:
    """Plot which pairs of classes SelMix prefers: the latest round's gains, and how likely each pair is to be drawn.

    Args:
        selmix: The callback, during or after a fit.

    Returns:
        A matplotlib figure with the two matrices. Their rows are anchors, and their columns are partners.

    Raises:
        ValueError: If ``selmix`` is not a ``SelMixFineTune``, or has not measured a round yet.

    Examples:
        >>> from lightning.pytorch import Trainer
        >>> from lightning_fax import SelMixDataModule, recipes
        >>> model, data = recipes.Classifier(recipes.SmallConvNet(1)), recipes.LongTailedDigits()
        >>> selmix = SelMixFineTune(offsets=False, verbose=False)
        >>> trainer = Trainer(max_epochs=1, callbacks=[selmix], devices=1, barebones=True)
        >>> trainer.fit(model, SelMixDataModule(data, steps_per_epoch=2))
        >>> figure = pairs(selmix)
    """
    if not isinstance(selmix, SelMixFineTune):
        raise UsageError(
            f"`pairs` needs the SelMixFineTune callback: a {type(selmix).__name__} keeps no gains."
        )
    gain = selmix.gain
    distribution = selmix.pair_distribution
    if gain is None or distribution is None or selmix.report is None:
        raise UsageError("This SelMixFineTune has not measured a round yet. Run `fit` first.")
    names = _pair_names(selmix.report.start, len(gain))
    side = _matrix_side(len(gain))
    figure = _style.figure(2 * side + 1, side)
    left, right = figure.subplots(1, 2)
    reach = float(gain.abs().max()) or 1.0  # the same on both sides, so that 0 is white
    _draw_matrix(left, gain, names, "gain", cmap="RdBu", vmin=-reach, vmax=reach)
    _draw_matrix(right, distribution, names, "probability", cmap="Blues", vmin=0)
    left.set(xlabel="partner", ylabel="anchor", title="Gain of each pair")
    right.set(xlabel="partner", title="Pair distribution")
    return figure


def _stages(before: Report | Scores, after: Scores | None) -> list[Scores]:
    """Return the scores of one model, or those before and after."""
    if isinstance(before, Report):
        return [before.start, before.best]
    if after is None:
        return [before]
    if len(after.confusion) != len(before.confusion):
        raise UsageError(
            f"The two scores have {len(before.confusion)} and {len(after.confusion)} classes. "
            "Compute both with the same classes."
        )
    return [before, after]


def _pair_names(scores: Scores, size: int) -> Sequence[str] | None:
    """Return the names of the rows of a gain matrix, which are cells if SelMix steers by groups."""
    task = scores.details.task
    if scores.details.groups is None or size == task.num_classes:
        return scores.class_names
    groups = map(describe, scores.details.groups.keys)
    return [f"{task.name(k)} in {group}" for group in groups for k in range(task.num_classes)]


def _shown_rows(recalls: Tensor, most_in_order: int) -> list[int]:
    """Return all rows in their order if they are few, and otherwise those with the lowest recalls."""
    if len(recalls) <= most_in_order:
        return list(range(len(recalls)))
    return recalls.argsort(stable=True)[: _style.MOST_LABELS].tolist()


def _title(title: str, result: Report | Scores, rows: int, plural: str) -> str:
    if isinstance(result, Report):
        title += " on validation data"
    if rows > _style.MOST_LABELS:
        title += f": the lowest {_style.MOST_LABELS} of {rows} {plural}"
    return title


def _draw_intervals(stages: Sequence[tuple[Tensor, Tensor]]) -> tuple[Figure, Axes]:
    """Draw a row for each recall and its interval, from one stage or from two."""
    size = len(stages[0][0])
    is_dense = size > _style.MOST_LARGE_LABELS
    figure = _style.figure(6.4, 1.3 + size * (0.125 if is_dense else 0.26))
    axes = figure.subplots()
    # Each stage has a label, a colour, and a shift from the middle of its row.
    looks = [("recall", _style.AFTER, 0.0)]
    if len(stages) == 2:
        looks = [("before", _style.BEFORE, -0.15), ("after", _style.AFTER, 0.15)]
    for (recalls, intervals), (label, color, shift) in zip(stages, looks, strict=True):
        rows = torch.arange(size) + shift
        axes.hlines(rows, *intervals.T, color=color, linewidth=1.2)
        axes.plot(recalls, rows, "o", color=color, markersize=3 if is_dense else 5, label=label)
    axes.set(xlim=(-0.02, 1.02), ylim=(size - 0.4, -0.6), xlabel="recall, with its 95% interval")
    axes.grid(axis="x", alpha=0.3)
    if len(stages) == 2:
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure, axes


def _matrix_side(num_classes: int) -> float:
    """Return the side of a matrix in inches, which leaves room for the classes' labels."""
    return 5.2 if num_classes <= 20 else 4 + 0.085 * min(num_classes, _style.MOST_LABELS)


def _draw_matrix(
    axes: Axes, values: Tensor, names: Sequence[str] | None, unit: str, **colors: Any
) -> None:
    image = axes.imshow(values.numpy(), **colors)
    axes.figure.colorbar(image, ax=axes, label=unit, shrink=0.7)
    _style.label_classes(axes.yaxis, range(len(values)), names)
    labels = _style.label_classes(axes.xaxis, range(len(values)), names)
    if len(labels) > 20 or max(map(len, labels)) > 3:  # side by side, they would overlap
        axes.tick_params("x", labelrotation=90)
