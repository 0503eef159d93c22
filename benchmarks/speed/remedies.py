"""What the remedies cost once the features are at hand, against one cross-validated logistic regression."""

import argparse
import time
import warnings
from functools import partial

import torch
from sklearn.linear_model import LogisticRegressionCV
from torch import nn
from torchvision.datasets import MNIST

from benchmarks._heads import first_stage
from benchmarks._numbers import numbers
from benchmarks._ours import data_of
from benchmarks._real_tasks import Split, Task
from benchmarks._runs import cell, quiet_trainer
from benchmarks.speed._timing import timed
from lightning_fax import compare
from lightning_fax.recipes._long_tail import tail_sizes

SETTINGS = {"classes": 100, "features": 512, "largest": 507, "imbalance": 100, "validation": 50}


def task_of(args: argparse.Namespace) -> Task:
    """Two MNIST digits side by side, read as a number, and passed through one random layer."""
    size, layer = (
        SETTINGS["classes"],
        nn.Sequential(nn.Linear(392, SETTINGS["features"]), nn.ReLU()),
    )
    sizes = [
        tail_sizes(SETTINGS["largest"], SETTINGS["imbalance"], size),
        *[[SETTINGS["validation"]] * size] * 2,
    ]
    digits = MNIST(args.data, download=True)
    drawn = (
        numbers(digits.data[third::3], digits.targets[third::3], part)
        for third, part in enumerate(sizes)
    )
    splits = (Split(5 * layer(pixels).detach(), labels) for pixels, labels in drawn)
    return Task(*splits, [f"{number:02}" for number in range(size)])


def run(args: argparse.Namespace, seed: int) -> dict[str, float]:
    task = task_of(args)
    model, found = nn.Sequential(first_stage(task.train, seed)), []
    (seconds,) = timed(
        lambda: found.append(compare(model, data_of(task), trainer=quiet_trainer(args)))
    )
    features, labels = (
        torch.cat(pair).numpy() for pair in zip(task.train[:2], task.validation[:2], strict=True)
    )
    peer = LogisticRegressionCV(Cs=4, cv=4, class_weight="balanced")
    with warnings.catch_warnings(action="ignore"):
        (reference,) = timed(lambda: peer.fit(features, labels), time.process_time)
    return {
        "seconds": seconds,
        "reference_seconds": reference,
        "ratio": seconds / reference,
        "mean_recall": found[0].test[found[0].best].value,
        "reference_mean_recall": float(
            (peer.predict(task.test.features.numpy()) == task.test.labels.numpy()).mean()
        ),
    }


def measure(args: argparse.Namespace) -> None:
    row = "16,000 rows, 512 features, 100 classes"
    cell(args, "remedies_cost", row, args.seeds[0], SETTINGS, partial(run, args, args.seeds[0]))
