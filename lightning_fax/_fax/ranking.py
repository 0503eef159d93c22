"""Ranks the runs of ``compare_focus`` by their predictions, pooled over the seeds."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.leaks import with_counts
from lightning_fax._compare.ranking import build_comparison
from lightning_fax._compare.trials import Trial
from lightning_fax._data.held_out import HeldOut
from lightning_fax._data.row_keys import unit_codes
from lightning_fax._data.splits import ignored_note
from lightning_fax._data.targets import Targets
from lightning_fax._fax.runs import RANKED_VIEWS, RunResult
from lightning_fax._fax.views import ScoredView
from lightning_fax._scoring.ordering import rank_key
from lightning_fax._scoring.score import score
from lightning_fax._scoring.scores import Scores
from lightning_fax._util.checks import UsageError
from lightning_fax.objectives._base import BoundObjective

# By a run's name, its result with each seed.
Results = Mapping[str, list[RunResult]]


def rank_runs(
    results: Results,
    objective: BoundObjective,
    view: str,
    install: Callable[[nn.Module, str], None],
) -> Comparison:
    """Return the comparison in which the validation score on ``view`` picks the best run.

    A run's swapped score counts only up to its full one.
    """
    other_view = "full" if view == "swapped" else "swapped"
    runs = [run for seeds in results.values() for run in seeds]
    targets, predictions = _pooled(results, view)
    other_scores = _pooled_scores(results, other_view, objective)
    has_test = all("test" in run.views for run in runs)
    test_scores = _pooled_scores(results, "test", objective) if has_test else {}
    trials = {
        name: Trial(
            predictions[name],
            fmean(run.seconds for run in seeds),
            test_scores.get(name),
            views={other_view: other_scores[name]},
        )
        for name, seeds in results.items()
    }
    other_best = max(results, key=lambda name: rank_key(other_scores[name]))
    advice = (
        f"Use the {view} score if what the focus removes {RANKED_VIEWS[view]}. If it "
        f"{RANKED_VIEWS[other_view]}, use the {other_view} score, on which {other_best} leads on "
        "the validation data."
    )
    notes = [advice, *_notes(runs, has_one_seed=len(runs) == len(results))]
    lower = {}
    if view == "swapped":
        _, on_full = _pooled(results, "full")
        lower = {
            name: on_full[name]
            for name, predicted in predictions.items()
            if other_scores[name].value < score(objective, targets, predicted).value
        }
    if lower:
        listed = ", ".join(f"{name} ({other_scores[name].value:.3f})" for name in lower)
        notes.append(
            "Swapped samples are artificial and can flatter a model, so these runs are ranked by "
            f"their lower score on the validation data as it is: {listed}. Expect no more than that."
        )
    held_out = {"validation": _held_out(runs, view)}
    if has_test:
        held_out["test"] = _held_out(runs, "test")
    for split, found in held_out.items():
        notes += found.notes(split)
    comparison = build_comparison(
        objective, trials, targets, view=view, ranked_by=lower, notes=notes, install=install
    )
    return with_counts(comparison, held_out)


def _held_out(runs: list[RunResult], view: str) -> HeldOut:
    """Return how far a view's rows were held out, which is the same for all runs."""
    scored = runs[0].views[view]
    return scored.scores.details.held_out or HeldOut(len(scored.targets))


def _notes(runs: list[RunResult], has_one_seed: bool) -> list[str]:
    notes = list(dict.fromkeys(run.note for run in runs if run.note))
    views = runs[0].views
    for view, split in (("full", "validation"), ("test", "test")):
        if view in views and views[view].ignored:
            notes.append(ignored_note(views[view].ignored, split))
    if has_one_seed:
        notes.append(
            "Each run had one seed, so the intervals leave out the luck of training. `seeds=3` "
            "includes it."
        )
    reused = sum(run.is_reused for run in runs)
    if reused:
        notes.append(
            f"The weights of {reused} run(s) came from `folder`, and were scored again. They are "
            "found by name and seed, and the code is not compared: if your model, settings or "
            "training data have changed, use another folder."
        )
    return notes


def _pooled_scores(results: Results, view: str, objective: BoundObjective) -> dict[str, Scores]:
    targets, predictions = _pooled(results, view)
    return {
        name: score(objective, targets, predicted, test=view == "test")
        for name, predicted in predictions.items()
    }


def _pooled(results: Results, view: str) -> tuple[Targets, dict[str, Tensor]]:
    """Return the rows of a view, and each run's predictions with a first dimension for the seeds."""
    first = next(iter(results.values()))[0].views[view]
    first_keys, first_order = _sorted_rows(first)
    predictions = {}
    for name, seeds in results.items():
        predicted = []
        for run in seeds:
            keys, order = _sorted_rows(run.views[view])
            if keys != first_keys:
                split = "test" if view == "test" else "validation"
                raise UsageError(
                    f"The runs met different {split} samples. Seed the split, and use no "
                    "`drop_last` on it."
                )
            predicted.append(run.views[view].predicted[order])
        predictions[name] = torch.stack(predicted)
    targets = first.targets[first_order]
    if targets.units is not None:
        targets = replace(targets, units=unit_codes(targets.units.tolist()))
    return targets, predictions


def _sorted_rows(view: ScoredView) -> tuple[list[Any], Tensor]:
    """Sort the rows by label, group and unit, since a loader may shuffle them. Return those keys and the order."""
    columns: list[Any] = [view.targets.labels.tolist()]
    groups = view.targets.groups
    if groups is not None:
        columns.append([groups.keys[code] for code in groups.codes.tolist()])
    if view.targets.units is not None:
        columns.append(map(repr, view.units))
    keys = list(zip(*columns, strict=True))
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return [keys[row] for row in order], torch.tensor(order)
