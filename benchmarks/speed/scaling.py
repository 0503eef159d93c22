"""Time against the number of samples, the callback's stored state, and finding a million labels."""

import argparse
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from benchmarks._runs import cell, quiet_trainer
from benchmarks.speed._timing import compared, timed
from lightning_fax import (
    AlphaScheduler,
    FaXDataModule,
    SelMixDataModule,
    SelMixFineTune,
    fine_tune_head,
)
from lightning_fax.recipes import Classifier

SETTINGS = {"network": "MLP 32-64-10", "rows": 256}
MILLION = 1_000_000


def samples(size: int) -> TensorDataset:
    return TensorDataset(torch.randn(size, 32), torch.arange(size) % 10)


def model() -> Classifier:
    return Classifier(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)))


def pairs(data: Dataset) -> SelMixDataModule:
    """``data`` serves as the training set, the validation set and the pool."""
    return SelMixDataModule.from_datasets(
        data, data, unlabeled=data, batch_size=SETTINGS["rows"], steps_per_epoch=5
    )


def with_callback(args: argparse.Namespace, data: Dataset, rounds: int = 2) -> SelMixFineTune:
    callback = SelMixFineTune("min_recall", verbose=False)
    quiet_trainer(args, max_epochs=rounds, callbacks=callback).fit(model(), pairs(data))
    return callback


def with_cache(args: argparse.Namespace, data: Dataset) -> None:
    fine_tune_head(model(), pairs(data), "min_recall", steps=10, trainer=quiet_trainer(args))


def with_fax(args: argparse.Namespace, data: Dataset) -> None:
    wrapped = FaXDataModule.from_datasets(data, batch_size=SETTINGS["rows"], focus=torch.abs)
    quiet_trainer(args, max_epochs=2, callbacks=AlphaScheduler()).fit(model(), wrapped)


def tenfold(run: Callable[[Dataset], Any]) -> dict[str, float]:
    return compared(
        *(partial(timed, partial(run, samples(size))) for size in (200_000, 20_000)), turns=3
    )


def state_size(args: argparse.Namespace, size: int, rounds: int) -> dict[str, int]:
    """Pickle the callback itself, so that whatever it holds on to counts, whether checkpoints store it or not."""
    callback, data = SelMixFineTune("min_recall", verbose=False), samples(1000)
    wrapped = SelMixDataModule.from_datasets(
        data, samples(size), batch_size=SETTINGS["rows"], steps_per_epoch=2
    )
    quiet_trainer(args, max_epochs=rounds, callbacks=callback).fit(model(), wrapped)
    return {"bytes": len(pickle.dumps(callback))}


class Counted:
    """Stands in for a tensor of inputs, and counts the samples that are read."""

    def __init__(self) -> None:
        self.loads = 0

    def size(self, dim: int) -> int:
        return MILLION

    def __getitem__(self, index: int) -> Tensor:
        self.loads += 1
        return torch.zeros(32)


class Listed(Dataset):
    def __init__(self, inputs: Any, size: int, attribute: str = "targets") -> None:
        self.inputs, self.size = inputs, size
        setattr(self, attribute, [index % 10 for index in range(size)])

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.inputs[index], index % 10


DATA_SETS: dict[str, Callable[[Any], Dataset]] = {
    "`targets`": lambda inputs: Listed(inputs, MILLION),
    "`TensorDataset`": lambda inputs: TensorDataset(inputs, torch.arange(MILLION) % 10),
    "`Subset`": lambda inputs: Subset(Listed(inputs, 2 * MILLION), range(MILLION)),
    "`ConcatDataset`": lambda inputs: ConcatDataset([Listed(inputs, MILLION // 4)] * 4),
    "labels not exposed": lambda inputs: Listed(inputs, MILLION, "hidden"),
}


def find_labels(make: Callable[[Any], Dataset]) -> dict[str, float]:
    inputs = Counted()
    data = SelMixDataModule.from_loaders(DataLoader(make(inputs), SETTINGS["rows"]))
    (seconds,) = timed(lambda: data.pair_source.by_class(10))
    return {"loads": inputs.loads, "seconds": seconds}


def measure(args: argparse.Namespace) -> None:
    store = partial(cell, args, seed=args.seeds[0], settings=SETTINGS)
    for row, run in {
        "FaX": with_fax,
        "SelMixFineTune": with_callback,
        "fine_tune_head": with_cache,
    }.items():
        store("tenfold", row, run=partial(tenfold, partial(run, args)))
    for size, rounds in ((1000, 5), (100_000, 5), (1000, 105)):
        store(
            "state_size",
            f"{size:,} validation samples, {rounds} rounds",
            run=partial(state_size, args, size, rounds),
        )
    for row, make in DATA_SETS.items():
        store("labels", row, run=partial(find_labels, make))
