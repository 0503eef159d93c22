"""Does `audit` find planted shortcuts, and stay silent where there are none?

The seeds are ones that the audit was not designed on. At the end, the tables of docs/results-audit.md are rewritten.
"""

import argparse
import re
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import MNIST
from torchvision.transforms.v2 import functional as transforms

from benchmarks import _audit_tasks as tasks
from benchmarks import _real_features
from benchmarks._audit_tasks import Task
from benchmarks._real_tasks import fifths
from benchmarks._runs import arguments, cell, quiet_trainer
from benchmarks._shortcuts import Splits, TextNet
from lightning_fax import Audit, SelMixDataModule, audit, evaluate, focus
from lightning_fax.recipes import SmallConvNet

SHARES = (0.99, 0.7)
SHUFFLES = 4
LESION_SIZE = (48, 36)


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _audited(args: argparse.Namespace, task: Task, model: nn.Module, **options: Any) -> Audit:
    return audit(
        model,
        task.wrapped(),
        trainer=quiet_trainer(args),
        examples=False,
        **task.options,
        **options,
    )


def _settings_of(hiding: Any) -> tuple[Any, ...]:
    """Two focuses with the same settings train the same model. Words of one token are hidden as those tokens."""
    places = (frozenset(getattr(hiding, name, ())) for name in ("token_ids", "columns"))
    return (
        isinstance(hiding, focus.Hide) or type(hiding),
        *places,
        *map(vars(hiding).get, ("region", "sigma")),
    )


def planted(args: argparse.Namespace, seed: int, kind: str, share: float) -> dict[str, Any]:
    task = tasks.PLANTED[kind](args, share, _generator(seed))

    def accuracy(model: nn.Module) -> float:
        test = DataLoader(TensorDataset(*task.data.test_set.tensors[:2]), 250)
        return evaluate(model, test, "accuracy", trainer=quiet_trainer(args)).value

    plain = task.trained(args, seed)
    found = _audited(args, task, plain)
    first = found.parts[0]
    scores = {
        "first": first.name,
        "pull": first.pull,
        "rows": found.altered_rows,
        "plain": accuracy(plain),
    }
    scores["found"] = first.suspect and task.is_planted(first.focus.focus)
    scores["same_focus"] = _settings_of(first.focus.focus) == _settings_of(task.focus)
    if share == SHARES[0] or not scores["same_focus"]:
        scores["with_found"] = scores["with_true"] = accuracy(
            task.trained(args, seed, first.focus)
        )
    if not scores["same_focus"]:
        scores["with_true"] = accuracy(task.trained(args, seed, focus.Swapped(task.focus)))
    return scores


def digits(args: argparse.Namespace, share: float, rng: torch.Generator) -> Task:
    mnist = MNIST(args.data, train=False, download=True)
    data = tasks.planted(
        mnist.targets, lambda rows, _: (mnist.data[rows, None] / 255,), share, rng
    )
    return Task(data, partial(SmallConvNet, channels=1, width=12, stride=2))


def census(
    args: argparse.Namespace, share: float, rng: torch.Generator, sizes: Any = None
) -> Task:
    rows, labels, names = tasks.census(args.data)
    data = tasks.planted(labels, lambda chosen, _: (rows[chosen],), share, rng, sizes)
    return Task(
        data, partial(tasks.table_network, len(names)), options={"column_names": names}, epochs=3
    )


CLEAN = {
    "CIFAR-10": tasks.nothing,
    "MNIST": digits,
    "GoEmotions": partial(tasks.word, is_planted=False),
    "Adult": census,
}


def clean(args: argparse.Namespace, seed: int, kind: str) -> dict[str, Any]:
    """Audit a model with nothing planted. Then let its mistakes fall at random, at each class's own rate."""
    task = CLEAN[kind](args, 0, _generator(seed))
    model = task.trained(args, seed)
    found = _audited(args, task, model)
    recall, rng = (
        evaluate(model, task.data.val_dataloader(), trainer=quiet_trainer(args)).recall,
        _generator(seed),
    )

    def at_random(_: nn.Module, batch: Any) -> Tensor:
        labels = batch[1].cpu()
        is_wrong = torch.rand(len(labels), generator=rng) > recall[labels]
        return F.one_hot((labels + is_wrong) % len(recall), len(recall)).float()

    held_out = LightningDataModule.from_datasets(val_dataset=task.data.val_set, batch_size=250)
    options = {
        "trainer": quiet_trainer(args),
        "forward": at_random,
        "max_rows": 2500,
        **task.options,
    }
    named = [
        bool(audit(nn.Identity(), held_out, examples=False, **options).slices)
        for _ in range(SHUFFLES)
    ]
    suspects = [part.name for part in found.parts if part.suspect]
    return {
        "suspects": suspects,
        "pull": max(part.pull for part in found.parts),
        "shuffled_slices": named,
    }


