"""The FaX tables that are more than a list of rows. Each function returns a header and its rows."""

import statistics
from collections.abc import Mapping
from typing import Any

from benchmarks._markdown import Runs, Table, spread

KINDS = ("Tag", "Colour cast", "Backgrounds", "Giveaway word", "Leaky column")
EVIDENCE = ("Tag, half the image hidden", "HAM10000")
SIMPLE = {"plain": "Plain", "focused": "Always focused", "augmentation": "Random augmentation"}
FAX = {"mixing": "Mixing", "swapping": "Swapping", "mirroring": "Mirroring"}
PUBLISHED = {
    "plain": "40.4",
    "gray": "82.0",
    "mixing, luminance": "85.2",
    "mixing, uncoloured digit": "85.2",
    "blending": "86.4",
}


def _of(runs: Runs, view: str, name: str) -> list[float]:
    return [run[view][name] for run in runs]


def _pick(run: dict[str, Any], view: str) -> str:
    """What `compare_focus` picks of its own five runs."""
    return max(("plain", "focused", *FAX), key=run[view].__getitem__)


def on_test_data(found: Mapping[str, Runs]) -> Table:
    names = {**SIMPLE, **FAX}
    rows = [
        [
            task,
            *(spread(_of(runs, "test", name)) for name in names),
            *(
                spread(_of(runs, "test", name)) if name in runs[0]["test"] else "not run"
                for name in ("swap", "rising")
            ),
            spread([run["focused_throughout"] for run in runs]),
            str(len(runs)),
        ]
        for task in (*KINDS, *EVIDENCE)
        if (runs := found.get(task))
    ]
    return [
        "",
        *names.values(),
        '`strategy="swap"`',
        "Mirroring, rising alpha",
        "Focused in testing too",
        "Seeds",
    ], rows


def picks(found: Mapping[str, Runs]) -> Table:
    def picked(runs: Runs, view: str) -> list[float]:
        return [run["test"][_pick(run, view)] for run in runs]

    def lead(runs: Runs) -> float:
        simple = max(statistics.mean(_of(runs, "test", name)) for name in SIMPLE)
        return statistics.mean(picked(runs, "swapped")) - simple

    def row(task: str, runs: Runs) -> list[str]:
        errors = [
            abs(run["swapped"][name] - score)
            for run in runs
            for name, score in run["test"].items()
        ]
        names = ", ".join(dict.fromkeys(_pick(run, "swapped") for run in runs))
        by_view = [spread(picked(runs, view)) for view in ("swapped", "full")]
        return [
            task,
            names,
            by_view[0],
            f"{100 * lead(runs):+.1f}",
            by_view[1],
            f"{100 * max(errors):.1f}",
        ]

    mean = f"{100 * statistics.mean(lead(found[task]) for task in KINDS):+.1f}"
    header = [
        "",
        "Picked",
        "Its score",
        "Over the best simple run",
        "Picked by the full score",
        "Largest error",
    ]
    return header, [
        *(row(task, found[task]) for task in KINDS),
        ["Mean of the five", "", "", mean, "", ""],
        *(row(task, found[task]) for task in EVIDENCE if task in found),
    ]


def beside_published(found: Mapping[str, Runs]) -> Table:
    """The whole runs of Colored MNIST. The best epoch is chosen on the test data, so it flatters."""
    rows = []
    for name, published in PUBLISHED.items():
        curves = [run["accuracies"] for run in found.get(name, [])]
        cells = ["not run", "", ""]
        if curves:
            epochs = ", ".join(str(curve.index(max(curve)) + 1) for curve in curves)
            cells = [
                spread([curve[-1] for curve in curves]),
                spread([*map(max, curves)]),
                epochs,
            ]
        rows.append([name, published, *cells])
    return ["", "Published", "Last epoch", "Best epoch", "Its number"], rows
