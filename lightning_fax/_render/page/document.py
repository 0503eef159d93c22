"""The sections, put together."""

from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from lightning_fax._render.page import decisions, sections
from lightning_fax._render.page.content import Page
from lightning_fax._render.page.markup import Markup, element, name

_SECTIONS = {
    "Requirements": sections.floors,
    "Other levels": decisions.levels,
    "Remedies": sections.remedies,
    "Rounds": sections.rounds,
    "Focus views": sections.views,
    "Classes": sections.classes,
    "Labels": sections.labels,
    "Groups": sections.groups,
    "Probabilities": decisions.probabilities,
    "Cases for a person": decisions.referral,
    "Confusion matrix": sections.confusion,
    "Worst mistakes": sections.mistakes,
}
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write(page: Page, path: Path) -> None:
    path.write_text(render(page), "utf-8")


def render(page: Page) -> str:
    filled = {
        title: (part.__name__, parts)
        for title, part in _SECTIONS.items()
        if (parts := list(part(page)))
    }
    kinds = (
        f"with {len(page.names):,} labels"
        if page.multilabel
        else f"in {len(page.names):,} classes"
    )
    facts = {
        "Scored on": f"{page.data}, {sections.samples(page.scores)} samples {kinds}",
        **page.facts,
    }
    body = [
        sections.headline(page),
        element(
            "nav", (element("a", title, href=f"#{key}") for title, (key, _) in filled.items())
        ),
        (
            element("section", element("h2", title), parts, id=key)
            for title, (key, parts) in filled.items()
        ),
    ]
    return frame(page.title, facts, body)


def frame(title: str, facts: Mapping[str, str], body: Any, styles: Sequence[str] = ()) -> str:
    """Return a whole page around ``body``. ``styles`` names further style sheets in this folder."""
    sheets = (
        resources.files(__package__).joinpath(sheet).read_text("utf-8")
        for sheet in ("style.css", *styles)
    )
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", title),
        element("style", map(Markup, sheets)),
    )
    listed = element(
        "dl",
        ([element("dt", key), element("dd", name(value, 200))] for key, value in facts.items()),
    )
    whole = element(
        "body", element("h1", title), listed, body, element("footer", "Made with lightning-fax.")
    )
    return f"<!doctype html>\n{element('html', head, whole, lang='en')}\n"
