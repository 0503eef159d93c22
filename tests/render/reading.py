"""A page as a browser would read it."""

from html.parser import HTMLParser
from pathlib import Path


class Read(HTMLParser):
    """``rows`` and ``text`` are by section, and "" is what comes before the first.

    ``shown`` is like ``text``, with tooltips, with a space between elements, and without the head.
    """

    def __init__(self, path):
        super().__init__()
        self.elements, self.rows, self.text, self._section, self._in_cell = [], {}, {}, "", False
        self.shown = {}
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._show(dict(attributes).get("title", ""))
        if tag == "body":
            self.shown = {}
        elif tag == "section":
            self._section = dict(attributes)["id"]
        elif tag == "tr":
            self.rows.setdefault(self._section, []).append([])
        elif tag in ("td", "th"):
            self.rows[self._section][-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def _show(self, text):
        self.shown[self._section] = f"{self.shown.get(self._section, '')} {text}"

    def handle_data(self, data):
        self._show(data)
        self.text[self._section] = f"{self.text.get(self._section, '')}{data}"
        if self._in_cell:
            self.rows[self._section][-1][-1] += data

    def column(self, section, title):
        header, *rows = self.rows[section]
        return {row[0]: row[header.index(title)] for row in rows if len(row) == len(header)}

    @property
    def pictures(self):
        return [attributes["src"] for tag, attributes in self.elements if tag == "img"]
