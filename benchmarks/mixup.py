"""Mixup and CutMix with and without FaX, on CIFAR-10's 10,000 test images: 8,000 to train on and 2,000 to score."""

import argparse
import dataclasses
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from benchmarks._cifar_features import long_tailed_cifar
from benchmarks._runs import arguments, cell, quiet_trainer
from lightning_fax import AlphaScheduler, FaXDataModule, evaluate, focus, schedules
from lightning_fax.recipes import Classifier, SmallConvNet

ROWS: dict[str, tuple[Any, Any]] = {
    "plain": (focus.MixUp, schedules.Constant(1)),
    "mixup": (focus.MixUp, schedules.Constant(0)),
    "mixup with FaX": (focus.MixUp, schedules.PiecewiseLinear([(0.8, 0.5)])),
    "CutMix": (focus.CutMix, schedules.Constant(0)),
    "CutMix with FaX": (focus.CutMix, schedules.PiecewiseLinear([(0.8, 0.25)])),
}
SETTINGS = {
    "network": "SmallConvNet",
    "epochs": 20,
    "batch_size": 64,
    "lr": 0.05,
    "milestones": [14, 18],
    "train_size": 8000,
}


def run(args: argparse.Namespace, row: str) -> dict[str, float]:
    make_focus, schedule = ROWS[row]
    cifar = long_tailed_cifar(args, val_size=SETTINGS["train_size"])
    training = dataclasses.replace(cifar.val_set, transform=cifar.train_set.transform)
    data = FaXDataModule.from_loaders(
        DataLoader(training, SETTINGS["batch_size"], shuffle=True), focus=make_focus(10)
    )
    model = Classifier(
        SmallConvNet(stride=2), lr=SETTINGS["lr"], milestones=SETTINGS["milestones"]
    )
    trainer = quiet_trainer(
        args,
        max_epochs=SETTINGS["epochs"],
        callbacks=[AlphaScheduler(schedule)],
        limit_val_batches=0,
    )
    trainer.fit(model, data)
    return {
        "accuracy": evaluate(model, cifar.test_dataloader(), "accuracy", trainer=trainer).value
    }


def main() -> None:
    args = arguments(__doc__)
    for seed in args.seeds:
        for row in ROWS:
            cell(args, "mixup", row, seed, SETTINGS, partial(run, args, row))


if __name__ == "__main__":
    main()
