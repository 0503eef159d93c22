"""Reading a table's stored runs, and writing cells and rows of Markdown from them."""

import re
import statistics
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks._runs import read

Runs = list[dict[str, Any]]
Table = tuple[list[str], list[list[str]]]
Column = Callable[[Runs], str]


def runs_by_row(table: str) -> dict[str, Runs]:
    """Where a row's settings have changed, only the runs with its latest ones count."""
    lines = read(table)
    latest = {line["row"]: line["settings"] for line in lines}
    return {
        row: [
            line["scores"] for line in lines if (line["row"], line["settings"]) == (row, settings)
        ]
        for row, settings in latest.items()
    }


def spread(shares: Iterable[float], sign: str = "") -> str:
    """Return the mean in percent, and the standard deviation if there are several shares."""
    values = list(shares)
    deviation = f" ± {100 * statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{100 * statistics.mean(values):{sign}.1f}{deviation}"


def percent(key: str) -> Column:
    return lambda runs: spread(run[key] for run in runs)


def mean(key: str, form: str, scale: float = 1) -> Column:
    return lambda runs: format(scale * statistics.mean(run[key] for run in runs), form)


def markdown(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(header)
    return "".join(f"| {' | '.join(row)} |\n" for row in (names, ["---"] * len(names), *rows))


def listed(table: str, columns: dict[str, Column], only: str = "") -> str:
    rows = {row: runs for row, runs in runs_by_row(table).items() if re.search(only, row)}
    return markdown(
        ["", *columns],
        ([row, *(column(runs) for column in columns.values())] for row, runs in rows.items()),
    )
