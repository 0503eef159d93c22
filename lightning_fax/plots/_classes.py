"""Figures with a row, or a row and a column, for each class."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lightning_fax._scoring.scores import Report, Scores
from lightning_fax._util.checks import UsageError
from lightning_fax.callbacks import SelMixFineTune
from lightning_fax.plots import _style

_MOST_NUMBERS = 12
_MOST_BY_CLASS = 40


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
    stages, where = _stages(before, after)
    size, last = len(stages[0].confusion), stages[-1]
    order = (
        list(range(size))
        if size <= 20
        else last.recall.argsort(stable=True)[: _style.MOST_LABELS].tolist()
    )
    shown = f": the lowest {len(order)} of {size} classes" if len(order) < size else ""
    rows = [(scores.recall[order], scores.interval[order]) for scores in stages]
    figure, axes = _intervals(rows, f"Recall{where}{shown}")
    _style.label_classes(axes.yaxis, order, last.class_names)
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
    stages, where = _stages(before, after)
    found = [sorted(scores._cell_recalls(), key=lambda cell: cell.label) for scores in stages]
    if not all(found):
        raise UsageError(
            "These scores have no groups. Pass `group_key=` or `groups=` where they are computed."
        )
    if len({tuple((cell.group, cell.label) for cell in stage) for stage in found}) > 1:
        raise UsageError(
            "The two scores have different cells. Compute both with the same classes and groups."
        )
    last, by_class = found[-1], len(found[-1]) <= _MOST_BY_CLASS
    order = sorted(range(len(last)), key=lambda i: 0 if by_class else last[i].recall)[
        : _style.MOST_LABELS
    ]
    shown = f": the lowest {len(order)} of {len(last)} cells" if len(order) < len(last) else ""
    rows = [
        (
            torch.tensor([stage[i].recall for i in order]),
            torch.tensor([stage[i].interval for i in order]),
        )
        for stage in found
    ]
    figure, axes = _intervals(rows, f"Recall by group{where}{shown}")
    kept, size = [last[i] for i in order], 9 if len(order) <= 30 else 6.5
    axes.set_yticks(
        range(len(kept)),
        [f"{_style.text(c.name)} in {_style.text(c.group)}" for c in kept],
        fontsize=size,
    )
    counts = axes.secondary_yaxis("right")
    counts.set_ticks(
        range(len(kept)), [f"{c.support:,}{' (thin)' * c.thin}" for c in kept], fontsize=size
    )
    counts.tick_params(length=0)
    counts.set_ylabel("samples")
    for row in range(1, len(kept) * by_class):
        if kept[row].label != kept[row - 1].label:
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
    if isinstance(scores, Scores) and scores.multilabel:
        raise UsageError(
            "With several labels a sample there is no confusion matrix. Use `plots.recall`."
        )
    scores = scores.best if isinstance(scores, Report) else scores
    counts = scores.confusion
    figure = _style.figure(_side(len(counts)) + 1, _side(len(counts)))
    axes, shares = figure.subplots(), counts / scores.support[:, None]
    _matrix(
        axes, shares, scores.class_names, "share of the true class", cmap="Blues", vmin=0, vmax=1
    )
    axes.set(xlabel="predicted class", ylabel="true class", title="Confusion matrix")
    for row, column in counts.nonzero().tolist() if len(counts) <= _MOST_NUMBERS else ():
        color = "white" if shares[row, column] > 0.5 else "black"
        axes.text(
            column,
            row,
            str(int(counts[row, column])),
            ha="center",
            va="center",
            fontsize=8,
            color=color,
        )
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
    gain, distribution, report = selmix.gain, selmix.pair_distribution, selmix.report
    if gain is None or distribution is None or report is None:
        raise UsageError("This SelMixFineTune has not measured a round yet. Run `fit` first.")
    figure = _style.figure(2 * _side(len(gain)) + 1, _side(len(gain)))
    (left, right), names, reach = (
        figure.subplots(1, 2),
        report.best.class_names,
        float(gain.abs().max()) or 1.0,
    )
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
            f"The two scores have {len(before.confusion)} and {len(after.confusion)} classes. Compute both with the "
            "same classes."
        )
    return [before] if after is None else [before, after], ""


def _intervals(stages: Sequence[tuple[Tensor, Tensor]], title: str) -> tuple[Figure, Axes]:
    """Draw a row for each recall and its interval, from one stage or from two."""
    size, both = (
        len(stages[0][0]),
        [("before", _style.BEFORE, -0.15), ("after", _style.AFTER, 0.15)],
    )
    figure = _style.figure(6.4, 1.3 + size * (0.26 if size <= 30 else 0.125))
    axes, looks = figure.subplots(), both if len(stages) == 2 else [("recall", _style.AFTER, 0.0)]
    for (values, bounds), (label, color, shift) in zip(stages, looks, strict=True):
        rows = torch.arange(size) + shift
        axes.hlines(rows, *bounds.T, color=color, linewidth=1.2)
        axes.plot(values, rows, "o", color=color, markersize=5 if size <= 30 else 3, label=label)
    axes.set(
        xlim=(-0.02, 1.02),
        ylim=(size - 0.4, -0.6),
        xlabel="recall, with its 95% interval",
        title=title,
    )
    axes.grid(axis="x", alpha=0.3)
    if len(stages) == 2:
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure, axes


def _side(num_classes: int) -> float:
    return 5.2 if num_classes <= 20 else 4 + 0.085 * min(num_classes, _style.MOST_LABELS)


def _matrix(
    axes: Axes, values: Tensor, names: Sequence[str] | None, unit: str, **colors: Any
) -> None:
    axes.figure.colorbar(axes.imshow(values.numpy(), **colors), ax=axes, label=unit, shrink=0.7)
    for axis in (axes.xaxis, axes.yaxis):
        _style.label_classes(axis, range(len(values)), names)
