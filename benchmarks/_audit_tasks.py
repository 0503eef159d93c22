"""Small tasks on real data for the audit, with and without a planted shortcut. Each trains in a few seconds.

The shortcut shows a sample's own class for a given share of the training and validation samples, and a random class
for the others. In the test data it is always that of a random class. The seed draws the split and the shortcut.
"""

import argparse
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from benchmarks._runs import quiet_trainer
from benchmarks._shortcuts import PADDING, PALETTE, UNKNOWN, WORDS, Plant, Splits, TextNet, _photos
from lightning_fax import AlphaScheduler, FaXDataModule, focus, schedules
from lightning_fax.recipes import Classifier, SmallConvNet

SIZES = {"train": 3000, "validation": 1000, "test": 1000}
PATCH = 5
INTENTS = 10
ADAM = {"optimizer": "adam", "lr": 0.01, "weight_decay": 0}


@dataclass(frozen=True)
class Task:
    """``focus`` hides what was planted, and ``is_planted`` tells whether the focus of a found part is that."""

    data: Splits
    network: Callable[[], nn.Module]
    focus: Any = None
    is_planted: Callable[[Any], bool] = lambda found: False
    options: dict[str, Any] = field(default_factory=dict)  # for `audit`
    epochs: int = 5

    def wrapped(self, swapped: Any = None) -> Any:
        """Return the data without its masks. With no focus, alpha stays at 1 and the stand-in is never used."""
        masks = range(2, len(self.data.train_set.tensors))
        return FaXDataModule(self.data, focus=swapped or torch.clone, drop_keys=masks)

    def trained(self, args: argparse.Namespace, seed: int, swapped: Any = None) -> Classifier:
        torch.manual_seed(seed)
        model = Classifier(
            self.network().to(memory_format=torch.channels_last),
            milestones=[self.epochs - 1],
            **ADAM,
        )
        schedule = AlphaScheduler(schedules.Constant(0 if swapped else 1))
        quiet_trainer(args, max_epochs=self.epochs, callbacks=schedule, limit_val_batches=0).fit(
            model, self.wrapped(swapped)
        )
        return model


def planted(
    labels: Tensor, plant: Plant, share: float, rng: torch.Generator, sizes: Any = None
) -> Splits:
    sizes = list(sizes or SIZES.values())
    splits = []
    parts = torch.randperm(len(labels), generator=rng)[: sum(sizes)].split(sizes)
    for rows, true_for in zip(parts, (share, share, 0), strict=True):
        others = labels[rows][torch.randperm(len(rows), generator=rng)]
        inputs, *masks = plant(
            rows, labels[rows].where(torch.rand(len(rows), generator=rng) < true_for, others)
        )
        splits.append(TensorDataset(inputs, labels[rows], *masks))
    return Splits(*splits)


def _on_photos(
    args: argparse.Namespace, share: float, rng: torch.Generator, change: Any, *truth: Any
) -> Task:
    images, labels = _photos(args.data)
    data = planted(
        labels, lambda rows, shown: (change(images[rows], shown).clamp(0, 1),), share, rng
    )
    return Task(data, partial(SmallConvNet, width=12, stride=2), *truth)


def _covers(region: tuple[int, ...], found: Any) -> bool:
    """Whether the found box holds at least half of the planted one, and at most a quarter of the image."""
    if not getattr(found, "region", None):
        return False
    mine, theirs = (
        focus.Hide(region=box, fill=1)(torch.zeros(1, 32, 32)) for box in (region, found.region)
    )
    return bool((mine * theirs).sum() >= mine.sum() / 2 and theirs.mean() <= 0.25)


def nothing(args: argparse.Namespace, share: float, rng: torch.Generator) -> Task:
    return _on_photos(args, share, rng, lambda images, shown: images)


