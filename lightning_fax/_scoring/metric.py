"""The objectives as a torchmetrics metric."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_fax._core.checks import count
from lightning_fax._reports import Scores, score
from lightning_fax._scoring import logits as _logits
from lightning_fax._scoring.counts import count_into
from lightning_fax.objectives import Objective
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
        options: Passed to ``torchmetrics.Metric``.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    confusion: Tensor
    _unsquashed: Tensor

    def __init__(
        self,
        objective: Objective | Callable[..., Any] | str,
        num_classes: int,
        *,
        class_names: Sequence[str] | None = None,
        train_counts: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        size = count("num_classes", num_classes, low=2)
        self._objective = as_objective(objective).bind(train_counts, class_names)
        self.add_state("confusion", torch.zeros(size, size, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("_unsquashed", torch.tensor(0), dist_reduce_fx="sum")  # batches that cannot be probabilities

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Count a batch. ``preds`` holds class indices or logits; a single logit says class 1 when above 0."""
        size, squashed = len(self.confusion), False
        if preds.is_floating_point():
            logits = _logits.by_class(preds, len(target), size)
            preds, squashed = _logits.predictions(logits), _logits.like_probabilities(logits)
        self._unsquashed = self._unsquashed + (not squashed)
        if self.confusion.is_inference():  # as a reset during `Trainer.validate` leaves it
            self.confusion = self.confusion.clone()
        labels = _logits.in_range(_logits.labels_of(target), size)
        count_into(self.confusion, labels, _logits.in_range(preds.long(), size, "predictions"))

    def compute(self) -> Tensor:
        """Return the objective's true value."""
        return torch.tensor(self._scores().value, device=self.device)

    def scores(self) -> Scores:
        """Return all that ``evaluate`` would. With several processes, call it on every rank."""
        with self.sync_context():
            return self._scores()

    def _scores(self) -> Scores:
        if not self._unsquashed and self.confusion.any():
            warnings.warn(_logits.PROBABILITIES, stacklevel=2)
        return score(self._objective, self.confusion.cpu().clone())
