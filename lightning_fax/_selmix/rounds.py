"""What a run carries from round to round: the report so far, and the distribution of the next pairs."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fax._data.counts import Counts
from lightning_fax._data.groups import describe
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import Task
from lightning_fax._scoring.ordering import rank_key
from lightning_fax._scoring.report import Report
from lightning_fax._scoring.score import score, score_counts, score_table
from lightning_fax._scoring.scores import Scores
from lightning_fax._selmix.algorithm import Settings, pair_distribution, pair_gains, scaled_gains
from lightning_fax._selmix.pairs import PairPlan
from lightning_fax._util import limits
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import join_truncated
from lightning_fax.objectives._base import BoundObjective
from lightning_fax.objectives._binding import bind
from lightning_fax.sampling import DEFAULT_AVERAGING

_STORED_TENSORS = ("confusion", "gain", "distribution", "pseudo_labels")
_LEAST_EXCESS = 0.1  # of the mean recall over chance, in a model that is taken for trained


class Measurement(NamedTuple):
    """A round's validation pass. Its rows and their predictions are there only where rows belong together."""

    counts: Counts
    targets: Targets | None = None
    predicted: Tensor | None = None


class Rounds:
    """Takes in each round's validation counts, and plans the next round. It holds no weights."""

    def __init__(self, objective: BoundObjective, settings: Settings) -> None:
        self.objective = objective
        self.settings = settings
        self.report: Report | None = None
        self.confusion: Tensor | None = None
        self.gain: Tensor | None = None
        self.distribution: Tensor | None = None
        self.pseudo_labels: Tensor | None = None
        self._is_resumed = False

    @property
    def latest(self) -> int:
        """The number of the latest round that was measured. Round 0 is the model as it came."""
        assert self.report is not None
        return len(self.report.values) - 1

    @property
    def needs_pseudo_labels(self) -> bool:
        return self.pseudo_labels is None or self.latest % self.settings.pseudo_label_every == 0

    def update(
        self, measurement: Measurement, weight: Tensor, bias: Tensor | None, drawable: Tensor
    ) -> Report:
        """Take in a round, and return the report so far.

        Args:
            measurement: The round's validation counts and prototypes.
            weight: The weight of the head that was measured.
            bias: Its bias.
            drawable: The number of training samples in each class or, where pairs are drawn by cell, in each cell.
        """
        counts, targets, predicted = measurement
        if targets is None or predicted is None:
            self.objective = bind(self.objective, counts, picked=True)
            scores = score_counts(self.objective, counts)
        else:
            self.objective = bind(self.objective, targets, picked=True)
            scores = score(self.objective, targets, predicted)
        if self._is_resumed:
            self._judge_best_again()
        self.confusion = scores.confusion
        self.gain = None  # frees a K by K table before more are computed

        if self.objective.needs_groups:
            _check_cells(counts.confusion)
        else:
            counts = _without_groups(counts)
        gain = pair_gains(self.objective, counts, weight, bias, self.settings)
        support = counts.confusion.sum(-1)
        if len(gain) > len(drawable):
            gain = _gains_of_classes(gain, support)
            support = scores.support

        rule = self.settings.sampling
        trained = drawable > 0
        usable = trained & (support.flatten() > 0)
        steering = scaled_gains(rule, gain, self.objective, counts)
        distribution = pair_distribution(rule, steering, usable if usable.any() else trained)
        if self.distribution is not None:
            averaging = getattr(rule, "averaging", DEFAULT_AVERAGING)
            distribution.lerp_(self.distribution.to(distribution), averaging)
        # The results go to the host, where pairs are drawn, and leave the device's memory free.
        self.gain = gain.cpu()
        self.distribution = distribution.cpu()
        self.report = _extended(self.report, scores)
        return self.report

    def plan(self, seed: int) -> PairPlan:
        assert self.distribution is not None and self.confusion is not None
        return PairPlan.of(self.distribution, self.pseudo_labels, seed, len(self.confusion))

    def check_same_objective(self, stored: Scores, task: Task) -> None:
        """Refuse to resume a run whose stored scores this objective would not give."""
        now = score_table(self.objective, task, stored.details.counts, stored.details.groups)
        same_value = math.isclose(now.value, stored.value, abs_tol=1e-7)
        same_levels = [c.floor for c in now.constraints] == [c.floor for c in stored.constraints]
        # The margins depend on more than the objective, and the best round gets them anew.
        same_violation = math.isclose(now.violation, stored.violation, abs_tol=1e-7)
        if not (same_value and same_levels and (now.constraints or same_violation)):
            raise UsageError(
                f"The checkpoint was fine-tuned for another objective ({stored.objective}), so "
                "its rounds do not compare with this run's. Resume with the same objective, or "
                "start afresh with `init_from=`."
            )

    def state_dict(self) -> dict[str, Any]:
        assert self.report is not None
        tensors = {name: getattr(self, name) for name in _STORED_TENSORS}
        return {"report": self.report.__getstate__(), **tensors}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.report = Report.from_dict(state["report"])
        for name in _STORED_TENSORS:
            setattr(self, name, None if state[name] is None else state[name].cpu())
        self._is_resumed = True

    def _judge_best_again(self) -> None:
        """Give a checkpoint's best round the margins of this run, so that later rounds compare with it."""
        assert self.report is not None
        best = self.report.best
        details = best.details
        now = score_table(
            self.objective, self.objective.facts.task, details.counts, details.groups
        )
        best = replace(best, violation=now.violation, constraints=now.constraints)
        self.report = replace(self.report, best=best)
        self._is_resumed = False


