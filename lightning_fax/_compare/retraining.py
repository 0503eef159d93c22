"""Heads that are fitted afresh, with every class, or every cell, weighing the same."""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._compare.logistic import Solver
from lightning_fax._compare.problem import Held, Problem
from lightning_fax._compare.thresholds import Histogram
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.targets import FOLDS
from lightning_fax._model.head import CHUNK, Head

# A penalty is _STEP ** level. With one class a sample, the first is near the number of rows.
_STEP = 10**0.5
_LEVELS = 13
_TAG_LEVELS = range(8, -3, -1)

# The solver's iterations, by how near its start is to the solution.
_FAR = 25
_NEAR = 7
_NEAREST = 5
_ALONG_PATH = 4  # from a start that the last two penalties point to
_TAGS_FAR = 12
_TAGS_NEAR = 4

_TRAINING_WEIGHTS = (1, 1 / 4, 1 / 16, 1 / 64, 1 / 256)  # against a validation row's
_SHIFT = 2.5  # the ratio of variances that is a sign of a shift between the splits
_ROUNDS = 8  # of reweighting
_PUSH = 2.0  # how far a round raises a cell's log weight, for each unit of recall that it lacks
_SMALL_CELL = 20  # rows

Option = TypeVar("Option")


class Retraining:
    """Fits heads for one problem, and keeps each, since the remedies and the folds share many.

    A fit starts only from heads that have seen none of its held folds.

    Attributes:
        out_of_fold_logits: A head that has learned from the validation rows flatters itself on them. A remedy enters
            its final head here, with its out-of-fold logits, to have its requirements judged by those.
    """

    def __init__(self, problem: Problem) -> None:
        self.out_of_fold_logits: dict[Head, Tensor] = {}
        self._problem = problem
        self._validation = problem.splits.validation
        self._has_training = problem.splits.training is not None
        # Without training rows, the solver takes its scales from the validation rows.
        self._training = problem.splits.training or self._validation

        self._on_training = cache(self._fit_training)
        self._on_validation = cache(self._fit_validation)
        self._on_both = cache(self._fit_both)
        self._tags_on_training = cache(self._fit_tags_training)
        self._tags_on_both = cache(self._fit_tags_both)
        self._training_logits = cache(lambda level: problem.logits(self._on_training(level)))
        self._training_level = cache(self._find_training_level)
        self._is_shifted = cache(self._find_shift)

    @cached_property
    def histogram(self) -> Histogram:
        """With several labels a sample, the histogram of the model's logits, from which all thresholds are chosen."""
        return self._problem.histogram(self._problem.logits(self._problem.start))

    def balanced(self, held: Held) -> Head:
        """Return the head for the training rows, with the penalty that has the least loss on the validation rows."""
        return self._on_training(self._training_level(held))

    def reweighted(self, held: Held) -> Head:
        """Start from balanced cells, and in each round give more weight to those whose validation recall is low."""
        cells = self._training.targets.cells
        weights = self._balanced_weights(cells)
        penalty = _STEP ** self._training_level(held)
        heads = [self.balanced(held)]
        for _ in range(_ROUNDS):
            counts = self._problem.scores_of(heads[-1], held).details.counts
            # One more group stands for the training groups that the validation data lacks.
            counts = F.pad(counts, (0, 0, 0, 0, 0, 1))
            sizes = counts.sum(2).flatten()
            recall = counts.diagonal(0, 1, 2).flatten() / sizes
            trust = (sizes / _SMALL_CELL).clamp_max(1)
            behind = (trust * recall).nansum() / trust.sum() - recall
            weights = weights * (_PUSH * trust * behind).nan_to_num().exp()[cells]
            rows = [(self._training, weights / weights.mean())]
            heads.append(self._solver.fit(rows, penalty, heads[-1], _NEAREST))
        return self._problem.best(heads, held)

    def refit(self, held: Held) -> tuple[Head, Tensor]:
        """Return the head for the training and validation rows together, and its out-of-fold logits.

        Where the two splits differ, the weight of the training rows and the penalty are tuned out of fold.
        """

        def logits(level: int, weight: float) -> Tensor:
            return self._out_of_fold(partial(self._on_both, level, weight), held)

        level = self._training_level(held)
        weight = 1.0
        if self._is_shifted(held):
            strata = self._strata(self._validation)
            level = self._validation_level(held)
            weight = self._lowest_loss(_TRAINING_WEIGHTS, partial(logits, level), strata, held)
            levels = range(level, level - _LEVELS, -1)
            level = self._lowest_loss(levels, partial(logits, weight=weight), strata, held)
        return self._on_both(level, weight, held), logits(level, weight)

    def dfr(self, held: Held) -> tuple[Head, Tensor]:
        """Return the head for the validation rows alone, balanced by cell, and its out-of-fold logits.

        Its penalty is tuned out of fold, unless the training rows are alike, so that their penalty serves.
        """
        has_groups = self._problem.splits.groups is not None
        if self._has_training and not has_groups and not self._is_shifted(held):
            first_level = level = self._training_level(held)
        else:
            first_level = _levels(self._validation)[0]
            level = self._validation_level(held)
        fit = partial(self._on_validation, first_level, level)
        return fit(held), self._out_of_fold(fit, held)

    def refit_tags(self, held: Held) -> tuple[Head, Tensor]:
        """Return a logistic regression for each label, on all rows that may be used, and its out-of-fold logits."""
        usable = self._problem.usable(held)
        labels = self._validation.labels[usable]
        weights = self._positive_weights.where(labels == 1, 1)

        def loss(level: int) -> float:
            if self._has_training:
                logits = self._problem.logits(self._tags_on_training(level))
            else:
                logits = self._out_of_fold(partial(self._tags_on_both, level), held)
            return float((self._problem.task.loss(logits[usable], labels) * weights).sum())

        fit = partial(self._tags_on_both, _while_falling(_TAG_LEVELS, loss, least_fall=0))
        return fit(held), self._out_of_fold(fit, held)

    @cached_property
    def _solver(self) -> Solver:
        return Solver(self._problem.linear, self._training, self._positive_weights)

    @cached_property
    def _positive_weights(self) -> Tensor:
        """With several labels a sample, positives weigh more, or the penalty would leave rare labels no weights."""
        return (len(self._training) / (self._training.targets.class_counts() + 1)).sqrt()

    @cached_property
    def _training_moments(self) -> tuple[Tensor, Tensor, Tensor]:
        return _moments(self._training)

    def _fit_training(self, level: int) -> Head:
        start = _next_on_path(self._on_training, _levels(self._training)[0], level)
        weights = self._balanced_weights(self._strata(self._training))
        return self._solver.fit([(self._training, weights)], _STEP**level, start, _ALONG_PATH)

    def _fit_validation(self, first_level: int, level: int, held: Held) -> Head:
        """Fit the usable validation rows, by lowering the penalty in steps from ``first_level``."""
        usable = self._problem.usable(held).float()
        rows = [(self._validation, self._balanced_weights(self._validation.targets.cells, usable))]
        if len(held) < 2:
            mean = _mean_head(partial(self._on_validation, first_level, level), held)
            return self._solver.fit(rows, _STEP**level, mean, _NEAREST)
        start = _next_on_path(
            lambda higher: self._on_validation(first_level, higher, held), first_level, level
        )
        return self._solver.fit(rows, _STEP**level, start, _NEAR)

    def _fit_both(self, level: int, training_weight: float, held: Held) -> Head:
        splits = self._training, self._validation
        has_groups = self._problem.splits.has_training_groups
        strata = torch.cat([self._strata(rows) if has_groups else rows.labels for rows in splits])
        usable = self._problem.usable(held).float()
        weights = F.pad(usable, (len(self._training), 0), value=training_weight)
        by_split = self._balanced_weights(strata, weights).tensor_split([len(self._training)])
        if len(held) < 2:
            start = _mean_head(partial(self._on_both, level, training_weight), held)
            iterations = _NEAREST
        elif training_weight == 1:
            start = self._on_training(level)
            iterations = _NEAR
        else:
            start = self._on_validation(_levels(self._validation)[0], level, held)
            iterations = _FAR
        rows = list(zip(splits, by_split, strict=True))
        return self._solver.fit(rows, _STEP**level, start, iterations)

    def _fit_tags_training(self, level: int) -> Head:
        start = self._tags_on_training(level + 1) if level < _TAG_LEVELS[0] else None
        rows = [(self._training, torch.ones(len(self._training)))]
        return self._solver.fit(rows, _STEP**level, start, _TAGS_FAR)

    def _fit_tags_both(self, level: int, held: Held) -> Head:
        rows = [(self._validation, self._problem.usable(held).float())]
        if self._has_training:
            rows.insert(0, (self._training, torch.ones(len(self._training))))
            return self._solver.fit(rows, _STEP**level, self._tags_on_training(level), _TAGS_NEAR)
        start = self._tags_on_both(level + 1, held) if level < _TAG_LEVELS[0] else None
        return self._solver.fit(rows, _STEP**level, start, _TAGS_FAR)

    def _out_of_fold(self, fit: Callable[[Held], Head], held: Held) -> Tensor:
        """Return logits for the usable rows, each from a head that saw neither its fold nor the held ones."""
        features = self._problem.rows.features
        assert features is not None
        shape = len(features), self._problem.task.num_classes
        logits = features.new_zeros(shape, device=self._problem.device)
        for fold in set(range(FOLDS)) - held:
            rows = self._problem.folds == fold
            logits[rows] = fit(held | {fold}).logits(features[rows], logits.device).to(logits)
        return logits

    def _find_training_level(self, held: Held) -> int:
        strata = self._strata(self._validation)
        return self._lowest_loss(_levels(self._training), self._training_logits, strata, held)

    def _validation_level(self, held: Held) -> int:
        levels = _levels(self._validation)

        def logits(level: int) -> Tensor:
            return self._out_of_fold(partial(self._on_validation, levels[0], level), held)

        return self._lowest_loss(levels, logits, self._validation.targets.cells, held)

    def _lowest_loss(
        self,
        options: Sequence[Option],
        logits: Callable[[Option], Tensor],
        strata: Tensor,
        held: Held,
    ) -> Option:
        """Choose by the loss on the usable rows, balanced over ``strata``. It is far less noisy than the objective."""
        weights = self._balanced_weights(strata, self._problem.usable(held).float())
        labels = self._validation.labels.to(self._problem.device)

        def loss(option: Option) -> float:
            losses = self._problem.task.loss(logits(option), labels).cpu()
            return float((losses * weights).sum() / weights.sum())

        return _while_falling(options, loss, least_fall=1e-4)

    def _find_shift(self, held: Held) -> bool:
        """Return whether the classes' mean features differ between the splits by more than chance would have it.

        This is the F ratio of an analysis of variance, averaged over the features and the validation rows.
        """
        counts, means, variance = _moments(self._validation[self._problem.usable(held)])
        training_counts, training_means, training_variance = self._training_moments
        by_chance = (1 / counts + 1 / training_counts)[:, None] * variance.maximum(
            training_variance
        )
        ratios = ((means - training_means).square() / by_chance).nanmean(1)
        return bool((ratios * counts).nansum() / counts.sum() > _SHIFT)

    def _strata(self, rows: Outputs) -> Tensor:
        """Return what to balance: the cells if the objective is about groups, and else the classes."""
        return rows.targets.cells if self._problem.objective.needs_groups else rows.labels

    def _balanced_weights(self, cells: Tensor, weights: Tensor | None = None) -> Tensor:
        return balanced_weights(cells, self._problem.task.num_classes, weights)


