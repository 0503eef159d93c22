"""The table of each of SelMix's own recipes, with a method's runs for the two objectives side by side."""

from benchmarks._markdown import percent, runs_by_row

VARIANTS = {
    "authors": "SelMix with the authors' settings",
    "authors, no pool": "The same, with labelled partners",
    "authors, no partner": "The same, with no partner (`beta_min=1`)",
    "authors, frozen backbone": "The same, with a frozen backbone",
    "authors, offsets": "The same, ending with offsets",
    "our defaults": "SelMix with our defaults, and `lr=3e-3`",
    "our defaults, lower rate": "The same, with `lr=3e-4`",
}
REMEDIES = {
    "offsets": "Tuned offsets alone",
    "logit_adjustment": "Logit adjustment, with a tuned strength",
    "refit": "The head, refitted to training and validation images",
    "pick": "`compare`'s pick",
}


def table(recipe: str) -> tuple[list[str], list[list[str]]]:
    """Return a header and its rows. Each score comes from the runs that had it as their objective."""
    runs = runs_by_row("selmix_recipe")

    def score(objective: str, method: str) -> str:
        if method in VARIANTS:
            found = runs.get(f"{recipe} | {objective} | {method}", [])
        else:
            found = [run[method] for run in runs.get(f"{recipe} | {objective} | compare", [])]
        return percent(objective)(found) if found else "not run"

    rows = [
        [title, score("mean_recall", method), score("min_recall", method)]
        for method, title in {"as_is": "The first stage", **VARIANTS, **REMEDIES}.items()
    ]
    return ["", "Mean recall", "Min recall"], [row for row in rows if row[1:] != ["not run"] * 2]
