"""SelMix's rounds on cached features, for ``fine_tune_head`` and ``compare``."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_fax._compare.problem import NONE_HELD, Held, Problem
from lightning_fax._data.counts import Counts
from lightning_fax._data.splits import Splits
from lightning_fax._model.head import CHUNK, Head
from lightning_fax._scoring.report import Report
from lightning_fax._selmix.algorithm import Settings, draw_betas, mix_pairs, mixup_loss
from lightning_fax._selmix.learning_rate import set_cosine_rate
from lightning_fax._selmix.pairs import ClassIndex, Pairs
from lightning_fax._selmix.rounds import Measurement, Rounds, missing_samples

_MOMENTUM = 0.9
_RESTARTED = "Round 1 is a head that was fitted afresh, as it did better than the model's."


@dataclass(frozen=True)
class Schedule:
    """How long and how fast a run trains. ``rows`` is the size of a batch, and ``lr`` the first learning rate."""

    steps: int
    steps_a_round: int
    rows: int
    lr: float
    seed: int


@dataclass(frozen=True)
class Run:
    """A finished run, before any offsets.

    Attributes:
        report: Its rounds.
        heads: By number, the rounds that may become the result: the first, the fresh one, the best and the last.
        warnings: Sentences on classes and cells that have no samples.
    """

    report: Report
    heads: dict[int, Head]
    warnings: list[str]


def run_selmix(
    problem: Problem,
    held: Held,
    settings: Settings,
    schedule: Schedule,
    fresh: Head | None = None,
    progress: Callable[[range], Iterable[int]] = iter,
) -> Run:
    """Train the head on mixed pairs, steered by the validation rows outside the held folds.

    If the head ``fresh`` does better than the model's, it is round 1, and training starts from it.
    """
    splits = problem.splits
    assert splits.training is not None
    labelled = ClassIndex.of(splits.training.targets, torch.arange(len(splits.training)))
    rounds = _CachedRounds(problem, held, settings, labelled.counts)

    head = problem.linear
    assert head.weight is not None
    if fresh and head.weight.any() and problem.best([head, fresh], held) is head:
        fresh = None
    heads = {0: head}
    report = rounds.measure(head)
    if fresh:
        rounds.distribution = None  # no average with the pairs of the head that is dropped
        head = fresh
        heads[1] = fresh
        report = rounds.measure(head)

    assert head.weight is not None
    weight = head.weight.clone().requires_grad_()
    bias = None if head.bias is None else head.bias.clone().requires_grad_()
    parameters = [weight] if bias is None else [weight, bias]
    optimizer = torch.optim.SGD(parameters, schedule.lr, _MOMENTUM)
    for epoch in progress(range(math.ceil(schedule.steps / schedule.steps_a_round))):
        if splits.pool is not None and rounds.needs_pseudo_labels:
            rounds.pseudo_labels = head.predict(splits.pool)
        plan = rounds.plan(schedule.seed)
        done = epoch * schedule.steps_a_round
        for batch in range(min(schedule.steps_a_round, schedule.steps - done)):
            set_cosine_rate([optimizer], schedule.lr, (done + batch) / schedule.steps)
            pairs = plan.draw(labelled, schedule.rows, epoch, batch, 0)
            betas = draw_betas(settings.beta_min, schedule.rows, schedule.seed, epoch, batch, 0)
            mixed = mix_pairs(_features_of(pairs, splits).to(weight), betas)
            optimizer.zero_grad()
            with torch.enable_grad():
                mixup_loss(mixed, pairs.classes, weight, bias).backward()
            optimizer.step()
        head = problem.linear.holding(weight, bias)
        report = rounds.measure(head)

    heads[report.best_round] = rounds.best_head
    heads[rounds.latest] = head
    report = replace(report, view=splits.view, notes=(_RESTARTED,) if fresh else ())
    return Run(report, heads, missing_samples(report.start, labelled.counts))


def try_out(problem: Problem, settings: Settings | None = None) -> None:
    """Measure one round, so that an objective that SelMix cannot follow fails before the long passes."""
    drawable = problem.splits.train_counts
    assert drawable is not None
    _CachedRounds(problem, NONE_HELD, settings or Settings(), drawable).measure(problem.linear)


class _CachedRounds(Rounds):
    """Rounds that are measured on cached validation features. They remember the best head."""

    def __init__(self, problem: Problem, held: Held, settings: Settings, drawable: Tensor) -> None:
        super().__init__(problem.objective, settings)
        self.best_head = problem.linear
        self._drawable = drawable
        self._rows = problem.rows[problem.usable(held)]
        # The features are fixed, so they are summed once. Each round replaces only the confusion.
        self._counts = Counts(problem.task)
        for first in range(0, len(self._rows), CHUNK):
            part = self._rows[first : first + CHUNK]
            self._counts.add(part.targets, part.labels, part.features)

    def measure(self, head: Head) -> Report:
        assert head.weight is not None
        targets = self._rows.targets
        predicted = head.predict(self._rows)
        self._counts.confusion = targets.count(predicted)
        measurement = Measurement(self._counts)
        if targets.units is not None:
            measurement = Measurement(self._counts, targets, predicted)
        report = self.update(measurement, head.weight, head.bias, self._drawable)
        if report.best_round == self.latest:
            self.best_head = head
        return report


def _features_of(pairs: Pairs, splits: Splits) -> Tensor:
    assert splits.training is not None and splits.training.features is not None
    features = splits.training.features[pairs.indices.masked_fill(pairs.pooled, 0)]
    if splits.pool is not None:
        features[pairs.pooled] = splits.pool[pairs.indices[pairs.pooled]]
    return features
