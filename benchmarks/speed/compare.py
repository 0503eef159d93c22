"""What `compare` costs: against one pass over HAM10000 with ResNet-18, and at ten times the samples."""

import argparse
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

from benchmarks import _real_features
from benchmarks._real_tasks import fifths
from benchmarks._runs import cell, quiet_trainer
from lightning_fax import SelMixDataModule, compare
from lightning_fax.objectives import Constrained, RecallAtLeast
from lightning_fax.recipes import ImageNetwork

SETTINGS = {"image_size": (48, 64), "features": 256, "classes": 5, "samples": (4000, 2000)}


class Meter:
    """The CPU time that a function takes for a sample, over all of its calls."""

    def __init__(self, function: Callable[[Any], Any], samples: Callable[[Any], int]) -> None:
        self.function, self.samples_in, self.seconds, self.samples = function, samples, 0.0, 0

    def __call__(self, inputs: Any) -> Any:
        start, result = time.process_time(), self.function(inputs)
        self.seconds, self.samples = (
            self.seconds + time.process_time() - start,
            self.samples + self.samples_in(inputs),
        )
        return result


class Lesions(Dataset):
    def __init__(self, load: Meter, names: list[str], labels: torch.Tensor) -> None:
        self.load, self.names, self.targets = load, names, labels

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.load(self.names[index]), self.targets[index]


def ham10000(args: argparse.Namespace) -> dict[str, float]:
    """A pass is the loading and the backbone, once for each image. They are timed within the call itself."""
    table, image = _real_features.ham10000_files(args)
    labels, lesions = (
        torch.tensor(table[column].factorize(sort=True)[0]) for column in ("dx", "lesion_id")
    )
    load = Meter(
        lambda name: F.adaptive_avg_pool2d(image(name), SETTINGS["image_size"]), lambda _: 1
    )
    network = ImageNetwork(_real_features.IMAGE_NETWORK, 7, pretrained=True).to(
        memory_format=torch.channels_last
    )
    network.features = backbone = Meter(network.features, len)
    splits = (
        Lesions(load, table.image_id[rows.tolist()].tolist(), labels[rows])
        for rows in fifths(labels, lesions, 0)
    )
    data, start = SelMixDataModule.from_datasets(*splits, batch_size=64), time.process_time()
    compare(
        network,
        data,
        Constrained("accuracy", [RecallAtLeast(0.9, classes=4, confidence=None)]),
        trainer=quiet_trainer(args),
    )
    seconds, one_pass = (
        time.process_time() - start,
        sum(m.seconds / m.samples for m in (load, backbone)) * len(table),
    )
    return {"seconds": seconds, "reference_seconds": one_pass, "ratio": seconds / one_pass}


def at_size(args: argparse.Namespace, times: int) -> dict[str, float]:
    """The peak is that of the resident memory, above what it was at the start."""
    size, splits = SETTINGS["classes"], []
    for samples in SETTINGS["samples"]:
        labels = (torch.rand(times * samples) ** 2 * size).long()
        splits.append(
            TensorDataset(torch.randn(len(labels), 16) + 2 * F.one_hot(labels, 16), labels)
        )
    model = nn.Sequential(
        nn.Linear(16, SETTINGS["features"]), nn.ReLU(), nn.Linear(SETTINGS["features"], size)
    )
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.process_time()
    compare(
        model,
        SelMixDataModule.from_datasets(*splits, batch_size=256),
        "min_recall",
        trainer=quiet_trainer(args),
    )
    done.set()
    return {"seconds": time.process_time() - start, "peak_mb": (max(resident) - resident[0]) / 1e6}


def measure(args: argparse.Namespace) -> None:
    for times in (1, 10):
        row = f"{times * sum(SETTINGS['samples']):,} samples"
        cell(args, "compare_scaling", row, args.seeds[0], SETTINGS, partial(at_size, args, times))
    cell(
        args,
        "compare_cost",
        "HAM10000, ResNet-18",
        args.seeds[0],
        SETTINGS,
        partial(ham10000, args),
    )
