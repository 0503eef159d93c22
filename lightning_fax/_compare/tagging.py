"""The problem and the remedies where a sample has several labels: thresholds, and a refitted head."""

from collections.abc import Callable
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._compare.logistic import Rows, Solver
from lightning_fax._compare.problem import NONE_HELD, Held, Problem
from lightning_fax._compare.remedies import (
    METHODS,
    REMEDIES,
    Fitted,
    Remedies,
    Remedy,
    _without_features,
)
from lightning_fax._compare.thresholds import Histogram, common_threshold, label_thresholds
from lightning_fax._data.folds import FOLDS, dealing_order
from lightning_fax._data.logits import class_counts, predictions
from lightning_fax._data.splits import Split, Splits
from lightning_fax._model.head import HeadWeights, Shift
from lightning_fax._scoring.scores import Scores
from lightning_fax.objectives import Objective

_PENALTIES = [10 ** (level / 2) for level in range(8, -3, -1)]
_FAR, _NEAR = 12, 4  # iterations of the solver, by how good its start is


def problem_of(objective: Objective, splits: Splits, head: HeadWeights | None = None) -> Problem:
    return (TaggingProblem if splits.multilabel else Problem).of(objective, splits, head)


class TaggingProblem(Problem):
    """Each label is decided by the sign of its own logit, so a label's offset is minus its threshold."""

    @cached_property
    def _turns(self) -> Tensor:
        """Rows are dealt out by their rarest label, so that every fold has some of its positives."""
        split, size = self.splits.validation, self.splits.num_classes
        rows, labels = (split.labels == 1).nonzero().T
        rarity = labels.bincount(minlength=size).argsort(stable=True).argsort()
        strata = torch.full((len(split.labels),), size).scatter_reduce(
            0, rows, rarity[labels], "amin"
        )
        groups = 0 if split.groups is None else split.groups
        return dealing_order(strata * self.splits.num_groups + groups, split.units)

    def logits(self, head: HeadWeights) -> Tensor:
        """The model's own logits may be a large table, so they are not copied where nothing is added."""
        own = self.splits.validation.logits
        if not isinstance(head, Shift) or own is None or head.bias is None:
            return super().logits(head)
        return own + head.bias if head.bias.any() else own

    def scores_of(self, head: HeadWeights, held: Held = NONE_HELD) -> Scores:
        own = self.splits.validation.logits
        if isinstance(head, Shift) and own is not None and head.bias is not None:
            return self.scores((own > -head.bias).view(torch.int8), held)
        return self.scores(predictions(self.logits(head), multilabel=True), held)

    def histogram(self, logits: Tensor) -> Histogram:
        split = self.splits.validation
        groups = (
            (split.groups, self.splits.num_groups) if self.objective.needs_groups else (None, 1)
        )
        return Histogram.of(logits, split.labels, self.folds, *groups)

    def offsets(self, logits: Tensor, held: Held, only_floors: bool = False) -> Tensor:
        return self.offsets_by(label_thresholds, self.histogram(logits), held)

    def offsets_by(
        self, search: Callable[..., Tensor], histogram: Histogram, held: Held
    ) -> Tensor:
        return -search(
            self.objective, histogram, sorted({*range(len(histogram.counts))} - held)
        ).float()


