"""The objectives as a torchmetrics metric."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_fax._data import flags
from lightning_fax._data.groups import Groups
from lightning_fax._data.output_kind import OutputKind
from lightning_fax._data.outputs import by_class
from lightning_fax._data.task import OneClass, Tags, refuse_class_minus_one
from lightning_fax._scoring.score import score_table
from lightning_fax._scoring.scores import Scores
from lightning_fax._util.checks import UsageError, count
from lightning_fax._util.text import join_truncated
from lightning_fax.objectives._base import BoundObjective, Objective, ObjectiveLike
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.objectives._multilabel import check_task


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

    # One-hot targets fit both tasks, and outputs in [0, 1] may be logits or probabilities. Only
    # all batches of all ranks settle that, so such a batch is counted in each way.
    confusion: Tensor
    _cut_at_half: Tensor  # with two classes, the counts with a single output read as a probability
    _unsquashed: Tensor  # the number of batches whose outputs cannot be that
    _label_counts: Tensor  # with the outputs read as logits, and then as probabilities
    _label_batches: Tensor  # the number that were not one-hot, and that had outputs outside [0, 1]
    _labels_seen: frozenset[int] = frozenset()

    def __init__(
        self,
        objective: ObjectiveLike,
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
        names = None if group_names is None else _listed(group_names)
        self._multilabel = multilabel
        self._groups = None if names is None else _group_indices(names)
        # A user's own `bind` is called when the counts are scored.
        self._objective = Objective.bind(
            as_objective(objective), train_counts, class_names, group_names=names
        )
        bound = BoundObjective(self._objective)
        bound.check_groups(names is not None)
        if multilabel:
            check_task(bound, Tags())

        groups = () if names is None else (len(names),)
        shapes = {"confusion": (*groups, size, size)}
        if size == 2:
            shapes |= {"_cut_at_half": shapes["confusion"], "_unsquashed": ()}
        if multilabel is not False:
            shapes |= {"_label_counts": (2, *groups, size, 2, 2), "_label_batches": (2,)}
        for name, shape in shapes.items():
            self.add_state(name, torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")

    def update(
        self, preds: Tensor, target: Tensor, groups: Tensor | Sequence[str | int] | None = None
    ) -> None:
        """Count a batch.

        Args:
            preds: Class indices, logits or probabilities. A single output says class 1 when above 0, or when above
                0.5 if all of them until ``compute`` lie in [0, 1]. With several labels a sample, that holds for
                each label, and decisions as 0 and 1 work too.
            target: The labels. Rows with a negative index are left out. With several labels a sample, NaN or -1 marks
                one that is unknown.
            groups: Each sample's entry of ``group_names``. Where those are strings, an index into them works too.
        """
        parsed = self._parse_groups(groups, len(target))
        is_table = target.shape == preds.shape == (len(target), self._size)
        may_be_labels = self._multilabel is None and is_table
        if self._multilabel or (may_be_labels and flags.as_flags(target) is not None):
            preds = preds.float()
            if self._count_labels(preds, target, parsed):
                return
        self._count_classes(preds, target, parsed)

    def compute(self) -> Tensor:
        """Return the objective's true value."""
        return torch.tensor(self._scores().value, device=self.device)

    def scores(self) -> Scores:
        """Return all that ``evaluate`` would. With several processes, call it on every rank."""
        with self.sync_context():
            return self._scores()

    @property
    def _size(self) -> int:
        return self.confusion.shape[-1]

    def _count_classes(self, preds: Tensor, target: Tensor, groups: Groups | None) -> None:
        task = OneClass(self._size)
        labels = task.parse(target)
        at_half = preds
        if preds.is_floating_point():
            outputs = by_class(preds, len(labels), self._size)
            preds = at_half = task.predict(outputs)
            if self._size == 2 and len(labels):
                kind = OutputKind.of(task, outputs)
                if kind.probabilities:
                    at_half = task.predict(kind.logits(task, outputs))
                else:
                    self._unsquashed = self._unsquashed + 1
        if self._labels_seen <= {-1, 1}:  # any other label shows that -1 is no class
            self._labels_seen |= task.distinct_classes(labels)
        labelled = task.is_labelled(labels)
        if not labelled.all():
            labels = labels[labelled]
            preds = preds[labelled]
            at_half = at_half[labelled]
            groups = groups and groups[labelled.cpu()]
        task.check(labels)
        task.check(preds, "predictions")
        if self.confusion.is_inference():  # as a reset during `Trainer.validate` leaves it
            self.confusion = self.confusion.clone()
        task.add_counts(self.confusion, labels, preds.long(), groups)
        if self._size == 2:
            self._cut_at_half = self._cut_at_half + task.count(labels, at_half.long(), groups)

    def _count_labels(self, preds: Tensor, target: Tensor, groups: Groups | None) -> bool:
        """Count each label, and return whether the batch shows that a sample can have several."""
        task = Tags(self._size)
        labels = task.parse(target)
        task.check(labels)
        outputs = by_class(preds, len(labels), self._size)
        counts = [task.count(labels, task.predict(outputs - cut), groups) for cut in (0, 0.5)]
        several = self._multilabel or not flags.is_one_hot(labels)
        are_logits = len(labels) > 0 and not task.are_probabilities(outputs)
        self._label_counts = self._label_counts + torch.stack(counts)
        self._label_batches = self._label_batches + counts[0].new_tensor([several, are_logits])
        return several

    def _parse_groups(self, groups: Any, rows: int) -> Groups | None:
        if (groups is None) != (self._groups is None):
            raise UsageError(
                "Groups need both `group_names=` for the metric, and `groups` in each `update`."
            )
        known = self._objective.given_facts.groups
        if self._groups is None or known is None:
            return None
        values = _listed(groups)
        if len(values) != rows:
            raise UsageError(
                f"There are {len(values)} groups for {rows} samples. Give one for each sample."
            )
        unknown = [repr(value) for value in dict.fromkeys(values) if value not in self._groups]
        if unknown:
            raise UsageError(
                f"Unknown groups: {join_truncated(unknown)}. `group_names` has: "
                f"{join_truncated(known.names)}."
            )
        codes = [self._groups[value] for value in values]
        return replace(known, codes=torch.tensor(codes, dtype=torch.long))

    def _scores(self) -> Scores:
        bound = BoundObjective(self._objective)
        if self._multilabel is not False and self._label_batches[0]:
            counts = self._label_counts[0 if self._label_batches[1] else 1]
            return score_table(bound, Tags(self._size), counts.cpu().clone())
        refuse_class_minus_one(set(self._labels_seen))
        are_probabilities = self._size == 2 and not self._unsquashed
        counts = self._cut_at_half if are_probabilities else self.confusion
        return score_table(bound, OneClass(self._size), counts.cpu().clone())


def _group_indices(names: list[Any]) -> dict[Any, int]:
    """Return the index of each value that a sample's group may have."""
    indices = {name: index for index, name in enumerate(names)}
    if all(isinstance(name, str) for name in names):
        indices |= {index: index for index in range(len(names))}
    return indices


def _listed(values: Any) -> list[Any]:
    if isinstance(values, Tensor):
        return values.reshape(-1).tolist()
    return [value.item() if hasattr(value, "item") else value for value in values]
