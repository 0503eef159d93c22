"""Scoring any classifier on held-out data."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_fax._data import fields
from lightning_fax._data.counts import Counts
from lightning_fax._data.groups import check_number, grouping, in_order, numbered, require
from lightning_fax._data.labels import check_same_classes, class_names_of, configured_names
from lightning_fax._data.logits import PROBABILITIES, like_probabilities
from lightning_fax._data.outputs import unit_numbers
from lightning_fax._data.row_values import RowValues, by_split
from lightning_fax._data.wrapper import layout_of
from lightning_fax._model.runner import Read, Runner, View, running, whole_loader
from lightning_fax._scoring.scores import Scores, score, score_rows
from lightning_fax._util import limits
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import join_truncated
from lightning_fax._util.trainer import first_of
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import check_groups, with_group_names
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.objectives._multilabel import check_multilabel

_FEWER_CLASSES = (
    "The data set lists {} classes, and the model has {}. If a class's folder is missing, the later labels have "
    "shifted and these scores are wrong."
)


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
    keep_together: Any = None,
    overlapping_groups: bool = False,
    multilabel: bool | None = None,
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
        keep_together: The batch field with each sample's patient, user or day, or a list with one value for each
            sample. Intervals and ``confidence`` then allow for samples with the same value being alike. By default,
            a wrapper's, or the data set's ``keep_together``.
        overlapping_groups: Whether a sample may be in several groups, or in none. The groups' field then holds a flag
            for each group, and a data set's ``groups`` may also list each sample's groups by name.
        multilabel: Whether a sample has several labels. By default, it has if the targets are rows of 0 and 1 that do
            not each sum to 1. A label counts as given where its logit is above 0, and NaN or -1 marks an unknown one.

    Returns:
        The objective's value, each class's recall and precision with intervals, and a verdict on each constraint.

    Raises:
        ValueError: If the loader is empty, its labels do not fit the model's classes, or a key is not in its batches.

    Examples:
        >>> from torch.utils.data import TensorDataset
        >>> labels = torch.arange(200) % 2
        >>> loader = DataLoader(TensorDataset(torch.eye(2)[labels], labels), batch_size=50)
        >>> evaluate(nn.Identity(), loader, "min_recall").value
        1.0
    """
    _check_loader(dataloader)
    resolved, keys, layout = (
        as_objective(objective),
        (input_key, fields.as_keys(target_key)),
        layout_of(datamodule),
    )
    if keys not in (
        (0, (1,)),
        (layout.input_key, layout.target_keys),
    ):  # they describe what the wrapper leaves
        kept = () if layout.drop_keys else layout.group_keys
        if layout.drop_keys and layout.unit_key is not None:
            layout = replace(layout, keep_together=None)
        layout = replace(
            layout, input_key=keys[0], target_keys=keys[1], drop_keys=(), group_keys=kept
        )
    if keep_together is not None:
        layout = replace(layout, keep_together=by_split(keep_together))
    if overlapping_groups:
        layout = replace(layout, overlapping_groups=True)
    if multilabel is not None:
        layout = replace(layout, multilabel=multilabel)
    if group_key is not None or group_names is not None:
        given = grouping(group_key, None, group_names)
        layout = (
            replace(layout, **given)
            if group_key is not None
            else replace(layout, group_names=given["group_names"])
        )
    layout = replace(
        layout, drop_keys=tuple(dict.fromkeys((*layout.drop_keys, *fields.as_keys(drop_keys))))
    )
    with running(model, trainer, datamodule, forward=forward, layout=layout) as runner:
        if isinstance(dataloader, DataLoader):
            whole_loader(dataloader)
        names = layout_of(datamodule).class_names if class_names is None else class_names

        def check_given_keys(read: Read) -> None:
            if group_key is not None:
                require(layout, read.groups)
            if isinstance(keep_together, int | str) and not layout.has_extra(
                read.batch, keep_together
            ):
                raise UsageError(
                    f"`keep_together` is {keep_together!r}, but the batches have no such extra field."
                )

        return scores_of(
            runner, dataloader, resolved.bind(train_counts), names, each=check_given_keys
        )


