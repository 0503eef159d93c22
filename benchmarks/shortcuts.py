"""`compare_focus` on each kind of shortcut, beside the simple alternatives. The seed also draws the data."""

import argparse
from functools import partial
from typing import Any

from benchmarks._runs import arguments, cell, quiet_trainer
from benchmarks._shortcuts import TASKS
from lightning_fax import compare_focus, evaluate_focus, schedules

SETTINGS = {"batch_size": 64, "mirror_scale": 2.0}
RISING = (
    "Colour cast",
    "Tag, half the image hidden",
    "HAM10000",
)  # where the focus removes real evidence too


def run(args: argparse.Namespace, name: str, seed: int) -> dict[str, Any]:
    task = TASKS[name](args, seed)
    data = task.wrapped(mirror_scale=SETTINGS["mirror_scale"])
    extra: dict[str, Any] = {"augmentation": {"focus": task.augmentation}}
    extra["swap"] = {"strategy": "swap", "schedule": schedules.Linear()}
    if name in RISING:
        extra["rising"] = {"strategy": "mirror", "schedule": schedules.Linear()}
    trainer = partial(quiet_trainer, args, max_epochs=task.epochs, limit_val_batches=0)
    found = compare_focus(
        task.model, data, task.objective, make_trainer=trainer, seeds=[seed], extra_runs=extra
    )
    found.apply(model := task.model(), "focused")
    return {
        "swapped": {run: scores.value for run, scores in found.validation.items()},
        "full": {run: scores.value for run, scores in found.views["full"].items()},
        "test": {run: scores.value for run, scores in found.test.items()},
        "focused_throughout": evaluate_focus(model, data, task.objective, trainer=trainer())[
            "focused"
        ].value,
    }


def main() -> None:
    args = arguments(__doc__)
    for seed in args.seeds:
        for name in TASKS:
            cell(args, "shortcuts", name, seed, SETTINGS, partial(run, args, name, seed))


if __name__ == "__main__":
    main()
