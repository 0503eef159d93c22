"""Donors for the swapped view: a uniform sample of a whole split, since its batches are often sorted by class."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields, rows
from lightning_fax._data.fields import Key
from lightning_fax._util import draws
from lightning_fax.focus._base import map_tensors

_BYTES, _FEWEST, _MOST = 2**27, 128, 8192  # the memory for donors, and the bounds on their number


class Donors:
    """A bounded random sample of rows, kept on the host: each row draws a rank, and the lowest ranks stay."""

    def __init__(self, batches: Iterable[Any], input_key: Key) -> None:
        generator = draws.generator("donors")
        self._pools: dict[Any, list[tuple[Any, Tensor]]] = {}
        self._capacity, self._limit, self._held = _MOST, 1.0, 0
        for batch in batches:
            inputs = fields.get(batch, input_key, "input_key")
            size, shape = (
                rows.count(inputs),
                tuple(tensor.shape[1:] for tensor in rows.tensors_in(inputs)),
            )
            fitting = (
                _BYTES * size // max(1, sum(tensor.nbytes for tensor in rows.tensors_in(batch)))
            )
            self._capacity = min(self._capacity, max(_FEWEST, fitting))
            ranks = torch.rand(size, generator=generator)
            if len(kept := (ranks <= self._limit).nonzero()[:, 0]):
                part = _moved_to(torch.device("cpu"), rows.take(batch, size, kept))
                self._pools.setdefault(shape, []).append((part, ranks[kept]))
                self._held += len(kept)
            if self._held > 2 * self._capacity:
                self._prune()
        if self._held:
            self._prune()

    def draw(
        self, size: int, device: torch.device, generator: torch.Generator
    ) -> Iterator[tuple[Tensor, Any]]:
        """Draw a donor for each of ``size`` rows. For each shape, yield some rows' indices and their donors."""
        drawn = torch.randint(self._held, (size,), generator=generator)
        for ((pool, ranks),) in self._pools.values():
            if len(served := ((drawn >= 0) & (drawn < len(ranks))).nonzero()[:, 0]):
                yield served, _moved_to(device, rows.take(pool, len(ranks), drawn[served]))
            drawn = drawn - len(ranks)

    def _prune(self) -> None:
        if self._held > self._capacity:
            ranks = torch.cat([ranks for parts in self._pools.values() for _, ranks in parts])
            self._limit = float(ranks.kthvalue(self._capacity).values)
        pools, self._pools, self._held = self._pools, {}, 0
        for shape, parts in pools.items():
            ranks = torch.cat([ranks for _, ranks in parts])
            if len(kept := ranks.argsort()[: int((ranks <= self._limit).sum())]):
                pool = rows.concat([part for part, _ in parts], len(parts[0][1]))
                self._pools[shape] = [(rows.take(pool, len(ranks), kept), ranks[kept])]
                self._held += len(kept)


def _moved_to(device: torch.device, batch: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), batch)
