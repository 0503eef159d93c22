"""The table of each of SelMix's own recipes, with a method's runs for the two objectives side by side."""

from collections.abc import Callable, Mapping
from typing import Any

Runs = list[dict[str, Any]]

VARIANTS = {
    "authors": "SelMix with the authors' settings",
    "authors, no pool": "The same, with labelled partners",
    "authors, no partner": "The same, with no partner (`beta_min=1`)",
    "authors, frozen backbone": "The same, with a frozen backbone",
    "our defaults": "SelMix with our defaults",
}
REMEDIES = {
    "offsets": "Tuned offsets alone",
    "logit_adjustment": "Logit adjustment, with a tuned strength",
    "refit": "The head, refitted to training and validation images",
    "pick": "`compare`'s pick",
}


def table(
    recipe: str, runs: Mapping[str, Runs], percent: Callable[[str], Callable[[Runs], str]]
) -> tuple[list[str], list[list[str]]]:
    """Return a header and its rows. Each score comes from the runs that had it as their objective."""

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
