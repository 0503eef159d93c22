"""A ``Comparison`` as text, as HTML for a notebook, as a page and as CSV."""

from lightning_fax._compare.comparison import Comparison
from lightning_fax._render import method_tables, scores, summary
from lightning_fax._render.page import Page
from lightning_fax._render.page import html as page_html
from lightning_fax._render.templating import fill
from lightning_fax._render.verdict import wrapped
from lightning_fax._scoring.cautions import thin_support
from lightning_fax._util.text import plain


def text(comparison: Comparison) -> str:
    """Return the verdict, the summary, the table of methods and the remarks."""
    verdict = summary.verdict(comparison)
    lines = [verdict.text(), "", *map(wrapped, _opening(comparison)), "", _caption(comparison)]
    lines.append(method_tables.short_table(comparison).text())
    if verdict.is_abridged:
        best = comparison.best
        lines.append(scores.requirements(comparison.validation[best], comparison.test.get(best)))
    return "\n".join([*lines, *_closing(comparison)])


def notebook_html(comparison: Comparison) -> str:
    """Return what ``text`` returns, as HTML that needs no style sheet."""
    return fill(
        "notebook.html",
        verdict=summary.verdict(comparison),
        opening=[*_opening(comparison), _caption(comparison)],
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
        views = {view: found[best] for view, found in comparison.views.items()}
        views[comparison.view] = comparison.validation[best]

    return Page(
        f"Best for {plain(by_method[best].objective, 60)}: {plain(best, 48)}",
        by_method[best],
        data,
        verdict=summary.verdict(comparison),
        split=split,
        summary=summary.summary(comparison),
        before=before,
        interval=interval,
        facts={"Before": f"{reference}, on the same split"} if before else {},
        warnings=summary.warnings(comparison),
        comparison=comparison,
        views=views,
    )


def _opening(comparison: Comparison) -> list[str]:
    return [summary.summary(comparison), *summary.warnings(comparison)]


def _caption(comparison: Comparison) -> str:
    objective = plain(comparison.validation[comparison.best].objective, 60)
    view = f", in its {comparison.view} view" if comparison.view else ""
    return (
        f"The objective is {objective}. All columns but `test` describe the validation data{view}."
    )


def _closing(comparison: Comparison) -> list[str]:
    lines = summary.remarks(comparison)
    thin = thin_support(comparison.validation[comparison.best])
    if thin:
        lines.append(f"Validation data: {thin}")
    return lines
