"""Building HTML so that a string is always text, and only an element is markup."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_fax._util.text import plain

_EMPTY = ("img", "meta")
_LONGEST = 2000


class Markup(str):
    __slots__ = ()


def element(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """Children are markup, text, None, or iterables of those. Underscores in an attribute's name become hyphens.

    >>> element("p", "<b>", element("i", 1), class_="a", title=None)
    '<p class="a">&lt;b&gt;<i>1</i></p>'
    """
    rounded = {
        key: round(value, 2) if isinstance(value, float) else value
        for key, value in attributes.items()
    }
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in rounded.items()
        if value is not None
    )
    return Markup(
        f"<{name}{written}>"
        if name in _EMPTY
        else f"<{name}{written}>{_joined(children)}</{name}>"
    )


def _joined(child: Any) -> str:
    if isinstance(child, Markup):
        return child
    if isinstance(child, Iterable) and not isinstance(child, str):
        return "".join(map(_joined, child))
    return "" if child is None else html.escape(plain(str(child), _LONGEST))


def table(header: Sequence[Any], rows: Iterable[Markup], kind: str | None = None) -> Markup:
    head = element("thead", element("tr", (element("th", cell, scope="col") for cell in header)))
    return element(
        "div", element("table", head, element("tbody", rows), class_=kind), class_="scrolls"
    )


def row(heading: Any, *cells: Any, kind: str | None = None) -> Markup:
    return element(
        "tr",
        element("th", heading, scope="row"),
        (element("td", cell) for cell in cells),
        class_=kind,
    )


def name(text: str, width: int = 80) -> Markup:
    """A user's name for something. Its writing direction does not spill into the words around it."""
    return element("bdi", plain(text, width))


def lead(*children: Any) -> Markup:
    return element("p", children, class_="lead")


def aside(*children: Any) -> Markup:
    return element("span", children, class_="aside")


def number(value: float | None) -> str:
    return "\u2013" if value is None else f"{value:.3f}"


def span(ends: Sequence[float]) -> Markup:
    return aside(f"{ends[0]:.2f} to {ends[1]:.2f}")
