"""What a comparison keeps in memory, so that rules and charts need no second pass of the model."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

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
from lightning_fax._compare.problem import NONE_HELD, Problem
from lightning_fax._compare.referral import decided, least_margin, on_scores
from lightning_fax._compare.remedies import ON_LOGITS
from lightning_fax._compare.rule import Rule, as_probabilities, margins
from lightning_fax._data.groups import overlap_of
from lightning_fax._data.splits import Split
from lightning_fax._model.head import HeadWeights, Shift
from lightning_fax._scoring.scores import Scores
from lightning_fax._util.checks import UsageError
from lightning_fax._util.version import VERSION
from lightning_fax.objectives import AtPrior, Objective
from lightning_fax.objectives._constrained import ObjectiveWrapper
from lightning_fax.objectives._variants import constraints_of, with_confidence, with_level

SHIFTING = (*ON_LOGITS, "threshold")  # the methods that only add a number to each logit
_SHARES = (
    0.0,
    0.02,
    0.05,
    0.1,
    0.2,
    0.3,
    0.5,
)  # of the cases, for the chart of what referring gains
_EASIER, _HARDER = (
    (0.33, 0.22, 0.11, 0.055),
    (0.25, 0.5, 0.75),
)  # of the way from a required level to either end


class Fit(NamedTuple):
    """What a remedy made.

    Attributes:
        head: Its final head, which used all validation rows.
        out_of_fold: Each validation row's scores from a head that never used it, moved and scaled like the final one.
        least_margin: The margin below which a case is referred.
    """

    head: HeadWeights
    out_of_fold: Tensor
    least_margin: float


@dataclass(frozen=True)
class Outcome:
    """The methods named in ``DETAILS`` return plain values, which a stored ``Comparison`` keeps."""

    DETAILS: ClassVar = ("calibration", "referral_curve", "requirement_curve", "confidence")

    problem: Problem
    fits: Mapping[str, Fit]
    best: str
    refer: float

    def rule(self, method: str, applied: bool = False) -> Rule:
        """Return the rule for the outputs as they were compared, or for those of the model once it is ``applied``."""
        problem, splits, fit = self.problem, self.problem.splits, self.fits[method]
        head, factor = fit.head, self._logit_factor
        if isinstance(head, Shift):
            factor = 1.0
        if factor is not None and (applied or method in SHIFTING):
            bias = torch.zeros(splits.num_classes)
            if not applied and method != "as_is":
                bias = head.offsets_from(problem.start.to("cpu"))
            takes, weight = "logits", torch.tensor(factor)
        else:
            missing = splits.num_classes - len(head.weight)  # a single logit stands for (0, logit)
            bias = torch.zeros(len(head.weight)) if head.bias is None else head.bias
            takes, weight, bias = (
                "features",
                F.pad(head.weight, (0, 0, missing, 0)),
                F.pad(bias, (missing, 0)),
            )
        scale, calibration = fit_calibration(fit.out_of_fold, splits.validation.labels)
        sizes = {
            "training": 0 if splits.train_counts is None else int(splits.train_counts.sum()),
            "validation": len(splits.validation.labels),
            "test": 0 if splits.test is None else len(splits.test.labels),
        }
        about = {
            "objective": problem.objective._title,
            "method": method,
            "refer": self.refer,
            "samples": sizes,
            "version": VERSION,
        }
        calibration = calibration + self._towards_prior
        numbers = weight.float(), bias.float(), scale, calibration, fit.least_margin
        squashed = splits.from_probabilities and takes == "logits"
        return Rule(takes, splits.class_names, about, *numbers, splits.multilabel, squashed)

    def best_scores(self, split: str) -> Tensor:
        """Return the best method's scores on "test", or its out-of-fold scores on "validation"."""
        test, fit = self.problem.splits.test, self.fits[self.best]
        return fit.head.logits_of(test) if split == "test" and test else fit.out_of_fold

    def calibration(self) -> dict[str, Any]:
        """Return the reliability of the best method's probabilities, with and without the rule, on unseen rows."""
        name = "validation" if self.problem.splits.test is None else "test"
        scores, rule = self.best_scores(name), self.rule(self.best)
        rows = slice(None, None, 1 + scores.numel() // MOST_ENTRIES if rule.multilabel else 1)
        split, scores = getattr(self.problem.splits, name)[rows], scores[rows]
        found = {
            "rule": rule._calibration_scale * scores
            + rule._calibration_bias
            - self._towards_prior,
            "uncalibrated": scores,
        }
        if "as_is" in self.fits:
            found["as_is"] = self.fits["as_is"].head.logits_of(split)
        bins = {
            key: reliability(as_probabilities(part, rule.multilabel), split.labels)
            for key, part in found.items()
        }
        errors = {key: calibration_error(rows) for key, rows in bins.items()}
        return {
            "split": name,
            "bins": bins,
            "errors": errors,
            "group": self._worst_group(name, split, found["rule"]),
        }

    def _worst_group(self, name: str, split: Split, logits: Tensor) -> list[Any] | None:
        """Return the group and class whose mean probability is most surely off, that mean, and the observed share."""
        splits = self.problem.splits
        names = splits.test_group_names if name == "test" else splits.group_names
        if split.groups is None or names is None or split.labels.ndim > 1 or overlap_of(names):
            return None
        if (bias := largest_group_bias(logits.softmax(1), split.labels, split.groups)) is None:
            return None
        group, label, stated, observed = bias
        return [
            names[group],
            splits.class_names[label] if splits.class_names else f"class {label}",
            stated,
            observed,
        ]

    def referral_curve(self) -> list[list[float]]:
        """Return the best method's objective on the validation cases that are kept, for each share that is referred."""
        scores, curve = self.fits[self.best].out_of_fold, []
        several = self.problem.splits.multilabel
        for share in sorted({*_SHARES, self.refer}):
            try:
                predicted = decided(scores, least_margin(scores, share, several), several)
                curve.append([share, self.problem.scores(predicted).value])
            except UsageError:  # a user's function is undefined on the rows that are left
                break
        return curve

    def requirement_curve(self) -> dict[str, Any] | None:
        """Return the objective at other levels of the first requirement, where those can be met."""
        objective = self.problem.objective
        if not constraints_of(objective):
            return None
        checks = self._retuned(objective).constraints
        floor, at_most = checks[0].floor, checks[0].at_most
        best, worst = (0.0, 1.0) if at_most else (1.0, 0.0)
        if not 0 < floor < 1:  # not a rate, or one with no room to one side
            best, worst = (
                floor + side * (abs(floor) or 1) / 2 for side in ((-1, 1) if at_most else (1, -1))
            )
        steps = [
            *((worst - floor) * share for share in _EASIER),
            0,
            *((best - floor) * share for share in _HARDER),
        ]
        levels = sorted({floor + round(step, 2 if abs(step) > 0.04 else 3) for step in steps})
        points = []
        for level in levels:
            with suppress(UsageError):  # the level is out of the requirement's range
                scores = self._retuned(with_level(objective, 0, level))
                points += [] if scores.violation else [[level, scores.value]]
        is_one = len(checks) == len(constraints_of(objective))
        return {
            "subject": checks[0].subject if is_one else "level",
            "floor": floor,
            "points": points,
        }

    def confidence(self) -> dict[str, Any] | None:
        """Return whether the requirements could be confirmed at 95%, and how much of the objective that would cost."""
        objective = self.problem.objective
        if all(constraint.confidence for constraint in constraints_of(objective)):
            return None
        try:
            now, confirmed = self._retuned(objective), self._retuned(with_confidence(objective))
        except UsageError:  # a requirement on a user's function has no confidence bound
            return None
        return {
            "reachable": not confirmed.violation,
            "loss": max(now.value - confirmed.value, 0.0),
        }

    def _retuned(self, objective: Objective) -> Scores:
        """Return the best method's validation scores, with its offsets tuned for another objective."""
        fit, several = self.fits[self.best], self.problem.splits.multilabel
        kept = ~(margins(fit.out_of_fold, several) < fit.least_margin)
        problem, scores = (
            on_scores(self.problem, fit.out_of_fold, kept, objective),
            fit.out_of_fold[kept],
        )
        return problem.scores(decided(scores + problem.offsets(scores, NONE_HELD), 0, several))

    @cached_property
    def _logit_factor(self) -> float | None:
        """What the model's logits must be multiplied by to equal its head's, as after a temperature, if anything."""
        split, start = self.problem.splits.validation[:2048], self.problem.start
        if split.logits is None:
            return None
        own, real = start.logits_of(split), Shift.zero(split.logits).logits_of(split)
        live = own.isfinite().all(0) & real.isfinite().all(0)
        own, real = own[:, live], real[:, live]
        if not self.problem.splits.multilabel:  # what all classes of a row share does not count
            own, real = (values - values.mean(1, keepdim=True) for values in (own, real))
        factor = float(((own * real).sum() / real.square().sum()).nan_to_num(1))
        factor = 1.0 if abs(factor - 1) < 0.005 else factor
        return factor if (own - factor * real).norm() <= 0.02 * own.norm() else None

    @cached_property
    def _towards_prior(self) -> Tensor:
        """What takes log probabilities from the validation data's class frequencies to those of an ``AtPrior``."""
        objective, splits = self.problem.objective, self.problem.splits
        while isinstance(objective, ObjectiveWrapper) and not isinstance(objective, AtPrior):
            objective = objective._inner
        if not isinstance(objective, AtPrior):
            return torch.zeros(splits.num_classes)
        seen = splits.validation.labels.bincount(minlength=splits.num_classes).double()
        wanted = objective._shares(seen / seen.sum())
        return (
            (wanted / wanted.sum() / (seen / seen.sum()))
            .where(seen > 0, 1)
            .clamp_min(1e-30)
            .log()
            .float()
        )
