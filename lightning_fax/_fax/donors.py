"""Donors for the swapped view: a uniform sample of a whole split, since its batches are often sorted by class."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_fax._core import draws, fields, rows
from lightning_fax._core.fields import Key
from lightning_fax.focus._base import map_tensors

_BYTES, _FEWEST, _MOST = 2**27, 128, 8192


class Donors:
    """Each row gets a random rank, and those of the lowest ranks are kept, on the host."""

    def __init__(self, batches: Iterable[Any], input_key: Key) -> None:
        generator = draws.generator("donors")
        self._parts: list[Any] = []
        self._ranks: list[Tensor] = []
        self._capacity, self._limit = _MOST, 1.0
        for batch in batches:
            size = rows.count(fields.get(batch, input_key, "input_key"))
            fitting = _BYTES * size // max(1, sum(tensor.nbytes for tensor in rows.tensors_in(batch)))
            self._capacity = min(self._capacity, max(_FEWEST, fitting))
            ranks = torch.rand(size, generator=generator)
            if len(kept := (ranks < self._limit).nonzero()[:, 0]):
                self._parts.append(_on(torch.device("cpu"), rows.take(batch, size, kept)))
                self._ranks.append(ranks[kept])
            if sum(map(len, self._ranks)) > 2 * self._capacity:
                self._prune()
        if self._parts:
            self._prune()

    def draw(self, size: int, device: torch.device, generator: torch.Generator) -> Any:
        """Return a batch of ``size`` donors, whose tensors are on ``device``."""
        held = len(self._ranks[0])
        return _on(device, rows.take(self._parts[0], held, torch.randint(held, (size,), generator=generator)))

    def _prune(self) -> None:
        ranks = torch.cat(self._ranks)
        kept = ranks.argsort()[: self._capacity]
        pool = rows.concat(self._parts, len(self._ranks[0]))
        self._parts, self._ranks = [rows.take(pool, len(ranks), kept)], [ranks[kept]]
        if len(ranks) > self._capacity:
            self._limit = float(ranks[kept[-1]])


def _on(device: torch.device, batch: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), batch)
