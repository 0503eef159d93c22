"""Trying each remedy, so that every validation row is predicted by a head that never used it."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lightning_fax._analysis import estimates
from lightning_fax._analysis.comparison import Comparison, Fit
from lightning_fax._analysis.folds import FOLDS
from lightning_fax._analysis.problem import NONE_HELD, Problem
from lightning_fax._analysis.ranking import Trial, build_comparison
from lightning_fax._analysis.remedies import METHODS, NO_GROUPS, ON_LOGITS, Remedies, Remedy
from lightning_fax._analysis.reports import score_rows
from lightning_fax._analysis.splits import NOT_SCORED, Splits
from lightning_fax._core import limits
from lightning_fax._core.checks import UsageError, choice
from lightning_fax._core.logits import predictions
from lightning_fax._core.tables import join_truncated, plain
from lightning_fax.objectives._base import with_group_names

_TABLES = 32  # of counts, that a Comparison and its making hold at once
_FAR_BELOW = 0.05  # of the validation value; a smaller fall on test data gets no note, however certain it is


@dataclass(frozen=True)
class Results:
    """Each remedy's predictions and heads, and why the others were left out."""

    trials: dict[str, Trial]
    fits: dict[str, Fit]
    left_out: dict[str, str]


def asked_methods(methods: str | Sequence[str] | None) -> list[str] | None:
    if methods is None:
        return None
    return [choice("method", name, METHODS) for name in ([methods] if isinstance(methods, str) else methods)]


def obstacles(problem: Problem, remedies: Mapping[str, Remedy], asked: Sequence[str] | None) -> dict[str, str]:
    """Return why each remedy that does not suit the problem is left out. Raise if the user asked for one of them."""
    splits = problem.splits
    limits.check_classes(splits.num_classes)
    limits.check_memory(
        _TABLES * 8 * splits.num_groups * splits.num_classes**2,
        f"The counts of {splits.num_classes:,} classes",
        "Use `fine_tune_head`, which keeps fewer, or merge rare classes.",
    )
    if (samples := problem.independent_samples) < 2 * FOLDS:
        apart = "" if splits.validation.units is None else " once the rows that belong together count as one"
        raise UsageError(f"Cross-fitting needs {2 * FOLDS} validation samples or more, and there are {samples}{apart}.")
    problem.scores_of(problem.start)  # a fault of the objective shows here
    found = {name: reason for name in asked or METHODS if (reason := remedies[name].obstacle(problem))}
    if asked and found:
        name, reason = next(iter(found.items()))
        raise UsageError(f"The method {name!r} cannot run. {reason}")
    return found


def try_remedies(
    problem: Problem,
    remedies: Mapping[str, Remedy],
    asked: Sequence[str] | None,
    progress: Callable[[Iterable[str]], Iterable[str]] = iter,
) -> Results:
    """Cross-fit every remedy that can run. One that fails on a fold is left out, unless the user asked for it."""
    results, shared = Results({}, {}, obstacles(problem, remedies, asked)), Remedies(problem)
    reference = ["as_is"] if problem.splits.validation.logits is not None else []
    names = [name for name in METHODS if name in (*reference, *(asked or METHODS)) and name not in results.left_out]
    for name in progress(names):
        try:
            results.trials[name], results.fits[name] = _cross_fitted(shared, remedies[name])
        except UsageError as error:
            if asked or name == names[0]:
                raise
            results.left_out[name] = f"It failed on some of the validation rows: {error}"
    if not results.trials:
        raise UsageError(f"No remedy can run. {' '.join(dict.fromkeys(results.left_out.values()))}")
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
    offsets = {name: fit.head.offsets_from(start) for name, fit in results.fits.items() if name in ON_LOGITS[1:]}
    notes = [*_left_out(results.left_out), *_on_data(problem), *splits.notes]
    comparison = replace(comparison, _fits=results.fits, _splits=splits)
    if comparison.best in comparison.test:
        assert splits.test is not None
        objective = with_group_names(problem.objective, splits.test_group_names)
        predicted, rows = results.fits[comparison.best].head.classes_of(splits.test), _rows_of(splits, "test")
        interval = estimates.interval_of(objective, splits.test.labels, predicted, splits.num_classes, **rows)
        comparison = replace(comparison, _test_interval=interval)
        notes += _on_fall(comparison, interval)
    return replace(comparison, notes=tuple(notes), offsets={name: tuple(o.tolist()) for name, o in offsets.items()})


def _cross_fitted(shared: Remedies, remedy: Remedy) -> tuple[Trial, Fit]:
    """Predict each fold with a head that never used it, and then fit the head that uses all rows."""
    began, problem, splits = time.perf_counter(), shared.problem, shared.problem.splits
    logits = splits.validation.features.new_empty(len(problem.folds), splits.num_classes)
    on_full = torch.empty_like(problem.folds)
    for fold in range(FOLDS):
        head, rows = remedy.fit(shared, frozenset({fold})).head, problem.folds == fold
        logits[rows] = head.logits_of(splits.validation[rows]).to(logits)
        if splits.full is not None:
            on_full[rows] = head.classes_of(splits.full[rows])
    head, unmet = remedy.fit(shared, NONE_HELD)
    test = None
    if splits.test is not None and (splits.test_group_names or not problem.objective.needs_groups):
        objective, predicted = (
            with_group_names(problem.objective, splits.test_group_names),
            head.classes_of(splits.test),
        )
        test = score_rows(objective, splits.test.labels, predicted, splits.num_classes, **_rows_of(splits, "test"))
    views = {} if splits.full is None else {"full": problem.scores(on_full)}
    trial = Trial(predictions(logits), time.perf_counter() - began, test, unmet or problem.scores_of(head), views)
    return trial, Fit(head.to("cpu"), logits)


def _rows_of(splits: Splits, name: str) -> dict[str, Any]:
    split, groups = getattr(splits, name), splits.test_group_names if name == "test" else splits.group_names
    return {"groups": split.groups, "num_groups": len(groups or ()) or 1, "units": split.units}


def _left_out(reasons: Mapping[str, str]) -> list[str]:
    return [
        f"Left out: {', '.join(name for name in reasons if reasons[name] == reason)}. {reason}"
        for reason in dict.fromkeys(reasons.values())
        if reason != NO_GROUPS
    ]


def _on_data(problem: Problem) -> list[str]:
    splits, notes = problem.splits, []
    names = splits.class_names or [str(k) for k in range(splits.num_classes)]
    in_validation = splits.validation.labels.bincount(minlength=splits.num_classes)
    for split, counts in {"training": splits.train_counts, "validation": in_validation}.items():
        if counts is not None and (absent := [names[k] for k in (counts == 0).nonzero()[:, 0].tolist()]):
            notes.append(
                f"The {split} data has no sample of these classes, so their recall may fall: {join_truncated(absent)}."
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
