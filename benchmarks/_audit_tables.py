"""The tables of docs/results-audit.md, from the stored results."""

import statistics
from collections import Counter
from collections.abc import Iterable
from typing import Any

from benchmarks import _audit_data_tables, _shift_tables
from benchmarks._markdown import Runs, markdown, percent, runs_by_row


def _rows(table: str) -> list[tuple[str, Runs]]:
    return [(row.rpartition(": ")[2], runs) for row, runs in runs_by_row(f"audit_{table}").items()]


def _of(flags: Iterable[Any]) -> str:
    flags = list(map(bool, flags))
    return f"{sum(flags)} of {len(flags)}"


def _mean(values: Iterable[float], form: str = ".2f") -> str:
    return format(statistics.mean(values), form)


def planted() -> str:
    def line(name: str, runs: Runs) -> list[str]:
        trained = [run for run in runs if "with_found" in run]
        gaps = [
            100 * (run["with_found"] - run["with_true"]) if run in trained else 0 for run in runs
        ]
        accuracies = (
            percent(key)(runs) if trained == runs else "" for key in ("with_found", "with_true")
        )
        found = _of(run["found"] for run in runs), _mean(run["pull"] for run in runs)
        same = _of(run["same_focus"] for run in runs)
        return [name, *found, same, percent("plain")(runs), *accuracies, f"{min(gaps):+z.1f}"]

    header = [
        "Shortcut",
        "Found first",
        "Pull",
        "Exactly the true focus",
        "Plain",
        "Found focus",
        "True focus",
    ]
    rows = [line(*row) for row in _rows("planted")]
    runs = [run for _, each in _rows("planted") for run in each]
    total = line("**All**", runs)
    return markdown(
        [*header, "Worst difference"], [*rows, [*total[:2], "", total[3], "", "", "", total[-1]]]
    )


def marks() -> str:
    def line(name: str, runs: Runs) -> list[str]:
        # Where the two focuses are the same, so are the models, and they were not trained.
        gaps = [100 * (run.get("with_found", 0) - run.get("with_true", 0)) for run in runs]
        is_trained = all("with_found" in run for run in runs)
        return [
            name,
            _of(run["found_regions"] and None not in run["found_regions"] for run in runs),
            _of(run["found_regions"] == run["true_regions"] for run in runs),
            _of(gap >= -3 for gap in gaps),
            f"{min(gaps):+z.1f} to {max(gaps):+z.1f}",
            percent("plain")(runs),
            *(percent(key)(runs) if is_trained else "" for key in ("with_found", "with_true")),
        ]

    header = [
        "Network and mark",
        "Only boxes suspect",
        "Exactly the true focus",
        "At most 3 points worse",
        "Difference",
    ]
    rows = [line(*row) for row in sorted(_rows("marks"))]
    total = line("**All**", [run for _, runs in _rows("marks") for run in runs])
    return markdown(
        [*header, "Plain", "Found focus", "True focus"], [*rows, [*total[:5], "", "", ""]]
    )


def advice() -> str:
    def halved(runs: Runs, key: str) -> str:
        return _of(
            any(after < before / 2 for before, after in zip(run["plain"], run[key], strict=True))
            for run in runs
        )

    def recalls(runs: Runs, key: str) -> str:
        by_class = zip(*(run[key] for run in runs), strict=True)
        return ", ".join(_mean(values, ".0%") for values in by_class)

    def line(name: str, runs: Runs) -> list[str]:
        advised = [run for run in runs if "advised" in run]
        cells = [recalls(advised, key) for key in ("plain", "swapped", "advised")]
        cells += [halved(advised, key) if advised else "" for key in ("swapped", "advised")]
        return [name, _of(run["suspects"] for run in runs), *cells]

    header = [
        "Task and network",
        "Runs with a suspect",
        "Recalls at first",
        "After the swap",
        "After `compare`",
    ]
    halving = ["A class halved by the swap", "Still halved after `compare`"]
    return markdown([*header, *halving], (line(*row) for row in _rows("advice")))


def clean() -> str:
    return markdown(
        [
            "Nothing planted",
            "Runs with a suspect part",
            "Strongest pull",
            "Shuffled errors: runs with a slice",
        ],
        (
            [
                name,
                _of(run["suspects"] for run in runs),
                _mean(run["pull"] for run in runs),
                _of(named for run in runs for named in run["shuffled_slices"]),
            ]
            for name, runs in _rows("clean")
        ),
    )


def real() -> str:
    def commonest(names: Iterable[str]) -> str:
        return "; ".join(f"{name} ({times})" for name, times in Counter(names).most_common(3))

    def line(name: str, runs: Runs) -> list[str]:
        parts, slices = (
            [run["parts"][0] for run in runs],
            [run["slices"][0] for run in runs if run["slices"]],
        )
        rates = (_mean((one["rates"][side] for one in slices), ".0%") for side in (0, 1))
        return [
            name,
            percent("accuracy")(runs),
            commonest(part["name"] for part in parts),
            _mean(part["pull"] for part in parts),
            _of(part["suspect"] for part in parts),
            commonest(f"{one['label']}: {one['name']}" for one in slices) or "none",
            " against ".join(rates) if slices else "",
        ]

    header = [
        "Data",
        "Accuracy",
        "First part (runs)",
        "Pull",
        "Suspect",
        "First slice (runs)",
        "Its error rate",
    ]
    return markdown(header, (line(*row) for row in _rows("real")))


def cost() -> str:
    sizes = [size for _, runs in _rows("cost") for size in runs[0].values()]
    rows = (
        [
            f"{s['samples']:,}",
            f"{s['more_rows']:,}",
            f"{s['seconds']:.1f}",
            f"{s['seconds'] / sizes[0]['seconds']:.1f}",
        ]
        for s in sizes
    )
    return markdown(["Samples", "Rows beyond one pass", "CPU seconds", "Ratio"], rows)


TABLES = {table.__name__: table for table in (planted, marks, advice, clean, real, cost)}
TABLES |= _audit_data_tables.TABLES
TABLES |= _shift_tables.TABLES
