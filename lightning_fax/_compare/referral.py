"""Sending the cases nearest the decision boundary to a person, and meeting the requirements on the rest."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_fax._compare.problem import NONE_HELD, Problem
from lightning_fax._compare.rule import margins
from lightning_fax._compare.tagging import problem_of
from lightning_fax._data.logits import predictions
from lightning_fax.objectives import Objective

REFERRED = -1  # in place of a predicted class
_ROUNDS = 3
_STEPS = sorted({*torch.linspace(0, 1, 11).tolist(), 0.01, 0.02, 0.05, 1.5})


def least_margin(scores: Tensor, share: float, multilabel: bool = False) -> float:
    """Return the margin below which at most ``share`` of these rows lie."""
    return (
        float(margins(scores, multilabel).sort().values[int(share * len(scores))])
        if share
        else 0.0
    )


def decided(scores: Tensor, margin: float, multilabel: bool = False) -> Tensor:
    """Return each row's class or flags, which are ``REFERRED`` for a case that goes to a person."""
    predicted = predictions(scores, multilabel)
    if margin:
        predicted[margins(scores, multilabel) < margin] = REFERRED
    return predicted


def on_scores(
    problem: Problem, scores: Tensor, rows: Tensor, objective: Objective | None = None
) -> Problem:
    """Return the problem of finding offsets for these scores of the validation rows, on some of the rows."""
    split = replace(problem.splits.validation, features=scores[:, :0], logits=scores)[rows]
    return problem_of(
        objective or problem.objective, replace(problem.splits, validation=split, training=None)
    )


def offsets_for_referral(problem: Problem, scores: Tensor, rows: Tensor, share: float) -> Tensor:
    """Return offsets under which the requirements hold, and only just, on the rows that are not referred.

    Moving the boundary changes which rows are referred. So the offsets that suit the rows now kept give only a
    direction, and each step along it is scored with its own referrals.
    """
    whole, offsets = on_scores(problem, scores, rows), scores.new_zeros(scores.shape[1])
    several = problem.splits.multilabel

    def merit(candidate: Tensor) -> tuple[float, float]:
        moved = scores[rows] + candidate
        return whole.rank_key(
            decided(moved, least_margin(moved, share, several), several), NONE_HELD
        )

    for _ in range(_ROUNDS):
        moved = scores + offsets
        kept = rows & (margins(moved, several) >= least_margin(moved[rows], share, several))
        direction = on_scores(problem, moved, kept).offsets(moved[kept], NONE_HELD)
        if not (step := max(_STEPS, key=lambda step: merit(offsets + step * direction))):
            break
        offsets = offsets + step * direction
    return offsets
