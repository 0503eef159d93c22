"""A random sample of whole rows, even over the predicted classes, on which an audit tries its swaps."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._analysis.audit.inputs import Inputs
from lightning_fax._analysis.audit.texts import Tokens
from lightning_fax._core import draws, fields, rows
from lightning_fax.focus._base import map_tensors

_BYTES, _FEWEST, _MOST = 2**28, 128, 4096


class Pool:
    """Each row gets a random rank. When the pool is full, its largest class gives up the row of the lowest rank."""

    def __init__(self) -> None:
        self._generator, self._capacity, self._held = draws.generator("pool"), _MOST, 0
        self._heaps: dict[int, list[tuple[float, Any]]] = defaultdict(list)
        self.batch_size = 1

    def add(self, batch: Any, predicted: Tensor) -> None:
        size = len(predicted)
        self.batch_size = max(self.batch_size, size)
        fitting = _BYTES * size // max(1, sum(tensor.nbytes for tensor in rows.tensors_in(batch)))
        self._capacity = min(self._capacity, max(_FEWEST, fitting))
        ranks = torch.rand(size, generator=self._generator, dtype=torch.float64)
        largest = max(map(len, self._heaps.values()), default=0)
        for row, (rank, label) in enumerate(zip(ranks.tolist(), predicted.tolist(), strict=True)):
            heap = self._heaps[label]
            if self._held < self._capacity or len(heap) < largest - 1 or not heap or rank > heap[0][0]:
                heapq.heappush(heap, (rank, map_tensors(Tensor.cpu, rows.take(batch, size, torch.tensor([row])))))
                self._held += 1
        while self._held > self._capacity:
            heapq.heappop(max(self._heaps.values(), key=lambda heap: (len(heap), -heap[0][0] if heap else 0)))
            self._held -= 1

    def joined(self, inputs: Sequence[Inputs]) -> tuple[Any, Tensor, float]:
        """Return the rows of the commonest shape as one batch, their predicted classes, and their share of the pool.

        Texts of any length count as one shape, and are padded.
        """
        texts = [field for field in inputs if isinstance(field, Tokens)]

        def shape(row: Any) -> tuple[Any, ...]:
            tensors = rows.tensors_in(row)
            sizes = (t.ndim if texts and not t.is_floating_point() else t.shape for t in tensors)
            return (*fields.keys_of(row), *sizes)

        held = [(shape(row), row, label) for label, heap in self._heaps.items() for _, row in heap]
        commonest = Counter(kind for kind, _, _ in held).most_common(1)[0][0]
        chosen, labels = zip(*((row, label) for kind, row, label in held if kind == commonest), strict=True)
        batch = rows.concat(chosen, 1)
        for field in texts:
            ids, widths = field.values(batch), torch.tensor([field.values(row).shape[1] for row in chosen])
            ids[torch.arange(ids.shape[1]) >= widths[:, None]] = field.pad_id
        return batch, torch.tensor(labels), len(chosen) / len(held)
