"""From a remedy's trial to its ``Rule``, and the figures that show how its probabilities and referrals do.

All of it uses the logits and features that the comparison holds, so the model does not run again.
"""

from dataclasses import replace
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
from lightning_fax._compare.rule import Rule, RuleDetails
from lightning_fax._compare.trials import Trial
from lightning_fax._data.output_kind import OutputKind
from lightning_fax._model.head import CHUNK, Head
from lightning_fax._model.predicting import ModelFacts
from lightning_fax._util.checks import UsageError
from lightning_fax._util.version import VERSION

_SHARES = (0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)  # of the cases, for the chart of referrals


def rule_of(
    problem: Problem,
    method: str,
    trial: Trial,
    present: Head | None = None,
    model: ModelFacts | None = None,
) -> Rule:
    """Return a method's rule for the outputs as they were compared, or for a model whose head is now ``present``."""
    splits = problem.splits
    task = problem.task
    start = problem.start.to("cpu")
    in_model = present or start
    if method == "as_is" and _same_weight(in_model, start) and not _offsets(start, in_model).any():
        head, factor = Head(None, torch.zeros(task.num_classes)), 1.0
    else:
        head, factor = _rule_head(problem, start if method == "as_is" else trial.head, in_model)
        if method == "as_is" and start.weight is not None:
            # That trial's calibration and margin are on the scale of the model's own logits.
            undone = _logit_factor(problem) or 1.0
            assert head.bias is not None
            head = Head(None if head.weight is None else head.weight / undone, head.bias / undone)
            factor = 1.0

    model = model or ModelFacts()
    if model.head is not None and in_model.bias is not None:
        # JSON has no minus infinity, and `close` reads it as 0.
        model = replace(model, head_bias=in_model.bias.nan_to_num(0, 0, 0).tolist())
    rows = splits.validation
    takes_features = head.weight is not None
    kind = rows.kind
    if start.weight is not None:  # a head of zeros looks like a single logit
        kind = replace(kind, single=len(start.weight) == 1)
    scale, calibration_bias = fit_calibration(trial.out_of_fold, problem.targets)
    details = RuleDetails(
        task,
        head,
        factor,
        scale,
        calibration_bias + _towards_prior(problem),
        trial.least_margin,
        kind=OutputKind() if takes_features else kind,
        columns=rows.feature_names if takes_features else rows.logit_names,
        model=model,
        familiarity=problem.familiarity,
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


def _same_weight(one: Head, other: Head) -> bool:
    if one.weight is None or other.weight is None:
        return one.weight is other.weight
    return torch.equal(one.weight, other.weight)


def _offsets(wanted: Head, in_model: Head) -> Tensor:
    if wanted.bias is None or in_model.bias is None:
        return torch.zeros(wanted.num_classes)
    return wanted.offsets_from(in_model).float()


def _rule_head(problem: Problem, wanted: Head, in_model: Head) -> tuple[Head, float]:
    """Return a rule's head and factor: offsets on the model's outputs where those will do, and else a whole head."""
    size = problem.task.num_classes
    factor = 1.0 if wanted.weight is None else _logit_factor(problem)
    if factor is not None and _same_weight(wanted, in_model):
        return Head(None, _offsets(wanted, in_model)), factor
    assert wanted.weight is not None
    missing = size - len(wanted.weight)  # a single logit stands for (0, logit)
    bias = torch.zeros(size) if wanted.bias is None else F.pad(wanted.bias.float(), (missing, 0))
    return Head(F.pad(wanted.weight.float(), (0, 0, missing, 0)), bias), 1.0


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
