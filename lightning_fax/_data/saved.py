"""Checking that a user's saved ``Outputs`` fit together, and finding their classes."""

from collections.abc import Sequence

import torch

from lightning_fax._data.outputs import Outputs
from lightning_fax._data.splits import Splits
from lightning_fax._data.task import Task
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import join_truncated

_PASS_NAMES = "Pass `class_names`, in the order of the logits' columns."


def saved_splits(
    validation: Outputs,
    train: Outputs | None,
    test: Outputs | None,
    class_names: Sequence[str] | None,
    use_groups: bool,
) -> Splits:
    """Return the splits that ``compare_outputs`` was given."""
    named = {"validation": validation, "train": train, "test": test}
    given = {name: outputs for name, outputs in named.items() if outputs is not None}
    _check_alike(given)
    if test is not None and validation.logits is not None:
        _check_same_kind(validation, test)
    names = None if class_names is None else list(map(str, class_names))
    validation = validation.arranged(names)
    given = {name: outputs.arranged(names, like=validation) for name, outputs in given.items()}
    task, notes = task_of(list(given.values()), names)
    splits = Splits.of(validation, task).noting(*notes)
    if train is not None:
        splits = splits.with_training(given["train"], use_groups)
    return splits if test is None else splits.with_test(given["test"])


def task_of(given: list[Outputs], class_names: Sequence[str] | None) -> tuple[Task, list[str]]:
    """Return the task of some splits, with its classes, and a note if their order had to be guessed.

    The first split's logits give the number of classes. All must be ``arranged`` alike.
    """
    find = given[0].task.choose(one_class=_find_classes, tags=_find_tags)
    return find(given, class_names)


def _find_tags(given: list[Outputs], names: Sequence[str] | None) -> tuple[Task, list[str]]:
    if names is None:
        tables = (outputs.label_names or outputs.logit_names for outputs in given)
        names = next(filter(None, tables), None)
    first = given[0]
    size = (first.labels if first.logits is None else first.logits).shape[1]
    return first.task.with_classes(size, names), []


def _find_classes(given: list[Outputs], names: Sequence[str] | None) -> tuple[Task, list[str]]:
    first = given[0]
    named = sorted({name for outputs in given for name in outputs.task.class_names or ()})
    if names is None and named and set(named) <= set(first.logit_names):
        names = first.logit_names
    if first.logits is None:
        names = named or None if names is None else names
        highest = max(int(outputs.labels.max()) for outputs in given)
        size = max(2, highest + 1) if names is None else len(names)
        return first.task.with_classes(size, names), []
    size = first.logits.shape[1]
    if names is not None or not named:
        return first.task.with_classes(size, names), []

    # The columns are taken to be in sorted order, as in scikit-learn, if the logits bear that out.
    if len(named) != size:
        raise UsageError(
            f"The labels name {len(named)} classes, and the logits have {size}. {_PASS_NAMES}"
        )
    task = first.task.with_classes(size, named)
    labelled = first.with_task(task)
    assert labelled.logits is not None
    sizes = labelled.targets.class_counts()
    sums = torch.zeros(size, size).index_add_(
        0, labelled.labels, labelled.logits.float().softmax(1)
    )
    favoured = (sums / sizes.clamp_min(1)[:, None]).argmax(0)
    if (favoured != torch.arange(size))[sizes > 0].any():
        raise UsageError(
            "The labels are names, and the logits do not seem to be in their sorted order. "
            + _PASS_NAMES
        )
    order = join_truncated(named)
    return task, [f"The columns of the logits were taken to be the sorted labels: {order}."]


def _check_alike(given: dict[str, Outputs]) -> None:
    for name, outputs in given.items():
        if not isinstance(outputs, Outputs):
            raise UsageError(
                f"`{name}` must be an `Outputs(labels, logits=...)`, but is a "
                f"{type(outputs).__name__}."
            )
    if given["validation"].logits is None and given["validation"].features is None:
        raise UsageError(
            "The validation outputs have neither `logits` nor `features`. Give one or both."
        )
    for kind in ("logits", "features"):
        tables = {name: getattr(outputs, kind) for name, outputs in given.items()}
        widths = {name: table.shape[1] for name, table in tables.items() if table is not None}
        if len(set(widths.values())) > 1:
            raise UsageError(
                f"The `{kind}` of the splits differ in their number of columns: {widths}."
            )
        if "validation" in widths and "test" in given and "test" not in widths:
            raise UsageError(
                f"The validation outputs have `{kind}`, so the test outputs need them too."
            )
    by_noun = {outputs.task.noun: name for name, outputs in given.items()}
    if len(by_noun) > 1:
        raise UsageError(
            f"Each row of the {by_noun['class']} outputs has one class, and another split has "
            "several labels a sample. Give each a table of labels, with `multilabel=True`."
        )


def _check_same_kind(validation: Outputs, test: Outputs) -> None:
    kinds = [
        "probabilities" if rows.kind.probabilities else "logits" for rows in (validation, test)
    ]
    if len(test) and kinds[0] != kinds[1]:
        raise UsageError(
            f"The validation outputs are {kinds[0]}, and the test outputs are {kinds[1]}. Give "
            "both in one form. If they are, say which with `Outputs(..., probabilities=)`."
        )
