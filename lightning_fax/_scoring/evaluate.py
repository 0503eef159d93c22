"""Scoring any classifier on held-out data, or the logits that it gave."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_fax._data.column_order import column_names
from lightning_fax._data.fields import Layout
from lightning_fax._data.groups import Groups
from lightning_fax._data.held_out import HeldOut
from lightning_fax._data.outputs import Outputs, by_class, check_lengths
from lightning_fax._data.row_keys import group_keys
from lightning_fax._data.saved import task_of
from lightning_fax._data.source import Source, View
from lightning_fax._data.targets import Targets
from lightning_fax._data.wrapper import layout_of
from lightning_fax._model.collector import Batch, Collector
from lightning_fax._model.learned import Learned, training_loader
from lightning_fax._model.runner import Runner, whole_loader
from lightning_fax._scoring.cautions import FewSamplesWarning, thin_support
from lightning_fax._scoring.score import score, score_table
from lightning_fax._scoring.scores import Scores
from lightning_fax._scoring.unconfirmed import with_held_out
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError
from lightning_fax._util.packages import AnyDataModule
from lightning_fax._util.text import join_truncated
from lightning_fax._util.trainer import first_of
from lightning_fax.objectives._base import BoundObjective, ObjectiveLike
from lightning_fax.objectives._binding import bind


def evaluate(
    model: nn.Module,
    dataloader: Iterable[Any],
    objective: ObjectiveLike | None = None,
    *,
    trainer: Trainer | None = None,
    datamodule: LightningDataModule | None = None,
    forward: Callable[..., Any] | None = None,
    input_key: int | str | None = None,
    target_key: int | str | None = None,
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

    Rows that the model is seen to have learned from are left out and counted: those of the training data of
    ``datamodule`` or of its last fit, and those on which ``apply`` or SelMix tuned it. If too few others are left, all
    rows are scored, and no requirement is confirmed.

    Args:
        model: Any module that gives logits or probabilities: one for each class, or a single one for two classes. A
            LightningModule runs its own ``validation_step``, which no logger, callback or metric notices. It runs its
            ``test_step`` if the loader gives the test data set of ``datamodule``.
        dataloader: The held-out batches.
        objective: An ``Objective``, its name or a function. The default is "mean_recall", and with several labels a
            sample "macro_f1".
        trainer: Gives the device, the precision and the progress bar. By default, one device.
        datamodule: The DataModule that the loader is from. Pass it if your step uses it, or if it has the class
            names or transfer hooks. Those hooks run unasked only if the model's last run was on that DataModule. A
            wrapper also gives its keys.
        forward: A function (model, batch) that gives the logits, in place of the step. By default, a plain module is
            called on the input field.
        input_key: The batch field with the inputs. By default, a tuple's first field, or the one with a usual name.
        target_key: The batch field with the labels. By default, a tuple's second field, or the one with a usual name.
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
    bound = None if objective is None else bind(objective, train_counts=train_counts)
    layout = _with_keys(layout_of(datamodule), input_key, target_key).with_options(
        class_names=class_names,
        group_key=group_key,
        group_names=group_names,
        overlapping_groups=overlapping_groups,
        keep_together=keep_together,
        drop_keys=drop_keys,
        multilabel=multilabel,
    )

    def check_given_keys(batch: Batch) -> None:
        """A loader may lack a field that a wrapper names, but not one that this call names."""
        if group_key is not None:
            layout.require_groups(batch.outputs.targets.groups is not None)
        if isinstance(keep_together, int | str) and not layout.has_extra(
            batch.data, keep_together
        ):
            raise UsageError(
                f"`keep_together` is {keep_together!r}, but the batches have no such extra field."
            )

    runner = Runner(model, Source(datamodule, layout), trainer, forward)
    runner.follow_origin(dataloader)
    learned = Learned(model, runner.source, training_loader(runner.source))
    with runner:
        if isinstance(dataloader, DataLoader):
            whole_loader(dataloader)
        found = score_loader(
            runner,
            dataloader,
            bound,
            each=check_given_keys,
            train_counts=train_counts,
            by_test_step=runner.has_test_step and _is_test_data(dataloader, datamodule),
            learned=learned,
        )
    return found.scores


def evaluate_logits(
    logits: Any,
    labels: Any,
    objective: ObjectiveLike | None = None,
    *,
    probabilities: bool | None = None,
    groups: Any = None,
    class_names: Sequence[str] | None = None,
    group_names: Sequence[str] | None = None,
    train_counts: Sequence[int] | None = None,
    keep_together: Any = None,
    overlapping_groups: bool = False,
    multilabel: bool | None = None,
) -> Scores:
    """Return the scores of saved logits. Tensors, arrays, lists and pandas columns all work.

    Args:
        logits: N by K logits or probabilities. For two classes, it may be one value a sample, for the second class.
            The named columns of a table are matched with the classes by name.
        labels: Each sample's class index, or its entry of ``class_names``. With several labels a sample, an N by K
            table of 0 and 1, with NaN or -1 where a label is unknown.
        objective: An ``Objective``, its name or a function. The default is "mean_recall", and with several labels a
            sample "macro_f1".
        probabilities: Whether ``logits`` holds probabilities. By default, it does if all its values can be such.
        groups: Each sample's group, as an integer or a string. The columns of a table are crossed.
        class_names: The classes' names, for the table and for constraints that name a class.
        group_names: The names of the groups 0, 1 and so on. By default, a group's value is its name.
        train_counts: Each class's number of training samples, for objectives on head and tail classes.
        keep_together: Each sample's patient, user or day. Intervals and ``confidence`` then allow for samples with
            the same value being alike.
        overlapping_groups: Whether a sample may be in several groups, or in none. ``groups`` is then a table with a
            column of flags for each group, or a list of group names for each sample.
        multilabel: Whether a sample has several labels. By default, it has if the labels are rows of 0 and 1 that do
            not each sum to 1. A label counts as given where its logit is above 0, or its probability above 0.5.

    Returns:
        The objective's value, each class's recall and precision with intervals, and a verdict on each constraint.

    Raises:
        ValueError: If the arguments differ in length, or a label is not one of the classes.

    Examples:
        >>> evaluate_logits([-2.0, 1.0, -1.0, 3.0], [0, 1, 1, 1], "worst_group", groups=["a", "a", "b", "b"]).value
        0.5
    """
    check_lengths(len(labels), groups=groups)
    values = _as_floats(logits, len(labels))
    outputs = Outputs(labels, keep_together=keep_together, multilabel=multilabel)
    # Only predictions are needed, so the logits are not copied, and may be infinite.
    outputs.logits = by_class(values, len(values))
    outputs.logit_names = column_names(logits)
    outputs.settle(probabilities)
    names = None if class_names is None else list(map(str, class_names))
    outputs = outputs.arranged(names)
    if groups is not None:
        layout = Layout(overlapping_groups=overlapping_groups).with_options(
            group_names=group_names
        )
        parsed = Groups.of(group_keys([groups], layout), layout.group_names)
        parsed.check(len(labels))
        outputs = outputs.with_targets(groups=parsed)
    columns_name_labels = set(outputs.task.class_names or ()) <= set(outputs.logit_names)
    if names is None and not columns_name_labels:
        raise UsageError(
            f"The labels are names ({join_truncated(outputs.task.class_names or ())}). Pass "
            "`class_names`, in the order of the logits' columns."
        )
    task, _ = task_of([outputs], names)
    outputs = outputs.with_task(task)
    assert outputs.logits is not None
    bound = bind(
        task.default_objective if objective is None else objective, train_counts=train_counts
    )
    return score(bound, outputs.targets, task.predict(outputs.logits))


@dataclass(frozen=True)
class Evaluation:
    """The result of ``score_loader``.

    Attributes:
        scores: The scores.
        collector: What was kept of the pass.
        rows: Which of the collector's rows were scored.
    """

    scores: Scores
    collector: Collector
    rows: Tensor | slice

    @cached_property
    def targets(self) -> Targets:
        """The rows that were scored, with the classes' names. This needs ``keep_rows``."""
        return replace(self.collector.targets()[self.rows], task=self.scores.details.task)

    @property
    def predicted(self) -> Tensor:
        return self.collector.predicted()[self.rows]


