"""Heads that are fitted afresh, with every class, or every cell, weighing the same."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._compare.logistic import Rows, Solver
from lightning_fax._compare.problem import Held, Problem
from lightning_fax._data.folds import FOLDS
from lightning_fax._data.splits import Split
from lightning_fax._model.head import CHUNK, HeadWeights

_STEP, _LEVELS = 10**0.5, 13  # the penalty is _STEP ** level, and starts near the number of rows
_TRAINING_WEIGHTS = (
    1,
    1 / 4,
    1 / 16,
    1 / 64,
    1 / 256,
)  # of a training row, against a validation row
_FAR, _NEAR, _NEAREST = 25, 10, 5  # iterations of the solver, by how good its start is
_ROUNDS, _PUSH = 8, 2.0  # of reweighting
_SMALL_CELL = 20  # rows
_SHIFT = 2.5  # the ratio of variances that is a sign of a shift

Fit = Callable[[Held], HeadWeights]
Option = TypeVar("Option")


class Retraining:
    """Fits heads for one problem, and keeps each, since the folds share many.

    A fit starts only from heads that have seen none of its held folds.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._validation = problem, problem.splits.validation
        self._solver = cache(
            lambda: Solver(problem.linear, (problem.splits.training or self._validation).features)
        )
        self._on_training, self._on_both = cache(self._fit_training), cache(self._fit_both)
        self._on_validation = cache(self._fit_validation)
        self._training_level, self._is_shifted = (
            cache(self._find_training_level),
            cache(self._find_shift),
        )
        self._training_logits = cache(lambda level: problem.logits(self._on_training(level)))
        self._training_moments = cache(
            lambda: _moments(self._training, problem.splits.num_classes)
        )

    @property
    def _training(self) -> Split:
        assert self._problem.splits.training is not None, "the caller asks for training features"
        return self._problem.splits.training

    def balanced(self, held: Held) -> HeadWeights:
        """Return the head for the training rows, with the penalty that has the least loss on the validation rows."""
        return self._on_training(self._training_level(held))

    def refit(self, held: Held) -> tuple[HeadWeights, Tensor]:
        """Return the head for the training and validation rows together, and its out-of-fold logits.

        Where the two splits differ, the weight of the training rows and the penalty are tuned out of fold.
        """

        def logits(level: int, weight: float) -> Tensor:
            return self._out_of_fold(partial(self._on_both, level, weight), held)

        level, weight = self._training_level(held), 1.0
        if self._is_shifted(held):
            level = self._validation_level(held)
            weight = self._lowest_loss(held, _TRAINING_WEIGHTS, partial(logits, level))
            level = self._lowest_loss(
                held, range(level, level - _LEVELS, -1), partial(logits, weight=weight)
            )
        return self._on_both(level, weight, held), logits(level, weight)

    def dfr(self, held: Held) -> tuple[HeadWeights, Tensor]:
        """Return the head for the validation rows alone, balanced by cell, and its out-of-fold logits.

        Its penalty is tuned out of fold, unless the training rows are alike, so that their penalty serves.
        """
        if (
            self._problem.splits.training
            and self._validation.groups is None
            and not self._is_shifted(held)
        ):
            fit = partial(self._on_validation, level := self._training_level(held), level)
        else:
            fit = partial(
                self._on_validation, _levels(self._validation)[0], self._validation_level(held)
            )
        return fit(held), self._out_of_fold(fit, held)

    def reweighted(self, held: Held) -> HeadWeights:
        """Start from balanced cells, and in each round give more weight to those whose validation recall is low."""
        problem, training, cells = (
            self._problem,
            self._training,
            self._problem.cells(self._training),
        )
        weights, heads = self._balanced_weights(cells), [self.balanced(held)]
        for _ in range(_ROUNDS):
            counts = F.pad(problem.scores_of(heads[-1], held)._disjoint_counts, (0, 0, 0, 0, 0, 1))
            sizes = counts.sum(2).flatten()
            recall, trust = (
                counts.diagonal(0, 1, 2).flatten() / sizes,
                (sizes / _SMALL_CELL).clamp_max(1),
            )
            behind = (trust * recall).nansum() / trust.sum() - recall
            weights = weights * (_PUSH * trust * behind).nan_to_num().exp()[cells]
            rows = Rows(training.features, training.labels, weights / weights.mean())
            heads.append(
                self._solver().fit(
                    [rows], _STEP ** self._training_level(held), heads[-1], _NEAREST
                )
            )
        return problem.best(heads, held)

    def _fit_training(self, level: int) -> HeadWeights:
        training = self._training
        start = self._on_training(level + 1) if level < _levels(training)[0] else None
        rows = Rows(
            training.features, training.labels, self._balanced_weights(self._strata(training))
        )
        return self._solver().fit([rows], _STEP**level, start, _NEAR)

    def _fit_both(self, level: int, training_weight: float, held: Held) -> HeadWeights:
        splits, usable = (self._training, self._validation), self._problem.usable(held)
        strata = [
            split.labels if self._training.groups is None else self._strata(split)
            for split in splits
        ]
        weights = F.pad(usable.float(), (len(strata[0]), 0), value=training_weight)
        parts = self._balanced_weights(torch.cat(strata), weights).split(
            [len(part) for part in strata]
        )
        rows = [
            Rows(split.features, split.labels, part)
            for split, part in zip(splits, parts, strict=True)
        ]
        if len(held) < 2:
            start, iterations = (
                _mean_head(partial(self._on_both, level, training_weight), held),
                _NEAREST,
            )
        elif training_weight == 1:
            start, iterations = self._on_training(level), _NEAR
        else:
            start, iterations = (
                self._on_validation(_levels(self._validation)[0], level, held),
                _FAR,
            )
        return self._solver().fit(rows, _STEP**level, start, iterations)

    def _fit_validation(self, first_level: int, level: int, held: Held) -> HeadWeights:
        split, usable = self._validation, self._problem.usable(held)
        rows = Rows(
            split.features,
            split.labels,
            self._balanced_weights(self._problem.cells(split), usable.float()),
        )
        if len(held) < 2:
            mean = _mean_head(partial(self._on_validation, first_level, level), held)
            return self._solver().fit([rows], _STEP**level, mean, _NEAREST)
        start = self._on_validation(first_level, level + 1, held) if level < first_level else None
        return self._solver().fit([rows], _STEP**level, start, _NEAR)

    def _out_of_fold(self, fit: Fit, held: Held) -> Tensor:
        """Return logits for the usable rows, each from a head that saw neither its fold nor the held ones."""
        features = self._validation.features
        logits = features.new_zeros(len(features), self._problem.start.num_classes)
        for fold in set(range(FOLDS)) - held:
            rows = self._problem.folds == fold
            logits[rows] = fit(held | {fold}).logits(features[rows]).to(logits)
        return logits

    def _find_training_level(self, held: Held) -> int:
        return self._lowest_loss(held, _levels(self._training), self._training_logits)

    def _validation_level(self, held: Held) -> int:
        def logits(level: int) -> Tensor:
            return self._out_of_fold(partial(self._on_validation, levels[0], level), held)

        levels = _levels(self._validation)
        return self._lowest_loss(held, levels, logits, by_cell=True)

    def _lowest_loss(
        self,
        held: Held,
        options: Sequence[Option],
        logits: Callable[[Option], Tensor],
        by_cell: bool = False,
    ) -> Option:
        """Go through the options for as long as the balanced loss falls. It is far less noisy than the objective."""
        split, best, lowest = self._validation, options[0], math.inf
        strata = self._problem.cells(split) if by_cell else self._strata(split)
        weights = self._balanced_weights(strata, self._problem.usable(held).float())
        for option in options:
            losses = F.cross_entropy(logits(option), split.labels, reduction="none")
            if (loss := float((losses * weights).sum() / weights.sum())) > lowest - 1e-4:
                break
            best, lowest = option, loss
        return best

    def _find_shift(self, held: Held) -> bool:
        """Return whether the classes' mean features differ between the splits by more than chance would have it.

        This is the F ratio of an analysis of variance, averaged over the features and the validation rows.
        """
        usable = self._validation[self._problem.usable(held)]
        counts, means, variance = _moments(usable, self._problem.splits.num_classes)
        training_counts, training_means, training_variance = self._training_moments()
        by_chance = (1 / counts + 1 / training_counts)[:, None] * torch.maximum(
            variance, training_variance
        )
        ratios = ((means - training_means).square() / by_chance).nanmean(1)
        return bool((ratios * counts).nansum() / counts.sum() > _SHIFT)

    def _strata(self, split: Split) -> Tensor:
        return self._problem.cells(split) if self._problem.objective.needs_groups else split.labels

    def _balanced_weights(self, cells: Tensor, weights: Tensor | None = None) -> Tensor:
        return balanced_weights(cells, self._problem.splits.num_classes, weights)


