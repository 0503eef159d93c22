"""Rewrite the docs' tables from the stored results. Each stands between `<!-- table: NAME -->` and an end mark."""

import re
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import (
    _audit_tables,
    _decision_tables,
    _fax_tables,
    _headline_table,
    _remedy_tables,
    _selmix_recipe_tables,
    _tagging_tables,
)
from benchmarks._markdown import Column, Runs, listed, markdown, mean, percent, runs_by_row
from benchmarks.projects import tables as _project_tables

_ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (_ROOT / "README.md", *sorted(_ROOT.glob("docs/*.md")))
    if "<!-- end -->\n" in page.read_text("utf-8")
]
_SLOT = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def speed_up(runs: Runs) -> str:
    return f"{statistics.mean(1 / run['ratio'] for run in runs):,.0f}"


def objectives() -> str:
    def score(runs: Runs, head: str) -> str:
        violation = statistics.mean(run[f"{head}_violation"] for run in runs)
        return percent(f"{head}_value")(runs) + (f" ({100 * violation:.1f})" if violation else "")

    heads = {
        "Plain": "plain",
        "Logit adjustment": "adjusted",
        "Offsets alone": "offsets",
        "SelMix": "selmix",
    }
    return markdown(
        ["Objective", *heads],
        (
            [row.removeprefix("SelMix: "), *(score(runs, head) for head in heads.values())]
            for row, runs in runs_by_row("supervised").items()
            if row.startswith("SelMix: ")
        ),
    )


def recipe(name: str) -> str:
    return markdown(*_selmix_recipe_tables.table(name))


