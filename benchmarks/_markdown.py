"""Reading a table's stored runs, and writing cells and rows of Markdown from them."""

import re
import statistics
from collections.abc import Callable, Iterable

from benchmarks._runs import read

Runs = list[dict[str, float]]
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


def percent(key: str) -> Column:
    def shown(runs: Runs) -> str:
        values = [100 * run[key] for run in runs]
        return f"{statistics.mean(values):.1f}" + (
            f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        )

    return shown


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
