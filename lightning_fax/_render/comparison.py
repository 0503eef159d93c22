"""A comparison as text, as HTML for a notebook, as a page and as CSV."""

import csv
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_fax._render import summary
from lightning_fax._render.page import Page, Remedies, markup
from lightning_fax._util import text as tables
from lightning_fax._util.files import csv_text
from lightning_fax._util.text import plain

if TYPE_CHECKING:
    from lightning_fax._compare.comparison import Comparison

_WIDTH = 110
_COLUMNS = {"accuracy": "accuracy", "min_recall": "worst class", "min_cell_recall": "worst cell"}
_LABEL_COLUMNS = {"micro_f1": "micro F1", "mean_precision": "precision", "mean_recall": "recall"}


def text(comparison: "Comparison") -> str:
    opening = textwrap.fill(summary.summary(comparison), _WIDTH, break_on_hyphens=False)
    return "\n".join(
        [
            opening,
            "",
            _title(comparison),
            tables.table(*table(comparison)),
            *_all_remarks(comparison),
        ]
    )


def notebook_html(comparison: "Comparison") -> str:
    """The classes keep a notebook from reading dollar signs as mathematics."""
    header, rows = table(comparison)
    lines = (
        [markup.element("p", line) for line in part]
        for part in (_opening(comparison), _all_remarks(comparison))
    )
    body = [next(lines), markup.table(header, (markup.row(*cells) for cells in rows)), next(lines)]
    return markup.element("div", body, class_="tex2jax_ignore mathjax_ignore")


def table(comparison: "Comparison") -> tuple[list[str], list[list[str]]]:
    """Return the header and a row for each method. The last column says which is best, and which are tied."""
    rows = []
    for name, scores in comparison.validation.items():
        columns = _LABEL_COLUMNS if scores.multilabel else _COLUMNS
        cells = {
            "method": plain(name, 48),
            comparison.view or "objective": f"{scores.value:.3f}",
            "95% interval": "{:.3f} to {:.3f}".format(*comparison.intervals[name]),
            **{
                view: f"{found[name].value:.3f}" if name in found else "-"
                for view, found in comparison.views.items()
            },
            **{
                columns[key]: f"{value:.3f}"
                for key, value in summary.figures(scores).items()
                if key in columns
            },
        }
        if comparison.verdicts:
            cells["requirements"] = comparison.verdicts[name]
        if comparison.test:
            cells["test"] = (
                f"{comparison.test[name].value:.3f}" if name in comparison.test else "-"
            )
        cells["seconds"] = f"{comparison.seconds[name]:.1f}"
        cells[""] = (
            "best" if name == comparison.best else "tied" if name in comparison.tied else ""
        )
        rows.append(cells)
    return list(rows[0]), [list(cells.values()) for cells in rows]


def page(comparison: "Comparison") -> Page:
    """Return the table, and the best method in detail: on test data, where there is some."""
    (split, found), best, view = summary.shown_split(comparison), comparison.best, comparison.view
    reference = next(iter(comparison.validation))
    before = None if reference == best else found.get(reference)
    views = {**comparison.views, view: comparison.validation} if view and comparison.views else {}
    data = f"{split} data" + (f" in its {view} view" if view and split == "validation" else "")
    return Page(
        f"Best for {plain(found[best].objective, 60)}: {plain(best, 48)}",
        found[best].to_dict(),
        data + (", without the referred cases" if comparison.refer else ""),
        summary=summary.summary(comparison),
        before=before.to_dict() if before else None,
        interval=comparison.intervals[best]
        if split == "validation"
        else comparison._detail("test_interval"),
        facts={"Before": reference} if before else {},
        warnings=summary.warnings(comparison),
        thin=found[best]._thin_support(split),
        remedies=Remedies(comparison.to_dict(), *table(comparison), summary.remarks(comparison)),
        views={name: scores[best].to_dict() for name, scores in views.items()},
    )


def write_csv(comparison: "Comparison", path: Path) -> None:
    splits = {"validation": comparison.validation, "test": comparison.test, **comparison.views}
    rows = [
        {
            "method": csv_text(name),
            "objective": csv_text(scores.objective),
            "view": comparison.view,
            "best": name == comparison.best,
            "tied": name in comparison.tied,
            "floors_met": comparison.floors_met.get(name),
            "seconds": comparison.seconds[name],
            **dict(
                zip(("validation_low", "validation_high"), comparison.intervals[name], strict=True)
            ),
            **{
                f"{split}_{key}": figure
                for split, found in splits.items()
                if (part := found.get(name))
                for key, figure in {
                    "value": part.value,
                    "violation": part.violation,
                    **summary.figures(part),
                }.items()
            },
            "worst_class": csv_text(scores._name(int(scores.recall.nan_to_num(2).argmin()))),
            "verdict": comparison.verdicts.get(name),
            "estimate": comparison.estimate if name == comparison.best else None,
        }
        for name, scores in comparison.validation.items()
    ]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)


def _title(comparison: "Comparison") -> str:
    view = "" if comparison.view is None else f", in its {comparison.view} view"
    objective = plain(comparison.validation[comparison.best].objective, 60)
    return (
        f"The objective is {objective}. All columns but `test` describe the validation data{view}."
    )


def _opening(comparison: "Comparison") -> list[str]:
    return [summary.summary(comparison), _title(comparison)]


def _all_remarks(comparison: "Comparison") -> list[str]:
    thin = comparison.validation[comparison.best]._thin_support()
    return [
        *summary.warnings(comparison),
        *summary.remarks(comparison),
        *([f"Validation data: {thin}"] if thin else []),
    ]
