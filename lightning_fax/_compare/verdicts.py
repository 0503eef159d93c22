"""The one verdict on a method's requirements, and the predictions on which it rests.

Each fold has a head of its own, which meets the requirements on other rows and with other offsets than the final head.
Where a requirement decides an offset, the folds' predictions would therefore describe a rule that nobody gets. So
those offsets are the final head's, which the confidence bounds allow for. The weights, and the offsets that were tuned
for the objective, stay cross-fitted.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_fax._compare.offsets.floors import noise_of
from lightning_fax._compare.problem import Problem
from lightning_fax._compare.referral import decided, least_margin, offsets_for_referral
from lightning_fax._scoring.ordering import standing
from lightning_fax._scoring.scores import Scores
from lightning_fax.objectives._checks import FloorCheck

_WORST_FIRST = ["missed", "not confirmed", "holds"]


def overall_verdict(scores: Scores) -> str:
    """Return the worst verdict. A user's own objective may have a violation and list no requirements."""
    if scores.violation and all(check.met for check in scores.constraints):
        return "missed"
    verdicts = (check.verdict for check in scores.constraints)
    return min(verdicts, key=_WORST_FIRST.index, default="not confirmed")


def judged_predictions(
    problem: Problem, logits: Tensor, fold_offsets: Sequence[Tensor], cross_fitted: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the predictions that stand for a final head on new data, and offsets that it still needs, if any.

    Args:
        problem: A problem with requirements.
        logits: Out-of-fold logits with the final head's offsets.
        fold_offsets: For each fold, by how much its head's offsets differ from those.
        cross_fitted: Each row's prediction by the head of its own fold.
    """
    final = _predictions(problem, logits)
    final_scores = problem.scores(final)
    unmet = [check for check in problem.scores(cross_fitted).constraints if not check.met]
    is_fixed = _classes_of(problem, [*filter(_binds, final_scores.constraints), *unmet])
    if is_fixed.all():
        return final, None

    predicted = cross_fitted
    if is_fixed.any():
        logits_by_fold = logits.clone()
        for fold, offsets in enumerate(fold_offsets):
            # With one class a sample, a shift that all other classes share would move the fixed.
            shared = problem.task.choose(one_class=float(offsets[~is_fixed].mean()), tags=0.0)
            logits_by_fold[problem.folds == fold] += (offsets - shared).masked_fill(is_fixed, 0)
        predicted = _predictions(problem, logits_by_fold)
        scores = problem.scores(predicted)
        if standing(scores) < standing(final_scores) and _may_mend(problem, scores):
            extra = _offsets_to_meet(problem, logits_by_fold, final_scores)
            mended_scores = problem.scores(_predictions(problem, logits + extra))
            mended = _predictions(problem, logits_by_fold + extra)
            # Meeting a requirement costs value. A gain shows that many offsets fitted these rows.
            gain = problem.scores(mended).value - scores.value
            is_overfitted = gain > noise_of(scores.value, problem.targets) / 2
            if standing(mended_scores) >= standing(final_scores) and not is_overfitted:
                return mended, extra

    # The folds cannot vouch for a final head that does worse on the very rows that tuned it.
    is_worse = standing(final_scores) < standing(problem.scores(predicted))
    return final if is_worse else predicted, None


def _predictions(problem: Problem, logits: Tensor) -> Tensor:
    task = problem.task
    return decided(task, logits, least_margin(task, logits, problem.refer))


def _binds(check: FloorCheck) -> bool:
    """Return whether a requirement has so little room that it, and not the objective, has set the offsets."""
    margin = 0 if check.bound is None else abs(check.observed - check.bound)
    return check.slack < margin / 2


def _classes_of(problem: Problem, checks: Iterable[FloorCheck]) -> Tensor:
    """Return a mask of the classes whose offsets these requirements are about."""
    task = problem.task
    has_one_threshold = task.num_classes == task.choose(one_class=2, tags=1)
    mask = torch.zeros(task.num_classes, dtype=torch.bool)
    for check in checks:
        if has_one_threshold:
            mask[:] = True
        elif check.label is not None:
            mask[check.label] = True
    return mask


def _may_mend(problem: Problem, scores: Scores) -> bool:
    """Return whether more offsets may be tuned on these rows. Many together could confirm a value by chance."""
    if problem.start.bias is None or problem.task.choose(one_class=False, tags=True):
        return False
    unmet = [check for check in scores.constraints if not check.met]
    return all(check.label is not None or check.confidence is None for check in unmet)


def _offsets_to_meet(problem: Problem, logits: Tensor, final_scores: Scores) -> Tensor:
    """Return the smallest offsets with which these logits meet the requirements as well as the final head does."""
    if final_scores.violation:
        problem = problem.with_facts(with_margins=False)
    if problem.refer:
        every_row = torch.ones(len(logits), dtype=torch.bool)
        return offsets_for_referral(problem, logits, every_row, only_floors=True)
    return problem.offsets(logits.to(problem.device), only_floors=True)
