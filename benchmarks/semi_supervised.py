"""Semi-supervised long-tailed MNIST: FixMatch, with logit adjustment, then SelMix with and without the pool."""

import argparse
import copy
from functools import cache, partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, seed_everything
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch.utils.data import DataLoader
from torchvision.datasets import MNIST

from benchmarks._runs import arguments, cell, quiet_trainer
from lightning_fax import SelMixDataModule, evaluate, fine_tune_head
from lightning_fax.recipes import FixMatch, SmallConvNet
from lightning_fax.recipes._augment import Views, normalize
from lightning_fax.recipes._cifar import Images
from lightning_fax.recipes._long_tail import split_by_class, tail_sizes

SETTINGS = {
    "network": "SmallConvNet",
    "labelled": 300,
    "unlabeled": 3000,
    "imbalance": 100,
    "steps": 1000,
    "batch_size": 32,
    "ema": 0.99,
    "selmix_steps": 2000,
}


class LongTailedMNIST(LightningDataModule):
    """Validation takes the first 400 test images of each class, and testing the next 400."""

    def __init__(self, root: str, seed: int) -> None:
        super().__init__()
        known, held = (MNIST(root, train=train, download=True) for train in (True, False))
        self.train_counts, pooled = (
            tail_sizes(SETTINGS[part], SETTINGS["imbalance"], 10) for part in ("labelled", "unlabeled")
        )
        rows, pool = split_by_class(known.targets, [self.train_counts, pooled], seed)
        self.labelled = Images(known.data[rows, None], known.targets[rows], normalize)
        self.pool = Images(known.data[pool, None], None, normalize)
        halves = split_by_class(held.targets, [[400] * 10] * 2, seed=None)
        self.validation, self.test = (Images(held.data[half, None], held.targets[half], normalize) for half in halves)

    def train_dataloader(self) -> Any:
        size, views = SETTINGS["batch_size"], Images(self.pool.images, None, Views(flip=False))
        return {
            "labelled": DataLoader(self.labelled, size, shuffle=True),
            "unlabeled": DataLoader(views, 2 * size, shuffle=True),
        }


def fixmatch(args: argparse.Namespace, data: LongTailedMNIST, seed: int, adjusted: bool) -> torch.nn.Module:
    seed_everything(seed, verbose=False)
    model = FixMatch(SmallConvNet(channels=1, stride=2), logit_adjusted=adjusted)
    callbacks = [EMAWeightAveraging(decay=SETTINGS["ema"])]
    quiet_trainer(args, max_steps=SETTINGS["steps"], callbacks=callbacks, limit_val_batches=0).fit(model, data)
    return model.network


def run(
    args: argparse.Namespace, data: LongTailedMNIST, stage: Any, objective: str | None, pool: bool
) -> dict[str, float]:
    network, trainer = copy.deepcopy(stage()), quiet_trainer(args)
    if objective is not None:
        wrapped = SelMixDataModule.from_datasets(
            data.labelled, data.validation, batch_size=128, unlabeled=data.pool if pool else None
        )
        fine_tune_head(network, wrapped, objective, steps=SETTINGS["selmix_steps"], trainer=trainer)
    recall = evaluate(network, DataLoader(data.test, 256), trainer=trainer).recall
    return {"mean_recall": float(recall.mean()), "min_recall": float(recall.min())}


def main() -> None:
    args = arguments(__doc__)
    for seed in args.seeds:
        data = LongTailedMNIST(args.data, seed)
        plain, adjusted = (cache(partial(fixmatch, args, data, seed, adjusted)) for adjusted in (False, True))
        rows = {"FixMatch": (plain, None, False), "FixMatch, logit-adjusted loss": (adjusted, None, False)}
        for objective in ("mean_recall", "min_recall"):
            rows[f"then SelMix: {objective}, no pool"] = (adjusted, objective, False)
            rows[f"then SelMix: {objective}, with the pool"] = (adjusted, objective, True)
        for row, setup in rows.items():
            cell(args, "semi_supervised", row, seed, SETTINGS, partial(run, args, data, *setup))


if __name__ == "__main__":
    main()
