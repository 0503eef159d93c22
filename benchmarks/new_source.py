"""`compare`'s pick with 120 labels from a new source as its validation data, beside two logistic regressions."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks import _real_features
from benchmarks._ours import compared
from benchmarks._peers import Judge, Logits, Peers
from benchmarks._real_tasks import Split, Task
from benchmarks._runs import arguments, cell
from lightning_fax._data.targets import FOLDS, dealing_order

SETTINGS = {
    "labels": 120,
    "objective": "mean_recall",
    "cs": (1e-4, 1e-3, 1e-2, 0.1, 1.0),
    "adult_training": 6000,
}


def _task(train: Split, new: Split, classes: list[str]) -> Task:
    """Draw the labelled rows from the new source. The others are the test data."""
    parts = torch.randperm(len(new.labels)).tensor_split([SETTINGS["labels"]])
    return Task(train, *(Split(new.features[rows], new.labels[rows]) for rows in parts), classes)


def biopsied_nevi(args: argparse.Namespace) -> Task:
    """Melanoma against nevi, which are followed up in training and biopsied in the new source.

    Half of the melanomas go to each source, by lesion. The new source has one image of each lesion.
    """
    data, (table, _) = _real_features.ham10000(args), _real_features.ham10000_files(args)
    melanoma, followed, biopsied, first = (
        torch.tensor(rows.to_numpy())
        for rows in (
            table.dx == "mel",
            (table.dx == "nv") & (table.dx_type == "follow_up"),
            (table.dx == "nv") & (table.dx_type == "histo"),
            ~table.lesion_id.duplicated(),
        )
    )
    is_old = (torch.rand(len(table)) < 0.5)[data["lesions"]]
    parts = (followed | (melanoma & is_old), (biopsied | (melanoma & ~is_old)) & first)
    return _task(
        *(Split(data["features"][rows], melanoma[rows].long()) for rows in parts), ["nv", "mel"]
    )


def self_employed(args: argparse.Namespace) -> Task:
    """Adult, from private employees to the self-employed who are not incorporated."""
    data = _real_features.adult(args)
    private, own = (
        data["features"][:, data["columns"].index(f"workclass_{name}")].nonzero()[:, 0]
        for name in ("Private", "Self-emp-not-inc")
    )
    private = private[torch.randperm(len(private))[: SETTINGS["adult_training"]]]
    return _task(
        *(Split(data["features"][rows], data["labels"][rows]) for rows in (private, own)),
        data["classes"],
    )


def regression(peers: Peers, with_training: bool) -> Logits:
    """C has the least balanced log loss on the new labels, over the same folds as ours."""
    train, new = peers.task.train, peers.task.validation

    def path(rows: Tensor, cs: Any) -> dict[float, Logits]:
        parts = [*([train[:2]] if with_training else []), (new.features[rows], new.labels[rows])]
        both = Split(*map(torch.cat, zip(*parts, strict=True)))
        return peers.path(both, both.labels, cs)

    folds, weights = dealing_order(new.labels) % FOLDS, 1 / new.labels.bincount()
    paths = [(folds == fold, path(folds != fold, SETTINGS["cs"])) for fold in range(FOLDS)]

    def loss(c: float) -> float:
        return sum(
            float(F.cross_entropy(found[c].validation[rows], new.labels[rows], weights))
            for rows, found in paths
        )

    c = min(SETTINGS["cs"], key=loss)
    return path(folds >= 0, [c])[c]


def run(
    args: argparse.Namespace, draw: Callable[[argparse.Namespace], Task], seed: int
) -> dict[str, Any]:
    peers = Peers(task := draw(args), seed)
    judge = Judge(task, SETTINGS["objective"])
    return {
        "new rows alone": judge.result(regression(peers, with_training=False)),
        "all rows": judge.result(regression(peers, with_training=True)),
        **compared(args, task, peers.head, SETTINGS["objective"]),
    }


SHIFTS = {
    "HAM10000, biopsied nevi": biopsied_nevi,
    "Adult, the self-employed": self_employed,
}


def main() -> None:
    args = arguments(__doc__, seeds=range(10, 20))
    for seed in args.seeds:
        for row, draw in SHIFTS.items():
            cell(args, "new_source", row, seed, SETTINGS, partial(run, args, draw, seed))


if __name__ == "__main__":
    main()
