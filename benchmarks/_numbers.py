"""Stand-ins for 100 and 1,000 long-tailed classes: MNIST digits side by side, read as a number."""

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import MNIST

from benchmarks._cifar_features import Split
from benchmarks._runs import quiet_trainer
from lightning_fax.recipes import Classifier
from lightning_fax.recipes._long_tail import tail_sizes

SETTINGS = {
    100: {"largest": 500, "imbalance": 100, "validation": 100, "test": 100, "epochs": 15},
    1000: {"largest": 100, "imbalance": 30, "validation": 20, "test": 50, "epochs": 10},
}


def numbers(images: Tensor, labels: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    small, counts = (
        F.avg_pool2d(images[labels.argsort(stable=True), None] / 255, 2).flatten(1),
        labels.bincount(),
    )
    values = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    digits = values[:, None] // 10 ** torch.arange(len(str(len(sizes) - 1))) % 10
    rows = (counts.cumsum(0) - counts)[digits] + (torch.rand(digits.shape) * counts[digits]).long()
    return small[rows].flatten(1), values


def trained(args: argparse.Namespace, classes: int, seed: int) -> tuple[nn.Linear, list[Split]]:
    """Return an MLP's head and its features. Validation and test numbers each use half of MNIST's test set."""
    settings, path = SETTINGS[classes], args.work / f"numbers-{classes}-{seed}.pt"
    if not path.exists():
        torch.manual_seed(seed)
        known, held = (MNIST(args.data, train=train, download=True) for train in (True, False))
        splits = [
            numbers(
                known.data,
                known.targets,
                tail_sizes(settings["largest"], settings["imbalance"], classes),
            )
        ]
        for half, name in enumerate(("validation", "test")):
            splits.append(
                numbers(held.data[half::2], held.targets[half::2], [settings[name]] * classes)
            )
        width = splits[0][0].shape[1]
        body = nn.Sequential(nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU())
        network = nn.Sequential(body, nn.Linear(128, classes))
        trainer = quiet_trainer(args, max_epochs=settings["epochs"], limit_val_batches=0)
        trainer.fit(
            Classifier(network, lr=0.05), DataLoader(TensorDataset(*splits[0]), 128, shuffle=True)
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save((network[1].state_dict(), [(body(x).detach(), y) for x, y in splits]), path)
    head, (weights, splits) = nn.Linear(128, classes), torch.load(path)
    head.load_state_dict(weights)
    return head, [Split(*split) for split in splits]
