"""From each method's predictions to a ``Comparison``: the best, its ties, and the intervals."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.offsets.floors import noise_of
from lightning_fax._compare.verdicts import overall_verdict
from lightning_fax._scoring import estimates
from lightning_fax._scoring.ordering import rank_key, rank_key_of
from lightning_fax._scoring.scores import _GIVEN_UP, Scores, score_rows
from lightning_fax.objectives._base import Objective


@dataclass(frozen=True)
class Trial:
    """How one method did.

    Attributes:
        predictions: Its class for each validation sample, or runs by samples where it ran with several seeds.
        seconds: What it took.
        test: Its scores on test data.
        final: Its final model's scores on the validation data, where ``predictions`` are cross-fitted. They say
            whether the floors can be met.
        views: Its scores on other views of the validation data, by name.
    """

    predictions: Tensor
    seconds: float
    test: Scores | None = None
    final: Scores | None = None
    views: Mapping[str, Scores] = field(default_factory=dict)


def build_comparison(
    objective: Objective,
    trials: Mapping[str, Trial],
    labels: Tensor,
    num_classes: int,
    *,
    groups: Tensor | None = None,
    num_groups: int = 1,
    units: Tensor | None = None,
    view: str | None = None,
    notes: Sequence[str] = (),
    apply: Callable[[nn.Module, str], None] | None = None,
) -> Comparison:
    """Score and rank ``trials`` by a bound objective, and equals by accuracy. Then the earlier, simpler one wins."""
    rows: dict[str, Any] = {"groups": groups, "num_groups": num_groups, "units": units}
    predictions = {name: trial.predictions for name, trial in trials.items()}
    validation = {
        name: score_rows(objective, labels, runs, num_classes, **rows)
        for name, runs in predictions.items()
    }
    final = {name: trial.final or validation[name] for name, trial in trials.items()}
    eligible = _eligible(validation, final)
    best = _best(
        {name: validation[name] for name in eligible}, validation.get("as_is"), labels, units
    )
    found = estimates.estimate(
        objective, labels, predictions, num_classes, best=best, eligible=eligible, **rows
    )
    has_floors = any(scores.constraints or scores.violation for scores in final.values())
    views = dict.fromkeys(key for trial in trials.values() for key in trial.views)
    return Comparison(
        validation,
        {name: trial.test for name, trial in trials.items() if trial.test is not None},
        best,
        found.tied,
        found.intervals,
        {name: not scores.violation for name, scores in final.items()} if has_floors else {},
        {name: trial.seconds for name, trial in trials.items()},
        view,
        {
            key: {name: trial.views[key] for name, trial in trials.items() if key in trial.views}
            for key in views
        },
        tuple(notes),
        estimate=min(found.estimate, validation[best].value),
        verdicts={name: overall_verdict(validation[name], final[name]) for name in trials}
        if has_floors
        else {},
        _final=final[best] if has_floors else None,
        _apply=apply,
    )


def _best(
    candidates: Mapping[str, Scores],
    untouched: Scores | None,
    labels: Tensor,
    units: Tensor | None,
) -> str:
    """Return the highest value. Under a requirement, a lead within the noise is no reason to give up a class."""

    def merit(name: str) -> tuple[Any, ...]:
        return rank_key_of(0, candidates[name].value), candidates[name].accuracy

    best = max(candidates, key=merit)
    if (
        untouched is None
        or untouched.multilabel
        or not untouched.constraints
        or not candidates[best]._given_up(untouched)
    ):
        return best
    least = candidates[best].value - noise_of(candidates[best].value, labels, units)
    close = [name for name, scores in candidates.items() if scores.value >= least]
    lost = {
        name: int((candidates[name].recall < (untouched.recall / 2).clamp_max(_GIVEN_UP)).sum())
        for name in close
    }
    return max(close, key=lambda name: (-lost[name], merit(name)))


def _eligible(validation: Mapping[str, Scores], final: Mapping[str, Scores]) -> list[str]:
    """Return the methods that may win: those whose final model meets the requirements, or else comes nearest.

    A requirement that is just met is missed on unseen rows about half the time, so that does not count against a
    method, unless the untouched model meets it there.
    """
    nearest = max(map(_nearness, final.values()))
    eligible = [name for name, scores in final.items() if _nearness(scores) == nearest]
    if "as_is" in eligible and not validation["as_is"].violation:
        return [name for name in eligible if not validation[name].violation]
    return eligible


def _nearness(scores: Scores) -> tuple[float, ...]:
    """With several labels a sample, count the requirements, so that one that no method meets does not decide."""
    met = sum(check.met for check in scores.constraints) if scores.multilabel else 0
    not_missed = (
        sum(check.verdict != "missed" for check in scores.constraints) if scores.multilabel else 0
    )
    return met, not_missed, 0 if met else rank_key(scores)[0]
