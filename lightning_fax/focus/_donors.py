"""Choosing the samples whose removed part a training batch gets. Nothing here waits for the device.

A donor's class is drawn evenly. If it followed the class frequencies, a rare class would nearly always get the part of
another class and a common one hardly ever, so the seam between the two parts would give the class away.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields, rows
from lightning_fax._util import draws
from lightning_fax.focus._base import FocusContext, beside


@dataclass(frozen=True)
class RecentRows:
    """The latest rows of each class as one batch, with their ``class_keys``."""

    batch: Any
    keys: Tensor


@dataclass(frozen=True)
class EpochContext(FocusContext):
    """The context of a training batch inside a fit.

    Attributes:
        recent: What each swap has kept of the epoch's earlier batches. A ``Compose`` may hold several.
        swaps: Numbers the swaps in this batch.
    """

    recent: dict[int, RecentRows] = field(default_factory=dict)
    swaps: Iterator[int] = field(default_factory=itertools.count)


def donors_for(batch: Any, context: FocusContext) -> Any:
    """Return a donor for each sample, or None if there is no other sample.

    They come from this batch and from the latest rows of each class, since most batches lack a rare class.
    """
    inputs = context.inputs(batch)
    size = rows.size_of(batch, inputs)
    pool = batch
    keys = beside(rows.tensors_in(inputs)[0], class_keys(batch, context.target_keys[0], size))

    if isinstance(context, EpochContext) and rows.owners(batch) is None:
        swap = next(context.swaps)
        recent = context.recent.get(swap)
        if recent and _row_shapes(recent.batch) == _row_shapes(batch):
            pool = rows.concat([batch, recent.batch], size)
            keys = torch.cat([keys, recent.keys])
        kept = _first_of_each_class(keys, size)
        detached = rows.map_tensors(Tensor.detach, rows.take(pool, len(keys), kept))
        context.recent[swap] = RecentRows(detached, keys[kept])

    if len(keys) == 1:
        return None
    return rows.take(pool, len(keys), _drawn_evenly(keys, size, context.generator))


def class_keys(batch: Any, target_key: fields.Key, size: int) -> Tensor:
    """Return a number for each sample that is equal where the targets are. It is 0 where they cannot be classes."""
    targets = fields.get(batch, target_key) if fields.has(batch, target_key) else None
    if not isinstance(targets, Tensor) or targets.ndim > 2 or targets.shape[:1] != (size,):
        return torch.zeros(size)
    values = targets.detach().reshape(size, -1).float().nan_to_num()
    if values.shape[1] == 1:
        return values[:, 0]
    # Whole weights give exact sums, so equal rows of flags get equal keys.
    weights = torch.randint(1, 2**20, values.shape[1:], generator=draws.generator("classes"))
    return (values * beside(values, weights)).sum(1)


def _row_shapes(batch: Any) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in rows.tensors_in(batch)]


def _first_of_each_class(keys: Tensor, number: int) -> Tensor:
    """Return ``number`` indices, for which the classes take turns to give their first row that is left."""
    ordered, order = keys.sort(stable=True)
    turns = torch.arange(len(keys), device=keys.device) - torch.searchsorted(ordered, ordered)
    return turns[order.argsort()].argsort(stable=True)[:number]


def _drawn_evenly(keys: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """For each of the first ``size`` rows, draw evenly a class of the other rows, and then one of its rows.

    Since a row has no part in its own draw, its donor's class says nothing of its own.
    """
    ordered, order = keys.sort(stable=True)
    classes = (ordered.diff(prepend=ordered[:1]) != 0).cumsum(0)
    own_place = order.argsort()[:size]
    own_class = classes[own_place]
    class_draw, row_draw = beside(keys, torch.randint(2**31, (2, size), generator=generator))

    def start_of(chosen: Tensor) -> Tensor:
        return torch.searchsorted(classes, chosen)

    is_alone = (start_of(own_class + 1) - start_of(own_class) == 1).long()
    chosen = class_draw % (classes[-1:] + 1 - is_alone)
    chosen += is_alone * (chosen >= own_class)

    is_own = (chosen == own_class).long()
    start = start_of(chosen)
    place = start + row_draw % (start_of(chosen + 1) - start - is_own)
    place += is_own * (place >= own_place)
    return order[place]
