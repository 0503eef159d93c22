"""`compare` and `fine_tune_head` with their defaults, on a real task's features."""

import argparse
import copy
import warnings
from typing import Any

from torch import nn
from torch.utils.data import TensorDataset

from benchmarks._peers import figures
from benchmarks._real_tasks import Task
from benchmarks._runs import quiet_trainer
from lightning_fax import Report, SelMixDataModule, compare, fine_tune_head


def data_of(task: Task, rows: int = 1024) -> SelMixDataModule:
    splits = (task.train, task.validation, task.test)
    datasets = (
        TensorDataset(*(field for field in split if field is not None)) for split in splits
    )
    groups = {"group_key": 2, "group_names": task.group_names} if task.group_names else {}
    options = {"class_names": task.classes, "keep_together": task.keep_together, **groups}
    return SelMixDataModule.from_datasets(*datasets, batch_size=rows, **options)


def compared(
    args: argparse.Namespace, task: Task, head: nn.Linear, objective: Any
) -> dict[str, Any]:
    found = compare(nn.Sequential(head), data_of(task), objective, trainer=quiet_trainer(args))
    values = {name: round(scores.value, 5) for name, scores in found.validation.items()}
    return {
        "pick": found.best,
        "tied": found.tied,
        "estimate": round(found.estimate, 5),
        **{
            name: {
                **figures(test),
                "validation": values[name],
                "met": found.floors_met.get(name, True),
            }
            for name, test in found.test.items()
        },
    }


def fine_tuned(
    args: argparse.Namespace, task: Task, head: nn.Linear, objective: Any
) -> tuple[nn.Linear, Report]:
    tuned = copy.deepcopy(head)
    with warnings.catch_warnings(action="ignore"):
        return tuned, fine_tune_head(
            nn.Sequential(tuned), data_of(task, 128), objective, trainer=quiet_trainer(args)
        )