def balanced_weights(cells: Tensor, num_classes: int, weights: Tensor | None = None) -> Tensor:
    """Scale the rows' weights so that each class has the same sum, and so has each cell within its class.

    A few rows must not weigh as much as thousands. So a class's small cells count as one, and as less than one if even
    together they are small. The weights keep their total.
    """
    weights = torch.ones(len(cells)) if weights is None else weights
    length = (int(cells.max()) // num_classes + 1) * num_classes
    sizes, sums = (
        cells.bincount(part, length).view(-1, num_classes) for part in (weights.sign(), weights)
    )
    least = (sizes.sum(0) / 4).clamp(1, _SMALL_CELL)
    shares = (sizes / (sizes * (sizes < least)).sum(0).maximum(least)).where(sizes < least, 1)
    balanced = weights * (shares / shares.sum(0) / sums).nan_to_num().flatten()[cells]
    return balanced * weights.sum() / balanced.sum().clamp_min(1)


def _levels(split: Split) -> range:
    first = round(math.log(len(split.labels), _STEP))
    return range(first, first - _LEVELS, -1)


def _mean_head(fit: Fit, held: Held) -> HeadWeights:
    """Return the mean of the heads that hold one more fold, which is very near the head that holds only these."""
    heads = [fit(held | {fold}) for fold in range(FOLDS) if fold not in held]
    biases = [head.bias for head in heads if head.bias is not None]
    weight = torch.stack([head.weight for head in heads]).mean(0)
    return heads[0].holding(weight, torch.stack(biases).mean(0) if biases else None)


def _moments(split: Split, num_classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each class's number of rows and mean features, and each feature's variance within the classes."""
    counts, features = split.labels.bincount(minlength=num_classes), split.features
    means = (
        features.new_zeros(num_classes, features.shape[1]).index_add_(0, split.labels, features)
        / counts[:, None]
    )
    chunks = zip(features.split(CHUNK), split.labels.split(CHUNK), strict=True)
    squares = torch.stack([(rows - means[labels]).square().sum(0) for rows, labels in chunks]).sum(
        0
    )
    return counts, means, squares / max(1, len(features) - int(counts.count_nonzero()))