SEEDS: dict[str, Column] = {"Seeds": lambda runs: str(len(runs))}
RECALLS = {"Mean recall": percent("mean_recall"), "Min recall": percent("min_recall")}
MILLISECONDS = {
    "ms": mean("seconds", ",.1f", 1000),
    "Reference, ms": mean("reference_seconds", ",.1f", 1000),
}
RATIO = {"Ratio": mean("ratio", ".3f")}
TABLES: dict[str, Callable[[], str]] = {
    **_audit_tables.TABLES,
    **_tagging_tables.TABLES,
    "headline": _headline_table.headline,
    "shortcuts": lambda: markdown(*_fax_tables.on_test_data(runs_by_row("shortcuts"))),
    "shortcut_picks": lambda: markdown(*_fax_tables.picks(runs_by_row("shortcuts"))),
    "colored_mnist": partial(
        listed,
        "colored_mnist",
        {
            "Ten means": percent("ten_means"),
            "Average colour": percent("average"),
            "Focused test images": percent("focused"),
            **SEEDS,
        },
    ),
    "colored_mnist_full": lambda: markdown(
        *_fax_tables.beside_published(runs_by_row("colored_mnist_full"))
    ),
    "projects": lambda: markdown(*_project_tables.outcomes()),
    "project_scores": lambda: markdown(*_project_tables.scores()),
    "objectives": objectives,
    "remedies": lambda: markdown(*_remedy_tables.remedies()),
    "estimates": lambda: markdown(*_remedy_tables.estimates()),
    "groups": lambda: markdown(*_remedy_tables.groups()),
    "kept_classes": lambda: markdown(*_remedy_tables.kept_classes()),
    "new_source": lambda: markdown(*_remedy_tables.new_source()),
    "ham10000_commands": lambda: markdown(*_decision_tables.ham10000()),
    "coverage": lambda: markdown(*_decision_tables.coverage()),
    "confidence": lambda: markdown(*_decision_tables.confidence()),
    "unfamiliar": lambda: markdown(*_decision_tables.unfamiliar()),
    "calibration": lambda: markdown(*_decision_tables.calibration()),
    "overlapping_groups": lambda: markdown(*_decision_tables.overlapping_groups()),
    "long_tailed_pool": partial(recipe, "long-tailed pool"),
    "balanced_pool": partial(recipe, "balanced pool"),
    "supervised_recipe": partial(recipe, "supervised"),
    "sampling_rules": partial(
        listed,
        "supervised",
        {
            **RECALLS,
            "Deepest dip, worst seed": lambda runs: (
                f"{100 * max(run['deepest_dip'] for run in runs):.1f}"
            ),
            **SEEDS,
        },
        r"^[^:]*$",
    ),
    "floors": partial(
        listed,
        "supervised",
        {
            "Met on validation data": lambda runs: (
                f"{sum(not r['validation_violation'] for r in runs)} of {len(runs)}"
            ),
            "Met on test data": lambda runs: (
                f"{sum(run['rarest_recall'] >= 0.9 for run in runs)} of {len(runs)}"
            ),
            "Test recall": percent("rarest_recall"),
        },
        "rarest recall",
    ),
    "literal": partial(
        listed, "gain_cost", {**MILLISECONDS, "Times as fast": speed_up}, "literal"
    ),
    "cells": partial(
        listed, "gain_cost", {**MILLISECONDS, "Ratio": mean("ratio", ".2f")}, "groups of"
    ),
    "finding_labels": partial(
        listed,
        "labels",
        {"Samples loaded": mean("loads", ",.0f"), "Seconds": mean("seconds", ".2f")},
    ),
    "offsets_cost": partial(listed, "gain_cost", {"ms": mean("seconds", ",.0f", 1000)}, "offsets"),
    "products": partial(
        listed, "gain_cost", {**MILLISECONDS, "Ratio": mean("ratio", ".1f")}, "product"
    ),
    **{
        table: partial(listed, table, columns)
        for table, columns in {
            "remedies_cost": {
                "`compare`, CPU s": mean("seconds", ".0f"),
                "`LogisticRegressionCV`, CPU s": mean("reference_seconds", ".0f"),
                "Ratio": mean("ratio", ".2f"),
                "Mean recall": percent("mean_recall"),
                "Its mean recall": percent("reference_mean_recall"),
            },
            "ties": {
                "All tied": percent("all_tied"),
                "The best value flatters by": mean("best_flatters", "+.1f", 100),
                "The estimate, by": mean("estimate_flatters", "+.1f", 100),
            },
            "referral": {
                "Referred": lambda runs: ", ".join(f"{100 * run['referred']:.1f}" for run in runs),
                "Objective on all cases": percent("value_without"),
                "On the cases kept": percent("value"),
                "Required recall, on those": lambda runs: (
                    ", ".join(f"{100 * run['required']:.1f}" for run in runs if run["required"])
                    or "-"
                ),
            },
            "mixup": {"Accuracy": percent("accuracy"), **SEEDS},
            "semi_supervised": {
                **RECALLS,
                "Tail precision in the pool": percent("tail_precision_in_pool"),
                **SEEDS,
            },
            "validation_size": {
                "Validation min recall": percent("validation_min_recall"),
                **RECALLS,
                **SEEDS,
            },
            "step_cost": {**MILLISECONDS, **RATIO},
            "cached_head": {
                "Cached, s": mean("seconds", ".1f"),
                "Callback, s": mean("reference_seconds", ".0f"),
                "Times as fast": speed_up,
                **{
                    f"Test, {name}": percent(f"{name}_min_recall")
                    for name in ("start", "cached", "callback")
                },
            },
            "many_classes": {
                "Peak, GB": mean("peak_gb", ".2f"),
                "Seconds a round": mean("seconds_a_round", ".0f"),
            },
            "tenfold": {
                "200,000 samples, s": mean("seconds", ".2f"),
                "20,000 samples, s": mean("reference_seconds", ".2f"),
                "Ratio": mean("ratio", ".1f"),
            },
            "classify_memory": {
                "Rows written": mean("rows", ",.0f"),
                "Peak, MB": mean("peak_mb", ",.0f"),
                "CPU seconds": mean("seconds", ".0f"),
            },
            "binary_floors": {
                "Met on validation data": lambda runs: (
                    f"{sum(run['met'] for run in runs)} of {len(runs)}"
                ),
                "`fine_tune_head`": percent("ours_value"),
                "Swept threshold": percent("swept_value"),
                "Worst seed's gap": lambda runs: (
                    f"{100 * min(r['ours_value'] - r['swept_value'] for r in runs):+.1f}"
                ),
                "Shortfall, ours": mean("ours_violation", ".1f", 100),
                "Shortfall, swept": mean("swept_violation", ".1f", 100),
            },
            "repair": {
                "Before": percent("start"),
                **{f"`{n}`": percent(n) for n in ("fine_tune_head", "compare")},
                **SEEDS,
            },
            "compare_cost": {
                "`compare`, CPU s": mean("seconds", ".0f"),
                "One pass, CPU s": mean("reference_seconds", ".0f"),
                "Ratio": mean("ratio", ".2f"),
            },
            "compare_scaling": {
                "CPU seconds": mean("seconds", ".1f"),
                "Peak, MB": mean("peak_mb", ",.0f"),
            },
            "state_size": {"Bytes": mean("bytes", ",.0f")},
        }.items()
    },
}


def filled(text: str) -> str:
    return _SLOT.sub(lambda slot: f"{slot[1]}{TABLES[slot[2]]()}{slot[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8")), "utf-8")
