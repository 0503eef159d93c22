"""`fine_tune_head` under a floor with two classes, against a sweep of every threshold on the validation data."""

import argparse
from functools import cache, partial
from typing import Any

import torch
from sklearn.metrics import roc_curve
from torch import Tensor, nn

from benchmarks._heads import first_stage
from benchmarks._ours import fine_tuned
from benchmarks._peers import Judge
from benchmarks._real_tasks import TASKS, Task, without_groups
from benchmarks._runs import arguments, cell
from lightning_fax.objectives import Constrained, PrecisionAtLeast, Recall, RecallAtLeast

FLOOR = 0.9
RECALL = Constrained("accuracy", [RecallAtLeast(FLOOR, classes=1, confidence=None)])
PRECISION = Constrained(Recall(1), [PrecisionAtLeast(FLOOR, classes=1, confidence=None)])
ROWS = {
    "Adult, two logits: accuracy, recall 0.9": ("Adult", 2, RECALL),
    "Adult, one logit: recall, precision 0.9": ("Adult", 1, PRECISION),
    "Melanoma, one logit: accuracy, recall 0.9": ("HAM10000, melanoma", 1, RECALL),
}


def margins(head: nn.Linear, features: Tensor) -> Tensor:
    logits = head(features).detach()
    return logits[:, 0] if head.out_features == 1 else logits.diff(dim=1)[:, 0]


def swept(head: nn.Linear, task: Task, objective: Constrained) -> float:
    labels = task.validation.labels
    false, recall, thresholds = roc_curve(
        labels, margins(head, task.validation.features), drop_intermediate=False
    )
    hits, alarms = recall * int(labels.sum()), false * int((labels == 0).sum())
    if objective is RECALL:
        return thresholds[recall >= FLOOR][(hits - alarms)[recall >= FLOOR].argmax()]
    return thresholds[(recall * (hits >= FLOOR * (hits + alarms) - 1e-9)).argmax()]


def run(
    args: argparse.Namespace, trained: Any, name: str, logits: int, objective: Constrained
) -> dict[str, float]:
    task, head = trained(name)
    if logits == 1:
        head, weights = nn.Linear(head.in_features, 1), head.state_dict()
        head.load_state_dict({key: torch.diff(value, dim=0) for key, value in weights.items()})
    judge, (tuned, report) = Judge(task, objective), fine_tuned(args, task, head, objective)
    ours = judge.scores(task.test, (margins(tuned, task.test.features) > 0).long())
    theirs = judge.scores(
        task.test, (margins(head, task.test.features) >= swept(head, task, objective)).long()
    )
    return {
        "met": report.best.violation == 0,
        **{
            f"{key}_{part}": getattr(s, part)
            for key, s in {"ours": ours, "swept": theirs}.items()
            for part in ("value", "violation")
        },
    }


def main() -> None:
    args = arguments(__doc__, seeds=range(10))
    for seed in args.seeds:

        @cache
        def trained(name: str, seed: int = seed) -> tuple[Task, nn.Linear]:
            task = without_groups(TASKS[name](args, seed))
            return task, first_stage(task.train, seed)

        for row, options in ROWS.items():
            cell(
                args,
                "binary_floors",
                row,
                seed,
                {"floor": FLOOR},
                partial(run, args, trained, *options),
            )


if __name__ == "__main__":
    main()
