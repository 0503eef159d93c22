"""SelMix's rounds on cached features."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._compare.problem import NONE_HELD, Held, Problem
from lightning_fax._data.counts import Counts
from lightning_fax._data.logits import by_class
from lightning_fax._data.splits import Splits
from lightning_fax._model.head import CHUNK, HeadWeights
from lightning_fax._scoring.scores import Report
from lightning_fax._selmix.learning_rate import set_cosine_rate
from lightning_fax._selmix.pairs import ClassIndex, Pairs, by_cell, draw_betas, mix_pairs
from lightning_fax._selmix.rounds import Rounds, Settings

_MOMENTUM = 0.9


@dataclass(frozen=True)
class Schedule:
    steps: int
    steps_a_round: int
    rows: int
    lr: float
    seed: int


@dataclass(frozen=True)
class Run:
    """``heads`` holds the rounds that may become the result: the first, the fresh one, the best and the last."""

    report: Report
    heads: dict[int, HeadWeights]
    restarted: bool
    warnings: list[str]


def run_selmix(
    problem: Problem,
    held: Held,
    settings: Settings,
    schedule: Schedule,
    fresh: HeadWeights | None = None,
    progress: Callable[[range], Iterable[int]] = iter,
) -> Run:
    """Steer by the usable validation rows. If the head ``fresh`` does better than the model's, it is round 1."""
    cache, start = problem.splits, problem.linear
    labelled = drawn_by(problem)
    steering = _Steering(problem, held, settings, labelled.counts)
    if fresh and start.weight.any() and problem.best([start, fresh], held) is start:
        fresh = None
    heads = dict(enumerate([start, fresh] if fresh else [start]))
    for head in heads.values():
        steering.rounds.distribution = None  # no average with the pairs of a head that is dropped
        steering.measure(head)
    weight, bias = (
        None if part is None else part.clone().requires_grad_()
        for part in (head.weight, head.bias)
    )
    assert weight is not None
    optimizer, rounds = (
        torch.optim.SGD([weight] if bias is None else [weight, bias], schedule.lr, _MOMENTUM),
        steering.rounds,
    )
    for epoch in progress(range(math.ceil(schedule.steps / schedule.steps_a_round))):
        if cache.pool is not None and rounds.needs_pseudo_labels:
            rounds.pseudo_labels = head.predict(cache.pool)
        plan, first = rounds.plan(schedule.seed), epoch * schedule.steps_a_round
        for batch in range(min(schedule.steps_a_round, schedule.steps - first)):
            set_cosine_rate([optimizer], schedule.lr, (first + batch) / schedule.steps)
            pairs = plan.draw(labelled, schedule.rows, epoch, batch, 0)
            features = _gathered(cache, pairs).to(weight)
            betas = draw_betas(settings.beta_min, schedule.rows, schedule.seed, epoch, batch, 0)
            optimizer.zero_grad()
            with torch.enable_grad():
                logits = by_class(
                    F.linear(mix_pairs(features, betas), weight, bias), schedule.rows
                )
                F.cross_entropy(
                    logits, pairs.classes[::2].repeat_interleave(2).to(logits.device)
                ).backward()
            optimizer.step()
        steering.measure(head := start.holding(weight, bias))
    assert rounds.report is not None
    heads |= {rounds.report.best_round: steering.best, rounds.finished - 1: head}
    return Run(
        rounds.report,
        dict(sorted(heads.items())),
        fresh is not None,
        rounds.opening_warnings(rounds.report.start, labelled.counts),
    )


def drawn_by(problem: Problem) -> ClassIndex:
    """Return the training rows by cell where they have groups, and else by class."""
    training, size = problem.splits.training, problem.start.num_classes
    assert training is not None
    if training.groups is None:
        return ClassIndex(training.labels, size)
    return by_cell(training.labels, training.groups, size, problem.splits.num_groups)


def try_out(problem: Problem, settings: Settings) -> None:
    """Let an objective that SelMix cannot follow fail before the long passes."""
    assert problem.splits.train_counts is not None
    _Steering(problem, NONE_HELD, settings, problem.splits.train_counts).measure(problem.linear)


class _Steering:
    """Measures each round on the usable validation rows, and keeps the best head."""

    def __init__(self, problem: Problem, held: Held, settings: Settings, drawn: Tensor) -> None:
        self.rounds, self.best = (
            Rounds(replace(settings, objective=problem.objective)),
            problem.linear,
        )
        assert problem.splits.train_counts is not None
        self.rounds.bind(problem.splits.train_counts, problem.splits.class_names)
        self._cache, self._drawn, self._rows = problem.splits, drawn, problem.usable(held)
        self._feature_sums: Tensor | None = None  # the features are fixed, so they are summed once

    def measure(self, head: HeadWeights) -> None:
        counts, split = Counts(self._cache.group_names), self._cache.validation
        for chunk in (slice(at, at + CHUNK) for at in range(0, len(self._rows), CHUNK)):
            rows, features = self._rows[chunk], split.features[chunk]
            summed = features[rows] if self._feature_sums is None else None
            groups = None if split.groups is None else split.groups[chunk][rows]
            counts.add(split.labels[chunk][rows], head.logits(features)[rows], summed, groups)
        if self._feature_sums is None:
            self._feature_sums = counts.feature_sums
        counts.feature_sums = self._feature_sums
        self.rounds.update(counts, head.weight, head.bias, self._drawn)
        if self.rounds.best_is_latest:
            self.best = head


def _gathered(cache: Splits, pairs: Pairs) -> Tensor:
    assert cache.training is not None
    features = cache.training.features[pairs.indices.masked_fill(pairs.pooled, 0)]
    if cache.pool is not None:
        features[pairs.pooled] = cache.pool[pairs.indices[pairs.pooled]]
    return features
