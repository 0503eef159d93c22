"""The worst (class, group) cell's recall on three tasks: ours beside DFR, balanced sampling and fairlearn."""

import argparse
from functools import partial
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression

from benchmarks._heads import first_stage
from benchmarks._ours import compared, fine_tuned
from benchmarks._peers import CS, Judge, Logits, Peers
from benchmarks._real_tasks import TASKS, Split, Task
from benchmarks._runs import arguments, cell

SETTINGS = {"objective": "worst_group", "cs": CS}


def cells(task: Task, split: Split) -> torch.Tensor:
    return split.groups * len(task.classes) + split.labels


def dfr(peers: Peers, judge: Judge) -> Logits:
    """As its authors do: choose C by fitting half of the validation data and scoring the rest, then fit all."""
    task, validation = peers.task, peers.task.validation
    fitted, held = torch.randperm(len(validation.labels)).chunk(2)
    half, rest = (Split(*(field[rows] for field in validation)) for rows in (fitted, held))
    path = peers.path(half, cells(task, half))
    c = max(path, key=lambda c: judge.scores(rest, path[c].validation[held].argmax(1)).value)
    return peers.path(validation, cells(task, validation), [c])[c]


def fairlearn(peers: Peers, seed: int) -> dict[str, Logits]:
    """Both hold equalised odds at the best balanced accuracy, which is the nearest that they come to the worst cell."""
    from fairlearn.postprocessing import ThresholdOptimizer
    from fairlearn.reductions import EqualizedOdds, ErrorRate, ExponentiatedGradient

    train, validation, test = peers.task.train, peers.task.validation, peers.task.test
    features, labels, share = (
        peers.scaled(train),
        train.labels.numpy(),
        float(train.labels.float().mean()),
    )
    model = LogisticRegression(C=0.01, max_iter=200)
    reduction = ExponentiatedGradient(
        model, EqualizedOdds(), objective=ErrorRate(costs={"fp": share, "fn": 1 - share})
    )
    reduction.fit(features, labels, sensitive_features=train.groups.numpy())
    thresholds = ThresholdOptimizer(
        estimator=model.fit(features.astype(float), labels),
        constraints="equalized_odds",
        objective="balanced_accuracy_score",
        prefit=True,
    ).fit(
        peers.scaled(validation),
        validation.labels.numpy(),
        sensitive_features=validation.groups.numpy(),
    )
    predictors = {
        "ExponentiatedGradient": lambda split: reduction.predict(
            peers.scaled(split), random_state=seed
        ),
        "ThresholdOptimizer": lambda split: thresholds.predict(
            peers.scaled(split), sensitive_features=split.groups.numpy(), random_state=seed
        ),
    }
    return {
        name: Logits(
            *(torch.eye(2)[torch.tensor(predict(split)).long()] for split in (validation, test))
        )
        for name, predict in predictors.items()
    }


def baselines(name: str, task: Task, seed: int) -> dict[str, Any]:
    peers, judge, strata = (
        Peers(task, seed),
        Judge(task, SETTINGS["objective"]),
        cells(task, task.train),
    )
    found = {
        "plain": peers.plain,
        "group-balanced sampling": peers.of_head(first_stage(task.train, seed, balanced=strata)),
        "group weights": judge.best(peers.path(task.train, strata).values()),
        "DFR": dfr(peers, judge),
        **(fairlearn(peers, seed) if name == "Adult" else {}),
    }
    return {method: judge.result(logits) for method, logits in found.items()}


def ours(args: argparse.Namespace, task: Task, seed: int) -> dict[str, Any]:
    head, objective = first_stage(task.train, seed), SETTINGS["objective"]
    tuned = Peers(task, seed).of_head(fine_tuned(args, task, head, objective)[0])
    return {
        "fine_tune_head": Judge(task, objective).result(tuned),
        **compared(args, task, head, objective),
    }


def main() -> None:
    args = arguments(__doc__, seeds=range(5))
    for seed in args.seeds:
        for name in ("Adult", "HAM10000, melanoma", "Two sites"):
            task = TASKS[name](args, seed)
            cell(
                args,
                "groups",
                f"{name} | baselines",
                seed,
                SETTINGS,
                partial(baselines, name, task, seed),
            )
            cell(
                args,
                "groups",
                f"{name} | compare",
                seed,
                SETTINGS,
                partial(ours, args, task, seed),
            )


if __name__ == "__main__":
    main()
