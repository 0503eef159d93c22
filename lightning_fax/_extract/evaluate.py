"""Scoring any classifier on held-out data."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_fax._analysis.counts import Counts
from lightning_fax._analysis.reports import Scores, score
from lightning_fax._core import fields, limits
from lightning_fax._core.checks import UsageError
from lightning_fax._core.groups import grouping, in_order, require
from lightning_fax._core.logits import PROBABILITIES, like_probabilities
from lightning_fax._extract.labels import check_same_classes, class_names_of, configured_names
from lightning_fax._extract.runner import Read, Runner, View, running, whole_loader
from lightning_fax._lightning.trainer import first_of
from lightning_fax._lightning.wrapper import layout_of
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import check_groups, with_group_names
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
    group_key: int | str | Sequence[int | str] | None = None,
    group_names: Sequence[str] | None = None,
    drop_keys: int | str | Sequence[int | str] = (),
) -> Scores:
    """Return the scores of ``model`` on ``dataloader``. The model is left as it came.

    Args:
        model: Any module that gives logits: one for each class, or a single one for two classes. A LightningModule
            runs its own ``validation_step``, which no logger, callback or metric notices.
        dataloader: The held-out batches.
        objective: An ``Objective``, its name or a function.
        trainer: Gives the device, the precision and the progress bar. By default, one device.
        datamodule: The DataModule that the loader is from. Pass it if your step uses it, or if it has transfer hooks
            or the class names. A wrapper also gives its keys.
        forward: A function (model, batch) that gives the logits, in place of the step. By default, a plain module is
            called on the input field.
        input_key: The batch field with the inputs.
        target_key: The batch field with the labels.
        class_names: By default, the ``class_names`` or ``classes`` of the DataModule or the data set, or the
            model's ``config.id2label``.
        train_counts: Each class's number of training samples, for objectives on head and tail classes.
        group_key: The batch field with each sample's group, or several, which are crossed. By default, a wrapper's
            groups, or the data set's ``groups``.
        group_names: The names of groups 0, 1 and so on.
        drop_keys: Fields that your step does not expect, such as the group's.
    """
    _check_loader(dataloader)
    resolved, keys, layout = as_objective(objective), (input_key, fields.as_keys(target_key)), layout_of(datamodule)
    if keys not in ((0, (1,)), (layout.input_key, layout.target_keys)):  # they describe what the wrapper leaves
        kept = () if layout.drop_keys else layout.group_keys
        layout = replace(layout, input_key=keys[0], target_keys=keys[1], drop_keys=(), group_keys=kept)
    if group_key is not None or group_names is not None:
        given = grouping(group_key, None, group_names)
        layout = (
            replace(layout, **given) if group_key is not None else replace(layout, group_names=given["group_names"])
        )
    layout = replace(layout, drop_keys=tuple(dict.fromkeys((*layout.drop_keys, *fields.as_keys(drop_keys)))))
    with running(model, trainer, datamodule, forward=forward, layout=layout) as runner:
        if isinstance(dataloader, DataLoader):
            whole_loader(dataloader)
        names = layout_of(datamodule).class_names if class_names is None else class_names
        each = None if group_key is None else lambda read: require(layout, read.groups)
        return scores_of(runner, dataloader, resolved.bind(train_counts), names, each=each)


def scores_of(
    runner: Runner,
    loader: Iterable[Any],
    objective: Objective,
    names: Sequence[str] | None,
    view: View | None = None,
    each: Callable[[Read], None] | None = None,
) -> Scores:
    """Run the model over ``loader``, or over a ``view`` of it, and count. By default, the data gives the names."""
    counts, squashed = Counts(samples=limits.size_of(loader)), True
    for read in runner.read(loader, "Evaluating", view):
        if each:
            each(read)
        check_groups(objective, read.groups is not None)
        counts.add(read.labels, read.logits, groups=read.groups)
        squashed = squashed and like_probabilities(read.logits)
    if (names := runner.layout.class_names if names is None else names) is None:
        names = _class_names(counts.confusion.shape[-1], runner.data, getattr(loader, "dataset", None))
        names = names or configured_names(runner.model, counts.confusion.shape[-1])
    if runner.layout.group_keys and not counts.group_names:
        warnings.warn(
            f"The batches have no field {list(runner.layout.group_keys)}, so there are no groups.", stacklevel=3
        )
    counts.arrange(in_order(counts.group_names, runner.layout))
    scores = score(with_group_names(objective.bind(class_names=names), counts.group_names), counts.confusion)
    if thin := scores._thin_support():
        warnings.warn(thin, stacklevel=3)
    if squashed:
        warnings.warn(PROBABILITIES, stacklevel=3)
    return scores


def _check_loader(loader: Any) -> None:
    if isinstance(loader, LightningDataModule):
        raise UsageError("`evaluate` takes a loader: pass `data.test_dataloader()`, and `datamodule=data`.")
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise UsageError("`evaluate` takes a loader: pass `DataLoader(dataset, batch_size=...)`.")
    if isinstance(first_of(loader), DataLoader) and not isinstance(loader, DataLoader):
        raise UsageError("`evaluate` takes one loader. Call it once for each.")


def _class_names(num_classes: int, datamodule: LightningDataModule | None, dataset: Any) -> Sequence[str] | None:
    known, listed = class_names_of(num_classes, datamodule), class_names_of(None, dataset)
    check_same_classes(known, dataset)
    if known is None and listed and len(listed) < num_classes:
        warnings.warn(
            f"The data set lists {len(listed)} classes, and the model has {num_classes}. If a class's folder is "
            "missing, the later labels have shifted and these scores are wrong. Otherwise, pass `class_names=`.",
            stacklevel=3,
        )
    return known or class_names_of(num_classes, dataset)
