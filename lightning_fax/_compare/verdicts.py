"""Judging a tuned model's requirements, by its own scores and by rows that it had not seen."""

from lightning_fax._scoring.scores import Scores
from lightning_fax.objectives._checks import FloorCheck

_WORST_FIRST = ["missed", "not confirmed", "holds"]


def verdict_by_requirement(unseen: Scores, final: Scores) -> dict[str, str]:
    """Return the verdict on each requirement: the worse of that on the final model and that on the unseen rows.

    The final model was tuned on its rows, so its scores may flatter.
    """
    verdicts: dict[str, list[str]] = {}
    for check in final.constraints:
        verdicts.setdefault(check.subject, []).append(check.verdict)
    for check in unseen.constraints:
        verdicts.get(check.subject, []).append(_on_unseen_rows(check))
    return {subject: min(found, key=_WORST_FIRST.index) for subject, found in verdicts.items()}


def overall_verdict(unseen: Scores, final: Scores) -> str:
    """Return the worst verdict. A user's own objective may have a violation and list no requirements."""
    if final.violation and all(check.verdict == "holds" for check in final.constraints):
        return "missed"
    verdicts = verdict_by_requirement(unseen, final).values()
    return min(verdicts, key=_WORST_FIRST.index, default="not confirmed")


def _on_unseen_rows(check: FloorCheck) -> str:
    """Return the best verdict that the unseen rows allow."""
    # A level that was just met is often missed there, so only the whole interval can refute it.
    if check.interval:
        low, high = check.interval
        if check.slack_of(low if check.at_most else high) < 0:
            return "missed"
    # With a confidence, the final model has the margin already, and these rows need only agree.
    agrees = check.verdict != "missed" if check.confidence else check.verdict == "holds"
    return "holds" if agrees else "not confirmed"
