"""What a `Rule` gives on test data: how well its probabilities are calibrated, and what it refers."""

import argparse
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional as F

from benchmarks._heads import first_stage
from benchmarks._real_tasks import TASKS, Task
from benchmarks._runs import arguments, cell
from lightning_fax import Outputs, compare_outputs
from lightning_fax.objectives import Constrained, RecallAtLeast

SETTINGS = {"bins": 15, "refer": 0.1}
OBJECTIVES = {
    "Adult": Constrained("accuracy", [RecallAtLeast(0.9, classes=1, confidence=0.95)]),
    "HAM10000": Constrained("accuracy", [RecallAtLeast(0.9, classes="mel", confidence=0.95)]),
    "Banking77": "macro_f1",
}


def calibration_error(probabilities: Tensor, labels: Tensor) -> float:
    """The expected calibration error of the likeliest class, in bins of equal width. It shares no code with ours."""
    stated, classes = (part.numpy() for part in probabilities.max(1))
    gaps = np.histogram(
        stated, SETTINGS["bins"], (0, 1), weights=stated - (classes == labels.numpy())
    )[0]
    return float(np.abs(gaps).sum() / len(labels))


def outputs_of(task: Task, seed: int) -> dict[str, Outputs]:
    head = first_stage(task.train, seed).requires_grad_(False)
    splits, units = (
        {"train": task.train, "validation": task.validation, "test": task.test},
        task.keep_together or {},
    )
    return {
        name: Outputs(
            split.labels,
            logits=head(split.features),
            features=split.features,
            keep_together=units.get(name.replace("validation", "val")),
        )
        for name, split in splits.items()
    }


def calibration(name: str, task: Task, seed: int) -> dict[str, Any]:
    given = outputs_of(task, seed)
    validation, test = given["validation"], given["test"]
    found = compare_outputs(**given, objective=OBJECTIVES[name], class_names=task.classes)
    fit = minimize_scalar(
        lambda log: float(F.cross_entropy(validation.logits * np.exp(log), validation.labels))
    )
    return {
        "untouched": calibration_error(test.logits.softmax(1), test.labels),
        "temperature": calibration_error((test.logits * np.exp(fit.x)).softmax(1), test.labels),
        "pick": found.best,
        "pick_softmax": calibration_error(
            found.details.best_logits("test").softmax(1), found.details.problem.splits.test.labels
        ),
        "rules": {
            method: calibration_error(found.rule(method)(test).probabilities, test.labels)
            for method in found.test
        },
    }


def referral(name: str, task: Task, seed: int) -> dict[str, Any]:
    given, methods = outputs_of(task, seed), ["offsets", "refit"]
    options = {"objective": OBJECTIVES[name], "class_names": task.classes, "methods": methods}
    found, without = (
        compare_outputs(**given, **options, refer=share) for share in (SETTINGS["refer"], 0)
    )
    kept = found.test[found.best]
    return {
        "referred": float(found.rule()(given["test"]).referred.to(torch.float64).mean()),
        "value": kept.value,
        "value_without": without.test[without.best].value,
        "required": kept.constraints[0].observed if kept.constraints else None,
    }


def main(args: argparse.Namespace) -> None:
    for seed in args.seeds:
        for name in OBJECTIVES:
            task = TASKS[name](args, seed)
            cell(args, "calibration", name, seed, SETTINGS, partial(calibration, name, task, seed))
            cell(args, "referral", name, seed, SETTINGS, partial(referral, name, task, seed))


if __name__ == "__main__":
    main(arguments(__doc__, seeds=range(10, 13)))
