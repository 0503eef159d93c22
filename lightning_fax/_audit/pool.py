"""A random sample of whole rows, even over the predicted classes, on which an audit tries its swaps."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fax._audit.inputs import Inputs
from lightning_fax._audit.texts import Tokens
from lightning_fax._data import fields, rows
from lightning_fax._util import draws
from lightning_fax.focus._base import map_tensors

_BYTES, _FEWEST, _MOST = 2**28, 128, 4096


class _Part(NamedTuple):
    """The rows that are kept of one batch."""

    batch: Any
    predicted: Tensor
    ranks: Tensor

    def only(self, kept: Tensor) -> "_Part":
        return _Part(
            rows.take(self.batch, len(kept), kept.nonzero()[:, 0]),
            self.predicted[kept],
            self.ranks[kept],
        )


class Pool:
    """Each row gets a random rank. The classes take turns to keep their row of the lowest rank, until it is full."""

    def __init__(self) -> None:
        self._generator, self._capacity, self._held = draws.generator("pool"), _MOST, 0
        self._parts: list[_Part] = []
        self._limits: dict[
            int, float
        ] = {}  # by class, a rank from which rows have already been turned away
        self.batch_size = 1

    def add(self, batch: Any, predicted: Tensor) -> None:
        self.batch_size = max(self.batch_size, len(predicted))
        fitting = (
            _BYTES
            * len(predicted)
            // max(1, sum(tensor.nbytes for tensor in rows.tensors_in(batch)))
        )
        self._capacity = min(self._capacity, max(_FEWEST, fitting))
        ranks = torch.rand(len(predicted), generator=self._generator)
        if (
            kept := ranks
            < torch.tensor([self._limits.get(label, 1) for label in predicted.tolist()])
        ).any():
            part = _Part(batch, predicted, ranks).only(kept)
            self._parts.append(part._replace(batch=map_tensors(Tensor.cpu, part.batch)))
            self._held += len(part.ranks)
        if self._held > 1.5 * self._capacity:
            self._prune()

    def joined(self, inputs: Sequence[Inputs]) -> tuple[Any, Tensor, float]:
        """Return the rows of the commonest shape as one batch, their predicted classes, and their share of the pool.

        Texts of any length count as one shape, and are padded.
        """
        self._prune()
        texts, by_shape = (
            [field for field in inputs if isinstance(field, Tokens)],
            defaultdict(list),
        )
        for part in self._parts:
            tensors = rows.tensors_in(part.batch)
            sizes = (
                t.ndim if texts and not t.is_floating_point() else t.shape[1:] for t in tensors
            )
            by_shape[(*fields.keys_of(part.batch), *sizes)].append(part)
        parts = max(by_shape.values(), key=lambda alike: sum(len(part.ranks) for part in alike))
        batch = rows.concat([part.batch for part in parts], len(parts[0].ranks))
        for field in texts:
            widths = torch.cat(
                [
                    torch.full_like(part.predicted, field.values(part.batch).shape[1])
                    for part in parts
                ]
            )
            ids = field.values(batch)
            ids[torch.arange(ids.shape[1]) >= widths[:, None]] = field.pad_id
        predicted = torch.cat([part.predicted for part in parts])
        return batch, predicted, len(predicted) / self._held

    def _prune(self) -> None:
        predicted, ranks = (torch.cat([part[field] for part in self._parts]) for field in (1, 2))
        counts = predicted.bincount()
        turns = (predicted + ranks.double()).argsort().argsort() - (counts.cumsum(0) - counts)[
            predicted
        ]
        kept = (turns + ranks.double()).argsort().argsort() < self._capacity
        for label in predicted[~kept].unique().tolist():
            self._limits[label] = float(ranks[~kept & (predicted == label)].min())
        masks = kept.split([len(part.ranks) for part in self._parts])
        self._parts = [
            part.only(mask) for part, mask in zip(self._parts, masks, strict=True) if mask.any()
        ]
        self._held = int(kept.sum())
