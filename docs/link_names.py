"""A Griffe extension that links each public name in a docstring to its entry in the reference.

The docstrings themselves hold no link syntax, so they read well in ``help()``.
"""

import re
from pathlib import Path
from typing import Any

import griffe

_CODE = re.compile(r"(?<!`)(`{1,2})([\w.]+)(?:\([^`]*\))?\1")


def _entries() -> dict[str, str]:
    """Return the path of each entry in the reference, by the names under which a docstring may mention it."""
    entries = {}
    for page in Path(__file__).with_name("reference").glob("*.md"):
        for path in re.findall(r"^::: (\S+)", page.read_text("utf-8"), re.MULTILINE):
            entries[path.removeprefix("lightning_fax.")] = path
            name = path.rpartition(".")[2]
            if name[0].isupper():  # a bare `recall` or `alpha` does not mean the figure
                entries[name] = path
    return entries


class LinkNames(griffe.Extension):
    def __init__(self) -> None:
        self._entries = _entries()

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is None:
            return

        def linked(match: re.Match[str]) -> str:
            path = self._entries.get(match[2])
            return f"[{match[0]}][{path}]" if path else match[0]

        text, heading, examples = obj.docstring.value.partition("Examples:")
        obj.docstring.value = _CODE.sub(linked, text) + heading + examples
