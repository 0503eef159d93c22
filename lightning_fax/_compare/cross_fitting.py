"""Trying each remedy, so that every validation row is predicted by a head that never used it."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.outcome import SHIFTING, Fit, Outcome
from lightning_fax._compare.problem import NONE_HELD, Problem
from lightning_fax._compare.ranking import Trial, build_comparison
from lightning_fax._compare.referral import decided, least_margin, offsets_for_referral
from lightning_fax._compare.remedies import METHODS, NO_GROUPS, Remedies, Remedy
from lightning_fax._compare.tagging import (
    MULTILABEL_ONLY,
    ONE_CLASS_ONLY,
    TaggingProblem,
    TaggingRemedies,
)
from lightning_fax._data.folds import FOLDS
from lightning_fax._data.logits import class_counts
from lightning_fax._data.splits import NOT_SCORED, Splits
from lightning_fax._model.head import HeadWeights, Shift
from lightning_fax._scoring import estimates
from lightning_fax._scoring.scores import Scores, score_rows
from lightning_fax._util import limits
from lightning_fax._util.checks import UsageError, choice, number
from lightning_fax._util.text import join_truncated, plain
from lightning_fax.objectives._base import with_group_names

_TABLES = 32  # of counts, that a Comparison and its making hold at once
_FAR_BELOW = 0.05  # of the validation value; a smaller fall on test data gets no note, however certain it is


@dataclass(frozen=True)
class Results:
    """Each remedy's predictions and heads, and why the others were left out."""

    trials: dict[str, Trial]
    fits: dict[str, Fit]
    left_out: dict[str, str]
    refer: float


def asked_methods(methods: str | Sequence[str] | None) -> list[str] | None:
    if methods is None:
        return None
    names = [methods] if isinstance(methods, str) else methods
    return [choice("method", name, (*METHODS, "threshold")) for name in names]


def referred_share(refer: float) -> float:
    if number("refer", refer, 0) >= 1:
        raise UsageError(
            f"`refer` is the share of cases that may go to a person, such as 0.05, but is {refer!r}."
        )
    return float(refer)


def obstacles(
    problem: Problem, remedies: Mapping[str, Remedy], asked: Sequence[str] | None
) -> dict[str, str]:
    """Return why each remedy that does not suit the problem is left out. Raise if the user asked for one of them."""
    splits = problem.splits
    if not splits.multilabel:
        limits.check_classes(splits.num_classes)
        limits.check_memory(
            _TABLES * 8 * splits.num_groups * splits.num_classes**2,
            f"The counts of {splits.num_classes:,} classes",
            "Use `fine_tune_head`, which keeps fewer, or merge rare classes.",
        )
    elif splits.validation.labels.max() < 1:
        raise UsageError(
            "No validation sample has any label, so there is nothing to tune. Check `target_key`."
        )
    if (samples := problem.independent_samples) < 2 * FOLDS:
        apart = (
            ""
            if splits.validation.units is None
            else " once the rows that belong together count as one"
        )
        raise UsageError(
            f"Cross-fitting needs {2 * FOLDS} validation samples or more, and there are {samples}{apart}."
        )
    problem.scores_of(problem.start)  # a fault of the objective shows here
    found = {
        name: reason for name in asked or remedies if (reason := remedies[name].obstacle(problem))
    }
    if asked and found:
        name, reason = next(iter(found.items()))
        raise UsageError(f"The method {name!r} cannot run. {reason}")
    return found


def try_remedies(
    problem: Problem,
    remedies: Mapping[str, Remedy],
    asked: Sequence[str] | None,
    refer: float,
    progress: Callable[[Iterable[str]], Iterable[str]] = iter,
) -> Results:
    """Cross-fit every remedy that can run. One that fails on a fold is left out, unless the user asked for it."""
    results = Results({}, {}, obstacles(problem, remedies, asked), refer)
    shared: Any = (
        TaggingRemedies(problem) if isinstance(problem, TaggingProblem) else Remedies(problem)
    )
    reference = ["as_is"] if problem.splits.validation.logits is not None else []
    names = [
        name
        for name in remedies
        if name in (*reference, *(asked or remedies)) and name not in results.left_out
    ]
    for name in progress(names):
        try:
            results.trials[name], results.fits[name] = _cross_fitted(
                shared, remedies[name], refer, name != "as_is"
            )
        except UsageError as error:
            if asked or name == names[0]:
                raise
            results.left_out[name] = f"It failed on some of the validation rows: {error}"
    if not results.trials:
        raise UsageError(
            f"No remedy can run. {' '.join(dict.fromkeys(results.left_out.values()))}"
        )
    return results


