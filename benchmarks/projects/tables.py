"""The tables of docs/projects.md. They need none of the projects to be installed."""

from collections.abc import Iterator
from typing import Any

from benchmarks._runs import read

_FEATURES = ("FaX", "SelMix", "audit", "compare")
Table = tuple[list[str], list[list[str]]]


def outcomes() -> Table:
    def shown(cell: dict[str, Any]) -> str:
        scores = cell["scores"]
        if scores["outcome"] != "works":
            return f"{scores['outcome'].capitalize()}: {scores['cause']}"
        count = len(cell["settings"]["lines"])
        lines = "1 line" if count == 1 else f"{count} lines"
        is_partial = scores.get("parts_tried") == 0
        return f"{lines}; slices and labels only" if is_partial else lines

    rows = [
        [f"{package} {cells[0]['settings']['version']}", *map(shown, cells)]
        for package, cells in _by_project()
    ]
    return ["", "FaX", "SelMix", "`audit`", "`compare` and `apply`"], rows


def scores() -> Table:
    def change(cell: dict[str, Any]) -> str:
        found = cell["scores"]
        return (
            f"{100 * found['before']:.0f} to {100 * found['after']:.0f}"
            if "after" in found
            else "-"
        )

    def suspects(cell: dict[str, Any]) -> str:
        found = cell["scores"]
        return "; ".join(found["suspects"]) or "none" if found.get("parts_tried") else "not tried"

    header = [
        "",
        "FaX: mean recall where the shortcut is random, %",
        "SelMix: lowest validation recall, %",
        "`audit`: suspect parts",
        "`compare`: lowest test recall, %",
    ]
    rows = [
        [package, change(fax), change(selmix), suspects(audit), change(compare)]
        for package, (fax, selmix, audit, compare) in _by_project()
    ]
    return header, rows


def _by_project() -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yield each project's name with its latest result for each feature."""
    latest = {line["row"]: line for line in read("projects")}
    for package in dict.fromkeys(row.partition(":")[0] for row in latest):
        yield package, [latest[f"{package}: {feature}"] for feature in _FEATURES]
