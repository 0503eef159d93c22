"""The table of SelMix's own recipe, with each method's runs for the two objectives side by side."""

from collections.abc import Callable, Mapping
from typing import Any

Runs = list[dict[str, Any]]

METHODS = {
    "as_is": "FixMatch with logit adjustment, not fine-tuned",
    "backbone trains, pool": "**SelMix as published:** backbone trains, with the pool",
    "backbone trains, no pool": "Backbone trains, no pool",
    "backbone frozen, pool": "Backbone frozen, with the pool",
    "backbone frozen, no pool": "Backbone frozen, no pool",
    "backbone frozen, no pool, our default rules": "Backbone frozen, no pool, our default sampling and offsets",
    "offsets": "Tuned offsets alone",
    "logit_adjustment": "Further logit adjustment, with a tuned strength",
    "refit": "Head fitted again, to training and validation images",
}
CONTROLS = {
    "partners by the pool's true labels": "Partners drawn by the pool's true labels",
    "no partner": "No partner at all (`beta_min=1`)",
    "the pool as labelled data": "The pool as labelled data, for anchors too",
    "backbone trains, pool, longer": "2,000 steps, with the pool",
    "backbone trains, no pool, longer": "2,000 steps, no pool",
    "backbone frozen, no pool, ten times the rate": "Backbone frozen, no pool, ten times the learning rate",
}


def table(
    names: Mapping[str, str],
    runs: Mapping[str, Runs],
    percent: Callable[[str], Callable[[Runs], str]],
) -> tuple[list[str], list[list[str]]]:
    """Return a header and its rows. Each score comes from the runs that had it as their objective."""

    def score(objective: str, name: str) -> str:
        found = runs.get(f"{objective}: {name}")
        return percent(objective)(found) if found else "not run"

    rows = [
        [
            title,
            score("mean_recall", name),
            score("min_recall", name),
            str(len(runs[f"mean_recall: {name}"])),
        ]
        for name, title in names.items()
    ]
    return ["", "Mean recall", "Min recall", "Runs"], rows