def score_loader(
    runner: Runner,
    loader: Iterable[Any],
    objective: ObjectiveLike | BoundObjective | None,
    *,
    split: str | None = None,
    view: View | None = None,
    each: Callable[[Batch], None] | None = None,
    keep_rows: bool = False,
    test: bool = False,
    train_counts: Sequence[int] | None = None,
    by_test_step: bool = False,
    learned: Learned | None = None,
) -> Evaluation:
    """Run the model over a loader and score it, with the warnings that ``evaluate`` gives.

    Args:
        runner: The model and its data.
        loader: The held-out batches.
        objective: An objective in any form, or None for the task's default.
        split: Which entry of the layout's ``groups`` and ``keep_together`` applies. By default, the data set tells.
        view: What the model is shown in the place of each batch.
        each: A function that is called for each batch.
        keep_rows: Whether to keep each row's label and prediction even if the counts would do.
        test: As in ``score``. It needs ``keep_rows``.
        train_counts: Each class's number of training samples.
        by_test_step: Whether to run the module's ``test_step``, though neither ``split`` nor ``test`` says so.
        learned: Finds the rows that the model has learned from, which are then left out.
    """
    bound: BoundObjective | None = None

    def watch(batch: Batch) -> None:
        nonlocal bound
        if each is not None:
            each(batch)
        if bound is None:  # an objective that does not fit is refused at the first batch
            bound = bind(objective, batch.outputs.targets, train_counts=train_counts)

    keep = "predictions" if keep_rows or learned else "scores"
    is_test = by_test_step or test or split == "test"
    collector = runner.collect(
        loader, split, keep=keep, view=view, each=watch, title="Evaluating", test=is_test
    )
    assert bound is not None, "an empty loader is refused"
    size = collector.task.num_classes
    dataset = getattr(loader, "dataset", None)
    names = runner.source.class_names(size, runner.model, held_out=dataset)
    task = collector.task.with_classes(size, names)

    rows: Tensor | slice = slice(None)
    if collector.keep == "counts":
        counts = collector.counts()
        scores = score_table(bound, task, counts.confusion, counts.groups)
    else:
        targets = replace(collector.targets(), task=task)
        held_out = HeldOut()
        if learned is not None:
            rows, held_out = learned.rows_to_score(collector, loader, split)
        scores = score(bound, targets[rows], collector.predicted()[rows], test=test)
        scores = with_held_out(scores, held_out)

    _check_missing_fields(runner.layout, scores, test)
    thin = thin_support(scores)
    if thin:
        warnings.warn(thin, FewSamplesWarning, stacklevel=3)
    return Evaluation(scores, collector, rows)


