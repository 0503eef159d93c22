"""Several labels a sample. Their one form is an N by L table of flags: 1, 0, or -1 where a label is unknown.

Throughout the package, labels with two dimensions mean several labels a sample. A prediction has the same form, and is
1 where the label's logit is above 0.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fax._data.fields import Layout
from lightning_fax._util.checks import UsageError

UNKNOWN = -1
NO_SELMIX = (
    "SelMix needs one class a sample, and this data has several labels a sample. Use `compare`, which tunes a "
    "threshold for each label and refits the last layer."
)
_IGNORE_INDEX = -100
_CHUNK = 2**22  # entries in a temporary
_ROWS_AHEAD = 512


def row_chunks(table: Tensor) -> Iterator[slice]:
    """Yield slices of the rows, small enough that their temporaries take little memory."""
    step = max(1, _CHUNK // max(1, table.shape[1]))
    return (slice(start, start + step) for start in range(0, len(table), step))


def as_flags(targets: Any) -> Tensor | None:
    """Return a table of 0, 1 and unknown values (NaN, -1 or -100) as flags, or None for any other targets."""
    if not isinstance(targets, Tensor):
        try:
            if hasattr(targets, "columns"):
                targets = targets.to_numpy("float32", na_value=np.nan)
            array = np.asarray(targets.toarray() if hasattr(targets, "toarray") else targets)
            targets = torch.tensor(
                array if array.dtype.kind in "biuf" else array.astype(np.float32)
            )
        except (TypeError, ValueError, RuntimeError):
            return None
    if targets.ndim != 2:
        return None
    flags = torch.empty(targets.shape, dtype=torch.int8, device=targets.device)
    for rows in row_chunks(targets):
        values = targets[rows].float().nan_to_num(UNKNOWN)
        flags[rows] = values.masked_fill_(values == _IGNORE_INDEX, UNKNOWN).sign()
        if not torch.equal(flags[rows].float(), values):
            return None
    return flags


def is_one_hot(flags: Tensor) -> bool:
    """Return whether every row has exactly one label, and none that is unknown."""
    return all(
        bool((flags[rows].sum(1) == 1).all() and flags[rows].min() >= 0)
        for rows in row_chunks(flags)
    )


def declared(layout: Layout, data: Any) -> bool | None:
    """Return the `multilabel` setting of a wrapper, or else the attribute of that name of the user's DataModule."""
    setting = getattr(data, "multilabel", None) if layout.multilabel is None else layout.multilabel
    return setting if isinstance(setting, bool) else None


def look_ahead(layout: Layout, batches: Iterable[Any]) -> tuple[bool, Iterator[Any]]:
    """Return whether the first batches show several labels a sample, and an iterator that still has all batches.

    One-hot rows may be chance, so more are read for as long as they are all that was seen, up to a limit.
    """
    rest, seen, rows, found = iter(batches), [], 0, False
    for batch in rest:
        seen.append(batch)
        try:
            targets = layout.targets(batch)
        except UsageError:  # a transfer hook may yet add the field
            break
        if (
            getattr(targets, "ndim", 0) != 2
            or targets.shape[1] < 2
            or (flags := as_flags(targets)) is None
        ):
            break
        if (found := not is_one_hot(flags)) or (rows := rows + len(flags)) >= _ROWS_AHEAD:
            break
    return found, itertools.chain(seen, rest)


def are_probabilities(outputs: Tensor) -> bool:
    """Return whether the outputs all lie in [0, 1], as they do after a sigmoid."""
    return outputs.numel() > 0 and bool(outputs.min() >= 0) and bool(outputs.max() <= 1)


def from_probabilities(outputs: Tensor) -> Tensor:
    """Return the logits of outputs that were taken for probabilities earlier."""
    if outputs.numel() and not are_probabilities(outputs):
        raise UsageError(
            "The first outputs all lay in [0, 1] and were read as probabilities, but these do not. Give logits "
            "throughout, or probabilities throughout."
        )
    return outputs.float().logit(1e-7)


def check_width(labels: Tensor, num_outputs: int) -> None:
    if labels.shape[1] != num_outputs:
        raise UsageError(
            f"The targets have {labels.shape[1]} labels a sample, and the model has {num_outputs} outputs. Several "
            "labels a sample need one logit for each label. Check `target_key`."
        )
