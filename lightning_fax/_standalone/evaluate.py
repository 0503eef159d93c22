"""Scoring any classifier on held-out data."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn

from lightning_fax import _fields
from lightning_fax._checks import UsageError
from lightning_fax._reports import Scores, score
from lightning_fax._selmix import limits
from lightning_fax._selmix.logits import Caller, count_into, in_range, predictions
from lightning_fax._standalone.runner import running, whole_loader
from lightning_fax.data._labels import class_names_of
from lightning_fax.objectives import Objective
from lightning_fax.objectives._constrained import as_objective


def evaluate(
    model: nn.Module,
    dataloader: Iterable[Any],
    objective: Objective | Callable[..., Any] | str = "mean_recall",
    *,
    trainer: Trainer | None = None,
    datamodule: LightningDataModule | None = None,
    forward: Callable[..., Any] | None = None,
    input_key: int | str = 0,
    target_key: int | str = 1,
    class_names: Sequence[str] | None = None,
    train_counts: Sequence[int] | None = None,
) -> Scores:
    """Return the scores of ``model`` on ``dataloader``. The model is left as it came.

    Args:
        model: Any module that gives logits: one for each class, or a single one for two classes.
        dataloader: The held-out batches.
        objective: An ``Objective``, its name or a function.
        trainer: Gives the device, the precision and the progress bar. By default, one device.
        datamodule: The DataModule that the loader is from. Pass it if it has transfer hooks, or the class names.
        forward: A function (model, batch) that gives the logits. By default, the model is called on the input field.
        input_key: The batch field with the inputs.
        target_key: The batch field with the labels.
        class_names: By default, the ``class_names`` or ``classes`` of the DataModule or the data set.
        train_counts: Each class's number of training samples, for objectives on head and tail classes.
    """
    if isinstance(dataloader, LightningDataModule):
        raise UsageError("`evaluate` takes a loader: pass `data.test_dataloader()`, and `datamodule=data`.")
    resolved, confusion = as_objective(objective), torch.zeros(0, 0, dtype=torch.long)
    with running(model, trainer, datamodule, Caller(input_key, _fields.as_keys(target_key), forward)) as runner:
        for batch in runner.progress(whole_loader(dataloader), "Evaluating"):
            logits, labels = runner.run(batch, len(confusion) or None)
            if len(confusion) == 0:
                limits.check_classes(logits.shape[1])
                confusion = torch.zeros(logits.shape[1], logits.shape[1], dtype=torch.long)
            count_into(confusion, in_range(labels.cpu(), len(confusion)), predictions(logits).cpu())
    if class_names is None:
        class_names = class_names_of(len(confusion), datamodule, getattr(dataloader, "dataset", None))
    scores = score(resolved.bind(train_counts, class_names), confusion)
    if thin := scores._thin_support():
        warnings.warn(thin, stacklevel=2)
    return scores
