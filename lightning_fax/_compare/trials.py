"""Cross-fitting: trying a remedy so that every validation row is predicted by a head that never used it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_fax._compare.problem import NONE_HELD, Problem
from lightning_fax._compare.referral import decided, least_margin, offsets_for_referral
from lightning_fax._compare.remedies import AS_IS, Remedy
from lightning_fax._compare.retraining import Retraining
from lightning_fax._compare.verdicts import judged_predictions
from lightning_fax._data.targets import FOLDS
from lightning_fax._model.head import Head
from lightning_fax._scoring.score import score
from lightning_fax._scoring.scores import Scores

_NO_HEAD = Head(None, None)
_NO_LOGITS = torch.empty(0)


@dataclass(frozen=True)
class Trial:
    """How one method did.

    Attributes:
        predictions: Its prediction for each validation sample, or runs by samples where it ran with several seeds.
        seconds: What it took.
        test: Its scores on test data.
        views: Its scores on other views of the validation data, by name.
        head: A remedy's final head, which used all validation rows. Whole training runs have none.
        out_of_fold: Each validation row's logits from a head that never used it, moved and scaled like the final one.
        least_margin: The margin below which the final head refers a case.
        validation: The scores of ``predictions``, where the method's requirements have margins of their own.
    """

    predictions: Tensor
    seconds: float
    test: Scores | None = None
    views: Mapping[str, Scores] = field(default_factory=dict)
    head: Head = _NO_HEAD
    out_of_fold: Tensor = _NO_LOGITS
    least_margin: float = 0.0
    validation: Scores | None = None


def cross_fit(problem: Problem, retraining: Retraining, remedy: Remedy) -> Trial:
    """Predict each fold with a head that never used it, and then fit the head that uses all rows."""
    began = time.perf_counter()
    splits = problem.splits
    task = problem.task
    has_requirements = problem.objective.has_requirements
    if has_requirements and not remedy.only_shifts:
        problem = problem.with_facts(refitted=True)
    heads = [remedy.fit(problem, retraining, frozenset({fold})) for fold in range(FOLDS)]
    # Thresholds only shift the model's own logits, which are unseen already and may be too large
    # to copy.
    is_threshold = task.choose(one_class=False, tags=remedy.only_shifts)
    out_of_fold = problem.logits if is_threshold else _out_of_fold(problem, heads)
    may_move = has_requirements and remedy is not AS_IS

    def finished(head: Head, rows: Tensor) -> tuple[Head, Tensor, float]:
        """Choose on ``rows`` which cases to refer. Return the head, its out-of-fold logits and its least margin."""
        logits = out_of_fold(head)
        if not problem.refer:
            return head, logits, 0.0
        if may_move and head.bias is not None:
            offsets = offsets_for_referral(problem, logits, rows)
            head = head.shifted(offsets)
            logits = logits + offsets
        return head, logits, least_margin(task, logits[rows], problem.refer)

    predicted = torch.empty_like(problem.targets.labels)
    on_full = torch.empty_like(predicted)
    for fold, head in enumerate(heads):
        rows = problem.folds == fold
        margin = 0.0
        if problem.refer:
            head, _, margin = finished(head, ~rows)
            heads[fold] = head
        predicted[rows] = decided(task, head.logits(splits.validation[rows]), margin)
        if splits.full is not None:
            on_full[rows] = decided(task, head.logits(splits.full[rows]), margin)
    views = {} if splits.full is None else {"full": problem.scores(on_full)}

    head = remedy.fit(problem, retraining, NONE_HELD)
    head, logits, margin = finished(head, problem.usable(NONE_HELD))
    if may_move:
        # The logits on which the final head's offsets were chosen.
        judged = logits
        if remedy.only_shifts:
            judged = problem.logits(head).cpu()
        elif not problem.refer:
            judged = retraining.out_of_fold_logits.get(head, logits)
        fold_offsets = _fold_offsets(problem, heads, head)
        predicted, extra = judged_predictions(problem, judged, fold_offsets, predicted)
        if extra is not None:
            head = head.shifted(extra)
            logits = logits + extra
            margin = least_margin(task, logits, problem.refer)
    scores = problem.scores(predicted)
    seconds = time.perf_counter() - began

    test = None
    if problem.test is not None:
        on_test = decided(task, head.logits(problem.test), margin)
        test = score(problem.objective, problem.test.targets, on_test, test=True)
    return Trial(predicted, seconds, test, views, head.to("cpu"), logits, margin, scores)


def _fold_offsets(problem: Problem, heads: Sequence[Head], final: Head) -> list[Tensor]:
    """Return by how much each fold's head has other offsets than the final one, on the scale of that."""
    final_centre, final_spread = _moments(problem.logits(final))
    moments = (_moments(problem.logits(head)) for head in heads)
    return [(centre * final_spread / spread - final_centre).cpu() for centre, spread in moments]


def _out_of_fold(problem: Problem, heads: Sequence[Head]) -> Callable[[Head], Tensor]:
    """Return the function that gives each validation row the logits of its fold's head, on the scale of any head.

    The folds' heads differ in their offsets and their scale, and so does the final one. The logits are kept without
    either, so that they can stand for what any of those heads would give on new rows.
    """
    first_row = heads[0].logits(problem.splits.validation[:1])
    shape = len(problem.targets), problem.task.num_classes
    standardised = first_row.new_empty(shape, device=problem.device)
    for fold, head in enumerate(heads):
        logits = problem.logits(head)
        centre, spread = _moments(logits)
        rows = problem.folds == fold
        standardised[rows] = (logits[rows] - centre) / spread

    def like(head: Head) -> Tensor:
        centre, spread = _moments(problem.logits(head))
        return (standardised * spread + centre).cpu()

    return like


def _moments(logits: Tensor) -> tuple[Tensor, float]:
    """Return each class's mean logit, and the typical spread among a row's logits."""
    finite = logits.nan_to_num(0, 0, 0)
    centre = finite.mean(0)
    return centre, float((finite - centre).var(1).mean().sqrt()) or 1.0