class TaggingRemedies:
    """The remedies for one problem, which share their histogram and their fits."""

    def __init__(self, problem: TaggingProblem) -> None:
        self.problem, self._validation, self._training = (
            problem,
            problem.splits.validation,
            problem.splits.training,
        )
        self._histogram = cache(lambda: problem.histogram(problem.logits(problem.start)))
        self._solver = cache(
            lambda: Solver(problem.linear, (self._training or self._validation).features)
        )
        self._head, self._start = cache(self._fit_head), cache(self._fit_start)
        self._penalty = cache(self._choose_penalty)

    def threshold(self, held: Held) -> Fitted:
        return Fitted(
            self.problem.start.shifted(
                self.problem.offsets_by(common_threshold, self._histogram(), held)
            )
        )

    def offsets(self, held: Held) -> Fitted:
        return Fitted(
            self.problem.start.shifted(
                self.problem.offsets_by(label_thresholds, self._histogram(), held)
            )
        )

    def refit(self, held: Held) -> Fitted:
        """Fit a logistic regression for each label to the training and validation rows, and tune it out of fold."""
        problem, level = self.problem, self._penalty(held)
        head, logits = self._head(held, level), self._out_of_fold(held, level)
        if head.bias is not None:
            offsets = problem.offsets(logits, held)
            head, logits = head.shifted(offsets), logits + offsets
        return Fitted(head, None if held else problem.scores(predictions(logits, multilabel=True)))

    def _fit_start(self, level: int) -> HeadWeights:
        """Return the head for the training rows alone."""
        assert self._training is not None
        start = self._start(level - 1) if level else None
        return self._solver().fit([self._rows(self._training)], _PENALTIES[level], start, _FAR)

    def _fit_head(self, held: Held, level: int) -> HeadWeights:
        rows = self._rows(self._validation)._replace(weights=self.problem.usable(held).float())
        if self._training is None:
            return self._solver().fit(
                [rows], _PENALTIES[level], self._head(held, level - 1) if level else None, _FAR
            )
        return self._solver().fit(
            [self._rows(self._training), rows], _PENALTIES[level], self._start(level), _NEAR
        )

    def _out_of_fold(self, held: Held, level: int) -> Tensor:
        """Return logits for the usable rows, each from a head that saw neither its fold nor the held ones."""
        logits = self._validation.features.new_zeros(self._validation.labels.shape)
        for fold in set(range(FOLDS)) - held:
            rows = self.problem.folds == fold
            logits[rows] = self._head(held | {fold}, level).logits(self._validation.features[rows])
        return logits

    def _choose_penalty(self, held: Held) -> int:
        """Lower the penalty for as long as the loss on the usable validation rows falls."""
        usable, previous = self.problem.usable(held), torch.inf
        signed = self._rows(self._validation).labels[usable]
        for level in range(len(_PENALTIES)):
            logits = (
                self.problem.logits(self._start(level))
                if self._training
                else self._out_of_fold(held, level)
            )
            loss = float((F.softplus(-signed.sign() * logits[usable]) * signed.abs()).sum())
            if loss > previous:
                return level - 1
            previous = loss
        return level

    def _rows(self, split: Split) -> Rows:
        """Return each label as its weight, with a minus for a negative and 0 where it is unknown."""
        signed = (split.labels == 1) * self._positive_weights - (split.labels == 0).float()
        return Rows(split.features, signed, torch.ones(len(signed)))

    @cached_property
    def _positive_weights(self) -> Tensor:
        """Positives weigh more, or the penalty would leave rare labels with hardly any weights."""
        labels = (self._training or self._validation).labels
        return (len(labels) / (class_counts(labels, labels.shape[1]) + 1)).sqrt()


def _remedy(fit: Callable[..., Fitted], obstacle: Callable[[Problem], str | None]) -> Remedy:
    """``fit`` gets the ``TaggingRemedies``, in the place of the ``Remedies`` for one class a sample."""
    return Remedy(fit, obstacle)


def refusing(reason: str) -> Remedy:
    """Return a remedy that never runs."""
    return Remedy(Remedies.as_is, lambda problem: reason)


ONE_CLASS_ONLY = "It needs one class a sample. With several labels a sample, the methods are threshold, offsets and refit."
MULTILABEL_ONLY = "It is for several labels a sample, and this data has one class a sample."
TAGGING_REMEDIES = {
    "as_is": REMEDIES["as_is"],
    "threshold": _remedy(TaggingRemedies.threshold, REMEDIES["offsets"].obstacle),
    **dict.fromkeys(METHODS[1:], refusing(ONE_CLASS_ONLY)),
    "offsets": _remedy(TaggingRemedies.offsets, REMEDIES["offsets"].obstacle),
    "refit": _remedy(TaggingRemedies.refit, _without_features),
}