def compare_results(problem: Problem, results: Results) -> Comparison:
    """Rank the remedies, and add what a reader must know about the data."""
    splits, split = problem.splits, problem.splits.validation
    comparison = build_comparison(
        problem.objective,
        results.trials,
        split.labels,
        splits.num_classes,
        **_rows_of(splits, "validation"),
        view=splits.view,
    )
    start = problem.start.to("cpu")
    offsets = {
        name: fit.head.offsets_from(start)
        for name, fit in results.fits.items()
        if name in SHIFTING[1:]
    }
    notes = [*_left_out(results.left_out), *_on_data(problem), *splits.notes]
    outcome = Outcome(problem, results.fits, comparison.best, results.refer)
    interval = _on_test(problem, results.fits[comparison.best], estimates.interval_of)
    fall = _on_fall(comparison, interval) if interval else []
    scored = {"validation": comparison.validation, "test": comparison.test}
    referred = {
        name: _share_left_out(scores[comparison.best], getattr(splits, name).labels)
        for name, scores in scored.items()
        if scores
    }
    return replace(
        comparison,
        notes=(*fall, *notes),
        offsets={name: tuple(values.tolist()) for name, values in offsets.items()},
        refer=results.refer,
        _outcome=outcome,
        _details={
            "test_interval": interval and list(interval),
            "falls_on_test": bool(fall),
            "referred": referred,
        },
    )


def _share_left_out(scores: Scores, labels: Tensor) -> float:
    """Return the share of the known labels that the scores leave out."""
    return 1 - int(scores.confusion.sum()) / int((labels >= 0).count_nonzero())


def _cross_fitted(
    shared: Remedies, remedy: Remedy, refer: float, may_move: bool
) -> tuple[Trial, Fit]:
    """Predict each fold with a head that never used it, and then fit the head that uses all rows."""
    began, problem, splits = time.perf_counter(), shared.problem, shared.problem.splits
    several, fitted = (
        splits.multilabel,
        [remedy.fit(shared, frozenset({fold})).head for fold in range(FOLDS)],
    )
    # Thresholds only shift the model's own logits, which are unseen already and may be too large to copy.
    only_shifts = several and (
        isinstance(fitted[0], Shift) or fitted[0].weight is problem.start.weight
    )
    unseen = problem.logits if only_shifts else _OutOfFold(problem, fitted).like

    def finished(head: HeadWeights, rows: Tensor) -> Fit:
        """Choose which cases to refer, on the out-of-fold scores of ``rows``."""
        scores = unseen(head)
        if refer and may_move and problem.objective._has_floors and head.bias is not None:
            offsets = offsets_for_referral(problem, scores, rows, refer)
            head, scores = head.shifted(offsets), scores + offsets
        return Fit(head, scores, least_margin(scores[rows], refer, several) if refer else 0.0)

    predicted, on_full = (torch.empty_like(splits.validation.labels) for _ in range(2))
    for fold, head in enumerate(fitted):
        rows, margin = problem.folds == fold, 0.0
        if refer:
            head, _, margin = finished(head, ~rows)
        predicted[rows] = decided(head.logits_of(splits.validation[rows]), margin, several)
        if splits.full is not None:
            on_full[rows] = decided(head.logits_of(splits.full[rows]), margin, several)
    head, unmet = remedy.fit(shared, NONE_HELD)
    fit = finished(head, problem.usable(NONE_HELD))
    if refer:
        final = problem.scores(decided(fit.out_of_fold, fit.least_margin, several))
    else:
        final = unmet or problem.scores_of(head)
    views = {} if splits.full is None else {"full": problem.scores(on_full)}
    trial = Trial(
        predicted,
        time.perf_counter() - began,
        _on_test(problem, fit, partial(score_rows, test=True)),
        final,
        views,
    )
    return trial, fit._replace(head=fit.head.to("cpu"))


