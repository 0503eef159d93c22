"""Long-tailed CIFAR-10 as fixed ImageNet ResNet-18 features, so that a head trains in seconds."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from lightning_fax.recipes import ImageNetwork, LongTailedCIFAR

SETTINGS = {"backbone": "timm/resnet18.a1_in1k", "image_size": 96, "imbalance": 100}


@dataclass(frozen=True)
class Split:
    features: Tensor
    labels: Tensor


def long_tailed_cifar(args: argparse.Namespace, val_size: int = 5000) -> LongTailedCIFAR:
    """Use `cifar10-lt-train.npz` and `cifar10-test.npz` where the data folder has them, and download otherwise."""
    files = {
        "train_file": Path(args.data, "cifar10-lt-train.npz"),
        "test_file": Path(args.data, "cifar10-test.npz"),
    }
    data = LongTailedCIFAR(
        args.data,
        val_size=val_size,
        **{name: str(path) for name, path in files.items() if path.exists()},
    )
    data.prepare_data()
    data.setup("fit")
    return data


def cifar_features(args: argparse.Namespace) -> list[Split]:
    """Return the training, validation and test splits."""
    path = args.work / "cifar10-lt-features.pt"
    if not path.exists():
        data = long_tailed_cifar(args)
        network = (
            ImageNetwork(SETTINGS["backbone"], 10, pretrained=True)
            .eval()
            .to(memory_format=torch.channels_last)
        )
        splits = []
        for split in (data.train_set, data.val_set, data.test_set):
            batches = (
                F.interpolate(x / 255, SETTINGS["image_size"], mode="bilinear")
                for x in split.images.split(32)
            )
            with torch.no_grad():
                splits.append(
                    (
                        torch.cat([network.features(x) for x in tqdm(batches, mininterval=30)]),
                        split.targets,
                    )
                )
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(splits, path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return [Split(*split) for split in torch.load(path)]
