"""Scoring with no model: the objectives as a torchmetrics metric, and the scores of saved logits."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_fax._data import groups as _groups
from lightning_fax._data import logits as _logits
from lightning_fax._data import multilabel as _multilabel
from lightning_fax._data.counts import count_into
from lightning_fax._data.fields import Layout
from lightning_fax._data.label_counts import count_labels
from lightning_fax._data.outputs import label_names, unit_numbers, unit_values
from lightning_fax._scoring.scores import Scores, score, score_rows
from lightning_fax._util.checks import UsageError, count
from lightning_fax._util.text import join_truncated
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import check_groups, with_group_names
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.objectives._multilabel import check_multilabel


class ObjectiveMetric(Metric):
    """An objective's value, for ``self.log`` in any module.

    It keeps only counts, so it takes the samples to be independent. For ``keep_together``, use ``evaluate``.

    Args:
        objective: An ``Objective``, its name or a function.
        num_classes: The number of classes, which is 2 for a single logit, or the number of labels.
        class_names: The classes' names, for the table and for constraints that name a class.
        train_counts: Each class's number of training samples, for objectives on head and tail classes.
        group_names: All the groups, as names or as the numbers that the data has. ``update`` then takes ``groups``.
        multilabel: Whether a sample has several labels. By default, it has if the targets are rows of 0 and 1 that do
            not each sum to 1. A label counts as given where its logit is above 0.
        options: Passed to ``torchmetrics.Metric``.

    Raises:
        ValueError: If the objective is about groups and ``group_names`` is not given.

    Examples:
        >>> metric = ObjectiveMetric("min_recall", num_classes=2)
        >>> metric(torch.tensor([0, 1, 0]), torch.tensor([0, 1, 1]))
        tensor(0.5000)
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    confusion: Tensor
    _unsquashed: Tensor
    _groups: Mapping[Any, int] | None = None
    _multilabel: bool | None = False
    _label_counts: Tensor  # first with the outputs read as logits, and then as probabilities
    _label_batches: (
        Tensor  # how many batches were not one-hot, and how many had outputs outside [0, 1]
    )

    def __init__(
        self,
        objective: Objective | Callable[..., Any] | str,
        num_classes: int,
        *,
        class_names: Sequence[str] | None = None,
        train_counts: Sequence[int] | None = None,
        group_names: Sequence[str | int] | None = None,
        multilabel: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        size = count("num_classes", num_classes, low=2)
        self._objective = as_objective(objective).bind(train_counts, class_names)
        check_groups(self._objective, group_names is not None)
        shape: tuple[int, ...] = (size, size)
        if group_names is not None:
            names = _listed(group_names)
            self._objective, shape = self._objective.bind(group_names=names), (len(names), *shape)
            by_index = (
                {g: g for g in range(len(names))}
                if all(isinstance(name, str) for name in names)
                else {}
            )
            self._groups = by_index | {name: g for g, name in enumerate(names)}
        self.add_state("confusion", torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state(
            "_unsquashed", torch.tensor(0), dist_reduce_fx="sum"
        )  # batches that cannot be probabilities
        self._multilabel = multilabel
        if multilabel:
            check_multilabel(self._objective)
        if multilabel is not False:
            self.add_state(
                "_label_counts",
                torch.zeros(2, *shape[:-1], 2, 2, dtype=torch.long),
                dist_reduce_fx="sum",
            )
            self.add_state(
                "_label_batches", torch.zeros(2, dtype=torch.long), dist_reduce_fx="sum"
            )

    def update(
        self, preds: Tensor, target: Tensor, groups: Tensor | Sequence[str | int] | None = None
    ) -> None:
        """Count a batch.

        Args:
            preds: Class indices or logits. A single logit says class 1 when above 0. With several labels a sample,
                logits, probabilities, or decisions as 0 and 1.
            target: The labels. With several a sample, NaN or -1 marks one that is unknown.
            groups: Each sample's entry of ``group_names``. Where those are strings, an index into them works too.
        """
        size, squashed = self.confusion.shape[-1], False
        may_be_flags = self._multilabel is None and target.shape == preds.shape == (
            len(target),
            size,
        )
        if self._multilabel or (may_be_flags and _multilabel.as_flags(target) is not None):
            flags = _logits.in_range(_logits.labels_of(target, True), size)
            if self._update_labels(
                _logits.by_class(preds, len(flags), size).float(), flags, groups
            ):
                return
            preds = preds.float()
        if preds.is_floating_point():
            logits = _logits.by_class(preds, len(target), size)
            preds, squashed = _logits.predictions(logits), _logits.like_probabilities(logits)
        self._unsquashed = self._unsquashed + (not squashed)
        if self.confusion.is_inference():  # as a reset during `Trainer.validate` leaves it
            self.confusion = self.confusion.clone()
        labels = _logits.in_range(_logits.labels_of(target), size)
        cells = labels + size * self._group_indices(groups, len(labels)).to(labels.device)
        count_into(
            self.confusion.view(-1, size),
            cells,
            _logits.in_range(preds.long(), size, "predictions"),
        )

    def compute(self) -> Tensor:
        """Return the objective's true value."""
        return torch.tensor(self._scores().value, device=self.device)

    def scores(self) -> Scores:
        """Return all that ``evaluate`` would. With several processes, call it on every rank."""
        with self.sync_context():
            return self._scores()

    def _update_labels(self, outputs: Tensor, flags: Tensor, groups: Any) -> bool:
        """Count each label, and return whether the batch shows several a sample. Only all batches settle that."""
        indices = self._group_indices(groups, len(flags)).to(flags.device)
        grouping = (None, 1) if self._groups is None else (indices, len(self.confusion))
        counts = [
            count_labels(flags, _logits.predictions(outputs - cut, True), *grouping)
            for cut in (0, 0.5)
        ]
        several = self._multilabel or not _multilabel.is_one_hot(flags)
        are_logits = len(flags) > 0 and not _multilabel.are_probabilities(outputs)
        self._label_counts = self._label_counts + torch.stack(counts)
        self._label_batches = self._label_batches + self._label_batches.new_tensor(
            [several, are_logits]
        )
        return several

    def _group_indices(self, groups: Any, rows: int) -> Tensor:
        if (groups is None) != (self._groups is None):
            raise UsageError(
                "Groups need both `group_names=` for the metric, and `groups` in each `update`."
            )
        if self._groups is None:
            return torch.tensor(0)
        values, known = _listed(groups), self._objective._classes.group_names or ()
        if len(values) != rows:
            raise UsageError(
                f"There are {len(values)} groups for {rows} samples. Give one for each sample."
            )
        if unknown := [
            repr(value) for value in dict.fromkeys(values) if value not in self._groups
        ]:
            raise UsageError(
                f"Unknown groups: {join_truncated(unknown)}. `group_names` has: {join_truncated(known)}."
            )
        return torch.tensor([self._groups[value] for value in values], dtype=torch.long)

    def _scores(self) -> Scores:
        if self._multilabel is not False and self._label_batches[0]:
            counts = self._label_counts[0 if self._label_batches[1] else 1]
            return score(self._objective, counts.cpu().clone(), multilabel=True)
        if not self._unsquashed and self.confusion.any():
            warnings.warn(_logits.PROBABILITIES, stacklevel=2)
        return score(self._objective, self.confusion.cpu().clone())


def evaluate_logits(
    logits: Any,
    labels: Any,
    objective: Objective | Callable[..., Any] | str = "mean_recall",
    *,
    groups: Any = None,
    class_names: Sequence[str] | None = None,
    group_names: Sequence[str] | None = None,
    train_counts: Sequence[int] | None = None,
    keep_together: Any = None,
    overlapping_groups: bool = False,
    multilabel: bool | None = None,
) -> Scores:
    """Return the scores of saved logits. Tensors, arrays, lists and pandas columns all work.

    Args:
        logits: N by K logits or probabilities, or one logit a sample for two classes.
        labels: Each sample's class index, or its entry of ``class_names``. With several labels a sample, an N by K
            table of 0 and 1, with NaN or -1 where a label is unknown.
        objective: An ``Objective``, its name or a function.
        groups: Each sample's group, as an integer or a string. The columns of a table are crossed.
        class_names: The classes' names, for the table and for constraints that name a class.
        group_names: The names of the groups 0, 1 and so on. By default, a group's value is its name.
        train_counts: Each class's number of training samples, for objectives on head and tail classes.
        keep_together: Each sample's patient, user or day. Intervals and ``confidence`` then allow for samples with
            the same value being alike.
        overlapping_groups: Whether a sample may be in several groups, or in none. ``groups`` is then a table with a
            column of flags for each group, or a list of group names for each sample.
        multilabel: Whether a sample has several labels. By default, it has if the labels are rows of 0 and 1 that do
            not each sum to 1. A label counts as given where its logit is above 0, or its probability above 0.5.

    Returns:
        The objective's value, each class's recall and precision with intervals, and a verdict on each constraint.

    Raises:
        ValueError: If the arguments differ in length, or a label is not one of the classes.

    Examples:
        >>> evaluate_logits([-2.0, 1.0, -1.0, 3.0], [0, 1, 1, 1], "worst_group", groups=["a", "a", "b", "b"]).value
        0.5
    """
    for name, column in {"groups": groups, "keep_together": keep_together}.items():
        if column is not None and len(column) != len(labels):
            raise UsageError(
                f"`{name}` has {len(column)} entries, but there are {len(labels)} labels."
            )
    values = logits.detach().cpu() if isinstance(logits, Tensor) else np.array(logits)
    if (
        values.ndim not in (1, 2)
        or len(values) != len(labels)
        or getattr(values.dtype, "kind", "f") != "f"
    ):
        raise UsageError(
            f"`logits` must hold a row of floats for each of the {len(labels)} labels, but has the shape "
            f"{tuple(values.shape)} and the type {values.dtype}."
        )
    if multilabel or np.ndim(labels) == 2:
        columns, labels = label_names(labels, logits), _logits.labels_of(labels, multilabel)
        class_names = columns if class_names is None and labels.ndim == 2 else class_names
    if not isinstance(labels, Tensor):
        labels = np.array(labels)
        if labels.dtype.kind in "OU":
            indices = {
                name: k for k, name in enumerate(() if class_names is None else class_names)
            }
            if unknown := [
                repr(label) for label in dict.fromkeys(labels.tolist()) if label not in indices
            ]:
                raise UsageError(
                    f"Labels are indices or entries of `class_names`, and these are not: {join_truncated(unknown)}."
                )
            labels = np.array([indices[label] for label in labels])
    size = max(values.shape[1], 2) if values.ndim == 2 else 2
    bound, numbers = as_objective(objective).bind(train_counts, class_names), None
    known: tuple[str, ...] = ()
    if groups is not None:
        layout = Layout(
            **_groups.grouping(None, None, group_names), overlapping_groups=overlapping_groups
        )
        names = _groups.named([groups], layout)
        known = _groups.in_order(names, layout)
        _groups.check_number(len(known), len(names))
        numbers = _groups.numbered(names, known)
    by_class = _logits.by_class(torch.as_tensor(values), len(labels), size)
    labels = torch.as_tensor(labels).cpu()
    if several := labels.ndim == 2:
        by_class = by_class - 0.5 if _multilabel.are_probabilities(by_class) else by_class
    elif _logits.like_probabilities(by_class):
        warnings.warn(_logits.PROBABILITIES, stacklevel=2)
    return score_rows(
        with_group_names(bound, known),
        _logits.in_range(labels if several else _logits.labels_of(labels), size),
        _logits.predictions(by_class, several),
        size,
        groups=numbers,
        num_groups=len(known) or 1,
        units=None if keep_together is None else unit_numbers(unit_values(keep_together)),
    )


def _listed(values: Any) -> list[Any]:
    return (
        values.reshape(-1).tolist()
        if isinstance(values, Tensor)
        else [v.item() if hasattr(v, "item") else v for v in values]
    )
