"""What every remedy works on: cached features, an objective, the model's head, and folds of the validation rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_fax._analysis.counts import count_into
from lightning_fax._analysis.head_weights import HeadWeights
from lightning_fax._analysis.offsets import search_offsets
from lightning_fax._analysis.reports import Scores, score
from lightning_fax._analysis.splits import Split, Splits
from lightning_fax._core import draws
from lightning_fax._core.checks import UsageError
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import TOLERANCE, check_groups, with_group_names

FOLDS = 4
_PUSHES = 8
Held = frozenset[int]  # the folds that a head must not use, for training or for any choice
NONE_HELD: Held = frozenset()


@dataclass(frozen=True)
class Problem:
    """``objective`` is bound, and ``start`` is the model's own head."""

    objective: Objective
    splits: Splits
    start: HeadWeights

    @classmethod
    def of(cls, objective: Objective, cache: Splits, start: HeadWeights) -> "Problem":
        check_groups(objective, cache.group_names is not None)
        bound = objective.bind(cache.train_counts.tolist(), cache.class_names)
        return cls(with_group_names(bound, cache.group_names), cache, start)

    @cached_property
    def folds(self) -> Tensor:
        return self._places % FOLDS

    @cached_property
    def _places(self) -> Tensor:
        """Rows are dealt out by class and then by group, in an order that is otherwise random but always the same."""
        split = self.splits.validation
        keys = split.labels * self.splits.num_groups + (0 if split.groups is None else split.groups)
        shuffled = torch.randperm(len(keys), generator=draws.generator("folds"))
        return shuffled[keys[shuffled].argsort(stable=True)].argsort()

    @property
    def needs_fresh_head(self) -> bool:
        """SelMix's steps are too small to unlearn a shortcut, and soon memorise the few samples that go against it."""
        return self.splits.view is not None or self.splits.has_training_groups

    def usable(self, held: Held) -> Tensor:
        """Which validation rows lie outside the held folds."""
        return ~torch.isin(self.folds, torch.tensor(list(held), dtype=torch.long))

    def cells(self, split: Split) -> Tensor:
        """The training groups that the validation data lacks count as one more."""
        if split.groups is None:
            return split.labels
        return split.groups.where(split.groups >= 0, self.splits.num_groups) * self.start.num_classes + split.labels

    def scores(self, predicted: Tensor, held: Held = NONE_HELD) -> Scores:
        """Score the usable rows, given a class for every validation row."""
        rows = self.usable(held)
        return self._scores(self.cells(self.splits.validation)[rows], predicted[rows], self.splits.group_names)

    def test_scores(self, head: HeadWeights) -> Scores | None:
        test, names = self.splits.test, self.splits.test_group_names
        if test is None or (self.objective.needs_groups and names is None):
            return None
        return self._scores(self.cells(test), head.predict(test.features), names)

    def _scores(self, cells: Tensor, predicted: Tensor, group_names: tuple[str, ...] | None) -> Scores:
        size = self.start.num_classes
        counts = torch.zeros((len(group_names), size, size) if group_names else (size, size), dtype=torch.long)
        count_into(counts.view(-1, size), cells, predicted)
        return score(with_group_names(self.objective, group_names), counts)

    def scores_of(self, head: HeadWeights, held: Held = NONE_HELD) -> Scores:
        return self.scores(head.predict(self.splits.validation.features), held)

    def logits(self, head: HeadWeights) -> Tensor:
        return head.logits(self.splits.validation.features)

    def best(self, heads: Iterable[HeadWeights], held: Held) -> HeadWeights:
        """Of equals, the first."""
        return max(heads, key=lambda head: self.rank_key(head.predict(self.splits.validation.features), held))

    def rank_key(self, predicted: Tensor, held: Held) -> tuple[float, float]:
        """Higher is better: the least violation, then the highest value. Last is a user's function that gives NaN."""
        try:
            scores = self.scores(predicted, held)
        except UsageError:
            return -math.inf, -math.inf
        return -round(scores.violation / TOLERANCE), scores.value

    def correct_rounding(self, head: HeadWeights, held: Held) -> HeadWeights:
        """Half precision may round away offsets that just meet a floor. Push on until they hold."""
        if head.half is None or head.bias is None or self.rank_key(self.logits(head).argmax(1), held)[0] == 0:
            return head
        nudge = self.offsets(self.logits(head), held)
        return self.best([head, *(head.shifted(2**power * nudge) for power in range(_PUSHES))], held)

    def offsets(self, logits: Tensor, held: Held) -> Tensor:
        return self._search(logits, self.usable(held))

    def offsets_pay(self, logits: Tensor, held: Held) -> bool:
        """Whether offsets from each half of the usable rows gain on the other half.

        ``useful_offsets`` takes five searches, which is too many inside every fold of every remedy.
        """
        usable, plain = self.usable(held), logits.argmax(1)
        first, predicted = self._places // FOLDS % 2 == 0, plain.clone()
        for half in (first, ~first):
            if (usable & ~half).any():
                predicted[half] = (logits[half] + self._search(logits, usable & ~half)).argmax(1)
        return self.rank_key(predicted, held)[1] > self.rank_key(plain, held)[1] + TOLERANCE

    def _search(self, logits: Tensor, rows: Tensor) -> Tensor:
        split = self.splits.validation
        groups = None if split.groups is None else split.groups[rows]
        return search_offsets(self.objective, logits[rows], split.labels[rows], groups)
