"""The tables of docs/results-audit.md about labels and copies."""

import statistics
from collections.abc import Iterable
from typing import Any

from benchmarks.tables import markdown, percent, runs_by_row

Runs = list[dict[str, Any]]


def _rows(table: str) -> list[tuple[str, Runs]]:
    return [(row.rpartition(": ")[2], runs) for row, runs in runs_by_row(f"audit_{table}").items()]


def _mean(values: Iterable[float], form: str = ".2f") -> str:
    return format(statistics.mean(values), form)


def labels() -> str:
    lists = {
        "`audit`": "ours",
        "cleanlab": "cleanlab",
        "cleanlab, `confident_learning`": "confident",
        "cleanlab's ranking, cut to our length": "equally_many",
    }

    def scores(runs: Runs, key: str) -> str:
        return " / ".join(
            _mean((100 * run[f"{key}_{rate}"] for run in runs), ".0f")
            for rate in ("precision", "recall")
        )

    rows = (
        [name, *(scores(runs, key) for key in lists.values()), str(len(runs))]
        for name, runs in _rows("labels")
    )
    return markdown(["Precision / recall, %", *lists, "Seeds"], rows)


def copies() -> str:
    rows = (
        [
            name,
            percent("found")(runs),
            _mean((run["others"] for run in runs), ".1f"),
            str(len(runs)),
        ]
        for name, runs in _rows("copies")
    )
    return markdown(["Images", "Copies found, %", "Other pairs listed", "Seeds"], rows)


TABLES = {table.__name__: table for table in (labels, copies)}
