"""Measuring a part's pull: swap it between samples that the model puts in different classes, and see what follows."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fax._audit.classes import Classes
from lightning_fax._data import rows
from lightning_fax._data.reservoir import Sample
from lightning_fax._model.runner import Runner
from lightning_fax._util import draws, limits
from lightning_fax.focus import FocusContext
from lightning_fax.focus._functions import as_batch_focus

DEFAULT_MAX_ROWS = 25_000
_FEWEST_PAIRS = 8
# A class with fewer rows in the pool is drawn less often, so that they are not used over and over.
_SMALL_CLASS = 10
_FEW_ROWS = 16  # if fewer fit in a batch, memory is given back after each
_BATCH_BYTES = 2**25  # a swap makes several copies of its batch


class OutOfRows(Exception):
    """The model has been run on as many altered samples as the user allows."""


class Pairs(NamedTuple):
    """Rows of the pool. Each donor has another predicted class than its sample, and each control has the same."""

    samples: Tensor
    donors: Tensor
    controls: Tensor


@dataclass(frozen=True)
class Pull:
    """For each pair, whether the prediction became the donor's class with the donor's part, and with the control's."""

    pairs: Pairs
    followed: Tensor
    followed_control: Tensor

    @property
    def value(self) -> float:
        return float(self.followed.double().mean() - self.followed_control.double().mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval. Pairs that share a sample, a donor or a control are not counted as independent."""
        centred = self.followed.double() - self.followed_control.double() - self.value
        independent = float(centred.square().sum())
        shared = sum(
            float(role.bincount(centred).square().sum()) - independent for role in self.pairs
        )
        # The 2 keeps a pull of 1 uncertain.
        radius = 1.96 * math.sqrt(independent + max(shared, 0) + 2) / len(centred)
        return max(self.value - radius, -1), min(self.value + radius, 1)


class Swaps:
    """Runs the model on altered samples from a pool, and keeps count of the rows.

    Args:
        runner: Runs the model. The focuses run on its device, as they do in training.
        pool: The samples, whose strata are their predicted classes.
        batch_size: The most rows to give the model at once.
        max_rows: The most rows to give it in all. Below the default, every measurement uses fewer pairs.
        progress: Is told the size of each batch that the model has got.
        is_validation: A mask of the pool's validation rows. By default, there are none.
        labels: Each row's true class. By default, its predicted one.

    Attributes:
        pool: One batch with all the samples, on the host.
        predicted: The class that the model predicts for each of them.
    """

    def __init__(
        self,
        runner: Runner,
        pool: Sample,
        batch_size: int,
        max_rows: int,
        progress: Callable[[int], Any],
        is_validation: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> None:
        self.pool = pool.batch
        self.predicted = pool.strata
        self.is_validation = self.predicted < 0 if is_validation is None else is_validation
        self.labels = self.predicted if labels is None else labels
        self.max_rows = max_rows
        self.rows_used = 0
        self._runner = runner
        pool_bytes = sum(tensor.nbytes for tensor in rows.tensors_in(self.pool))
        fitting = _BATCH_BYTES * len(pool) // max(pool_bytes, 1)
        self._batch_size = min(batch_size, max(fitting, 2))
        self._has_large_rows = fitting < _FEW_ROWS
        self._progress = progress

    @property
    def share_left(self) -> float:
        return 1 - self.rows_used / self.max_rows

    def rows_of(self, index: Tensor) -> Any:
        """Return some rows of the pool as a batch on the device."""
        if self._has_large_rows:
            limits.return_freed_memory()
        batch = rows.take(self.pool, len(self.predicted), index)
        return rows.moved_to(batch, self._runner.trainer.strategy.root_device)

    def pairs(
        self, number: int, purpose: str, donors: Tensor | None = None, among: Tensor | None = None
    ) -> Pairs:
        """Draw pairs evenly over the predicted classes.

        Args:
            number: How many to draw at the default ``max_rows``.
            purpose: Seeds the draws, so that all parts are measured on the same pairs.
            donors: A mask of the rows, all of one class, to draw the donors from. By default, any row can be one.
            among: A mask of the rows to draw from. Others are drawn only where none of these will do.
        """
        number = max(_FEWEST_PAIRS, number * self.max_rows // DEFAULT_MAX_ROWS)
        generator = draws.generator("audit", purpose)
        classes = self.predicted
        allowed = torch.ones(len(classes)) if among is None else among.float().clamp_min(1e-9)
        weights = allowed / classes.bincount(allowed)[classes].clamp_min(_SMALL_CLASS)

        chances = weights if donors is None else donors * allowed
        givers = _one_of_each_row(chances.expand(number, -1), generator)
        samples = _one_of_each_row(weights * (classes != classes[givers, None]), generator)
        # A sample is its own control only if its class has no other row.
        alike = (classes == classes[samples, None]).float().scatter(1, samples[:, None], 1e-6)
        return Pairs(samples, givers, _one_of_each_row(alike * allowed, generator))

    def altered(
        self, focus: Any, samples: Tensor, donors: Tensor, kept: Sequence[Any] = ()
    ) -> Any:
        """Return the samples with the donors' part, except for the parts that the focuses ``kept`` hide."""
        layout = self._runner.layout.resolved(self.pool)
        context = FocusContext(0.0, draws.generator("audit"), layout.input_key, layout.target_keys)
        own = self.rows_of(samples)
        batch = as_batch_focus(focus).swap_removed_part(own, self.rows_of(donors), context)
        for narrower in kept:
            batch = as_batch_focus(narrower).swap_removed_part(batch, own, context)
        return batch

    def pull(self, focus: Any, pairs: Pairs, kept: Sequence[Any] = ()) -> Pull:
        """Give each sample the part of its donor, and then that of its control."""
        samples = pairs.samples.repeat(2)
        donors = torch.cat([pairs.donors, pairs.controls])
        chunks = zip(samples.split(self._batch_size), donors.split(self._batch_size), strict=True)
        batches = (self.altered(focus, *chunk, kept) for chunk in chunks)
        predicted = self._predict(batches, len(samples))
        followed, followed_control = predicted.view(2, -1) == self.predicted[pairs.donors]
        return Pull(pairs, followed, followed_control)

    def whole_pool(self, focus: Any = None) -> Iterator[Any]:
        """Yield the pool in batches. With a focus, each row has that part of a random other row."""
        size = len(self.predicted)
        donors = torch.randperm(size, generator=draws.generator("audit"))
        for samples in torch.arange(size).split(self._batch_size):
            if focus is None:
                yield self.rows_of(samples)
            else:
                yield self.altered(focus, samples, donors[samples])

    def agreement(self) -> float:
        """Return how often some unaltered samples are predicted as they were in the batches that they came from."""
        samples = self.pairs(128, "check").samples
        predicted = self._predict(map(self.rows_of, samples.split(self._batch_size)), len(samples))
        return float((predicted == self.predicted[samples]).float().mean())

    def _predict(self, batches: Iterable[Any], size: int) -> Tensor:
        if self.rows_used + size > self.max_rows:
            raise OutOfRows
        self.rows_used += size
        # Small tensors that outlive their batches would keep the memory around them from being reused.
        predicted: list[int] = []
        for batch in self._runner.run(batches, ready=True):
            logits = batch.outputs.logits
            assert logits is not None
            predicted += Classes.of(batch.outputs.task).predicted(logits).tolist()
            self._progress(len(logits))
        return torch.tensor(predicted)


def _one_of_each_row(chances: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a column for each row, in proportion to its entries."""
    totals = chances.double().cumsum(1)
    drawn = (1 - torch.rand(len(totals), 1, generator=generator)) * totals[:, -1:]
    return torch.searchsorted(totals, drawn)[:, 0]
