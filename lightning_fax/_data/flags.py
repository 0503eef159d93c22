"""Tables of flags, the labels of the ``Tags`` task: N by K, with 1, 0, or -1 for an unknown label."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fax._data.groups import Groups

UNKNOWN = -1
IGNORE_INDEX = -100  # the label that torch's losses leave out
_CHUNK = 2**22  # entries in a temporary


def row_chunks(table: Tensor) -> Iterator[slice]:
    """Yield slices of the rows, small enough that their temporaries take little memory."""
    step = max(1, _CHUNK // max(1, table.shape[1]))
    for start in range(0, len(table), step):
        yield slice(start, start + step)


def as_flags(targets: Any) -> Tensor | None:
    """Return a table of 0, 1 and unknown values (NaN, -1 or -100) as flags, and None for other targets."""
    if not isinstance(targets, Tensor):
        try:
            if hasattr(targets, "columns"):
                targets = targets.to_numpy("float32", na_value=np.nan)
            array = np.asarray(targets.toarray() if hasattr(targets, "toarray") else targets)
            is_numeric = array.dtype.kind in "biuf"
            targets = torch.tensor(array if is_numeric else array.astype(np.float32))
        except (TypeError, ValueError, RuntimeError):
            return None
    if targets.ndim != 2:
        return None
    flags = torch.empty(targets.shape, dtype=torch.int8, device=targets.device)
    for rows in row_chunks(targets):
        values = targets[rows].float().nan_to_num(UNKNOWN)
        values.masked_fill_(values == IGNORE_INDEX, UNKNOWN)
        flags[rows] = values.sign()
        if not torch.equal(flags[rows].float(), values):
            return None
    return flags


def is_one_hot(flags: Tensor) -> bool:
    """Return whether every row has exactly one label, and none that is unknown."""
    chunks = (flags[rows] for rows in row_chunks(flags))
    return all(chunk.min() >= 0 and (chunk.sum(1) == 1).all() for chunk in chunks)


def entries(labels: Tensor, predicted: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the row of each decision that is not a true negative, and its place in a G by K by 2 by 2 table.

    Most decisions are true negatives, so leaving them out saves most of the work. Their place is given to those that
    do not count, because the label is unknown or the row is referred. ``with_true_negatives`` puts that right.
    """
    rows, columns = (labels | predicted).nonzero().T
    true = labels[rows, columns]
    decided = predicted[rows, columns]
    cells = columns if groups is None else groups[rows] * labels.shape[1] + columns
    counts = true.minimum(decided) >= 0
    return rows, 4 * cells + (2 * true + decided) * counts


def with_true_negatives(table: Tensor, group_sizes: Tensor) -> Tensor:
    """Turn the sums of ``entries``, which end in G by K by 4, into counts that end in G by K by 2 by 2."""
    negatives = (group_sizes[..., None] - table.sum(-1)).clamp_min(0)
    return torch.cat([negatives[..., None], table[..., 1:]], -1).unflatten(-1, (2, 2))


def count(labels: Tensor, predicted: Tensor, groups: Groups | None) -> Tensor:
    """Return K by 2 by 2 counts, as scikit-learn's ``multilabel_confusion_matrix``, or G of those."""
    if groups is None:
        codes = None
        sizes = torch.tensor([len(labels)], device=labels.device)
    else:
        codes = groups.codes.to(labels.device)
        sizes = codes.bincount(minlength=groups.size)
    table = sizes.new_zeros(len(sizes) * labels.shape[1] * 4)
    for rows in row_chunks(labels):
        _, places = entries(labels[rows], predicted[rows], None if codes is None else codes[rows])
        table += places.bincount(minlength=len(table))
    counts = with_true_negatives(table.view(len(sizes), -1, 4), sizes)
    return counts[0] if groups is None else counts
