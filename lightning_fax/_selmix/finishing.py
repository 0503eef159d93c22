"""Offsets finish the job: sampling turns the boundary, and one number a class then lands it."""

import dataclasses
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_fax._analysis.counts import Counts
from lightning_fax._analysis.offsets import useful_offsets
from lightning_fax._analysis.reports import Report, Scores, score
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import TOLERANCE

NO_BIAS = "No offsets were tried, as the head has no bias to add them to."


def with_offsets(
    objective: Objective, report: Report, candidates: Iterable[tuple[int, Tensor, Tensor, Tensor | None]]
) -> Report:
    """Return the report with the best candidate as its result, if one beats the best round with useful offsets.

    Args:
        objective: The bound objective.
        report: The rounds, without offsets.
        candidates: A round's number, and its validation logits, labels and groups.
    """
    for number, logits, labels, groups in candidates:
        offsets = useful_offsets(objective, logits, labels, groups)
        if offsets.any():
            counts = Counts(report.best.group_names)
            counts.add(labels, logits + offsets, groups=groups)
            if is_better(scores := score(objective, counts.confusion), report.best):
                report = dataclasses.replace(report, best=scores, best_round=number, offsets=tuple(offsets.tolist()))
    return report


def add_offsets(bias: Tensor, offsets: Sequence[float]) -> Tensor:
    """Return the head's new bias. A single logit gets the difference of its two classes' offsets."""
    added = torch.tensor(offsets, dtype=torch.float64)
    return (bias.detach().cpu().double() + (added.diff() if len(bias) == 1 else added)).to(bias.dtype).to(bias.device)


def is_better(scores: Scores, other: Scores) -> bool:
    """Least violation first, then highest value."""
    closer = other.violation - scores.violation
    return closer > TOLERANCE or (closer > -TOLERANCE and scores.value > other.value)
