"""Scores of bare counts and labels, which no public function takes."""

from lightning_fax._data.groups import Groups
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass
from lightning_fax._scoring.score import score_table
from lightning_fax.objectives._binding import bind


def score(objective, counts):
    """Return the scores of K by K or G by K by K counts."""
    return score_table(bind(objective), OneClass(counts.shape[-1]), counts)


def targets(labels, groups=None, units=None):
    groups = None if groups is None else Groups.of([str(group) for group in groups.tolist()])
    return Targets(OneClass(int(labels.max()) + 1), labels, groups, units)
