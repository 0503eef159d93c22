"""From each method's predictions to a ``Comparison``: the best, its ties, and the intervals."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from lightning_fax._compare.comparison import Comparison, ComparisonDetails
from lightning_fax._compare.offsets.floors import noise_of
from lightning_fax._compare.trials import Trial
from lightning_fax._compare.verdicts import overall_verdict
from lightning_fax._data.targets import Targets
from lightning_fax._scoring.cautions import GIVEN_UP, given_up
from lightning_fax._scoring.estimates import estimate, interval_of
from lightning_fax._scoring.ordering import rank_key_of, standing
from lightning_fax._scoring.score import score
from lightning_fax._scoring.scores import Scores
from lightning_fax.objectives._base import BoundObjective


def build_comparison(
    objective: BoundObjective,
    trials: Mapping[str, Trial],
    targets: Targets,
    *,
    view: str | None = None,
    ranked_by: Mapping[str, Tensor] | None = None,
    notes: Sequence[str] = (),
    install: Callable[[nn.Module, str], None] | None = None,
) -> Comparison:
    """Score and rank the trials. Of equal values the more accurate wins, and then the earlier one.

    Args:
        objective: What to rank by.
        trials: How each method did. The first is the reference.
        targets: The validation rows that the trials predicted.
        view: The view of the data that they saw, where a focus gives several.
        ranked_by: For some trials, the predictions on another view, which count for the choice in place of theirs.
        notes: What else a reader must know.
        install: Changes a model into what a method made of it, for ``Comparison.apply``.
    """
    predictions = {name: trial.predictions for name, trial in trials.items()}
    validation = {
        name: trial.validation or score(objective, targets, trial.predictions)
        for name, trial in trials.items()
    }
    nearness = targets.task.choose(one_class=standing, tags=_by_requirements_met)
    nearest = max(map(nearness, validation.values()))
    eligible = [name for name, scores in validation.items() if nearness(scores) == nearest]
    others = dict(ranked_by or {})
    ranked = validation | {name: score(objective, targets, runs) for name, runs in others.items()}
    candidates = {name: ranked[name] for name in eligible}
    untouched = targets.task.choose(one_class=validation.get("as_is"), tags=None)
    best = _best(candidates, untouched, targets)
    found = estimate(objective, targets, predictions | others, best=best, eligible=eligible)
    own_intervals = {name: interval_of(objective, targets, predictions[name]) for name in others}

    has_requirements = any(
        scores.constraints or scores.violation for scores in validation.values()
    )
    judged = validation if has_requirements else {}
    figures = {"passed_over": _passed_over(validation, ranked, eligible, best)}
    views: dict[str, dict[str, Scores]] = {}
    for name, trial in trials.items():
        for other_view, scores in trial.views.items():
            views.setdefault(other_view, {})[name] = scores
    return Comparison(
        validation=validation,
        test={name: trial.test for name, trial in trials.items() if trial.test is not None},
        best=best,
        tied=found.tied,
        intervals=found.intervals | own_intervals,
        floors_met={name: _meets_floors(scores) for name, scores in judged.items()},
        seconds={name: trial.seconds for name, trial in trials.items()},
        view=view,
        views=views,
        notes=tuple(notes),
        estimate=min(found.estimate, ranked[best].value),
        verdicts={name: overall_verdict(scores) for name, scores in judged.items()},
        details=ComparisonDetails(best, figures, install=install),
    )


def _passed_over(
    validation: Mapping[str, Scores], ranked: Mapping[str, Scores], eligible: list[str], best: str
) -> dict[str, str]:
    """Return why each method with a higher validation value than the best one's did not win.

    The reason is "requirements" where it meets them less well, "view" where it is ranked by its lower score on another
    view, and "classes" where its lead is within the noise and it gives up more classes.
    """
    reasons = {}
    for name, scores in validation.items():
        if rank_key_of(0, scores.value) <= rank_key_of(0, validation[best].value):
            continue
        if name not in eligible:
            reasons[name] = "requirements"
        else:
            reasons[name] = "view" if ranked[name].value <= ranked[best].value else "classes"
    return reasons


def _meets_floors(scores: Scores) -> bool:
    return not scores.violation and all(check.met for check in scores.constraints)


def _by_requirements_met(scores: Scores) -> tuple[float, ...]:
    """Count the labels' requirements, so that one which no method meets does not decide."""
    met = sum(check.met for check in scores.constraints)
    not_missed = sum(check.verdict != "missed" for check in scores.constraints)
    # Where no requirement is met, the smallest shortfall decides.
    return (met, not_missed) if met else (met, not_missed, *standing(scores))


def _best(candidates: Mapping[str, Scores], untouched: Scores | None, targets: Targets) -> str:
    """Return the method with the highest value.

    Under a requirement, a lead within the noise is no reason to give up a class that the ``untouched`` model finds.
    """

    def merit(name: str) -> tuple[tuple[float, float], float]:
        return rank_key_of(0, candidates[name].value), candidates[name].accuracy

    best = max(candidates, key=merit)
    if untouched is None or not untouched.constraints or not given_up(untouched, candidates[best]):
        return best
    least_value = candidates[best].value - noise_of(candidates[best].value, targets)
    least_recall = (untouched.recall / 2).clamp_max(GIVEN_UP)
    lost = {
        name: int((scores.recall < least_recall).sum())
        for name, scores in candidates.items()
        if scores.value >= least_value
    }
    return max(lost, key=lambda name: (-lost[name], merit(name)))