class _OutOfFold:
    """Each validation row's scores from the head of its fold.

    The folds' heads differ in their offsets and their scale, and so does the final one. The scores are kept without
    either, so that they can stand for what any of those heads would give on new rows.
    """

    def __init__(self, problem: Problem, heads: Sequence[HeadWeights]) -> None:
        self._problem = problem
        self._scores = problem.splits.validation.features.new_empty(
            len(problem.folds), problem.splits.num_classes
        )
        for fold, head in enumerate(heads):
            scores, rows = problem.logits(head), problem.folds == fold
            centre, spread = self._moments(scores)
            self._scores[rows] = ((scores[rows] - centre) / spread).to(self._scores)

    def like(self, head: HeadWeights) -> Tensor:
        centre, spread = self._moments(self._problem.logits(head))
        return (self._scores * spread + centre).to(self._scores)

    @staticmethod
    def _moments(scores: Tensor) -> tuple[Tensor, float]:
        finite = scores.nan_to_num(0, 0, 0)
        centre = finite.mean(0)
        return centre, float((finite - centre).var(1).mean().sqrt()) or 1.0


def _on_test(problem: Problem, fit: Fit, measure: Callable[..., Any]) -> Any:
    """Return ``score_rows`` or ``interval_of`` for the test data, or None where that cannot be scored."""
    splits = problem.splits
    if splits.test is None or (problem.objective.needs_groups and not splits.test_group_names):
        return None
    objective = with_group_names(problem.objective, splits.test_group_names)
    predicted = decided(fit.head.logits_of(splits.test), fit.least_margin, splits.multilabel)
    return measure(
        objective, splits.test.labels, predicted, splits.num_classes, **_rows_of(splits, "test")
    )


def _rows_of(splits: Splits, name: str) -> dict[str, Any]:
    split, groups = (
        getattr(splits, name),
        splits.test_group_names if name == "test" else splits.group_names,
    )
    return {"groups": split.groups, "num_groups": len(groups or ()) or 1, "units": split.units}


def _left_out(reasons: Mapping[str, str]) -> list[str]:
    return [
        f"Left out: {', '.join(name for name in reasons if reasons[name] == reason)}. {reason}"
        for reason in dict.fromkeys(reasons.values())
        if reason not in (NO_GROUPS, ONE_CLASS_ONLY, MULTILABEL_ONLY)
    ]


def _on_data(problem: Problem) -> list[str]:
    splits, notes = problem.splits, []
    names = splits.class_names or [str(k) for k in range(splits.num_classes)]
    in_validation = class_counts(splits.validation.labels, splits.num_classes)
    for split, counts in {"training": splits.train_counts, "validation": in_validation}.items():
        if counts is not None and (
            absent := [names[k] for k in (counts == 0).nonzero()[:, 0].tolist()]
        ):
            what = (
                "labels, so they cannot be tuned"
                if splits.multilabel
                else "classes, so their recall may fall"
            )
            notes.append(
                f"The {split} data has no sample of these {what}: {join_truncated(absent)}."
            )
    if splits.test and problem.objective.needs_groups and not splits.test_group_names:
        notes.append(f"{NOT_SCORED} It has no groups.")
    if splits.view:
        notes.append(
            "Use the swapped validation score if what the focus removes will be unrelated to the class in production. "
            "Otherwise use the full score."
        )
    return notes


def _on_fall(comparison: Comparison, on_test: tuple[float, float]) -> list[str]:
    """Return a note if the test value lies further below the validation value than both intervals allow."""
    best = comparison.best
    expected, found = comparison.validation[best].value, comparison.test[best].value
    noise = ((expected - comparison.intervals[best][0]) ** 2 + (on_test[1] - found) ** 2) ** 0.5
    if expected - found <= max(noise, _FAR_BELOW * abs(expected)):
        return []
    return [
        f"On the test data, {plain(best, 48)} scores {found:.3f}, far below its {expected:.3f} on the validation data. "
        "The two splits differ, or the validation data has leaked into training, so do not rely on the estimate. "
        "Validate on data from the source that the model will meet."
    ]