def _check_missing_fields(layout: Layout, scores: Scores, test: bool) -> None:
    if layout.group_keys and scores.group_names is None:
        warnings.warn(
            f"The batches have no field {list(layout.group_keys)}, so there are no groups.",
            stacklevel=4,
        )
    if layout.unit_key is not None and scores.details.design_effects is None:
        if scores.constraints and not test:  # test data is judged with no margin
            raise UsageError(
                f"The batches have no field {layout.unit_key!r}, which `keep_together` names, so "
                "no requirement can be confirmed. Add it to the samples, or give a list with one "
                "value for each sample."
            )
        warnings.warn(
            f"The batches have no field {layout.unit_key!r}, so the intervals take each row "
            "alone.",
            stacklevel=4,
        )


def _is_test_data(loader: Any, data: LightningDataModule | None) -> bool:
    """Return whether a loader gives the DataModule's test data set, and that is not its validation set too."""
    splits = set()
    for split in ("val", "test"):
        # The DataModule may have no such split, or none in the stage that it was set up for.
        with suppress(Exception), draws.seeded(0):
            own = first_of(getattr(data, f"{split}_dataloader")())
            if own is loader or own.dataset is loader.dataset:
                splits.add(split)
    return splits == {"test"}


def _check_loader(loader: Any) -> None:
    if isinstance(loader, AnyDataModule):
        raise UsageError(
            "`evaluate` takes a loader: pass `data.test_dataloader()`, and `datamodule=data`."
        )
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise UsageError("`evaluate` takes a loader: pass `DataLoader(dataset, batch_size=...)`.")
    if isinstance(first_of(loader), DataLoader) and not isinstance(loader, DataLoader):
        raise UsageError("`evaluate` takes one loader. Call it once for each.")


def _with_keys(
    layout: Layout, input_key: int | str | None, target_key: int | str | None
) -> Layout:
    """Return a wrapper's layout with the user's keys."""
    are_own = input_key in (None, layout.input_key) and target_key in (None, layout.target_keys[0])
    if layout.drop_keys and not are_own:
        # Other keys describe the batches as the wrapper leaves them, so its own keys do not apply.
        keep_together = layout.keep_together if layout.unit_key is None else None
        usual = Layout()
        layout = replace(layout, input_key=usual.input_key, target_keys=usual.target_keys)
        layout = replace(layout, drop_keys=(), group_keys=(), keep_together=keep_together)
    return layout.with_options(input_key=input_key, target_key=target_key)


def _as_floats(logits: Any, rows: int) -> Tensor:
    """Return saved logits in their own precision. Integers are refused, since they are likely to be classes."""
    values = logits if isinstance(logits, Tensor) else np.array(logits)
    is_float = getattr(values.dtype, "kind", "f") == "f"
    if values.ndim not in (1, 2) or len(values) != rows or not is_float:
        raise UsageError(
            f"`logits` must hold a row of floats for each of the {rows} labels, but has the shape "
            f"{tuple(values.shape)} and the type {values.dtype}."
        )
    return torch.as_tensor(values).detach().cpu()
