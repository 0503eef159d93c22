"""Foreground first, on the stand-in: digits on photographs that give away the class. Scores are the last epoch's."""

import argparse
from functools import cache, partial
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from benchmarks._runs import arguments, cell, quiet_trainer
from lightning_fax import AlphaScheduler, FaXDataModule, evaluate_focus, focus, schedules
from lightning_fax.recipes import Classifier, DigitsOnPhotos, SmallConvNet

ROWS: dict[str, tuple[Any, str, float | None]] = {
    "with background": (schedules.Constant(1), "mix", None),
    "without background": (schedules.Constant(0), "mix", None),
    "step at half": (schedules.Step(0.5), "mix", None),
    "mixing": (schedules.Linear(), "mix", None),
    "blending": (schedules.Linear(), "blend", None),
    "random blending": (schedules.Linear(), "random_blend", 0.8),
}
SETTINGS = {
    "network": "SmallConvNet",
    "epochs": 20,
    "batch_size": 32,
    "lr": 0.03,
    "milestones": [16],
    "augmentation": None,
}


@cache
def splits(root: str) -> list[TensorDataset]:
    """Return the training and the test images, decoded once."""
    data = DigitsOnPhotos(root)
    data.prepare_data()
    data.setup("fit")
    training, test = data.train_dataloader().dataset, data.test_dataloader().dataset
    training.dataset.augment = False
    return [TensorDataset(*default_collate([split[k] for k in range(len(split))])) for split in (training, test)]


def run(args: argparse.Namespace, row: str) -> dict[str, float]:
    schedule, strategy, duration = ROWS[row]
    with torch.random.fork_rng([]):
        training, test = splits(str(args.work / "digits-on-photos"))
    data = FaXDataModule.from_loaders(
        DataLoader(training, SETTINGS["batch_size"], shuffle=True),
        test_loader=DataLoader(test, 128),
        focus=focus.Foreground(-1),
        strategy=strategy,
        drop_keys=[-1],
    )
    model = Classifier(SmallConvNet(stride=2), lr=SETTINGS["lr"], milestones=SETTINGS["milestones"])
    callbacks = [AlphaScheduler(schedule, duration=duration)]
    trainer = quiet_trainer(args, max_epochs=SETTINGS["epochs"], callbacks=callbacks, limit_val_batches=0)
    trainer.fit(model, data)
    return {name: scores.value for name, scores in evaluate_focus(model, data, trainer=trainer).items()}


def main() -> None:
    args = arguments(__doc__)
    for seed in args.seeds:
        for row in ROWS:
            cell(args, "foreground", row, seed, SETTINGS, partial(run, args, row))


if __name__ == "__main__":
    main()
