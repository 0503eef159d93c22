"""What every remedy works on: the splits, an objective, the model's head, and folds of the validation rows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_fax._compare.offsets import useful_offsets
from lightning_fax._data.folds import FOLDS, dealing_order
from lightning_fax._data.splits import Split, Splits
from lightning_fax._model.head import HeadWeights, Shift
from lightning_fax._scoring.estimates import with_sample_size
from lightning_fax._scoring.ordering import WORST, rank_key
from lightning_fax._scoring.scores import Scores, score_rows
from lightning_fax._util.checks import UsageError
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import check_groups, with_group_names

_PUSHES = 8
Held = frozenset[int]  # the folds that a head must not use, for training or for any choice
NONE_HELD: Held = frozenset()


@dataclass(frozen=True)
class Problem:
    """The task of finding a better head.

    Attributes:
        objective: The objective, bound to the data.
        splits: The rows.
        start: The model's own head, or a ``Shift`` of its logits where the head is not known. Where there are no
            logits either, it is a head of zeros.
    """

    objective: Objective
    splits: Splits
    start: HeadWeights

    @classmethod
    def of(
        cls, objective: Objective, splits: Splits, head: HeadWeights | None = None
    ) -> "Problem":
        check_groups(objective, splits.group_names is not None)
        counts, logits = splits.train_counts, splits.validation.logits
        bound = objective.bind(None if counts is None else counts.tolist(), splits.class_names)
        rows = splits.validation
        start = head or (_head_of_zeros(splits) if logits is None else Shift.zero(logits))
        bound = with_sample_size(
            with_group_names(bound, splits.group_names),
            rows.labels,
            splits.num_classes,
            groups=rows.groups,
            num_groups=splits.num_groups,
            units=rows.units,
        )
        return cls(bound, splits, start)

    @cached_property
    def linear(self) -> HeadWeights:
        """A head with the shape, the type and the device that the fitted ones must have."""
        return _head_of_zeros(self.splits) if isinstance(self.start, Shift) else self.start

    @cached_property
    def folds(self) -> Tensor:
        return self._turns % FOLDS

    @property
    def independent_samples(self) -> int:
        return int(self._turns.max()) + 1

    @cached_property
    def _turns(self) -> Tensor:
        split = self.splits.validation
        strata = split.labels * self.splits.num_groups + (
            0 if split.groups is None else split.groups
        )
        return dealing_order(strata, split.units)

    @property
    def needs_fresh_head(self) -> bool:
        """Whether SelMix should start from a refitted head, as its own steps are too small to unlearn a shortcut."""
        return (
            self.splits.view is not None
            or self.splits.has_training_groups
            or not self.linear.weight.any()
        )

    def usable(self, held: Held) -> Tensor:
        """Which validation rows lie outside the held folds."""
        return ~torch.isin(self.folds, torch.tensor(list(held), dtype=torch.long))

    def cells(self, split: Split) -> Tensor:
        """Return each row's cell. The training groups that the validation data lacks count as one more group."""
        if split.groups is None:
            return split.labels
        return (
            split.groups.where(split.groups >= 0, self.splits.num_groups) * self.start.num_classes
            + split.labels
        )

    def scores(self, predicted: Tensor, held: Held = NONE_HELD) -> Scores:
        """Score the usable rows, given a class for every validation row."""
        split, rows = self.splits.validation, self.usable(held)
        groups, units = (
            None if part is None else part[rows] for part in (split.groups, split.units)
        )
        return score_rows(
            self.objective,
            split.labels[rows],
            predicted[rows],
            self.splits.num_classes,
            groups=groups,
            num_groups=self.splits.num_groups,
            units=units,
        )

    def scores_of(self, head: HeadWeights, held: Held = NONE_HELD) -> Scores:
        return self.scores(head.classes_of(self.splits.validation), held)

    def logits(self, head: HeadWeights) -> Tensor:
        return head.logits_of(self.splits.validation)

    def best(self, heads: Iterable[HeadWeights], held: Held) -> HeadWeights:
        """Return the best-scoring head. Ties go to the first."""
        return max(
            heads, key=lambda head: self.rank_key(head.classes_of(self.splits.validation), held)
        )

    def rank_key(self, predicted: Tensor, held: Held) -> tuple[float, float]:
        """Return the rank of these predictions. Those for which a user's function gives NaN rank last."""
        try:
            return rank_key(self.scores(predicted, held))
        except UsageError:
            return WORST

    def offsets(self, logits: Tensor, held: Held, only_floors: bool = False) -> Tensor:
        """Return ``useful_offsets`` for the usable rows, given logits for every validation row."""
        split, rows, size = self.splits.validation, self.usable(held), self.splits.num_classes
        labels, before = (
            split.labels[rows],
            (logits if split.logits is None else split.logits)[rows].argmax(1),
        )
        recall = labels[before == labels].bincount(minlength=size) / labels.bincount(
            minlength=size
        )
        usable = replace(split, features=split.features[:, :0], logits=logits)[rows]
        return useful_offsets(self.objective, usable, recall, only_floors=only_floors).offsets

    def with_offsets(
        self, head: HeadWeights, held: Held, only_floors: bool = False
    ) -> HeadWeights:
        """Return the head with useful offsets in its bias, or as it is if it has no bias."""
        if head.bias is None:
            return head
        return self.correct_rounding(
            head.shifted(self.offsets(self.logits(head), held, only_floors)), held
        )

    def correct_rounding(self, head: HeadWeights, held: Held) -> HeadWeights:
        """Half precision may round away offsets that just meet a constraint. Push further until it holds."""
        if (
            head.half is None
            or not (nudge := self.offsets(self.logits(head), held, only_floors=True)).any()
        ):
            return head
        return self.best(
            [head, *(head.shifted(2**power * nudge) for power in range(_PUSHES))], held
        )


def _head_of_zeros(splits: Splits) -> HeadWeights:
    features, size = splits.validation.features, splits.num_classes
    return HeadWeights(
        features.new_zeros(size, features.shape[1]), features.new_zeros(size), features.dtype
    )
