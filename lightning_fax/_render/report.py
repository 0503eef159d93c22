"""A fine-tuning ``Report`` as text and as a page."""

from lightning_fax._render import page, scores
from lightning_fax._render.table import number
from lightning_fax._render.verdict import Verdict, verdict_on
from lightning_fax._scoring.report import OPTIMISTIC, Report, setbacks
from lightning_fax._util.text import plain


def text(report: Report) -> str:
    """Return the verdict, the scores before and after fine-tuning, the warnings and the notes."""
    change = f"{number(report.start.value)} -> {number(report.best.value)}"
    origin = f"best round {report.best_round} of {len(report.values) - 1}"
    if report.offsets:
        origin += ", with offsets"
    title = f"{plain(report.best.objective, 60)}: {change} ({origin})"
    if report.view:
        title += f", on the {report.view} view"
    warnings = [f"Warning: {message}" for message in setbacks(report)]
    tables = scores.tables(report.best, before=report.start)
    verdict = scores.opening(_verdict(report))
    return "\n".join([*verdict, title, tables, *warnings, *report.notes, OPTIMISTIC])


def html(report: Report) -> str:
    """Return the report as a self-contained page."""
    content = page.Page(
        f"Fine-tuned for {plain(report.best.objective, 60)}",
        report.best,
        f"validation data in its {report.view} view" if report.view else "validation data",
        verdict=_verdict(report),
        split="validation",
        before=report.start,
        warnings=[*setbacks(report), OPTIMISTIC],
        notes=report.notes,
        report=report,
    )
    return page.html(content)


def _verdict(report: Report) -> Verdict:
    return verdict_on(report.best, "validation data", view=report.view)