def rank_score(value: float, violation: float) -> float:
    """Return one number that rises as rounds get better: above -1 where the constraints hold, below it elsewhere."""
    if violation:
        return -1 - violation
    return value if value >= 0 else value / (1 - value)


def missing_samples(scores: Scores, drawable: Tensor) -> list[str]:
    """Return a warning for each split that lacks classes, and one for validation cells that cannot be drawn."""
    task = scores.details.task
    by_group = drawable.view(-1, task.num_classes)
    messages = []
    for split, counts in ("training", by_group.sum(0)), ("validation", scores.support):
        missing = [task.name(k) for k in (counts == 0).nonzero()[:, 0].tolist()]
        if missing:
            messages.append(
                f"The {split} data has no sample of {len(missing)} of the head's "
                f"{task.num_classes} classes ({join_truncated(missing)}). SelMix draws no pairs "
                "with them, so their recall may fall. Check the data, `head` and "
                "`limit_val_batches`."
            )
    groups = scores.details.groups
    if groups is not None and len(by_group) > 1:
        untrained = (by_group == 0) & (scores.details.counts.sum(-1) > 0)
        cells = [
            f"{task.name(k)} in {describe(groups.keys[g])}"
            for g, k in untrained.nonzero().tolist()
        ]
        if cells:
            messages.append(
                f"Only the validation data has samples of {join_truncated(cells)}. They count "
                "towards the objective, but SelMix cannot train on them."
            )
    return messages


def is_at_chance(confusion: Tensor, train_counts: Tensor) -> bool:
    """Return whether a model's predictions show no sign of training."""
    predicted = confusion.sum(0) / confusion.sum()
    # A model that was trained on imbalanced data may give the common class to every sample.
    common = train_counts.argmax()
    if train_counts[common] >= 2 * train_counts.min() and predicted[common] > 0.9:
        return False
    support = confusion.sum(1)
    present = support > 0
    # A model that ignores the class has, in each class, the recall of its share of predictions.
    chance = predicted[present]
    excess = confusion.diagonal()[present] / support[present] - chance
    variance = chance * (1 - chance) / support[present]
    is_small = excess.mean() < _LEAST_EXCESS  # few samples alone are no reason to warn
    return bool(is_small and excess.sum() <= 3 * variance.sum().sqrt())


def _extended(report: Report | None, scores: Scores) -> Report:
    """Return the report with one more round. Of equally good rounds, the first stays the best."""
    if report is None:
        report = Report(scores, scores, 0, (), ())
    elif rank_key(scores) > rank_key(report.best):
        report = replace(report, best=scores, best_round=len(report.values))
    return replace(
        report,
        values=(*report.values, scores.value),
        violations=(*report.violations, scores.violation),
    )


def _without_groups(counts: Counts) -> Counts:
    """Return the counts and the feature sums of the classes, whatever their groups."""
    if counts.groups is None:
        return counts
    pooled = Counts(counts.task)
    pooled.confusion = counts.confusion.sum(0)
    pooled.feature_sums = counts.feature_sums.unflatten(0, (counts.groups.size, -1)).sum(0)
    return pooled


def _gains_of_classes(gain: Tensor, support: Tensor) -> Tensor:
    """Average the gains of cells over each class's groups, for training data that has no groups."""
    shares = (support / support.sum(0).clamp_min(1)).to(gain)
    by_cell = gain.view(*support.shape, *support.shape)
    return torch.einsum("gk,gkhl,hl->kl", shares, by_cell, shares)


def _check_cells(confusion: Tensor) -> None:
    groups, classes, _ = confusion.shape
    cells = groups * classes
    samples = int(confusion.sum())
    if cells > samples:
        raise UsageError(
            f"{groups} groups and {classes} classes make {cells:,} cells, more than the "
            f"{samples:,} validation samples, so their recalls cannot be measured. Merge groups, "
            "or cross fewer fields."
        )
    limits.check_classes(cells, "cells (classes times groups)")
