"""How far to trust the scores of several classifiers that predicted the same rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fax._analysis import bootstrap
from lightning_fax._analysis.reports import score_rows
from lightning_fax.objectives._base import TOLERANCE, Objective


class Estimates(NamedTuple):
    intervals: dict[str, tuple[float, float]]
    tied: tuple[str, ...]
    estimate: float


def estimate(
    objective: Objective,
    labels: Tensor,
    predictions: Mapping[str, Tensor],
    num_classes: int,
    *,
    best: str,
    eligible: Sequence[str],
    groups: Tensor | None = None,
    num_groups: int = 1,
    units: Tensor | None = None,
) -> Estimates:
    """Return each method's 95% interval, the methods tied with ``best``, and the value to expect from it."""
    shape = (num_classes, num_classes) if groups is None else (num_groups, num_classes, num_classes)
    cells = labels if groups is None else groups * num_classes + labels
    runs = {name: found.view(-1, len(labels)) for name, found in predictions.items()}
    values = {
        name: score_rows(objective, labels, found, num_classes, groups=groups, num_groups=num_groups).value
        for name, found in runs.items()
    }
    sized = objective.bind(sample_size=len(labels))

    def value(counts: Tensor) -> float:
        return float(sized((counts if groups is None or sized.needs_groups else counts.sum(0)) / len(labels)))

    with torch.no_grad():
        draws = dict(zip(runs, bootstrap.resampled(value, cells, list(runs.values()), shape).T, strict=True))
    behind = {name: bootstrap.interval(values[best] - values[name], draws[best] - draws[name]) for name in eligible}
    intervals = {name: _within_reach(values[name], draws[name]) for name in runs}
    return Estimates(intervals, tuple(n for n in eligible if n != best and behind[n][0] < TOLERANCE), values[best])


def interval_of(
    objective: Objective,
    labels: Tensor,
    predicted: Tensor,
    num_classes: int,
    *,
    groups: Tensor | None = None,
    num_groups: int = 1,
    units: Tensor | None = None,
) -> tuple[float, float]:
    """Return the 95% interval of one classifier's value."""
    rows = {"groups": groups, "num_groups": num_groups, "units": units}
    return estimate(objective, labels, {"": predicted}, num_classes, best="", eligible=[""], **rows).intervals[""]


def with_sample_size(
    objective: Objective,
    labels: Tensor,
    num_classes: int,
    *,
    groups: Tensor | None = None,
    num_groups: int = 1,
    units: Tensor | None = None,
) -> Objective:
    """Return the objective, bound so that ``confidence`` allows for rows that belong together."""
    return objective.bind(sample_size=len(labels))


def _within_reach(value: float, draws: Tensor) -> tuple[float, float]:
    low, high = bootstrap.interval(value, draws)
    return (max(low, 0), min(high, 1)) if draws.min() > -TOLERANCE and draws.max() < 1 + TOLERANCE else (low, high)
