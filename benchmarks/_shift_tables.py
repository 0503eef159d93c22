"""The tables of docs/results-audit.md about new data."""

import statistics
from collections import defaultdict
from typing import Any

from benchmarks._markdown import markdown, runs_by_row


def shift() -> str:
    def line(task: str, kind: str, runs: list[dict[str, Any]]) -> list[str]:
        frequencies = sum(run["only_frequencies"] for run in runs)
        differs = sum(run["differs"] for run in runs)
        counts = len(runs) - differs, frequencies, differs - frequencies
        auc, unfamiliar = (
            statistics.mean(run[key] for run in runs) for key in ("auc", "unfamiliar")
        )
        return [task, kind, *map(str, counts), f"{auc:.2f}", f"{unfamiliar:.1%}"]

    by_kind = defaultdict(list)
    for task, seeds in runs_by_row("audit_shift").items():
        for run in (run for seed in seeds for run in seed["runs"]):
            for kind, result in run.items():
                by_kind[task, kind].append(result)
    header = ["Task", "New data", "No difference", "Only frequencies", "Differs", "AUC"]
    return markdown([*header, "Unfamiliar"], (line(*key, runs) for key, runs in by_kind.items()))


def new_data_example() -> str:
    run: Any = runs_by_row("new_data_commands")["HAM10000"][0]
    models = {
        "As trained": {**run["plain"], "estimate": run["validation"]},
        "Adapted by the printed call": run["printed"],
        "With a melanoma recall of 0.7 required": run["required"],
    }
    rows = []
    for name, one in models.items():
        mean_recall = (one["melanoma"] + one["nevus"]) / 2
        values = one["estimate"], mean_recall, one["melanoma"], one["nevus"]
        rows.append([name, *(f"{value:.2f}" for value in values)])
    header = ["Model", "Expected mean recall", "At the clinic", "Melanoma recall", "Nevus recall"]
    return markdown(header, rows)


TABLES = {table.__name__: table for table in (shift, new_data_example)}