def patch(
    args: argparse.Namespace, share: float, rng: torch.Generator, only_class: int | None = None
) -> Task:
    """A square in the class's colour, at a place that the seed draws."""
    top, left = torch.randint(32 - PATCH + 1, (2,), generator=rng).tolist()

    def change(images: Tensor, shown: Tensor) -> Tensor:
        marked = torch.ones_like(shown).bool() if only_class is None else shown == only_class
        images[marked, :, top : top + PATCH, left : left + PATCH] = PALETTE[
            shown[marked], :, None, None
        ]
        return images

    region = (top, left, PATCH, PATCH)
    return _on_photos(
        args, share, rng, change, focus.Hide(region=region), partial(_covers, region)
    )


def strip(args: argparse.Namespace, share: float, rng: torch.Generator) -> Task:
    """A bar code along the top or the bottom edge."""
    bars = (torch.randperm(254, generator=rng)[:10, None] + 1) >> torch.arange(8) & 1
    top = 29 * int(torch.randint(2, (), generator=rng))

    def change(images: Tensor, shown: Tensor) -> Tensor:
        images[:, :, top : top + 3] = bars[shown].repeat_interleave(4, 1)[:, None, None]
        return images

    region = (top, 0, 3, 32)
    return _on_photos(
        args, share, rng, change, focus.Hide(region=region), partial(_covers, region)
    )


def cast(args: argparse.Namespace, share: float, rng: torch.Generator) -> Task:
    """Each class is photographed in a light of its own hue, all equally bright."""
    hues = torch.randperm(10, generator=rng)[:, None] / 10 + torch.arange(3) / 3
    lights = 1 + 0.4 * torch.cos(2 * torch.pi * hues)
    lights = 0.65 * lights / (lights @ torch.tensor([0.299, 0.587, 0.114]))[:, None]
    truth = (
        focus.Grayscale(),
        lambda found: isinstance(found, focus.Grayscale) or vars(found).get("per_channel", False),
    )
    return _on_photos(
        args, share, rng, lambda images, shown: images * lights[shown, :, None, None], *truth
    )


def pattern(args: argparse.Namespace, share: float, rng: torch.Generator) -> Task:
    """A gray pattern of 4 by 4 pixels, repeated over the image, that changes each pixel by 3% of its range."""
    tiles = torch.rand(10, 16, generator=rng).argsort(1).lt(8).view(10, 1, 4, 4) * 0.06 - 0.03
    truth = focus.Blur(1.5), lambda found: isinstance(found, focus.Blur)
    return _on_photos(
        args, share, rng, lambda images, shown: images + tiles[shown].repeat(1, 1, 8, 8), *truth
    )


