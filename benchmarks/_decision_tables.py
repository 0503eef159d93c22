"""The tables on intervals, requirements, calibration and overlapping groups, each as a header and rows."""

from statistics import mean
from typing import Any

from benchmarks._markdown import Runs, Table, runs_by_row, spread
from benchmarks._runs import read


def coverage() -> Table:
    runs = {row: scores for row, (scores,) in runs_by_row("coverage").items()}
    rows = []
    for name in dict.fromkeys(row.partition(" | ")[0] for row in runs):
        alone, together = runs[f"{name} | independent rows"], runs[f"{name} | five rows a patient"]
        cells = (
            f"{100 * run['coverage']:.1f} ({100 * run['width']:.0f})" for run in (alone, together)
        )
        rows.append([name, *cells, f"{100 * together['undeclared_coverage']:.1f}"])
    return [
        "",
        "Independent rows",
        "Five rows a patient",
        "The same, without `keep_together`",
    ], rows


def confidence() -> Table:
    def shown(result: dict[str, Any] | None) -> str:
        return "-" if result is None or result["value"] is None else f"{100 * result['value']:.1f}"

    peers = {
        "Offsets alone": "offsets",
        "MAPIE, default": "mapie",
        "MAPIE, fixed sequence": "mapie_fixed_sequence",
    }
    rows = []
    for row, (run,) in runs_by_row("confidence").items():
        pick = run["pick"]
        rate = "-" if pick["rate"] is None else f"{100 * pick['rate']:.1f}"
        counts = [str(pick["claimed"]), str(pick["false_claims"])]
        figures = [rate, f"{100 * pick['estimate_error']:+.1f}", shown(pick)]
        rows.append([row, *counts, *figures, *(shown(run.get(key)) for key in peers.values())])
    header = ["Requirement", "Said to hold", "Of those, false", "True rate", "Estimate less truth"]
    return [*header, "The pick's objective", *peers], rows


def unfamiliar() -> Table:
    columns = ["same source", "noise", "blank", "HAM10000", "CIFAR-10", "MNIST", "withheld"]

    def shown(runs: Runs, key: str) -> str:
        if key not in runs[0]:
            return "-"
        shares = [100 * run[key] for run in runs]
        if key == "same source":
            return f"{mean(shares):.1f}, at most {max(shares):.1f}"
        alone = 100 * mean(run[f"{key}, features alone"] for run in runs)
        return f"{mean(shares):.0f} ({alone:.0f})"

    rows = [
        [row, *(shown(runs, key) for key in columns)]
        for row, runs in runs_by_row("unfamiliar").items()
    ]
    return ["", "Same source", "Noise", "Blank", *columns[3:6], "Withheld classes"], rows


def calibration() -> Table:
    rows = []
    for row, runs in runs_by_row("calibration").items():
        figures = [
            mean(run[key] for run in runs) for key in ("untouched", "temperature", "pick_softmax")
        ]
        figures.append(mean(run["rules"][run["pick"]] for run in runs))
        excess = {
            method: [run["rules"][method] - run["temperature"] for run in runs]
            for method in runs[0]["rules"]
        }
        worst = max(excess, key=lambda method: mean(excess[method]))
        largest = max(max(values) for values in excess.values())
        rows.append(
            [
                row,
                *(f"{x:.3f}" for x in figures),
                f"{mean(excess[worst]):+.3f}, `{worst}`",
                f"{largest:+.3f}",
            ]
        )
    header = ["", "Untouched", "Temperature scaling", "The pick's softmax", "The pick's rule"]
    return [*header, "Worst remedy, over temperature scaling", "Worst single run"], rows


def overlapping_groups() -> Table:
    def shown(runs: Runs, model: str) -> list[str]:
        keys = ("worst", "mean", "accuracy")
        return [spread(run[model][key] for run in runs) for key in keys]

    found = runs_by_row("overlapping_groups")
    rows = [["untouched", *shown(found["ignored"], "as_is")]]
    rows += [[f"groups {row}", *shown(runs, "picked")] for row, runs in found.items()]
    return ["", "Worst recall", "Mean over the cells", "Accuracy"], rows


def ham10000() -> Table:
    lines = sorted(read("ham10000_commands"), key=lambda line: line["seed"])
    runs = [line["scores"]["classes"] for line in lines]

    def accuracy(classes: tuple[dict[str, Any], ...], key: str) -> float:
        # The page has rounded each recall, so go back to the counts before rounding again.
        right = sum(round(c["samples"] * c[key]) for c in classes)
        return 100 * right / sum(c["samples"] for c in classes)

    def change(*classes: dict[str, Any]) -> str:
        return f"{accuracy(classes, 'before'):.0f} → {accuracy(classes, 'after'):.0f}"

    rows = [["The pick", *(f"`{line['scores']['remedy']}`" for line in lines)]]
    for name in sorted(runs[0], key=lambda name: (name != "melanoma", name)):
        rows.append([name, *(f"{change(run[name])} ({run[name]['samples']:,})" for run in runs)])
    rows.append(["Accuracy", *(change(*run.values()) for run in runs)])
    return [
        "Test recall, before → after (images)",
        *(f"Seed {line['seed']}" for line in lines),
    ], rows
