"""Hashes that tell one row from another, in any batch and in any process. A hash of 0 means unknown."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data import fields, graphs
from lightning_fax._data.fields import Layout

PARTS = 16
_WIDEST = 4096  # a wider row is folded to this width first, which is quicker than weighing it


def sketch_of_batch(layout: Layout, batch: Any) -> Tensor | None:
    """Return the sketch of each sample's inputs, or None if the batch has no such rows."""
    if fields.has(batch, layout.input_key):
        inputs = layout.inputs(batch)
    else:  # a transfer hook or `forward=` makes the inputs out of other fields
        inputs = [
            fields.get(batch, key) for key in fields.keys_of(batch) if layout.has_extra(batch, key)
        ]
    owners = graphs.owners(batch)
    if owners is None:
        owners = graphs.owners(inputs)
        inputs = inputs if owners is None else getattr(inputs, "x", None)
    found = sketch(inputs)
    if found is None or owners is None or len(found) != len(owners):
        return found
    by_graph = found.new_zeros(int(owners.max()) + 1, PARTS)
    return by_graph.index_add_(0, owners.cpu(), found)


def sketch(values: Any) -> Tensor | None:
    """Return ``PARTS`` hashes for each row, each of a different share of its columns.

    Trailing zeros, with which texts are padded, change nothing. In a container, all fields count that have as many rows
    as the first.
    """
    total = None
    for number, table in enumerate(_tables(values)):
        parts = _hashed_parts(table).roll(5 * number, 1) * (2 * number + 1)
        if total is None:
            total = parts
        elif len(parts) == len(total):
            total += parts
    return total


def digests(sketches: Tensor) -> Tensor:
    """Return one hash for each row of a sketch."""
    return (sketches.long() * _weights()[:PARTS]).sum(1)


def name_digests(names: Iterable[Hashable]) -> Tensor:
    """Return a hash for each patient, user or file. 7, 7.0 and "7" are the same, and a bare object is unknown."""
    known: dict[Hashable, int] = {}
    found = []
    for name in names:
        if name not in known:
            known[name] = 0 if type(name) is object else _text_digest(_spelled(name))
        found.append(known[name])
    return torch.tensor(found, dtype=torch.long)


def _spelled(name: Any) -> str:
    is_whole = isinstance(name, float | np.floating) and float(name).is_integer()
    return str(int(name) if is_whole else name).strip()


def _text_digest(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _tables(values: Any) -> Iterator[Tensor]:
    """Yield a table of 32-bit integers for each tensor, array or list of texts in ``values``."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        values = torch.from_numpy(values.astype(np.float32))
    if isinstance(values, Tensor):
        is_dense = values.layout == torch.strided and not values.is_nested
        if is_dense and values.ndim and values.numel() and not values.is_complex():
            rows = values.detach().reshape(len(values), -1)
            yield rows.float().view(torch.int32) if rows.is_floating_point() else rows.int()
    elif isinstance(values, list | tuple) and values and isinstance(values[0], str):
        yield name_digests(values)[:, None].view(torch.int32)
    elif fields.has_fields(values):
        for key in fields.keys_of(values):
            yield from _tables(fields.get(values, key))


def _hashed_parts(table: Tensor) -> Tensor:
    """Return ``PARTS`` weighted sums for each row. They overflow on purpose."""
    rows, width = table.shape
    if width > _WIDEST:
        folded = F.pad(table, (0, -width % _WIDEST)).view(rows, -1, _WIDEST)
        table = folded.sum(1, dtype=torch.int32)
    table = F.pad(table.cpu(), (0, -table.shape[1] % PARTS)).long()
    weighted = table * _weights()[: table.shape[1]]
    return (weighted.view(rows, -1, PARTS).sum(1) >> 32).int()


@cache
def _weights() -> Tensor:
    """Return odd numbers that look random. Checkpoints hold hashes that were made with them, so they never change."""
    stream = hashlib.shake_128(b"lightning_fax").digest(8 * _WIDEST)
    return torch.from_numpy(np.frombuffer(stream, "<i8").astype(np.int64) | 1)
