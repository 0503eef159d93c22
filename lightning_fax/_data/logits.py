"""Logits and labels in the forms that users have, brought to one form: (N, K) logits and (N,) class indices.

With several labels a sample, the labels are an (N, K) table of flags instead. See ``multilabel``.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fax._data.multilabel import as_flags, check_width, is_one_hot
from lightning_fax._util.checks import UsageError

PASS_FORWARD = "Pass `forward=`, a function (model, batch) that returns the logits."
PROBABILITIES = (
    "The model's single output always lies in [0, 1], like a probability. It is read as a logit, so all above 0 counts "
    "as class 1. Score the value before the sigmoid, or `torch.logit` of the output."
)


def logits_field(output: Any) -> Any:
    """Take the logits out of a mapping or a Hugging Face-style output."""
    return (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    )


def by_class(output: Any, rows: int, num_classes: int | None = None) -> Tensor:
    """Return a model's output as (N, K) logits. A single logit l stands for (0, l)."""
    logits = logits_field(output)
    if isinstance(logits, np.ndarray):
        logits = torch.tensor(logits)
    if isinstance(logits, Tensor) and rows == 1 == logits.ndim:  # after `squeeze()`
        logits = logits[None]
    if isinstance(logits, Tensor) and logits.numel() == rows:
        logits = torch.nn.functional.pad(logits.reshape(rows, 1), (1, 0))
    if (
        not isinstance(logits, Tensor)
        or logits.ndim != 2
        or logits.shape != (rows, num_classes or logits.shape[1])
    ):
        found = (
            f"the shape {tuple(logits.shape)}"
            if isinstance(logits, Tensor)
            else f"a {type(output).__name__}"
        )
        raise UsageError(
            f"Expected logits of shape ({rows}, {num_classes or 'K'}), but got {found}. {PASS_FORWARD}"
        )
    return logits


def like_probabilities(logits: Tensor) -> bool:
    """Whether these come, through ``by_class``, from a single output that stays in [0, 1]."""
    return logits.shape[1] == 2 and bool(
        ((logits[:, 0] == 0) & (logits[:, 1] >= 0) & (logits[:, 1] <= 1)).all()
    )


def predictions(logits: Tensor, multilabel: bool = False) -> Tensor:
    best, classes = (
        (logits.amax(1), (logits > 0).view(torch.int8)) if multilabel else logits.max(1)
    )
    if best.isnan().any():
        raise UsageError(
            "The model gives NaN logits. Look for NaN in the inputs, or lower the learning rate."
        )
    return classes


def labels_of(targets: Any, multilabel: bool | None = False) -> Tensor:
    """Return class indices from indices, 0/1 floats, a column of either, or one-hot or smoothed rows.

    With ``multilabel``, return a table of flags. With None, do so if the rows are flags and not all one-hot.
    """
    if multilabel is not False and (flags := as_flags(targets)) is not None:
        if flags.shape[1] == 1:
            return flags[:, 0].long()
        return flags if multilabel or not is_one_hot(flags) else flags.argmax(1)
    elif multilabel:
        raise UsageError(
            "With several labels a sample, the targets need a column for each label, which holds 0, 1, or NaN or -1 "
            f"where it is unknown. These are {targets!r:.60}. Check `target_key` and `multilabel`."
        )
    try:  # a pandas Series is read by position, not by its index
        values = torch.as_tensor(
            targets.to_numpy(copy=True) if hasattr(targets, "to_numpy") else targets
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"Targets must be class indices, but are {targets!r:.60}. Check `target_key`."
        ) from error
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 1 and (not values.is_floating_point() or (values == values.round()).all()):
        return values.long()
    if values.ndim == 2 and ((values.float().sum(1) - 1).abs() < 0.02).all():
        return values.float().argmax(1)
    if as_flags(values) is not None:
        raise UsageError(
            "Some samples have several labels or none, where one class a sample was expected. SelMix always needs one "
            "class a sample, so use `compare` in its place. Anywhere else, set `multilabel` to true."
        )
    raise UsageError(
        f"Each sample needs one class, as an index or a one-hot row, but the targets ({values.dtype}, shape "
        f"{tuple(values.shape)}) hold something else. Check `target_key`. Only classifiers are scored: not "
        "regression, and not a class for each token or pixel. Give several labels a sample as a row of 0 and 1."
    )


def is_counted(labels: Tensor, ignored: Collection[int] = ()) -> Tensor:
    """Return a mask of the rows whose label is neither negative nor one of ``ignored``, or that have a known flag."""
    if labels.ndim == 2:
        return labels.amax(1) >= 0
    return (labels >= 0) & ~torch.isin(labels, labels.new_tensor(list(ignored)))


def class_counts(labels: Tensor, num_classes: int) -> Tensor:
    """Return how many rows have each class or label."""
    return ((labels == 1).nonzero()[:, 1] if labels.ndim == 2 else labels).bincount(
        minlength=num_classes
    )


def in_range(labels: Tensor, num_classes: int, what: str = "labels") -> Tensor:
    if labels.ndim == 2:
        check_width(labels, num_classes)
        return labels
    low, high = (int(end) for end in labels.aminmax()) if len(labels) else (0, 0)
    if low < 0 or high >= num_classes:
        raise UsageError(
            f"The {what} run from {low} to {high}, outside the range of the head's {num_classes} classes (0 to "
            f"{num_classes - 1}). Number the classes from 0, and check `head` and `target_key`."
        )
    return labels


def same_predictions(
    expected: Tensor, logits: Tensor, *, half: bool = False, multilabel: bool = False
) -> bool:
    """Return whether two sets of (N, K) logits predict the same class in every row, apart from near ties.

    A near tie is a row where rounding could put the class that ``logits`` predict first in ``expected`` too. ``half``
    says that one of them was computed in 16 bits, which its type no longer shows after a cast.
    """
    if expected.shape != logits.shape:
        return False
    rounding = 0.02 if half or min(expected.element_size(), logits.element_size()) < 4 else 0.001
    expected = expected.detach().cpu().float()
    if multilabel:
        differ = (expected > 0) != (logits.cpu() > 0)
        return bool(
            (expected[differ].abs() <= rounding * expected.nan_to_num(0, 0, 0).abs().mean()).all()
        )
    leading = expected.topk(2).values
    sizes = leading.nan_to_num(0, 0, 0).abs().amax(1)
    behind = leading[:, 0] - expected.gather(1, logits.argmax(1, keepdim=True).cpu())[:, 0]
    return bool((behind <= rounding * (sizes + sizes.mean())).all())


def ranks_alike(expected: Tensor, logits: Tensor) -> bool:
    """Whether ``logits`` order each row's classes as ``expected`` does, but for rounding. A softmax changes nothing."""
    if expected.shape != logits.shape:
        return False
    rounding = 0.03 if min(expected.element_size(), logits.element_size()) < 4 else 0.002
    ordered, order = expected.float().cpu().sort(1)
    gaps, steps = ordered.diff(dim=1), logits.float().cpu().gather(1, order).diff(dim=1)
    if not gaps.any():
        return not steps.any()
    return not ((gaps > rounding * ordered.abs().max()) & (steps < 0)).any()
