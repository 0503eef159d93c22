"""What users must be told about some scores. Each function returns a text, or None if all is well."""

import math

from lightning_fax._scoring.details import THIN
from lightning_fax._scoring.scores import Scores
from lightning_fax._util.text import join_truncated

GIVEN_UP = 0.1  # a class is given up if its recall is below this, and at most half of what it was
_FEWEST_IN_CELL = 10  # samples; in a smaller cell, one or two mistakes look like giving it up
_LISTED = 4  # unmet constraints in one message


class FewSamplesWarning(UserWarning):
    """Some classes have too few samples for their recall to be trusted."""


def thin_support(scores: Scores, split: str | None = None) -> str | None:
    """Name the classes and the cells that have too few samples for their recall to be trusted."""
    details = scores.details
    task = details.task
    rows = details.support.tolist()
    samples = details.samples.tolist()
    cells = details.cells()
    classes = sorted((k for k, size in enumerate(samples) if size < THIN), key=samples.__getitem__)
    thin_cells = sorted((cell for cell in cells if cell.thin), key=lambda cell: cell.support)

    places = []
    if classes:
        names = join_truncated([f"{task.name(k)} ({rows[k]})" for k in classes])
        places.append(f"for {len(classes)} of {len(rows)} {task.plural}: {names}")
    if thin_cells:
        names = join_truncated([f"{c.name} in {c.group} ({c.support})" for c in thin_cells])
        places.append(
            f"for {len(thin_cells)} of {len(cells)} {task.plural} within groups: {names}"
        )
    if not places:
        return None

    text = f"Few {split} samples" if split else "Few samples"
    text += f", under {THIN}"
    if (details.effects > details.runs).any():
        text += " (rows that belong together count for less)"
    text += f", {'. Also '.join(places)}. "
    intervals = scores.interval[[k for k in classes if rows[k]]].tolist()
    intervals += [cell.interval for cell in thin_cells]
    if intervals:
        widest = max(high - low for low, high in intervals)
        text += (
            f"Their recalls are uncertain, with 95% intervals up to {100 * widest:.0f} points "
            "wide. "
        )
    return text + "Go by the intervals, or add samples."


def unmet(scores: Scores) -> str | None:
    """Say how near each constraint came that is not met as it was written."""
    if not scores.violation:
        return None
    checks = [check for check in scores.constraints if not check.met]
    if not checks:
        return f"the objective's violation is {scores.violation:.4g}"
    checks.sort(key=lambda check: check.slack)
    sentences = [check.sentence() for check in checks[:_LISTED]]
    if len(checks) > _LISTED:
        sentences.append(f"and {len(checks) - _LISTED} more")
    return "; ".join(sentences)


def given_up(before: Scores, after: Scores, split: str | None = None) -> str | None:
    """Name the classes, or else the cells, that are hardly ever found after a change and were found twice as often."""
    names = map(after.details.task.name, range(len(after.confusion)))
    falls = _falls(list(zip(names, before.recall.tolist(), after.recall.tolist(), strict=True)))
    if not falls:
        earlier = {(cell.group, cell.label): cell.recall for cell in before.details.cells()}
        cells = [
            (f"{c.name} in {c.group}", earlier.get((c.group, c.label), math.nan), c.recall)
            for c in after.details.cells()
            if c.support >= _FEWEST_IN_CELL
        ]
        falls = _falls(cells)
    if not falls:
        return None
    subject = f"On {split} data, recall" if split else "Recall"
    return (
        f"{subject} of {join_truncated(falls)}. If that is not what you want, add a requirement "
        "on recall."
    )


def _falls(recalls: list[tuple[str, float, float]]) -> list[str]:
    """Describe those that are given up, the largest fall first. Each has a name, and its recall before and after."""
    recalls = [(name, old, new) for name, old, new in recalls if old > 0 and new <= old / 2]
    return [
        f"{name} falls from {old:.0%} to {new:.0%}"
        for name, old, new in sorted(recalls, key=lambda row: row[2] - row[1])
        if new < GIVEN_UP
    ]
