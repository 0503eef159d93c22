"""Judging a tuned model's requirements, by its own scores and by rows that it had not seen."""

from lightning_fax._scoring.scores import Scores

_WORST_FIRST = ["missed", "not confirmed", "holds"]


def verdict_by_requirement(unseen: Scores, final: Scores) -> dict[str, str]:
    """Return the verdict on each requirement.

    The final model was tuned on its rows, so its scores may flatter. A requirement holds only if the unseen rows
    agree, and it is missed if their whole interval lies on the wrong side of the level.
    """
    at_best = {}
    for check in unseen.constraints:
        if check.interval and check._slack_of(check.interval[not check.at_most]) < 0:
            at_best[check.subject] = "missed"
        elif check.verdict == "missed" or not (check.confidence or check.verdict == "holds"):
            at_best.setdefault(check.subject, "not confirmed")
    found: dict[str, str] = {}
    for check in final.constraints:
        verdicts = (
            check.verdict,
            at_best.get(check.subject, "holds"),
            found.get(check.subject, "holds"),
        )
        found[check.subject] = min(verdicts, key=_WORST_FIRST.index)
    return found


def overall_verdict(unseen: Scores, final: Scores) -> str:
    """Return the worst verdict. A user's own objective may have a violation and list no requirements."""
    if final.violation and all(check.verdict == "holds" for check in final.constraints):
        return "missed"
    return min(
        verdict_by_requirement(unseen, final).values(),
        key=_WORST_FIRST.index,
        default="not confirmed",
    )
