"""`compare`'s pick beside hand-tuned baselines, on four real tasks with three objectives each."""

import argparse
from functools import partial
from typing import Any

from benchmarks import _real_tasks
from benchmarks._ours import compared
from benchmarks._peers import CS, Judge, Peers
from benchmarks._real_tasks import TASKS, Task, without_groups
from benchmarks._runs import arguments, cell
from lightning_fax.objectives import Constrained, PrecisionAtLeast, Recall, RecallAtLeast

SETTINGS = {"banking77": _real_tasks.BANKING, "cs": CS}


def objectives_of(name: str, task: Task) -> dict[str, Any]:
    def floor(classes: Any) -> Constrained:
        return Constrained("accuracy", [RecallAtLeast(0.9, classes=classes, confidence=None)])

    rarest = task.train.labels.bincount().argsort(stable=True)[:5].tolist()
    constrained = {
        "HAM10000": {"accuracy, melanoma recall 0.9": floor("mel")},
        "Banking77": {"accuracy, five rarest recalls 0.9": floor(rarest)},
        "Adult": {
            "recall, precision 0.9": Constrained(
                Recall(1), [PrecisionAtLeast(0.9, classes=1, confidence=None)]
            )
        },
        "CIFAR-10": {"accuracy, truck recall 0.9": floor("truck")},
    }
    mean = {"macro F1": "macro_f1"} if name == "Banking77" else {"mean recall": "mean_recall"}
    return {**mean, "min recall": "min_recall", **constrained[name]}


def baselines(peers: Peers, objective: Any) -> dict[str, Any]:
    """Under a floor, each ends with offsets, or it would not meet it."""
    judge = Judge(peers.task, objective)
    has_floors, path = isinstance(objective, Constrained), peers.class_weighted
    offsets = {c: judge.offsets(logits) for c, logits in path.items()}
    shifted = {c: logits.shifted(offsets[c]) for c, logits in path.items()}
    tuned = shifted if has_floors else path
    c = max(tuned, key=lambda c: judge.rank(tuned[c]))
    adjusted = judge.best(peers.adjusted())
    found = {
        "plain": peers.plain,
        "logit adjustment": judge.with_offsets(adjusted) if has_floors else adjusted,
        "tuned offsets": judge.with_offsets(peers.plain),
        "class weights": tuned[c],
        "class weights, offsets": judge.best(shifted.values()),
        "class weights, all rows": peers.refitted(c).shifted(offsets[c] * has_floors),
    }
    if len(peers.task.classes) == 2:
        found["tuned threshold"] = judge.best(
            peers.tuned_threshold(judge, c) for c in (0.01, 0.1, 1.0)
        )
    return {name: judge.result(logits) for name, logits in found.items()}


def ours(args: argparse.Namespace, peers: Peers, objective: Any) -> dict[str, Any]:
    return compared(args, peers.task, peers.head, objective)


def main() -> None:
    args = arguments(__doc__, seeds=range(10, 15))
    for seed in args.seeds:
        for name in ("HAM10000", "Banking77", "Adult", "CIFAR-10"):
            peers = Peers(task := without_groups(TASKS[name](args, seed)), seed)
            for title, objective in objectives_of(name, task).items():
                row = f"{name}: {title}"
                cell(
                    args,
                    "remedies",
                    f"{row} | baselines",
                    seed,
                    SETTINGS,
                    partial(baselines, peers, objective),
                )
                cell(
                    args,
                    "remedies",
                    f"{row} | compare",
                    seed,
                    SETTINGS,
                    partial(ours, args, peers, objective),
                )


if __name__ == "__main__":
    main()
