"""Checking that a user's saved ``Outputs`` fit together, and finding their classes."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_fax._data.multilabel import are_probabilities, from_probabilities
from lightning_fax._data.outputs import Outputs, check_not_probability
from lightning_fax._data.splits import Splits
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import join_truncated


def splits_of(
    validation: Outputs,
    train: Outputs | None,
    test: Outputs | None,
    class_names: Sequence[str] | None,
    use_groups: bool,
) -> Splits:
    given = {
        name: o
        for name, o in {"validation": validation, "train": train, "test": test}.items()
        if o is not None
    }
    for name, outputs in given.items():
        if not isinstance(outputs, Outputs):
            raise UsageError(
                f"`{name}` must be an `Outputs(labels, logits=...)`, but is a {type(outputs).__name__}."
            )
    if validation.logits is None and validation.features is None:
        raise UsageError(
            "The validation outputs have neither `logits` nor `features`. Give one or both."
        )
    _check_widths(given)
    if any(outputs.multilabel for outputs in given.values()):
        return _multilabel_splits(given, class_names)
    if validation.logits is not None:
        check_not_probability(validation.logits)
    labels = [outputs.labels for outputs in given.values()]
    named = sorted({label for part in labels if not isinstance(part, Tensor) for label in part})
    has_columns = bool(named) and set(named) <= set(validation._logit_names)
    names = (
        class_names
        if class_names is not None
        else validation._logit_names
        if has_columns
        else named or None
    )
    if validation.logits is not None:
        size = validation.logits.shape[1]
    else:
        size = (
            len(names)
            if names is not None
            else max(2, *(int(torch.as_tensor(part).max()) + 1 for part in labels))
        )
    is_guessed = (
        class_names is None and bool(named) and not has_columns and validation.logits is not None
    )
    if is_guessed and len(named) != size:
        raise UsageError(
            f"The labels name {len(named)} classes, and the logits have {size}. {_PASS_NAMES}"
        )
    splits = Splits.of(validation, size, names)
    splits = _with_order_checked(splits) if is_guessed else splits
    splits = splits if train is None else splits.with_training(train, use_groups)
    return splits if test is None else splits.with_test(test)


_PASS_NAMES = "Pass `class_names`, in the order of the logits' columns."


def _multilabel_splits(given: dict[str, Outputs], class_names: Sequence[str] | None) -> Splits:
    if single := [name for name, outputs in given.items() if not outputs.multilabel]:
        raise UsageError(
            f"Each row of the {single[0]} outputs has one class, and another split has several labels a sample. Give "
            "each a table of labels, with `multilabel=True`."
        )
    if len(names := {tuple(o._label_names) for o in given.values() if o._label_names}) > 1:
        raise UsageError(
            "The splits differ in the names or the order of their label columns. Make them alike."
        )
    logits = given["validation"].logits
    if are_squashed := logits is not None and are_probabilities(logits):
        given = {name: copy.copy(outputs) for name, outputs in given.items()}
        for outputs in given.values():
            outputs.logits = None if outputs.logits is None else from_probabilities(outputs.logits)
    size = (torch.as_tensor(given["validation"].labels) if logits is None else logits).shape[1]
    splits = Splits.of(
        given["validation"], size, next(iter(names), None) if class_names is None else class_names
    )
    splits = splits.with_training(given["train"], False) if "train" in given else splits
    return replace(
        splits.with_test(given["test"]) if "test" in given else splits,
        from_probabilities=are_squashed,
    )


def _check_widths(given: dict[str, Outputs]) -> None:
    for kind in ("logits", "features"):
        held = {
            name: values.shape[1]
            for name, o in given.items()
            if (values := getattr(o, kind)) is not None
        }
        if len(set(held.values())) > 1:
            raise UsageError(
                f"The `{kind}` of the splits differ in their number of columns: {held}."
            )
        if "validation" in held and "test" in given and "test" not in held:
            raise UsageError(
                f"The validation outputs have `{kind}`, so the test outputs need them too."
            )


def _with_order_checked(splits: Splits) -> Splits:
    """The columns are taken to be in sorted order, as in scikit-learn, if each is highest for its own class."""
    logits, labels = splits.validation.logits, splits.validation.labels
    assert logits is not None
    chosen = torch.zeros(splits.num_classes, splits.num_classes).index_add_(
        0, labels, logits.float().softmax(1)
    )
    present = labels.bincount(minlength=splits.num_classes)
    if ((chosen / present.clamp_min(1)[:, None]).argmax(0) != torch.arange(splits.num_classes))[
        present > 0
    ].any():
        raise UsageError(
            f"The labels are names, and the logits do not seem to be in their sorted order. {_PASS_NAMES}"
        )
    order = join_truncated(splits.class_names or ())
    return splits.noting(f"The columns of the logits were taken to be the sorted labels: {order}.")
