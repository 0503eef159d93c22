"""Heads that are fitted afresh, with every class, or every cell, weighing the same."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._analysis.folds import FOLDS
from lightning_fax._analysis.head_weights import HeadWeights
from lightning_fax._analysis.logistic import Rows, Solver
from lightning_fax._analysis.problem import Held, Problem
from lightning_fax._analysis.splits import Split

_LEVELS = 13  # of the penalty, which starts at the number of rows and falls by _FALL
_FALL = 10**0.5
_ROUNDS, _ITERATIONS, _PUSH = 8, 8, 2.0  # of reweighting


class Retraining:
    """Each fit is kept, since folds share many. One starts only from a head that has seen no more rows than it may."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._validation = problem, problem.splits.validation
        self._solver = cache(lambda: Solver(problem.linear, (problem.splits.training or self._validation).features))
        self._on_training, self._on_both = cache(self._fit_training), cache(self._fit_both)
        self._on_validation = cache(self._fit_validation)
        self._level = cache(lambda held: self._lowest_loss(held, lambda k: problem.logits(self._on_training(k))))

    @property
    def _training(self) -> Split:
        assert self._problem.splits.training is not None, "the caller asks for training features"
        return self._problem.splits.training

    def balanced(self, held: Held) -> HeadWeights:
        """Fitted to the training rows, with the penalty that has the least loss on the validation rows."""
        return self._on_training(self._level(held))

    def refit(self, held: Held) -> tuple[HeadWeights, Callable[[], Tensor]]:
        """Fitted to the training and validation rows, with that penalty. Also gives its out-of-fold logits."""
        level = self._level(held)
        return self._on_both(held, level), lambda: self._out_of_fold(self._on_both, held, level)

    def dfr(self, held: Held) -> tuple[HeadWeights, Callable[[], Tensor]]:
        """Fitted to the validation rows alone, by cell. Also gives its out-of-fold logits."""
        level = self._lowest_loss(held, lambda k: self._out_of_fold(self._on_validation, held, k), by_cell=True)
        return self._on_validation(held, level), lambda: self._out_of_fold(self._on_validation, held, level)

    def reweighted(self, held: Held) -> HeadWeights:
        """From balanced cells on, each round gives more weight to the cells whose validation recall is low."""
        problem, training, cells = self._problem, self._training, self._problem.cells(self._training)
        weights, heads, level = _evenly(cells), [self.balanced(held)], self._level(held)
        for _ in range(_ROUNDS):
            counts = problem.scores_of(heads[-1], held).counts
            recall = F.pad(counts.diagonal(0, 1, 2) / counts.sum(2), (0, 0, 0, 1), value=torch.nan).flatten()
            weights = weights * (_PUSH * (recall.nanmean() - recall)).nan_to_num().exp()[cells]
            rows = Rows(training.features, training.labels, weights / weights.mean())
            heads.append(self._solver().fit([rows], _penalty(training, level), heads[-1], _ITERATIONS))
        return problem.best(heads, held)

    def _fit_training(self, level: int) -> HeadWeights:
        training, start = self._training, self._on_training(level - 1) if level else None
        rows = Rows(training.features, training.labels, _evenly(self._strata(training)))
        return self._solver().fit([rows], _penalty(training, level), start)

    def _fit_both(self, held: Held, level: int) -> HeadWeights:
        training, validation, usable = self._training, self._validation, self._problem.usable(held)
        strata = [
            self._strata(split) if training.groups is not None else split.labels for split in (training, validation)
        ]
        weights = _evenly(torch.cat(strata), F.pad(usable, (len(training.labels), 0), value=True))
        parts = zip((training, validation), weights.split([len(part) for part in strata]), strict=True)
        rows = [Rows(split.features, split.labels, part) for split, part in parts]
        return self._solver().fit(rows, _penalty(training, level), self._on_training(level))

    def _fit_validation(self, held: Held, level: int) -> HeadWeights:
        split, start = self._validation, self._on_validation(held, level - 1) if level else None
        rows = Rows(split.features, split.labels, _evenly(self._problem.cells(split), self._problem.usable(held)))
        return self._solver().fit([rows], _penalty(split, level), start)

    def _out_of_fold(self, fit: Callable[[Held, int], HeadWeights], held: Held, level: int) -> Tensor:
        """Return logits for the usable rows, each from a head that saw neither its fold nor the held ones."""
        features = self._validation.features
        logits = features.new_zeros(len(features), self._problem.start.num_classes)
        for fold in set(range(FOLDS)) - held:
            rows = self._problem.folds == fold
            logits[rows] = fit(held | {fold}, level).logits(features[rows])
        return logits

    def _lowest_loss(self, held: Held, logits: Callable[[int], Tensor], by_cell: bool = False) -> int:
        """Lower the penalty for as long as the balanced loss falls. It is far less noisy than the objective."""
        split, previous = self._validation, torch.inf
        weights = _evenly(self._problem.cells(split) if by_cell else self._strata(split), self._problem.usable(held))
        for level in range(_LEVELS):
            loss = float(
                (F.cross_entropy(logits(level), split.labels, reduction="none") * weights).sum() / weights.sum()
            )
            if loss > previous - 1e-4:
                return level - 1
            previous = loss
        return level

    def _strata(self, split: Split) -> Tensor:
        return self._problem.cells(split) if self._problem.objective.needs_groups else split.labels


def _penalty(split: Split, level: int) -> float:
    return len(split.labels) / _FALL**level


def _evenly(strata: Tensor, usable: Tensor | None = None) -> Tensor:
    """Return weights that give each stratum the same sum. Usable rows have a mean of 1, and the others 0."""
    usable = torch.ones_like(strata, dtype=torch.bool) if usable is None else usable
    sizes = strata.bincount(usable.float())
    return usable * sizes.sum() / sizes.count_nonzero() / sizes.clamp_min(1)[strata]
