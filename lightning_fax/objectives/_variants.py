"""Copies of an objective with other constraints, for showing what a confidence or another level would cost."""

import copy

from lightning_fax.objectives._base import Objective
from lightning_fax.objectives._checks import DEFAULT_CONFIDENCE
from lightning_fax.objectives._constrained import Constrained
from lightning_fax.objectives._floors import Floor
from lightning_fax.objectives._prior import AtPrior


def constraints_of(objective: Objective) -> list[Floor]:
    """Return the objective's constraints, in the order of their checks. One constraint may have several checks."""
    if isinstance(objective, Constrained):
        return [*constraints_of(objective.maximize), *objective.subject_to]
    return constraints_of(objective.objective) if isinstance(objective, AtPrior) else []


def with_confidence(objective: Objective, confidence: float = DEFAULT_CONFIDENCE) -> Objective:
    """Return a copy in which every constraint that has no confidence of its own has this one."""
    changed = _copied(objective)
    for constraint in constraints_of(changed):
        constraint._set_confidence(constraint.confidence or confidence)
    return changed


def with_level(objective: Objective, index: int, level: float) -> Objective:
    """Return a copy in which ``constraints_of(objective)[index]`` has another floor or ceiling."""
    changed = _copied(objective)
    constraints_of(changed)[index]._set_level(level)
    return changed


def _copied(objective: Objective) -> Objective:
    """Copy the constraints and what holds them. A user's own objective, which may hold anything, is not copied."""
    if isinstance(objective, Constrained):
        objective = copy.copy(objective)
        objective.maximize, objective.subject_to = (
            _copied(objective.maximize),
            tuple(map(copy.copy, objective.subject_to)),
        )
    elif isinstance(objective, AtPrior):
        objective = copy.copy(objective)
        objective.objective = _copied(objective.objective)
    return objective
