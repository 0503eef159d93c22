"""Does following the audit's advice help? It is tried on planted marks, and on imbalanced real data.

The seeds are ones that the audit was not designed on. At the end, the tables of docs/results-audit.md are rewritten.
"""

import argparse
import itertools
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from benchmarks import _mark_tasks as tasks
from benchmarks._runs import arguments, cell, quiet_trainer
from benchmarks._shortcuts import Splits
from lightning_fax import Audit, Scores, audit, compare, evaluate

LESIONS = {
    "Two classes, small": (2, tasks.RECIPES["Small"]),
    "Two classes, ResNet-18": (2, replace(tasks.RECIPES["ResNet-18"], epochs=1, max_rows=5000)),
    "Seven classes, small": (7, tasks.RECIPES["Small"]),
}


def _without_test(data: Splits) -> dict[str, DataLoader]:
    return {"train": data.train_dataloader(), "val": data.val_dataloader()}


def _audited(args: argparse.Namespace, model: nn.Module, data: Splits, max_rows: int) -> Audit:
    trainer = quiet_trainer(args)
    return audit(model, _without_test(data), trainer=trainer, max_rows=max_rows, examples=False)


def _tested(args: argparse.Namespace, model: nn.Module, data: Splits) -> Scores:
    return evaluate(model, data.test_dataloader(), "accuracy", trainer=quiet_trainer(args))


def _regions(hiding: Any) -> list[Any]:
    """Return the region of each part of a focus, or None for a part that is no box."""
    if hasattr(hiding, "focuses"):
        return [region for part in hiding.focuses for region in _regions(part)]
    return [getattr(hiding, "region", None) or None]


def marks(
    args: argparse.Namespace, seed: int, network: str, mark: str, is_augmented: bool
) -> dict[str, Any]:
    """Train with `Audit.focus`, or plainly if it is None, and with the true focus."""
    recipe = tasks.RECIPES[network]
    data, true = tasks.marked(args, seed, mark, is_augmented, recipe)
    plain = recipe.trained(args, seed, data)
    found = _audited(args, plain, data, recipe.max_rows)
    scores = {
        "suspects": [part.name for part in found.parts if part.suspect],
        "pull": found.parts[0].pull,
        "found_regions": found.focus and _regions(found.focus.focus),
        "true_regions": _regions(true.focus),
        "plain": _tested(args, plain, data).value,
    }
    # The same focus would train the same model.
    if scores["found_regions"] != scores["true_regions"]:
        repaired = recipe.trained(args, seed, data, found.focus) if found.focus else plain
        scores["with_found"] = _tested(args, repaired, data).value
        scores["with_true"] = _tested(args, recipe.trained(args, seed, data, true), data).value
    return scores


def lesions(args: argparse.Namespace, seed: int, kind: str) -> dict[str, Any]:
    """Return each class's recall on untouched test images: at first, after the swap, and after `compare`."""
    classes, recipe = LESIONS[kind]
    data = tasks.lesions(args, seed, classes)
    plain = recipe.trained(args, seed, data)
    found = _audited(args, plain, data, recipe.max_rows)
    scores: dict[str, Any] = {
        "suspects": [part.name for part in found.parts if part.suspect],
        "plain": _tested(args, plain, data).recall.tolist(),
    }
    if found.focus:
        model = recipe.trained(args, seed, data, found.focus)
        scores["swapped"] = _tested(args, model, data).recall.tolist()
        compare(model, _without_test(data), trainer=quiet_trainer(args)).apply(model)
        scores["advised"] = _tested(args, model, data).recall.tolist()
    return scores


if __name__ == "__main__":
    args = arguments(__doc__, seeds=range(5))
    for seed in args.seeds:
        for kind in LESIONS:
            cell(args, "audit_advice", kind, seed, {}, partial(lesions, args, seed, kind))
        for network, (number, mark), is_augmented in itertools.product(
            tasks.RECIPES, enumerate(tasks.MARKS), (False, True)
        ):
            # To save time, each seed gives the ResNet one mark with augmentation, and the other without.
            if network == "ResNet-18" and (seed + number) % 2 == is_augmented:
                continue
            row = f"{network}, {mark.lower()}{', cropped and flipped' * is_augmented}"
            run = partial(marks, args, seed, network, mark, is_augmented)
            cell(args, "audit_marks", row, seed, {"sizes": tasks.RECIPES[network].sizes}, run)
