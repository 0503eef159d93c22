"""The tables of docs/results-tagging.md."""

from benchmarks._markdown import Runs, markdown, runs_by_row, spread

METHODS = {
    "as_is": "Threshold 0.5",
    "one_threshold": "One tuned threshold",
    "sweep": "A sweep for each label",
    "class_weights": "Class weights",
    "class_weights_tuned": "Class weights and one tuned threshold",
    "offsets": "Our `offsets`",
    "refit": "Our `refit`",
    "best": "**Our pick**",
}


def tasks_of(kind: str) -> dict[str, Runs]:
    def title(row: str) -> str:
        name = row.partition(": ")[2]
        return name.replace("goemotions", "GoEmotions").replace("bibtex", "Bibtex")

    found = runs_by_row("tagging")
    return {title(row): runs for row, runs in found.items() if row.startswith(kind)}


def macro_f1() -> str:
    tasks = tasks_of("F1")
    rows = [
        [title, *(spread([run[key] for run in runs]) for runs in tasks.values())]
        for key, title in METHODS.items()
    ]
    leads = (spread([run["best"] - run["sweep"] for run in runs], "+") for runs in tasks.values())
    return markdown(["", *tasks], [*rows, ["Our pick, less the sweep", *leads]])


def estimate() -> str:
    rows = []
    for name, runs in tasks_of("F1").items():
        errors, claims = (
            [run["estimate"] - run["best"] for run in runs],
            [run["sweep_claims"] - run["sweep"] for run in runs],
        )
        close = f"{sum(abs(error) <= 0.02 for error in errors)} of {len(runs)}"
        rows.append([name, spread(errors, "+"), close, spread(claims, "+")])
    return markdown(
        [
            "",
            "Our estimate, less the test score",
            "Seeds within 2 points",
            "The sweep's own score, less its test score",
        ],
        rows,
    )


def precision() -> str:
    def kept(runs: Runs, floor: float) -> str:
        if f"said_{floor}" not in runs[0]:
            return "not run"
        return f"{sum(run[f'kept_{floor}'] for run in runs)} of {sum(run[f'said_{floor}'] for run in runs)}"

    tasks, floors = (
        tasks_of("precision")
        | {f"{name}, with `refit`": runs for name, runs in tasks_of("refit").items()},
        (0.5, 0.7, 0.9),
    )
    rows = [[name, *(kept(runs, floor) for floor in floors)] for name, runs in tasks.items()]
    return markdown(["", *(f"Precision of {floor}" for floor in floors)], rows)


def cost() -> str:
    header = [
        "`compare_outputs`, CPU s",
        "1,000 precision-recall curves, CPU s",
        "Peak memory, GB",
    ]
    return markdown(
        header, [[f"{value:.1f}" for value in run.values()] for run in tasks_of("cost")[""]]
    )


TABLES = {
    "tagging_f1": macro_f1,
    "tagging_estimate": estimate,
    "tagging_precision": precision,
    "tagging_cost": cost,
}
