"""From each method's predictions to a ``Comparison``: the best, its ties, and the intervals."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._analysis import bootstrap
from lightning_fax._analysis.comparison import Comparison
from lightning_fax._analysis.reports import Scores, accuracy_of, score
from lightning_fax.objectives._base import TOLERANCE, Objective, with_group_names


@dataclass(frozen=True)
class Trial:
    """How one method did.

    Attributes:
        predictions: Its class for each validation sample, or runs by samples where it ran with several seeds.
        seconds: What it took.
        test: Its scores on test data.
        landed: Its final model's scores on the validation data, where ``predictions`` are cross-fitted. They say
            whether the floors can be met.
        views: Its scores on other views of the validation data, by name.
    """

    predictions: Tensor
    seconds: float
    test: Scores | None = None
    landed: Scores | None = None
    views: Mapping[str, Scores] = field(default_factory=dict)


def build_comparison(
    objective: Objective,
    trials: Mapping[str, Trial],
    labels: Tensor,
    num_classes: int,
    *,
    groups: Tensor | None = None,
    num_groups: int = 1,
    view: str | None = None,
    notes: Sequence[str] = (),
    apply: Callable[[nn.Module, str], None] | None = None,
) -> Comparison:
    """Score and rank ``trials`` by a bound objective, and equals by accuracy. Then the earlier, simpler one wins."""
    shape = (num_classes, num_classes) if groups is None else (num_groups, num_classes, num_classes)
    cells = labels if groups is None else groups * num_classes + labels
    runs = {name: trial.predictions.view(-1, len(labels)) for name, trial in trials.items()}
    counts = {
        name: (cells * num_classes + found).flatten().bincount(minlength=num_groups * num_classes**2).view(shape)
        for name, found in runs.items()
    }
    validation = {name: score(objective, found) for name, found in counts.items()}
    landed = {name: trial.landed or validation[name] for name, trial in trials.items()}
    least = min(scores.violation for scores in landed.values())
    eligible = [name for name, scores in landed.items() if scores.violation < least + TOLERANCE]
    highest = max(validation[name].value for name in eligible)
    level = [name for name in eligible if not validation[name].value < highest - TOLERANCE]  # common for a minimum
    best = max(level, key=lambda name: accuracy_of(validation[name]))

    sized = objective.bind(sample_size=len(labels))

    def value(counts: Tensor) -> float:
        return float(sized((counts if groups is None or sized.needs_groups else counts.sum(0)) / len(labels)))

    with torch.no_grad():
        columns = bootstrap.resampled(value, cells, list(runs.values()), shape)
    draws = dict(zip(runs, columns.T, strict=True))
    behind = {n: bootstrap.interval(validation[best].value - validation[n].value, draws[best] - draws[n]) for n in runs}
    has_floors = any(scores.constraints or scores.violation for scores in landed.values())
    views = dict.fromkeys(key for trial in trials.values() for key in trial.views)
    return Comparison(
        validation,
        {name: trial.test for name, trial in trials.items() if trial.test is not None},
        best,
        tuple(name for name in eligible if name != best and behind[name][0] < TOLERANCE),
        {name: _within_reach(scores.value, draws[name]) for name, scores in validation.items()},
        {name: not scores.violation for name, scores in landed.items()} if has_floors else {},
        {name: trial.seconds for name, trial in trials.items()},
        view,
        {key: {name: trial.views[key] for name, trial in trials.items() if key in trial.views} for key in views},
        tuple(notes),
        _apply=apply,
    )


def interval_of(objective: Objective, scores: Scores) -> tuple[float, float]:
    """Return the 95% interval of one classifier's value, by the same bootstrap."""
    places = scores.counts.nonzero()
    *groups, labels, predicted = places.repeat_interleave(scores.counts[tuple(places.T)], 0).T.contiguous()
    bound, options = objective.bind(class_names=scores.class_names), dict[str, Any]()
    if scores.group_names:
        bound = with_group_names(bound, scores.group_names)
        options = {"groups": groups[0], "num_groups": len(scores.group_names)}
    return build_comparison(bound, {"": Trial(predicted, 0)}, labels, len(scores.confusion), **options).intervals[""]


def _within_reach(value: float, draws: Tensor) -> tuple[float, float]:
    """An objective that stays in [0, 1] gets an interval that does."""
    low, high = bootstrap.interval(value, draws)
    return (max(low, 0), min(high, 1)) if draws.min() > -TOLERANCE and draws.max() < 1 + TOLERANCE else (low, high)
