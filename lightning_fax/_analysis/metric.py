"""Scoring with no model: the objectives as a torchmetrics metric, and the scores of saved logits."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_fax._analysis.counts import count_into
from lightning_fax._analysis.reports import Scores, score
from lightning_fax._core import groups as _groups
from lightning_fax._core import logits as _logits
from lightning_fax._core.checks import UsageError, count
from lightning_fax._core.fields import Layout
from lightning_fax._core.tables import join_truncated
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import check_groups
from lightning_fax.objectives._constrained import as_objective


class ObjectiveMetric(Metric):
    """An objective's value, for ``self.log`` in any module.

    >>> metric = ObjectiveMetric("min_recall", num_classes=2)
    >>> metric(torch.tensor([0, 1, 0]), torch.tensor([0, 1, 1]))
    tensor(0.5000)

    Args:
        objective: An ``Objective``, its name or a function.
        num_classes: K, which is 2 for a single logit.
        class_names: For floors by name, and for the table.
        train_counts: For objectives on head and tail classes.
        group_names: All the groups, as names or as the numbers that the data has. ``update`` then takes ``groups``.
        options: Passed to ``torchmetrics.Metric``.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    confusion: Tensor
    _unsquashed: Tensor
    _groups: Mapping[Any, int] | None = None

    def __init__(
        self,
        objective: Objective | Callable[..., Any] | str,
        num_classes: int,
        *,
        class_names: Sequence[str] | None = None,
        train_counts: Sequence[int] | None = None,
        group_names: Sequence[str | int] | None = None,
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
            by_index = {g: g for g in range(len(names))} if all(isinstance(name, str) for name in names) else {}
            self._groups = by_index | {name: g for g, name in enumerate(names)}
        self.add_state("confusion", torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("_unsquashed", torch.tensor(0), dist_reduce_fx="sum")  # batches that cannot be probabilities

    def update(self, preds: Tensor, target: Tensor, groups: Tensor | Sequence[str | int] | None = None) -> None:
        """Count a batch.

        Args:
            preds: Class indices or logits. A single logit says class 1 when above 0.
            target: The labels.
            groups: Each sample's entry of ``group_names``. Where those are strings, an index into them works too.
        """
        size, squashed = self.confusion.shape[-1], False
        if preds.is_floating_point():
            logits = _logits.by_class(preds, len(target), size)
            preds, squashed = _logits.predictions(logits), _logits.like_probabilities(logits)
        self._unsquashed = self._unsquashed + (not squashed)
        if self.confusion.is_inference():  # as a reset during `Trainer.validate` leaves it
            self.confusion = self.confusion.clone()
        labels = _logits.in_range(_logits.labels_of(target), size)
        cells = labels + size * self._group_indices(groups, len(labels)).to(labels.device)
        count_into(self.confusion.view(-1, size), cells, _logits.in_range(preds.long(), size, "predictions"))

    def compute(self) -> Tensor:
        """Return the objective's true value."""
        return torch.tensor(self._scores().value, device=self.device)

    def scores(self) -> Scores:
        """Return all that ``evaluate`` would. With several processes, call it on every rank."""
        with self.sync_context():
            return self._scores()

    def _group_indices(self, groups: Any, rows: int) -> Tensor:
        if (groups is None) != (self._groups is None):
            raise UsageError("Groups need both `group_names=` for the metric, and `groups` in each `update`.")
        if self._groups is None:
            return torch.tensor(0)
        values, known = _listed(groups), self._objective._classes.group_names or ()
        if len(values) != rows:
            raise UsageError(f"There are {len(values)} groups for {rows} samples. Give one for each sample.")
        if unknown := [repr(value) for value in dict.fromkeys(values) if value not in self._groups]:
            raise UsageError(f"Unknown groups: {join_truncated(unknown)}. `group_names` has: {join_truncated(known)}.")
        return torch.tensor([self._groups[value] for value in values], dtype=torch.long)

    def _scores(self) -> Scores:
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
) -> Scores:
    """Return the scores of saved logits. Tensors, arrays, lists and pandas columns all work.

    >>> evaluate_logits([-2.0, 1.0, -1.0, 3.0], [0, 1, 1, 1], "worst_group", groups=["a", "a", "b", "b"]).value
    0.5

    Args:
        logits: N by K logits or probabilities, or one logit a sample for two classes.
        labels: Each sample's class index, or its entry of ``class_names``.
        objective: An ``Objective``, its name or a function.
        groups: Each sample's group, as an integer or a string. The columns of a table are crossed.
        class_names: For floors by name, and for the table.
        group_names: The names of the groups 0, 1, ... By default, a group's value is its name.
        train_counts: For objectives on head and tail classes.
    """
    values = logits.detach().cpu() if isinstance(logits, Tensor) else np.array(logits)
    if values.ndim not in (1, 2) or len(values) != len(labels) or getattr(values.dtype, "kind", "f") != "f":
        raise UsageError(
            f"`logits` must hold a row of floats for each of the {len(labels)} labels, but has the shape "
            f"{tuple(values.shape)} and the type {values.dtype}."
        )
    if not isinstance(labels, Tensor):
        labels = np.array(labels)
        if labels.dtype.kind in "OU":
            indices = {name: k for k, name in enumerate(() if class_names is None else class_names)}
            if unknown := [repr(label) for label in dict.fromkeys(labels.tolist()) if label not in indices]:
                raise UsageError(
                    f"Labels are indices or entries of `class_names`, and these are not: {join_truncated(unknown)}."
                )
            labels = np.array([indices[label] for label in labels])
    size = max(values.shape[1], 2) if values.ndim == 2 else 2
    known = None
    if groups is not None:
        layout = Layout(**_groups.grouping("groups", None, group_names))
        groups = _groups.in_batch(layout, {"groups": groups})
        known = _groups.in_order(groups, layout)
        _groups.check_number(len(known), len(groups))
    metric = ObjectiveMetric(
        objective, size, class_names=class_names, train_counts=train_counts, group_names=known, sync_on_compute=False
    )
    metric.update(torch.as_tensor(values), torch.as_tensor(labels).cpu(), groups)
    return metric._scores()


def _listed(values: Any) -> list[Any]:
    return (
        values.reshape(-1).tolist()
        if isinstance(values, Tensor)
        else [v.item() if hasattr(v, "item") else v for v in values]
    )
