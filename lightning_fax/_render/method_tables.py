"""The tables of a ``Comparison``, with a row for each method."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.remedies import described
from lightning_fax._render.charts import Dot, Scale
from lightning_fax._render.score_tables import verdict_entry, worst_class
from lightning_fax._render.summary import higher_methods
from lightning_fax._render.table import Entry, Table, number
from lightning_fax._scoring.scores import Scores

# Which of the figures the short table shows, and under which titles.
_CLASS_TITLES = {
    "accuracy": "accuracy",
    "min_recall": "worst class",
    "min_cell_recall": "worst cell",
}
_LABEL_TITLES = {"micro_f1": "micro F1", "mean_precision": "precision", "mean_recall": "recall"}


def short_table(comparison: Comparison) -> Table:
    """Return the table for the console, a notebook and the page. The second column marks how each method came out."""
    task = comparison.validation[comparison.best].details.task
    titles = task.choose(one_class=_CLASS_TITLES, tags=_LABEL_TITLES)
    scale = Scale.around([end for ends in comparison.intervals.values() for end in ends])
    rows = []
    for method, scores in comparison.validation.items():
        low, high = comparison.intervals[method]
        dot = Dot(scores.value, (low, high), scale=scale)
        row: dict[str, Entry | str] = {
            "method": Entry(method, remark=described(method, task)),
            "": _standing(comparison, method),
        }
        if comparison.verdicts:
            row["requirements"] = verdict_entry(comparison.verdicts[method])
        row[comparison.view or "objective"] = number(scores.value)
        row["95% interval"] = Entry(f"{low:.3f} to {high:.3f}", "aside", dot=dot)
        for view, by_method in comparison.views.items():
            row[view] = _value(by_method, method)
        for key, figure in _figures(scores).items():
            if key in titles:
                row[titles[key]] = number(figure)
        if comparison.test:
            row["test"] = _value(comparison.test, method)
        row["seconds"] = f"{comparison.seconds[method]:.1f}"
        rows.append(row)
    chosen = list(comparison.validation).index(comparison.best)
    return replace(_table(rows), chosen=chosen, stacks=True)


def full_table(comparison: Comparison) -> Table:
    """Return the table for a spreadsheet, which has every figure of every split, unrounded."""
    splits = {"validation": comparison.validation, "test": comparison.test, **comparison.views}
    rows = []
    for method, scores in comparison.validation.items():
        low, high = comparison.intervals[method]
        row = {
            "method": method,
            "objective": scores.objective,
            "view": comparison.view,
            "best": method == comparison.best,
            "tied": method in comparison.tied,
            "floors_met": comparison.floors_met.get(method),
            "seconds": comparison.seconds[method],
            "validation_low": low,
            "validation_high": high,
        }
        for split, by_method in splits.items():
            if method in by_method:
                row |= _figures_on(split, by_method[method])
        row["worst_class"] = scores.details.task.name(worst_class(scores))
        row["verdict"] = comparison.verdicts.get(method)
        row["estimate"] = comparison.estimate if method == comparison.best else None
        rows.append(row)
    return _table(rows)


def _figures(scores: Scores) -> dict[str, float]:
    details = scores.details
    figures = {"accuracy": scores.accuracy, **details.label_means}
    if details.label_means:
        figures["mean_precision"] = details.mean_precision
    figures["mean_recall"] = details.mean_recall
    figures["min_recall"] = details.min_recall
    if scores.group_names:
        figures["min_cell_recall"] = min(cell.recall for cell in details.cells())
    return figures


def _figures_on(split: str, scores: Scores) -> dict[str, float]:
    figures = {"value": scores.value, "violation": scores.violation, **_figures(scores)}
    return {f"{split}_{key}": figure for key, figure in figures.items()}


def _value(by_method: Mapping[str, Scores], method: str) -> str:
    return number(by_method[method].value) if method in by_method else "-"


def _standing(comparison: Comparison, method: str) -> Entry:
    if method == comparison.best:
        return Entry("best", "state picked")
    if method in comparison.tied:
        return Entry("tied", "state")
    if method in higher_methods(comparison):
        return Entry("ruled out", "state")
    return Entry("")


def _table(rows: list[dict[str, Any]]) -> Table:
    """Return a table of rows that give their entries by title. A row may lack some, such as its test scores."""
    header = list(dict.fromkeys(title for row in rows for title in row))
    return Table(header, [[row.get(title) for title in header] for row in rows])
