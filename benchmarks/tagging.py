"""Several labels a sample: test macro F1, the estimate, precision requirements, and the cost of many labels.

The training rows are fixed. Each seed deals the other rows out anew, to validation and test data. The model is
scikit-learn's logistic regression for each label, with the C that suits one tuned threshold on the validation rows.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from sklearn.metrics import f1_score, precision_recall_curve
from torch import Tensor

from benchmarks import _tag_features
from benchmarks._runs import arguments, cell
from lightning_fax import Outputs, compare_outputs
from lightning_fax.objectives import Constrained, PrecisionAtLeast

ALL_ROWS = {"goemotions": 5426, "bibtex": 1500}
FLOORS = (0.5, 0.7, 0.9)
LARGE = (100_000, 1_000)
CUTS = torch.arange(-6, 4, 0.05)


def macro_f1(labels: Tensor, predicted: Tensor) -> float:
    return float(f1_score(labels, predicted, average="macro", zero_division=np.nan))


def best_cut(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the highest macro F1 of one threshold for all labels, and that threshold."""
    tried = ((logits > cut, float(cut)) for cut in CUTS)
    return max(
        (
            float((2 * (given & (labels == 1)).sum(0) / (given.sum(0) + labels.sum(0))).nanmean()),
            cut,
        )
        for given, cut in tried
    )


def sweep(logits: Tensor, labels: Tensor, fallback: float) -> Tensor:
    """Return each label's threshold of the highest F1, halfway down to the next logit."""
    cuts = torch.full((labels.shape[1],), fallback)
    for label in labels.any(0).nonzero()[:, 0]:
        precision, recall, places = precision_recall_curve(labels[:, label], logits[:, label])
        best = int((precision * recall / (precision + recall).clip(1e-12))[:-1].argmax())
        cuts[label] = float(places[best] + places[max(best - 1, 0)]) / 2
    return cuts


class Task:
    """One seed's splits, with the model that every method starts from."""

    def __init__(self, args: argparse.Namespace, name: str, size: int, seed: int) -> None:
        data = getattr(_tag_features, name)(args)
        self.models, first = _tag_features.regressions(args, name, data), data["training"]
        self.train = Outputs(data["labels"][:first], features=data["features"][:first])
        self.labels, self.features = data["labels"][first:], data["features"][first:]
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(seed))
        self.val, self.test = order[:size], order[ALL_ROWS[name] :]
        self.logits, self.cut = self.tuned("plain")

    def tuned(self, kind: str) -> tuple[Tensor, float]:
        found = [
            (*best_cut(logits[self.val], self.labels[self.val]), logits)
            for logits in self.models[kind]
        ]
        _, cut, logits = max(found, key=lambda entry: entry[0])
        return logits, cut

    def outputs(self, rows: Tensor, features: bool = True) -> Outputs:
        return Outputs(
            self.labels[rows],
            logits=self.logits[rows],
            features=self.features[rows] if features else None,
        )

    def f1(self, rows: Tensor, logits: Tensor, cut: Any = 0) -> float:
        return macro_f1(self.labels[rows], logits[rows] > cut)


def quality(task: Task) -> dict[str, Any]:
    val, test = task.val, task.test
    cuts = sweep(task.logits[val], task.labels[val], task.cut)
    weighted = max(task.models["weighted"], key=partial(task.f1, val))
    comparison = compare_outputs(task.outputs(val), "macro_f1", train=task.train)
    ours = {
        name: macro_f1(task.labels[test], comparison.rule(name)(task.outputs(test)).classes)
        for name in comparison.validation
    }
    return {
        "one_threshold": task.f1(test, task.logits, task.cut),
        "sweep": task.f1(test, task.logits, cuts),
        "sweep_claims": task.f1(val, task.logits, cuts),
        "class_weights": task.f1(test, weighted),
        "class_weights_tuned": task.f1(test, *task.tuned("weighted")),
        **ours,
        "best": ours[comparison.best],
        "picked": comparison.best,
        "estimate": comparison.estimate,
    }


def promises(task: Task, refit: bool) -> dict[str, Any]:
    """Count the labels whose precision is said to hold, and those of them that keep it on the test data."""
    found: dict[str, Any] = {}
    for floor in FLOORS[1:2] if refit else FLOORS:
        objective = Constrained("mean_recall", [PrecisionAtLeast(floor, confidence=0.95)])
        validation, test = (task.outputs(rows, features=refit) for rows in (task.val, task.test))
        comparison = compare_outputs(
            validation, objective, train=task.train if refit else None, test=test
        )
        said = {
            subject for subject, verdict in comparison.requirements.items() if verdict == "holds"
        }
        kept = [
            check
            for check in comparison.test[comparison.best].constraints
            if check.subject in said and check.met
        ]
        found |= {f"said_{floor}": len(said), f"kept_{floor}": len(kept)}
    return found


def cost() -> dict[str, Any]:
    """Runs in a process of its own, whose peak memory includes torch, scikit-learn and the inputs."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shares, logits, labels = (
        torch.logspace(-1.3, -3.3, LARGE[1]),
        torch.empty(LARGE),
        torch.empty(LARGE, dtype=torch.int8),
    )
    for rows in torch.arange(LARGE[0]).split(2000):
        labels[rows] = (torch.rand(len(rows), LARGE[1]) < shares).to(torch.int8)
        logits[rows] = (
            3 * (torch.randn(len(rows), LARGE[1]) + 3 * labels[rows]) - 4.5 + shares.logit()
        )
    start = time.process_time()
    compare_outputs(Outputs(labels, logits=logits), "macro_f1")
    ours, gigabytes = (
        time.process_time() - start,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    )
    columns, start = (
        (labels.T.contiguous().numpy(), logits.T.contiguous().numpy()),
        time.process_time(),
    )
    for column in zip(*columns, strict=True):
        precision_recall_curve(*column)
    return {"seconds": ours, "curves_seconds": time.process_time() - start, "gigabytes": gigabytes}


if __name__ == "__main__":
    args = arguments(__doc__, seeds=range(5))
    for name, most in ALL_ROWS.items():
        for size in (500, most):
            for seed in args.seeds:
                task, row = cache(partial(Task, args, name, size, seed)), f"{name}, {size:,} rows"
                cell(args, "tagging", f"F1: {row}", seed, {}, lambda task=task: quality(task()))
                cell(
                    args,
                    "tagging",
                    f"precision: {row}",
                    seed,
                    {},
                    lambda task=task: promises(task(), False),
                )
                if size == most and name == "goemotions":
                    cell(
                        args,
                        "tagging",
                        f"refit: {row}",
                        seed,
                        {},
                        lambda task=task: promises(task(), True),
                    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        cell(args, "tagging", "cost", 0, {"size": LARGE}, lambda: pool.submit(cost).result())
