"""A stand-in for 100 long-tailed classes: two MNIST digits side by side, read as a number."""

import argparse
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import MNIST

from benchmarks import _heads
from benchmarks._cifar_features import Split
from benchmarks._runs import arguments, cell, quiet_trainer
from lightning_fax import objectives
from lightning_fax.recipes import Classifier, long_tailed

SETTINGS = {
    "network": "MLP 392-256-128",
    "epochs": 15,
    "largest": 500,
    "imbalance": 100,
    "held_out": 100,
    "selmix_steps": 2000,
}
ROWS: dict[str, tuple[Any, dict[str, Any]]] = {
    "SelMix: mean_recall": ("mean_recall", {}),
    "SelMix: mean_recall, no smoothing": ("mean_recall", {"smoothing": 0.0}),
    "SelMix: min_recall": ("min_recall", {}),
    "SelMix: min_recall, sharpness 10": (objectives.MinRecall(sharpness=10), {}),
}


def digit_pairs(images: torch.Tensor, labels: torch.Tensor, per_class: int) -> TensorDataset:
    small = F.avg_pool2d(images[:, None] / 255, 2).flatten(1)
    numbers = torch.arange(100).repeat_interleave(per_class)
    by_digit = [small[labels == digit] for digit in range(10)]

    def drawn(digits: torch.Tensor) -> torch.Tensor:
        return torch.cat([by_digit[d][torch.randint(len(by_digit[d]), (per_class,))] for d in digits[::per_class]])

    return TensorDataset(torch.cat([drawn(numbers // 10), drawn(numbers % 10)], 1), numbers)


def first_stage(args: argparse.Namespace, seed: int) -> tuple[nn.Linear, list[Split]]:
    """Return the trained head and its features. Validation and test pairs each use half of MNIST's test set."""
    torch.manual_seed(seed)
    known, held = (MNIST(args.data, train=train, download=True) for train in (True, False))
    whole = digit_pairs(known.data, known.targets, SETTINGS["largest"])
    training = TensorDataset(*whole[long_tailed(whole, SETTINGS["imbalance"], seed=seed).indices])
    held_out = [digit_pairs(held.data[half::2], held.targets[half::2], SETTINGS["held_out"]) for half in (0, 1)]
    network = nn.Sequential(nn.Linear(392, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 100))
    trainer = quiet_trainer(args, max_epochs=SETTINGS["epochs"], limit_val_batches=0)
    trainer.fit(Classifier(network, lr=0.05), DataLoader(training, 128, shuffle=True))
    return network[-1], [Split(network[:-1](x).detach(), y) for x, y in (d.tensors for d in (training, *held_out))]


def run(args: argparse.Namespace, row: str, stage: Any) -> dict[str, float]:
    head, (train, validation, test) = stage()
    if row in ROWS:
        head = _heads.with_selmix(args, head, train, validation, ROWS[row][0], lrs=[3e-3], **ROWS[row][1])[0]
    elif row == "logit adjustment":
        head = _heads.logit_adjusted(head, train)
    recall = _heads.scores_of(head, test, "mean_recall", train).recall.sort().values
    return {
        **_heads.recalls(head, test, train),
        "worst_tenth": float(recall[:10].mean()),
        "at_zero": int((recall == 0).sum()),
    }


def main() -> None:
    args = arguments(__doc__)
    for seed in args.seeds:
        stage = cache(partial(first_stage, args, seed))
        for row in ("plain", "logit adjustment", *ROWS):
            cell(args, "hundred_classes", row, seed, SETTINGS, partial(run, args, row, stage))


if __name__ == "__main__":
    main()
