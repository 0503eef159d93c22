"""A random sample of the rows of a pass, within a limit on their number and their memory."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import rows
from lightning_fax._util import draws

_SLACK = 1.5  # pruning copies the rows, so it waits until the reservoir is this full


@dataclass(frozen=True)
class Sample:
    """Some rows as one batch, with the stratum and the random rank of each, and its place among all that came."""

    batch: Any
    strata: Tensor
    ranks: Tensor
    places: Tensor

    @classmethod
    def join(cls, parts: Sequence["Sample"]) -> "Sample":
        """Return the rows of all parts. Narrower tensors are padded with zeros."""
        batch = rows.concat([part.batch for part in parts], len(parts[0]))
        strata = torch.cat([part.strata for part in parts])
        ranks = torch.cat([part.ranks for part in parts])
        places = torch.cat([part.places for part in parts])
        return cls(batch, strata, ranks, places)

    def __len__(self) -> int:
        return len(self.ranks)

    def __getitem__(self, index: Tensor) -> "Sample":
        batch = rows.take(self.batch, len(self), index)
        return Sample(batch, self.strata[index], self.ranks[index], self.places[index])


class Reservoir:
    """Keeps a random sample of the batches that it is given, on the host.

    Each row draws a random rank. The strata take turns to keep their row of the lowest rank, until the reservoir is
    full. So a rare stratum is kept whole, and the order of the batches does not bias the sample.

    Args:
        purpose: Seeds the ranks.
        max_rows: The most rows to keep.
        max_bytes: The most memory that their tensors may take.
        fewest_rows: So many rows are kept whatever memory they take.
    """

    def __init__(
        self, purpose: str, max_rows: int, max_bytes: int, fewest_rows: int = 128
    ) -> None:
        self._generator = draws.generator(purpose)
        self._capacity = max_rows
        self._max_bytes = max_bytes
        self._parts: dict[Hashable, list[Sample]] = {}
        self._fewest_rows = fewest_rows
        self._offered = 0
        self._held = 0
        self._cutoffs: dict[int, float] = {}  # by stratum, the lowest rank that was dropped
        self._is_shuffled = False

    def add(self, batch: Any, size: int, shape: Hashable, strata: Tensor | None = None) -> None:
        """Offer the rows of a batch.

        Args:
            batch: The batch, on any device.
            size: Its number of rows.
            shape: Any key that is the same for the batches which can be joined.
            strata: Each row's class, on the host. By default, all rows have the same.
        """
        if strata is None:
            strata = torch.zeros(size, dtype=torch.long)
        batch_bytes = sum(tensor.nbytes for tensor in rows.tensors_in(batch))
        fitting = self._max_bytes * size // max(1, batch_bytes)
        self._capacity = min(self._capacity, max(self._fewest_rows, fitting))

        ranks = torch.rand(size, generator=self._generator)
        cutoffs = torch.tensor([self._cutoffs.get(stratum, 1) for stratum in strata.tolist()])
        kept = (ranks < cutoffs).nonzero()[:, 0]
        if len(kept):
            on_host = rows.moved_to(rows.take(batch, size, kept), "cpu")
            sample = Sample(on_host, strata[kept], ranks[kept], self._offered + kept)
            self._parts.setdefault(shape, []).append(sample)
            self._held += len(kept)
            self._is_shuffled = False
        self._offered += size
        if self._held > max(self._capacity, _SLACK * min(self._capacity, fitting)):
            self._prune()

    def by_shape(self) -> list[list[Sample]]:
        """Return, for each shape, what is kept of each batch, in the order in which the batches came."""
        self._prune()
        return list(self._parts.values())

    def draw(
        self, size: int, device: torch.device, generator: torch.Generator
    ) -> Iterator[tuple[Tensor, Any]]:
        """Draw ``size`` rows with replacement, evenly by stratum.

        For each shape, yield its rows' places among the draws, and a batch of them.
        """
        if not self._is_shuffled:
            self._shuffle()
        strata = torch.cat([sample.strata for (sample,) in self._parts.values()])
        counts = strata.bincount()
        if counts.count_nonzero() == 1:
            drawn = torch.randint(self._held, (size,), generator=generator)
        else:
            weights = 1 / counts[strata]
            drawn = torch.multinomial(weights, size, replacement=True, generator=generator)
        for (sample,) in self._parts.values():
            places = ((drawn >= 0) & (drawn < len(sample))).nonzero()[:, 0]
            if len(places):
                yield places, rows.moved_to(sample[drawn[places]].batch, device)
            drawn = drawn - len(sample)

    def _shuffle(self) -> None:
        """Join the parts of each shape into one, in the order of the ranks."""
        self._prune()
        for parts in self._parts.values():
            joined = Sample.join(parts)
            parts.clear()  # frees them before the next copy
            parts.append(joined[joined.ranks.argsort()])
        self._is_shuffled = True

    def _prune(self) -> None:
        if self._held <= self._capacity:
            return
        held = [(shape, part) for shape, parts in self._parts.items() for part in parts]
        strata = torch.cat([part.strata for _, part in held])
        ranks = torch.cat([part.ranks for _, part in held]).double()

        # A rank lies in [0, 1), so adding it to a whole number only breaks ties.
        counts = strata.bincount()
        starts = counts.cumsum(0) - counts
        turns = (strata + ranks).argsort().argsort() - starts[strata]
        is_kept = (turns + ranks).argsort().argsort() < self._capacity
        for stratum in strata[~is_kept].unique().tolist():
            self._cutoffs[stratum] = float(ranks[~is_kept & (strata == stratum)].min())

        masks = is_kept.split([len(part) for _, part in held])
        self._parts = {}
        for mask in masks:
            shape, part = held.pop(0)  # frees each part as soon as its rows are copied
            if mask.any():
                self._parts.setdefault(shape, []).append(part[mask.nonzero()[:, 0]])
        self._held = self._capacity