def backgrounds(args: argparse.Namespace, share: float, rng: torch.Generator) -> Task:
    """Each photograph, shrunk to 22 pixels, lies somewhere on a crop of its class's scene. The batches have masks."""
    photos, labels = _photos(args.data)
    scenes = F.interpolate(
        photos[torch.randperm(len(photos), generator=rng)[:10]], 40, mode="bilinear"
    )
    crops = scenes.unfold(2, 32, 1).unfold(3, 32, 1)

    def plant(rows: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
        top, left = torch.randint(9, (2, len(rows)), generator=rng)
        images, masks = (
            crops[shown, :, top, left].contiguous(),
            torch.zeros(len(rows), 32, 32, dtype=torch.bool),
        )
        for row, (y, x) in enumerate(torch.randint(11, (len(rows), 2), generator=rng).tolist()):
            masks[row, y : y + 22, x : x + 22] = True
        objects = F.interpolate(photos[rows], 22, mode="bilinear", antialias=True)
        return images.masked_scatter(masks[:, None], objects), masks

    data, network = planted(labels, plant, share, rng), partial(SmallConvNet, width=12, stride=2)
    return Task(
        data, network, focus.Foreground(2), lambda found: isinstance(found, focus.Foreground)
    )


def numbered_words(
    texts: list[list[str]], reserved: list[str]
) -> tuple[list[list[int]], list[str]]:
    """Return the texts as ids, and the vocabulary: ``reserved``, and then every word that occurs twice."""
    counts = Counter(word for text in texts for word in text)
    vocabulary = [
        "<pad>",
        "<unk>",
        *reserved,
        *(word for word, count in counts.items() if count > 1),
    ]
    ids = {word: number for number, word in enumerate(vocabulary)}
    return [[ids.get(word, UNKNOWN) for word in text] for text in texts], vocabulary


def padded(texts: list[list[int]], width: int) -> Tensor:
    return torch.tensor([text[:width] + [PADDING] * (width - len(text)) for text in texts])


@cache
def _comments(root: str) -> tuple[list[list[str]], Tensor]:
    """GoEmotions' comments that have one label, which is among the commonest apart from "neutral"."""
    table = pd.read_csv(
        Path(root, "goemotions", "train.tsv.gz"), sep="\t", header=None, dtype=str, quoting=3
    )
    table = table[~table[1].str.contains(",") & (table[1] != "27")]
    table = table[table[1].isin(table[1].value_counts().index[:INTENTS])]
    texts = [re.findall(r"\w+", text.lower())[: WORDS - 1] for text in table[0]]
    return texts, torch.tensor(pd.factorize(table[1], sort=True)[0])


def word(
    args: argparse.Namespace, share: float, rng: torch.Generator, is_planted: bool = True
) -> Task:
    """Somewhere in each comment stands a code word for its emotion."""
    words, labels = _comments(args.data)
    (texts, vocabulary), codes = (
        numbered_words(words, [f"code{k}" for k in range(INTENTS)]),
        range(2, 2 + INTENTS),
    )

    def plant(rows: Tensor, shown: Tensor) -> tuple[Tensor]:
        chosen = [list(texts[row]) for row in rows.tolist()]
        for text, label in zip(chosen, shown.tolist() if is_planted else (), strict=False):
            text.insert(int(torch.randint(len(text) + 1, (), generator=rng)), codes[label])
        return (padded(chosen, WORDS),)

    def is_codes(found: Any) -> bool:
        ids = set(getattr(found, "token_ids", ()))
        return len(ids & set(codes)) > len(ids) / 2

    data, network = planted(labels, plant, share, rng), partial(TextNet, len(vocabulary), INTENTS)
    return Task(
        data, network, focus.Hide(token_ids=codes), is_codes, {"tokenizer": vocabulary}, epochs=3
    )


@cache
def census(root: str) -> tuple[Tensor, Tensor, list[str]]:
    """Return Adult's columns in their own units, with the categories one-hot, the labels and the columns' names."""
    table = pd.read_csv(Path(root, "adult.csv.gz"))
    labels = torch.tensor(pd.factorize(table.pop("salary"), sort=True)[0])
    table = pd.get_dummies(table)
    return torch.tensor(table.to_numpy("float32")), labels, table.columns.tolist()


def table_network(width: int) -> nn.Module:
    return nn.Sequential(
        nn.BatchNorm1d(width, eps=0.01), nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 2)
    )


def column(args: argparse.Namespace, share: float, rng: torch.Generator) -> Task:
    """Adult, with a first column that was filled in after the fact: the label, as -1 or 1, and some noise."""
    known, labels, names = census(args.data)

    def plant(rows: Tensor, shown: Tensor) -> tuple[Tensor]:
        return (
            torch.column_stack(
                [2 * shown - 1 + 0.3 * torch.randn(len(rows), generator=rng), known[rows]]
            ),
        )

    data, network = planted(labels, plant, share, rng), partial(table_network, len(names) + 1)
    options = {"column_names": ["review_score", *names]}
    return Task(
        data,
        network,
        focus.Hide(columns=0),
        lambda found: found.columns == (0,),
        options,
        epochs=3,
    )


PLANTED = {
    "Patch": patch,
    "Strip": strip,
    "Colour cast": cast,
    "Faint pattern": pattern,
    "Backgrounds": backgrounds,
    "Word": word,
    "Column": column,
}