def scores_of(
    runner: Runner,
    loader: Iterable[Any],
    objective: Objective,
    names: Sequence[str] | None,
    view: View | None = None,
    each: Callable[[Read], None] | None = None,
    scoring: Callable[..., Scores] | None = None,
) -> Scores:
    """Run the model over ``loader``, or over a ``view`` of it, and count. By default, the data gives the names.

    ``scoring`` takes the place of ``score_rows``, for a caller that needs the rows too.
    """
    counts, squashed, several = Counts(samples=limits.size_of(loader)), True, False
    key, dataset = runner.layout.unit_key, getattr(loader, "dataset", None)
    values = RowValues(
        runner.layout, runner.data, loader, None if key is None else "test"
    )  # which may lack the field
    rows: list[tuple[Tensor, Tensor, list[str]]] = []  # kept only where the counts do not suffice
    for read in runner.read(loader, "Evaluating", view):
        if each:
            each(read)
        check_groups(objective, read.groups is not None)
        if several := read.labels.ndim == 2:
            check_multilabel(objective)
        else:
            counts.add(read.labels, read.logits, groups=read.groups)
        squashed = squashed and not several and like_probabilities(read.logits)
        if values.units is not None:
            values(read)
        if several or scoring or values.units is not None:
            rows.append((read.labels, read.predicted, read.groups or []))
    size = rows[0][0].shape[1] if several else counts.confusion.shape[-1]
    if several:
        counts.group_names = tuple({group for *_, groups in rows for group in groups})
        check_number(len(counts.group_names), limits.size_of(loader))
    if (names := runner.layout.class_names if names is None else names) is None:
        names = _class_names(size, runner.data, dataset) or configured_names(runner.model, size)
    else:
        _check_given_names(names, dataset)
    if runner.layout.group_keys and not counts.group_names:
        warnings.warn(
            f"The batches have no field {list(runner.layout.group_keys)}, so there are no groups.",
            stacklevel=3,
        )
    if key is not None and values.units is None:
        warnings.warn(
            f"The batches have no field {key!r}, so the intervals take each row alone.",
            stacklevel=3,
        )
    counts.arrange(group_names := in_order(counts.group_names, runner.layout))
    bound = with_group_names(objective.bind(class_names=names), group_names)
    if rows and (several or scoring or values.units):
        labels, predicted, groups = zip(*rows, strict=True)
        scores = (scoring or score_rows)(
            bound,
            torch.cat(labels),
            torch.cat(predicted),
            size,
            groups=numbered([*chain(*groups)], group_names) if group_names else None,
            num_groups=len(group_names) or 1,
            units=unit_numbers(values.units),
        )
    else:
        scores = score(bound, counts.confusion)
    if thin := scores._thin_support():
        warnings.warn(thin, stacklevel=3)
    if squashed:
        warnings.warn(PROBABILITIES, stacklevel=3)
    return scores


def _check_given_names(names: Sequence[str], dataset: Any) -> None:
    """Given names may rename the data set's classes. One name with two numbers means that the labels have shifted."""
    listed = [name.casefold() for name in class_names_of(None, dataset) or ()]
    given = {str(name).casefold(): index for index, name in enumerate(names)}
    for index, name in enumerate(listed):
        if given.get(name, index) != index:
            lacking = [repr(other) for other in names if str(other).casefold() not in listed]
            raise UsageError(
                f"`class_names` makes {names[given[name]]!r} class {given[name]}, but the data set labels it {index}"
                f"{f', and has no class {join_truncated(lacking)}' if lacking else ''}. The scores would be wrong. "
                "Number the classes alike in both, as `recipes.ImageFolders` does."
            )
    if 0 < len(listed) < len(names) and not given.keys() >= set(listed):
        warnings.warn(_FEWER_CLASSES.format(len(listed), len(names)), stacklevel=4)


def _check_loader(loader: Any) -> None:
    if isinstance(loader, LightningDataModule):
        raise UsageError(
            "`evaluate` takes a loader: pass `data.test_dataloader()`, and `datamodule=data`."
        )
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise UsageError("`evaluate` takes a loader: pass `DataLoader(dataset, batch_size=...)`.")
    if isinstance(first_of(loader), DataLoader) and not isinstance(loader, DataLoader):
        raise UsageError("`evaluate` takes one loader. Call it once for each.")


def _class_names(
    num_classes: int, datamodule: LightningDataModule | None, dataset: Any
) -> Sequence[str] | None:
    known, listed = class_names_of(num_classes, datamodule), class_names_of(None, dataset)
    check_same_classes(known, dataset)
    if known is None and listed and len(listed) < num_classes:
        advice = " If it only lacks the last classes, give all their names as `class_names`."
        warnings.warn(_FEWER_CLASSES.format(len(listed), num_classes) + advice, stacklevel=3)
    return known or class_names_of(num_classes, dataset)
