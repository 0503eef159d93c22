"""A ``Scores`` as text."""

from lightning_fax._render import score_tables
from lightning_fax._render.table import number
from lightning_fax._render.verdict import Verdict, verdict_on
from lightning_fax._scoring.cautions import thin_support
from lightning_fax._scoring.scores import Scores
from lightning_fax._util.text import plain

_CONSOLE = score_tables.Room(rows=20, width=28)


def text(scores: Scores, verdict: Verdict | None = None) -> str:
    """Return the verdict, the objective's value and the tables. A caller who knows the split gives the verdict."""
    value = f"{plain(scores.objective, 60)}: {number(scores.value)}"
    return "\n".join(
        [*opening(verdict or verdict_on(scores, "scored data")), value, tables(scores)]
    )


def opening(verdict: Verdict) -> list[str]:
    """Return the verdict and an empty line, or nothing if no requirement was set."""
    return [verdict.text(), ""] if verdict.state else []


def requirements(scores: Scores, test: Scores | None) -> str:
    """Return the table of requirements, beside their values on the test data."""
    return score_tables.requirement_table(scores, None, _CONSOLE, test).text()


def tables(scores: Scores, before: Scores | None = None) -> str:
    """Return the tables of classes, groups and requirements, and a warning if there are few samples."""
    classes = score_tables.class_table(scores, before, _CONSOLE)
    lines = [classes.text()]
    if classes.notes:
        lines.append("`to_dict()` has them all.")
    figures = {
        "mean recall": scores.details.mean_recall,
        "min recall": scores.details.min_recall,
        **score_tables.overall(scores),
    }
    lines.append(", ".join(f"{title} {number(value)}" for title, value in figures.items()))
    if scores.group_names:
        lines.append(score_tables.group_table(scores, before, _CONSOLE).text())
        lines.append(score_tables.cell_table(scores, before, _CONSOLE).text())
    if scores.constraints:
        lines.append(score_tables.requirement_table(scores, before, _CONSOLE).text())
    thin = thin_support(scores)
    if thin:
        lines.append(f"Warning: {thin}")
    return "\n".join(lines)
