"""Sending the cases nearest the decision boundary to a person, and meeting the requirements on the rest."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_fax._compare.problem import Problem
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.task import UNLABELED, Task

_ROUNDS = 3
_STEPS = sorted({*torch.linspace(0, 1, 11).tolist(), 0.01, 0.02, 0.05, 1.5})


def least_margin(task: Task, logits: Tensor, share: float) -> float:
    """Return the margin below which at most ``share`` of these rows lie."""
    if not share:
        return 0.0
    return float(task.margins(logits).sort().values[int(share * len(logits))])


def decided(task: Task, logits: Tensor, margin: float) -> Tensor:
    """Return each row's prediction, which is -1 for a case that goes to a person."""
    predicted = task.predict(logits)
    if margin:
        predicted[task.margins(logits) < margin] = UNLABELED
    return predicted


def referring(task: Task, logits: Tensor, share: float) -> Tensor:
    """Return each row's prediction, with ``share`` of these rows going to a person."""
    return decided(task, logits, least_margin(task, logits, share))


def offsets_for_referral(
    problem: Problem, logits: Tensor, rows: Tensor, only_floors: bool = False
) -> Tensor:
    """Return offsets under which the requirements hold, and only just, on those of ``rows`` that are not referred.

    Moving the boundary changes which rows are referred. So the offsets that suit the rows now kept give only a
    direction, and each step along it is scored with its own referrals.
    """
    task = problem.task
    logits = logits[rows]
    targets = problem.targets[rows]

    def problem_on(outputs: Outputs) -> Problem:
        splits = replace(problem.splits, validation=outputs)
        return Problem.of(problem.objective, splits, device=problem.device)

    whole = problem_on(Outputs.of(targets, logits))

    def rank_key(offsets: Tensor) -> tuple[float, ...]:
        return whole.rank_key(referring(task, logits + offsets, problem.refer))

    offsets = logits.new_zeros(task.num_classes)
    for _ in range(_ROUNDS):
        moved = logits + offsets
        kept = task.margins(moved) >= least_margin(task, moved, problem.refer)
        on_kept = problem_on(Outputs.of(targets, moved)[kept])
        direction = on_kept.offsets(moved[kept], only_floors=only_floors)
        candidates = [offsets + step * direction for step in _STEPS]
        offsets = max(candidates, key=rank_key)
        if offsets is candidates[0]:  # the step of zero
            break
    return offsets