def balanced_weights(cells: Tensor, num_classes: int, weights: Tensor | None = None) -> Tensor:
    """Scale the rows' weights so that each class has the same sum, and so has each cell within its class.

    A few rows must not weigh as much as thousands. So a class's small cells count as one, and as less than one if even
    together they are small. The weights keep their total.
    """
    if weights is None:
        weights = torch.ones(len(cells))
    length = (int(cells.max()) // num_classes + 1) * num_classes
    sizes = cells.bincount(weights.sign(), length).view(-1, num_classes)
    sums = cells.bincount(weights, length).view(-1, num_classes)
    least = (sizes.sum(0) / 4).clamp(1, _SMALL_CELL)
    is_small = sizes < least
    shares = (sizes / (sizes * is_small).sum(0).maximum(least)).where(is_small, 1)
    balanced = weights * (shares / shares.sum(0) / sums).nan_to_num().flatten()[cells]
    return balanced * weights.sum() / balanced.sum().clamp_min(1)


def _levels(rows: Outputs) -> range:
    """Return the levels of the penalty to try, the strongest first."""
    first = round(math.log(len(rows), _STEP))
    return range(first, first - _LEVELS, -1)


def _while_falling(
    options: Sequence[Option], loss: Callable[[Option], float], least_fall: float
) -> Option:
    """Go through the options for as long as the loss falls, and return the last one at which it did."""
    best = options[0]
    lowest = math.inf
    for option in options:
        value = loss(option)
        if value > lowest - least_fall:
            break
        best, lowest = option, value
    return best


def _next_on_path(fit: Callable[[int], Head], first_level: int, level: int) -> Head | None:
    """Return a start for a level: the head of the level above, moved on by as much as it moved last."""
    if level >= first_level:
        return None
    last = fit(level + 1)
    if level + 1 == first_level:
        return last
    before = fit(level + 2)
    assert last.weight is not None and before.weight is not None
    bias = None if last.bias is None or before.bias is None else 2 * last.bias - before.bias
    return last.holding(2 * last.weight - before.weight, bias)


def _mean_head(fit: Callable[[Held], Head], held: Held) -> Head:
    """Return the mean of the heads that hold one more fold, which is very near the head that holds only these."""
    heads = [fit(held | {fold}) for fold in range(FOLDS) if fold not in held]
    weight = torch.stack([head.weight for head in heads if head.weight is not None]).mean(0)
    biases = [head.bias for head in heads if head.bias is not None]
    return heads[0].holding(weight, torch.stack(biases).mean(0) if biases else None)


def _moments(rows: Outputs) -> tuple[Tensor, Tensor, Tensor]:
    """Return each class's number of rows and mean features, and each feature's variance within the classes."""
    features = rows.features
    assert features is not None
    counts = rows.targets.class_counts()
    sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, rows.labels, features)
    means = sums / counts[:, None]
    chunks = zip(features.split(CHUNK), rows.labels.split(CHUNK), strict=True)
    squares = torch.stack([(part - means[labels]).square().sum(0) for part, labels in chunks])
    degrees_of_freedom = max(1, len(rows) - int(counts.count_nonzero()))
    return counts, means, squares.sum(0) / degrees_of_freedom
