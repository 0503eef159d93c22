"""Linear heads on fixed features: SelMix, and what a user would do instead."""

import argparse
import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from benchmarks._cifar_features import Split
from benchmarks._runs import quiet_trainer
from lightning_fax import ObjectiveMetric, Report, Scores, SelMixDataModule, fine_tune_head

SETTINGS = {
    "first_stage_steps": 3000,
    "first_stage_lr": 0.1,
    "selmix_steps": 2000,
    "selmix_rows": 128,
    "selmix_lrs": [0.003, 0.03],
}


def first_stage(train: Split, seed: int, balanced: Tensor | None = None) -> nn.Linear:
    """Train a head with cross-entropy, on samples drawn uniformly or with every value of ``balanced`` as often."""
    torch.manual_seed(seed)
    counts, steps = train.labels.bincount(), SETTINGS["first_stage_steps"]
    head = nn.Linear(train.features.shape[1], len(counts))
    optimizer = torch.optim.SGD(
        head.parameters(), SETTINGS["first_stage_lr"], momentum=0.9, weight_decay=5e-4
    )
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    odds = torch.ones(len(train.labels)) if balanced is None else 1 / balanced.bincount()[balanced]
    for rows in odds.multinomial(steps * 128, replacement=True).view(steps, -1):
        optimizer.zero_grad()
        F.cross_entropy(head(train.features[rows]), train.labels[rows]).backward()
        optimizer.step()
        decay.step()
    return head


def shifted(head: nn.Linear, offsets: Tensor) -> nn.Linear:
    head = copy.deepcopy(head)
    head.bias.data += offsets
    return head


def logit_adjusted(head: nn.Linear, train: Split, strength: float = 1.0) -> nn.Linear:
    return shifted(head, -strength * train.labels.bincount().log())


def with_selmix(
    args: argparse.Namespace,
    head: nn.Linear,
    train: Split,
    validation: Split,
    objective: Any,
    unlabeled: Tensor | None = None,
    **options: Any,
) -> tuple[nn.Linear, Report, float]:
    """Return the head, report and learning rate of the run that does best on validation data."""
    pool = None if unlabeled is None else TensorDataset(unlabeled)
    datasets = (TensorDataset(split.features, split.labels) for split in (train, validation))
    data, runs = (
        SelMixDataModule.from_datasets(
            *datasets, batch_size=SETTINGS["selmix_rows"], unlabeled=pool
        ),
        [],
    )
    for lr in options.pop("lrs", SETTINGS["selmix_lrs"]):
        tuned = copy.deepcopy(head)
        model = nn.Sequential(tuned)
        report = fine_tune_head(
            model,
            data,
            objective,
            steps=SETTINGS["selmix_steps"],
            lr=lr,
            trainer=quiet_trainer(args),
            verbose=False,
            **options,
        )
        runs.append((tuned, report, lr))
    return max(runs, key=lambda run: (-run[1].best.violation, run[1].best.value))


def scores_of(head: nn.Linear, split: Split, objective: Any, train: Split) -> Scores:
    metric = ObjectiveMetric(
        objective, head.out_features, train_counts=train.labels.bincount().tolist()
    )
    metric.update(head(split.features).detach(), split.labels)
    return metric.scores()


def recalls(head: nn.Linear, split: Split, train: Split) -> dict[str, float]:
    recall = scores_of(head, split, "mean_recall", train).recall
    return {"mean_recall": float(recall.mean()), "min_recall": float(recall.min())}
