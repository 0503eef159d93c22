"""A table, and how it is written for the console, for a page and as CSV."""

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from lightning_fax._render.charts import Dot
from lightning_fax._render.templating import fill
from lightning_fax._util.files import csv_text
from lightning_fax._util.text import columns_of, plain

_WIDEST = 48  # characters of an entry in the console

Column = tuple[str, Sequence[Any]]  # a title, and an entry for each row


@dataclass(frozen=True)
class Entry:
    """The text at one place in a table, with the decoration that it gets on a page.

    Attributes:
        text: What every writer prints.
        style: The CSS classes of the text.
        remark: A few words in small print after the text.
        dot: A drawing to put beside the entry. In a column, all entries have one or none does.
    """

    text: str
    style: str = ""
    remark: str | None = None
    dot: Dot | None = None


@dataclass(frozen=True)
class Table:
    """Rows under a header. The first entry of a row names it.

    Entries may hold users' text as it is, because each writer escapes it, and cuts it to fit.

    Attributes:
        header: The title of each column.
        rows: The entries of each row. An entry is an ``Entry``, a string or a number.
        notes: Sentences to print below the rows, such as which rows were left out.
        chosen: The index of a row to highlight on a page.
        stacks: Whether a narrow page shows each row as a card, so that nothing lies behind a sideways scroll.

    Examples:
        >>> print(Table(["class", "recall"], [["cat", "0.950"], ["zebra", "0.500"]]).text())
        class  recall
        -----  ------
        cat     0.950
        zebra   0.500
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    notes: Sequence[str] = ()
    chosen: int | None = None
    stacks: bool = False

    @classmethod
    def of_columns(cls, columns: Sequence[Column], notes: Sequence[str] = ()) -> "Table":
        """Return the table that has these columns. It is a wide one, so it stacks."""
        header, entries = zip(*columns, strict=True)
        return cls(header, list(zip(*entries, strict=True)), notes, stacks=True)

    def text(self) -> str:
        """Return the table for the console, with the first column aligned left and the others right."""
        lines = [
            [plain(_as_entry(entry).text, _WIDEST) for entry in row]
            for row in (self.header, *self.rows)
        ]
        widths = [max(map(columns_of, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        aligned = []
        for line in lines:
            gaps = [
                " " * (width - columns_of(text)) for text, width in zip(line, widths, strict=True)
            ]
            padded = [line[0] + gaps[0], *map(str.__add__, gaps[1:], line[1:])]
            aligned.append("  ".join(padded).rstrip())
        return "\n".join([*aligned, *self.notes])

    def html(self, decorated: bool = True) -> Markup:
        """Return the table as HTML. The decoration needs the style sheet of our pages."""
        rows = [[_as_entry(entry) for entry in row] for row in self.rows]
        if not decorated:
            rows = [[Entry(entry.text) for entry in row] for row in rows]
        return Markup(fill("table.html", table=self, rows=rows))

    def csv(self) -> str:
        """Return the header and the rows as CSV. Numbers stay numbers, and no text runs as a formula."""
        file = io.StringIO()
        file.write("\ufeff")  # spreadsheets recognise UTF-8 by this byte order mark
        writer = csv.writer(file)
        for row in (self.header, *self.rows):
            writer.writerow(
                csv_text(_as_entry(entry).text) if isinstance(entry, str | Entry) else entry
                for entry in row
            )
        return file.getvalue()


def number(value: float) -> str:
    """Return a score with three decimals, or a dash where it is undefined."""
    # Two ways to one score differ in the last bits, which must not round a tie such as 0.8835 apart.
    return "-" if math.isnan(value) else f"{round(value, 10):.3f}"


def _as_entry(value: Any) -> Entry:
    return value if isinstance(value, Entry) else Entry(str(value))