@cache
def _lesions(data: str) -> tuple[Tensor, Tensor, Tensor]:
    """HAM10000's melanomas, and the nevi that were confirmed by follow-up, which one clinic's device photographed."""
    table, image = _real_features.ham10000_files(argparse.Namespace(data=data))
    table = table[(table.dx == "mel") | ((table.dx == "nv") & (table.dx_type == "follow_up"))]
    table = table.groupby("dx").head(1113)
    images = torch.stack(
        [transforms.resize(image(name), LESION_SIZE[::-1]) for name in table.image_id]
    )
    return (
        images,
        torch.tensor((table.dx == "mel").to_numpy()).long(),
        torch.tensor(pd.factorize(table.lesion_id)[0]),
    )


def lesions(args: argparse.Namespace, seed: int) -> tuple[Task, list[str]]:
    images, labels, units = _lesions(args.data)
    data = Splits(
        *(TensorDataset(images[rows], labels[rows]) for rows in fifths(labels, units, seed))
    )
    return Task(data, partial(SmallConvNet, num_classes=2, width=12, stride=2)), [
        "nevus",
        "melanoma",
    ]


def posts(args: argparse.Namespace, seed: int) -> tuple[Task, list[str]]:
    table = pd.read_csv(Path(args.data, "hatexplain.csv.gz"))
    texts, vocabulary = tasks.numbered_words(
        [re.findall(r"\w+", text.lower()) for text in table.text], []
    )
    ids, labels = (
        tasks.padded(texts, 48),
        torch.tensor((table.label != "normal").to_numpy()).long(),
    )
    data = tasks.planted(
        labels, lambda rows, _: (ids[rows],), 0, _generator(seed), (2000, 1500, 45)
    )
    network = partial(TextNet, len(vocabulary), 2)
    return Task(data, network, options={"tokenizer": vocabulary}, epochs=3), ["normal", "toxic"]


def incomes(args: argparse.Namespace, seed: int) -> tuple[Task, list[str]]:
    return census(args, 0, _generator(seed), (6000, 6000, 1000)), ["up to 50K", "over 50K"]


REAL = {"HAM10000": lesions, "HateXplain": posts, "Adult": incomes}


def real(args: argparse.Namespace, seed: int, kind: str) -> dict[str, Any]:
    task, names = REAL[kind](args, seed)
    model, data = task.trained(args, seed), SelMixDataModule(task.data, class_names=names)
    found = audit(model, data, trainer=quiet_trainer(args), **task.options)
    found.save(args.work / f"audit-{kind}-{seed}.html")

    def shown(name: str) -> str:
        """HateXplain's words may be slurs, and are not stored."""
        return (
            re.sub(r'".*"( and \d+ more)?', "(withheld)", name) if kind == "HateXplain" else name
        )

    parts = [
        {"name": shown(one.name), "pull": one.pull, "suspect": one.suspect}
        for one in found.parts[:3]
    ]
    slices = [
        {
            "name": shown(one.name),
            "label": names[one.label],
            "rates": [one.error_rate, one.error_rate_elsewhere],
        }
        for one in found.slices
    ]
    accuracy = evaluate(
        model, task.data.val_dataloader(), "accuracy", trainer=quiet_trainer(args)
    ).value
    return {
        "accuracy": accuracy,
        "parts": parts,
        "slices": slices[:10],
        "copies": len(found.copies),
    }


def cost(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    """The larger data is the smaller one ten times over, each time with other noise."""
    task = tasks.patch(args, SHARES[0], _generator(seed))
    model, scores, sizes = task.trained(args, seed), {}, []
    model.network.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    for name, times in {"small": 1, "large": 10}.items():
        splits = (
            split.tensors for split in (task.data.train_set, task.data.val_set, task.data.test_set)
        )
        repeated = [
            (images.repeat(times, 1, 1, 1), labels.repeat(times)) for images, labels in splits
        ]
        data = Splits(
            *(TensorDataset(x.add_(torch.rand_like(x), alpha=0.5), y) for x, y in repeated)
        )
        sizes.clear()
        start = time.process_time()
        samples = sum(audit(model, data, trainer=quiet_trainer(args)).samples.values())
        scores[name] = {
            "samples": samples,
            "more_rows": sum(sizes) - samples,
            "seconds": time.process_time() - start,
        }
    return scores


if __name__ == "__main__":
    args = arguments(__doc__, seeds=range(5))
    for seed in args.seeds:
        for table, run, kinds, settings in (
            ("audit_clean", clean, CLEAN, tasks.SIZES),
            ("audit_real", real, REAL, {}),
        ):
            for kind in kinds:
                row = f"{table.removeprefix('audit_')}: {kind}"
                cell(args, table, row, seed, settings, partial(run, args, seed, kind))
        for kind in tasks.PLANTED:
            for share in SHARES:
                row = f"{kind}, {share:.0%}"
                fresh = (
                    5 if (kind, seed) == ("Word", 0) else seed
                )  # the search for words was designed on seed 0 too
                cell(
                    args,
                    "audit_planted",
                    row,
                    fresh,
                    tasks.SIZES,
                    partial(planted, args, fresh, kind, share),
                )
        if seed == args.seeds[0]:
            cell(args, "audit_cost", "cost", seed, tasks.SIZES, partial(cost, args, seed))
