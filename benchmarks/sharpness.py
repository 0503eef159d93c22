"""Min recall against the surrogate's sharpness, from 2 to 1,000 classes. Offsets are off, so that SelMix shows."""

import argparse
from functools import cache, partial
from typing import Any

from torch import nn

from benchmarks import _heads, _numbers
from benchmarks._real_tasks import TASKS
from benchmarks._runs import arguments, cell
from lightning_fax import objectives

SETTINGS = {"selmix_steps": 2000, "lr": 3e-3}
SHARPNESS = (2, 5, 10, 20, 50)
REAL = {"Adult": 2, "HAM10000": 7, "CIFAR-10": 10, "Banking77": 77}


def first_stage(args: argparse.Namespace, task: str, seed: int) -> tuple[nn.Linear, list[Any]]:
    if task not in REAL:
        return _numbers.trained(args, 10 ** int(task[0]), seed)
    data = TASKS[task](args, seed)
    return _heads.first_stage(data.train, seed), [data.train, data.validation, data.test]


def run(args: argparse.Namespace, stage: Any, sharpness: float) -> dict[str, float]:
    head, (train, validation, test) = stage()
    objective = objectives.MinRecall(sharpness=sharpness)
    head = _heads.with_selmix(
        args, head, train, validation, objective, lrs=[SETTINGS["lr"]], offsets=False
    )[0]
    scores = {}
    for prefix, split in (("validation_", validation), ("", test)):
        recall = _heads.scores_of(head, split, "mean_recall", train).recall.sort().values
        parts = {
            "min_recall": recall[0],
            "worst_tenth": recall[: -(-len(recall) // 10)].mean(),
            "mean_recall": recall.mean(),
        }
        scores |= {prefix + name: float(value) for name, value in parts.items()}
    return scores


def main() -> None:
    args = arguments(__doc__)
    for seed in args.seeds:
        for task, classes in {**REAL, "2 digits": 100, "3 digits": 1000}.items():
            if classes == 1000 and seed > 0:  # it takes longer than all the others together
                continue
            stage = cache(partial(first_stage, args, task, seed))
            for sharpness in SHARPNESS:
                row = f"{task}, {classes:,} classes: {sharpness}"
                cell(args, "sharpness", row, seed, SETTINGS, partial(run, args, stage, sharpness))


if __name__ == "__main__":
    main()
