"""Scores that say how far their rows were held out."""

from dataclasses import replace

from lightning_fax._data.held_out import HeldOut
from lightning_fax._scoring.report import Report
from lightning_fax._scoring.scores import Scores


def notes_on_rows(scores: Scores, split: str = "scored") -> list[str]:
    """Return the notes on the rows that the model has learned from."""
    held_out = scores.details.held_out
    return held_out.notes(split) if held_out else []


def report_with_held_out(report: Report, held_out: HeldOut) -> Report:
    """Return a fine-tuning run's report with the counts of the rows that the model had learned from before."""
    notes = held_out.notes("validation")
    if not notes:
        return report
    return replace(
        report,
        start=with_held_out(report.start, held_out),
        best=with_held_out(report.best, held_out),
        notes=(*report.notes, *notes),
    )


def with_held_out(scores: Scores, held_out: HeldOut) -> Scores:
    """Return the scores with the counts of the learned rows. If such rows were scored, no requirement holds."""
    if held_out.confirms and not held_out.learned:
        return scores
    checks = scores.constraints
    if not held_out.confirms:
        # No interval is true of such rows, and a requirement without one is not confirmed.
        checks = tuple(
            replace(check, interval=None, rows_needed=None, on_test_data=False) for check in checks
        )
    return replace(scores, constraints=checks, details=replace(scores.details, held_out=held_out))
