"""How often the audit says that 200 unlabelled new rows differ, and that only their class frequencies do.

Each seed trains one network for each task. Every run then draws validation rows and new rows that it never saw.
"""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks._audit_tasks import census, numbered_words, padded, table_network
from benchmarks._real_features import IMAGE_NETWORK, ham10000_files
from benchmarks._runs import arguments, cell, quiet_trainer
from benchmarks._shortcuts import WORDS, TextNet
from lightning_fax._audit.new_data import NewData
from lightning_fax._audit.reading import AuditData
from lightning_fax._audit.shift import check_shift
from lightning_fax._data.source import Source
from lightning_fax._model.runner import Runner
from lightning_fax.recipes import Classifier, ImageNetwork, SmallConvNet

SETTINGS = {"new_rows": 200, "runs": 4, "image_size": 48}
Rows = tuple[Tensor, ...]  # inputs, labels and any lesions


@dataclass
class Task:
    """A trained model, and the ways to draw a validation set together with each kind of new data."""

    model: Classifier
    draw: Callable[[], tuple[Rows, dict[str, Tensor]]]
    options: dict[str, Any]


def trained(
    args: argparse.Namespace, name: str, network: nn.Module, rows: Rows, epochs: int, lr: float
) -> Classifier:
    model = Classifier(network, optimizer="adam", lr=lr, weight_decay=0, milestones=[epochs - 1])
    path = args.work / f"shift-{name}-{torch.initial_seed()}.pt"
    if not path.exists():
        loader = DataLoader(TensorDataset(*rows), 32, shuffle=True, drop_last=True)
        with torch.random.fork_rng():
            quiet_trainer(args, max_epochs=epochs, limit_val_batches=0).fit(model, loader)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model


def shuffled(rows: Tensor) -> Tensor:
    return rows[torch.randperm(len(rows))]


def skewed(rows: Tensor, weights: Tensor) -> Tensor:
    """Draw the new rows so that each class's frequency is multiplied by its weight."""
    return rows[torch.multinomial(weights.float(), SETTINGS["new_rows"])]


@cache
def _lesions(data: str, work: Path) -> tuple[pd.DataFrame, Tensor]:
    table, image = ham10000_files(argparse.Namespace(data=data))
    table = table[(table.dx == "mel") | (table.dx == "nv")].reset_index()
    path = work / f"shift-lesions-{SETTINGS['image_size']}.pt"
    if not path.exists():
        scaled = partial(F.interpolate, size=SETTINGS["image_size"], mode="area")
        images = torch.cat([(255 * scaled(image(name)[None])).byte() for name in table.image_id])
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(images, path)
    return table, torch.load(path)


def lesions(args: argparse.Namespace, pretrained: bool) -> Task:
    """Melanoma against nevi that were followed up. A quarter are melanomas, also beside the biopsied nevi.

    All images of a lesion stay together. The audit is told the lesions of the validation data, but not the new ones.
    """
    table, images = _lesions(args.data, args.work)
    lesion = torch.tensor(pd.factorize(table.lesion_id)[0])
    labels = torch.tensor((table.dx == "mel").to_numpy()).long()

    def by_lesion(rows: Tensor) -> Tensor:
        return rows[torch.rand(len(table))[lesion[rows]].argsort()]

    def cut(rows: Tensor, size: int) -> tuple[Tensor, Tensor]:
        rows = by_lesion(rows)
        return rows[:size], rows[~torch.isin(lesion[rows], lesion[rows[:size]])]

    melanomas, followed, biopsied = (
        torch.tensor(table.index[rows].to_numpy())
        for rows in (
            table.dx == "mel",
            (table.dx == "nv") & (table.dx_type == "follow_up"),
            (table.dx == "nv") & (table.dx_type == "histo"),
        )
    )
    (known_melanomas, melanomas), (known_nevi, followed) = cut(melanomas, 400), cut(followed, 800)
    known = torch.cat([known_melanomas, known_nevi])
    if pretrained:
        name, network, epochs, lr = (
            "resnet",
            ImageNetwork(IMAGE_NETWORK, 2, pretrained=True),
            2,
            1e-3,
        )
    else:
        name, network, epochs, lr = "small", SmallConvNet(3, 2, width=12, stride=2), 4, 3e-3
    model = trained(args, name, network, (images[known] / 255, labels[known]), epochs, lr)

    def draw() -> tuple[Rows, dict[str, Tensor]]:
        (ill, other_ill), (well, other_well) = cut(melanomas, 100), cut(followed, 300)
        rows = torch.cat([ill, well])
        new = {
            "same source": [other_ill[:50], other_well[:150]],
            "melanoma at 60% in place of 25%": [other_ill[:120], other_well[:80]],
            "biopsied nevi": [other_ill[:50], by_lesion(biopsied)[:150]],
        }
        new_images = {name: images[torch.cat(parts)] / 255 for name, parts in new.items()}
        return (images[rows] / 255, labels[rows], lesion[rows]), new_images

    return Task(model, draw, {})


