"""Training, validation and test splits of the real data sets' features. The seed draws the split."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from sklearn.model_selection import StratifiedGroupKFold
from torch import Tensor

from benchmarks import _real_features
from benchmarks._cifar_features import cifar_features
from lightning_fax.recipes._long_tail import split_by_class, tail_sizes

CIFAR_CLASSES = [
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
]
BANKING = {"validation": 15, "largest": 150, "imbalance": 30}
ALIGNED = 0.95


class Split(NamedTuple):
    features: Tensor
    labels: Tensor
    groups: Tensor | None = None


@dataclass(frozen=True)
class Task:
    train: Split
    validation: Split
    test: Split
    classes: list[str]
    group_names: list[str] | None = None
    keep_together: dict[str, Tensor] | None = None


def _task(data: dict[str, Any], parts: list[Tensor]) -> Task:
    fields = [data[name] for name in Split._fields if name in data]
    splits = (Split(*(field[rows] for field in fields)) for rows in parts)
    lesions = (
        {"val": data["lesions"][parts[1]], "test": data["lesions"][parts[2]]}
        if "lesions" in data
        else None
    )
    return Task(*splits, data["classes"], data.get("group_names"), lesions)


def fifths(labels: Tensor, together: Tensor, seed: int) -> list[Tensor]:
    """Return the rows of a 60:20:20 split by class, in which rows with one value of ``together`` stay together."""
    shuffled = torch.randperm(
        int(together.max()) + 1, generator=torch.Generator().manual_seed(seed)
    )[together]
    folds = [
        torch.tensor(rows) for _, rows in StratifiedGroupKFold(5).split(labels, labels, shuffled)
    ]
    return [torch.cat(folds[:3]), *folds[3:]]


def ham10000(args: argparse.Namespace, seed: int) -> Task:
    """Split by lesion. The 57 images of unknown sex are left out."""
    data = _real_features.ham10000(args)
    known = data["groups"] < 2
    parts = [rows[known[rows]] for rows in fifths(data["labels"], data["lesions"], seed)]
    return _task({**data, "group_names": data["group_names"][:2]}, parts)


def melanoma(args: argparse.Namespace, seed: int) -> Task:
    """HAM10000 as melanoma against the rest, so that no cell is tiny."""
    task = ham10000(args, seed)
    splits = (task.train, task.validation, task.test)
    binary = (
        split._replace(labels=(split.labels == task.classes.index("mel")).long())
        for split in splits
    )
    return Task(*binary, ["other", "mel"], task.group_names, task.keep_together)


def banking77(args: argparse.Namespace, seed: int) -> Task:
    """The published test set. The training file gives 15 validation questions an intent, and a long tail."""
    data = _real_features.banking77(args)
    return _task(
        data, [*banking77_rows(data["labels"][~data["test"]], seed), data["test"].nonzero()[:, 0]]
    )


def banking77_rows(labels: Tensor, seed: int) -> list[Tensor]:
    rank = labels.bincount().argsort(descending=True, stable=True).argsort()
    sizes = torch.tensor(tail_sizes(BANKING["largest"], BANKING["imbalance"], 77))[rank]
    return split_by_class(labels, [sizes.tolist(), [BANKING["validation"]] * 77], seed)


def adult(args: argparse.Namespace, seed: int) -> Task:
    data = _real_features.adult(args)
    rows = torch.randperm(len(data["labels"]), generator=torch.Generator().manual_seed(seed))
    return _task(data, list(rows.tensor_split([len(rows) * 3 // 5, len(rows) * 4 // 5])))


def cifar10(args: argparse.Namespace, seed: int) -> Task:
    """Validation and test data are halves of the published test set."""
    train, *held_out = cifar_features(args)
    features, labels = (
        torch.cat([s.features for s in held_out]),
        torch.cat([s.labels for s in held_out]),
    )
    halves = (
        Split(features[rows], labels[rows])
        for rows in split_by_class(labels, [[500] * 10] * 2, seed)
    )
    return Task(Split(train.features, train.labels), *halves, CIFAR_CLASSES)


def two_sites(args: argparse.Namespace, seed: int) -> Task:
    """In training, 95% of birds and cats are from one site, and of deer and dogs from the other. Held out, half are."""
    rng, animals = (
        torch.Generator().manual_seed(seed),
        torch.tensor([*_real_features.ANIMALS.values()]),
    )
    splits = []
    for first, second, share in zip(
        cifar_features(args),
        _real_features.second_site(args).values(),
        (ALIGNED, 0.5, 0.5),
        strict=True,
    ):
        kept = torch.isin(first.labels, animals)
        labels = first.labels[kept] - animals[0]
        site = (labels >= 2) == (torch.rand(len(labels), generator=rng) < share)
        splits.append(
            Split(second.where(site[:, None], first.features[kept]), labels, site.long())
        )
    held_out = Split(*map(torch.cat, zip(*splits[1:], strict=True)))
    halves = split_by_class(held_out.labels, [[500] * 4] * 2, seed)
    validation, test = (Split(*(field[rows] for field in held_out)) for rows in halves)
    return Task(
        splits[0], validation, test, [*_real_features.ANIMALS], ["first site", "second site"]
    )


def without_groups(task: Task) -> Task:
    splits = {
        name: getattr(task, name)._replace(groups=None) for name in ("train", "validation", "test")
    }
    return replace(task, **splits, group_names=None)


TASKS: dict[str, Callable[[argparse.Namespace, int], Task]] = {
    "HAM10000": ham10000,
    "HAM10000, melanoma": melanoma,
    "Banking77": banking77,
    "Adult": adult,
    "CIFAR-10": cifar10,
    "Two sites": two_sites,
}
