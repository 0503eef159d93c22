"""The tables of docs/results-audit.md about labels, copies and memory."""

from typing import Any

from benchmarks._markdown import markdown, mean, runs_by_row

_METHODS = {"`audit`": "ours", "cleanlab": "cleanlab", "`confident_learning`": "confident"}


def labels() -> str:
    def rates(runs: list[Any], method: str) -> str:
        """Return the precision and the recall of all the seeds' lists together."""
        listed, hits = (sum(run[method][key] for run in runs) for key in ("listed", "changed"))
        recall = 100 * hits / sum(run["changed"] for run in runs)
        return f"{100 * hits / listed:.0f} / {recall:.0f}" if listed else "none listed"

    rows = []
    for row, runs in runs_by_row("audit_labels").items():
        accuracy = mean("accuracy", ".0f", 100)(runs)
        found = (rates(runs, method) for method in _METHODS.values())
        rows.append([*row.split(": "), accuracy, *found, str(len(runs))])
    return markdown(["Case", "Data", "Accuracy", *_METHODS, "Seeds"], rows)


def copies() -> str:
    changes = "resized", "mirrored", "turned", "cropped"
    columns = [*(mean(change, ".1f", 100) for change in changes), mean("others", ".1f")]
    rows = (
        [name, *(column(runs) for column in columns)]
        for name, runs in runs_by_row("audit_copies").items()
    )
    return markdown(["Copies found, %", *map(str.capitalize, changes), "Other pairs listed"], rows)


def memory() -> str:
    rows = (
        [name, *(mean(key, ",.0f")(runs) for key in ("data_mb", "added_mb", "seconds"))]
        for name, runs in runs_by_row("audit_memory").items()
    )
    return markdown(["Inputs", "Their size, MB", "Added, MB", "CPU seconds"], rows)


TABLES = {table.__name__: table for table in (labels, copies, memory)}