def incomes(args: argparse.Namespace, with_workclass: bool) -> Task:
    """Adult's private employees. The column that says who is self-employed is an input, or is left out."""
    table, labels, names = census(args.data)
    private, own = (
        shuffled(table[:, names.index(f"workclass_{name}")].nonzero()[:, 0])
        for name in ("Private", "Self-emp-not-inc")
    )
    kept = [k for k, name in enumerate(names) if with_workclass or "workclass" not in name]
    table = table[:, kept]
    known, private = private.tensor_split([4000])
    rows = table[known], labels[known]
    model = trained(args, f"adult-{len(kept)}", table_network(len(kept)), rows, 3, 0.01)

    def draw() -> tuple[Rows, dict[str, Tensor]]:
        rows, others = shuffled(private).tensor_split([1000])
        new = {
            "same source": others[:200],
            "high incomes at 60% in place of 22%": skewed(others, 1 + 4.4 * labels[others]),
            "the self-employed": shuffled(own)[:200],
        }
        return (table[rows], labels[rows]), {name: table[part] for name, part in new.items()}

    return Task(model, draw, {"column_names": [names[k] for k in kept]})


def questions(args: argparse.Namespace) -> Task:
    """Banking77's 77 intents. The other source is GoEmotions' comments."""
    bank = pd.read_csv(Path(args.data, "banking77", "train.csv"))
    comments = pd.read_csv(
        Path(args.data, "goemotions", "train.tsv.gz"), sep="\t", header=None, quoting=3, nrows=5000
    )
    words = [re.findall(r"\w+", text.lower()) for text in [*bank.text, *comments[0]]]
    ids, vocabulary = numbered_words(words, [])
    texts, foreign = padded(ids, WORDS).tensor_split([len(bank)])
    labels = torch.tensor(pd.factorize(bank.category, sort=True)[0])
    known, held_out = torch.randperm(len(bank)).tensor_split([5000])
    rows = texts[known], labels[known]
    model = trained(args, "banking", TextNet(len(vocabulary), 77), rows, 4, 0.01)

    def draw() -> tuple[Rows, dict[str, Tensor]]:
        rows, others = shuffled(held_out).tensor_split([1500])
        weights = 1 + 9 * (torch.randperm(77) < 10)
        new = {
            "same source": texts[others[:200]],
            "ten intents ten times as common": texts[skewed(others, weights[labels[others]])],
            "GoEmotions": shuffled(foreign)[:200],
        }
        return (texts[rows], labels[rows]), new

    return Task(model, draw, {"tokenizer": vocabulary})


TASKS = {
    "HAM10000, fine-tuned ResNet-18": partial(lesions, pretrained=True),
    "HAM10000, three convolutions": partial(lesions, pretrained=False),
    "Adult": partial(incomes, with_workclass=True),
    "Adult without `workclass`": partial(incomes, with_workclass=False),
    "Banking77": questions,
}


@torch.no_grad()
def audited(args: argparse.Namespace, task: Task) -> dict[str, dict[str, Any]]:
    """Run only the audit's check of new data, and without its search for parts, which decides nothing."""
    rows, kinds = task.draw()
    loader = DataLoader(TensorDataset(*rows[:2]), 100)
    source = Source.of(loader, keep_together=rows[2].tolist() if rows[2:] else None)
    runner = Runner(task.model, source, quiet_trainer(args))
    tokenizer, names = task.options.get("tokenizer"), task.options.get("column_names")
    data = AuditData(runner, tokenizer, names, 50_000, False, False, has_new_data=True)
    runner.layer = data.layer
    results = {}
    with runner:
        for kind, inputs in kinds.items():
            shift = check_shift(data, NewData(data, inputs, 50_000), max_rows=1)
            results[kind] = {
                "differs": shift.differs,
                "only_frequencies": "frequencies" in shift.details,
                "auc": round(shift.auc, 3),
                "unfamiliar": round(shift.unfamiliar_share, 3),
                "first": shift.parts[0].name if shift.parts else None,
            }
    return results


def run(args: argparse.Namespace, make: Callable[[argparse.Namespace], Task]) -> dict[str, Any]:
    task = make(args)
    return {"runs": [audited(args, task) for _ in range(SETTINGS["runs"])]}


def main() -> None:
    args = arguments(__doc__, seeds=range(5))
    for seed in args.seeds:
        for row, make in TASKS.items():
            cell(args, "audit_shift", row, seed, SETTINGS, partial(run, args, make))


if __name__ == "__main__":
    main()
