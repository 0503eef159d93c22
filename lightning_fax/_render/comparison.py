"""A ``Comparison`` as text, as HTML for a notebook, as a page and as CSV."""

import textwrap

from lightning_fax._compare.comparison import Comparison
from lightning_fax._render import method_tables, summary
from lightning_fax._render.page import Page
from lightning_fax._render.page import html as page_html
from lightning_fax._render.templating import fill
from lightning_fax._scoring.cautions import thin_support
from lightning_fax._util.text import plain


def text(comparison: Comparison) -> str:
    """Return the summary, the table of methods and the remarks."""
    opening = textwrap.fill(summary.summary(comparison), 110, break_on_hyphens=False)
    table = method_tables.short_table(comparison).text()
    return "\n".join([opening, "", _caption(comparison), table, *_closing(comparison)])


def notebook_html(comparison: Comparison) -> str:
    """Return what ``text`` returns, as HTML that needs no style sheet."""
    return fill(
        "notebook.html",
        opening=[summary.summary(comparison), _caption(comparison)],
        table=method_tables.short_table(comparison),
        closing=_closing(comparison),
    )


def html(comparison: Comparison) -> str:
    """Return the comparison as a self-contained page."""
    return page_html(page(comparison))


def csv(comparison: Comparison) -> str:
    """Return every figure of every method as CSV."""
    return method_tables.full_table(comparison).csv()


def page(comparison: Comparison) -> Page:
    """Return the content of the page. It shows the best method in detail, on test data if there is some."""
    best = comparison.best
    reference = summary.reference_method(comparison)
    split = summary.shown_split(comparison)
    by_method = getattr(comparison, split)
    before = None if reference == best else by_method.get(reference)

    data = f"{split} data"
    if split == "test":
        interval = comparison.details.figure("test_interval")
    else:
        interval = comparison.intervals[best]
        if comparison.view:
            data += f" in its {comparison.view} view"
    if comparison.refer:
        data += ", without the referred cases"

    views = {}
    if comparison.view and comparison.views:
        views = {view: scores[best] for view, scores in comparison.views.items()}
        views[comparison.view] = comparison.validation[best]

    return Page(
        f"Best for {plain(by_method[best].objective, 60)}: {plain(best, 48)}",
        by_method[best],
        data,
        split=split,
        summary=summary.summary(comparison),
        before=before,
        interval=interval,
        facts={"Before": reference} if before else {},
        warnings=summary.warnings(comparison),
        comparison=comparison,
        views=views,
    )


def _caption(comparison: Comparison) -> str:
    objective = plain(comparison.validation[comparison.best].objective, 60)
    view = f", in its {comparison.view} view" if comparison.view else ""
    return (
        f"The objective is {objective}. All columns but `test` describe the validation data{view}."
    )


def _closing(comparison: Comparison) -> list[str]:
    lines = [*summary.warnings(comparison), *summary.remarks(comparison)]
    thin = thin_support(comparison.validation[comparison.best])
    if thin:
        lines.append(f"Validation data: {thin}")
    return lines
