"""Filling the jinja2 templates in ``templates/``, so that a user's text is never markup."""

import re
from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup

from lightning_fax._util.text import plain

_LONGEST = 2000  # characters of one value


def _printable(value: Any) -> Any:
    """Prepare each value that a template prints. jinja2 escapes the result."""
    if isinstance(value, float):
        return round(value, 2)  # a coordinate in a drawing
    if isinstance(value, str) and not isinstance(value, Markup):
        return plain(value, _LONGEST)
    return value


def _sentence_case(text: str) -> str:
    """Capitalise the first letter. Unlike ``str.capitalize``, this leaves "macro F1" its F."""
    return text[:1].upper() + text[1:]


def _split_at(text: str, words: Sequence[str]) -> list[str]:
    """Split a text so that every second piece is one of ``words``."""
    if not words:
        return [text]
    any_word = "|".join(map(re.escape, words))
    return re.split(rf"(?<!\w)({any_word})(?!\w)", text, flags=re.IGNORECASE)


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("lightning_fax._render"),
    autoescape=True,
    finalize=_printable,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters.update(plain=plain, sentence_case=_sentence_case, split_at=_split_at)


def fill(template: str, **values: Any) -> str:
    """Return the HTML of a template, filled with ``values``."""
    return _ENVIRONMENT.get_template(template).render(values)
