"""From a remedy's trial to its ``Rule``, and the figures that show how its probabilities and referrals do.

All of it uses the logits and features that the comparison holds, so the model does not run again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._compare.calibration import (
    MOST_ENTRIES,
    calibration_error,
    fit_calibration,
    largest_group_bias,
    reliability,
)
from lightning_fax._compare.problem import Problem
from lightning_fax._compare.referral import referring
from lightning_fax._compare.remedies import remedies_for
from lightning_fax._compare.rule import Rule, RuleDetails
from lightning_fax._compare.trials import Trial
from lightning_fax._model.head import CHUNK, Head
from lightning_fax._util.checks import UsageError
from lightning_fax._util.version import VERSION

_SHARES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)  # of the cases, for the chart of referrals


def rule_of(problem: Problem, method: str, trial: Trial, applied: bool = False) -> Rule:
    """Return the rule for the outputs as they were compared, or for those of the model once it is ``applied``."""
    splits = problem.splits
    task = problem.task
    head = trial.head
    factor = 1.0 if head.weight is None else _logit_factor(problem)
    zeros = torch.zeros(task.num_classes)
    if factor is not None and (applied or method == "as_is"):
        head = Head(None, zeros)
    elif factor is not None and remedies_for(task)[method].only_shifts:
        head = Head(None, head.offsets_from(problem.start.to("cpu")).float())
    else:
        assert head.weight is not None
        missing = task.num_classes - len(head.weight)  # a single logit stands for (0, logit)
        bias = zeros if head.bias is None else F.pad(head.bias.float(), (missing, 0))
        head = Head(F.pad(head.weight.float(), (0, 0, missing, 0)), bias)
        factor = 1.0

    scale, calibration_bias = fit_calibration(trial.out_of_fold, problem.targets)
    gave_probabilities = head.weight is None and splits.validation.probabilities is not None
    details = RuleDetails(
        task,
        head,
        factor,
        scale,
        calibration_bias + _towards_prior(problem),
        trial.least_margin,
        takes_probabilities=task.choose(one_class=False, tags=gave_probabilities),
    )
    about = {
        "objective": problem.objective.title,
        "method": method,
        "refer": problem.refer,
        "samples": {
            "training": 0 if splits.train_counts is None else int(splits.train_counts.sum()),
            "validation": len(splits.validation),
            "test": len(splits.test or ()),
        },
        "version": VERSION,
    }
    return Rule(about, details)


def calibration_figure(problem: Problem, trial: Trial) -> dict[str, Any]:
    """Return the reliability of a remedy's probabilities on unseen rows, with and without its rule."""
    task = problem.task
    test = problem.splits.test
    logits = trial.out_of_fold if test is None else trial.head.logits(test)
    # Where every label counts as a row, some of the samples are enough.
    stride = task.choose(one_class=1, tags=1 + logits.numel() // MOST_ENTRIES)
    rows = (test or problem.splits.validation)[::stride]
    logits = logits[::stride]
    scale, bias = fit_calibration(trial.out_of_fold, problem.targets)
    calibrated = scale * logits + bias
    found = {"rule": calibrated, "uncalibrated": logits, "as_is": rows.logits}
    bins = {
        name: reliability(task.probabilities(values), rows.targets)
        for name, values in found.items()
        if values is not None
    }
    targets = task.choose(one_class=rows.targets, tags=rows.targets.without_groups())
    return {
        "split": "validation" if test is None else "test",
        "bins": bins,
        "errors": {name: calibration_error(own) for name, own in bins.items()},
        "group": largest_group_bias(calibrated, targets),
    }


def referral_curve(problem: Problem, trial: Trial) -> list[list[float]]:
    """Return each of several shares of referred cases, with the objective on the validation cases that are kept."""
    curve = []
    for share in sorted({*_SHARES, problem.refer}):
        try:
            scores = problem.scores(referring(problem.task, trial.out_of_fold, share))
        except UsageError:  # a user's function is undefined on the rows that are left
            break
        curve.append([share, scores.value])
    return curve


def _logit_factor(problem: Problem) -> float | None:
    """Return what the model's logits must be multiplied by to equal its head's, or None if no factor does that."""
    rows = problem.splits.validation[:CHUNK]
    if rows.logits is None:
        return None
    of_head = problem.start.logits(rows)
    live = of_head.isfinite().all(0) & rows.logits.isfinite().all(0)
    of_head = problem.task.centred(of_head[:, live])
    of_model = problem.task.centred(rows.logits[:, live])
    factor = float(((of_head * of_model).sum() / of_model.square().sum()).nan_to_num(1))
    if abs(factor - 1) < 0.005:
        factor = 1.0
    return factor if (of_head - factor * of_model).norm() <= 0.02 * of_head.norm() else None


def _towards_prior(problem: Problem) -> Tensor | float:
    """Return what takes log probabilities from the validation data's class frequencies to those of an ``AtPrior``."""
    counts = problem.targets.class_counts().double()
    seen = counts / counts.sum()
    wanted = problem.objective.wanted_prior(seen)
    if wanted is None:
        return 0.0
    ratios = (wanted / wanted.sum() / seen).where(seen > 0, 1)
    return ratios.clamp_min(1e-30).log().float()
