"""Measuring a part's pull: swap it between samples that the model puts in different classes, and see what follows."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fax._data import rows
from lightning_fax._data.fields import Layout
from lightning_fax._data.logits import predictions
from lightning_fax._util import draws
from lightning_fax.focus import FocusContext
from lightning_fax.focus._base import map_tensors
from lightning_fax.focus._functions import as_batch_focus

DEFAULT_MAX_ROWS = 25_000
_FEWEST_PAIRS = 8
_SMALL_CLASS = 10  # a class with fewer samples in the pool is drawn less often, so that they are not used over and over


def predicted_classes(logits: Tensor, multilabel: bool = False) -> Tensor:
    """Return, on the host, the class that each row counts as predicted for.

    With several labels a sample, that is its strongest label, or the last of ``multilabel_classes`` if it gets none.
    """
    classes = predictions(logits)
    return (
        classes.where(logits.amax(1) > 0, 2 * logits.shape[1]) if multilabel else classes
    ).cpu()


def multilabel_classes(labels: Sequence[str]) -> list[str]:
    """Return the classes that findings name where a sample has several labels: having each, lacking each, and none."""
    return [*labels, *(f"not {label}" for label in labels), "no label"]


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
        radius = (
            1.96 * math.sqrt(independent + max(shared, 0) + 2) / len(centred)
        )  # the 2 keeps a pull of 1 uncertain
        return max(self.value - radius, -1), min(self.value + radius, 1)


class Swaps:
    """Runs the model on altered samples from a pool, and keeps count of the rows.

    Args:
        pool: One batch with all the samples, on the host.
        predicted: The class that the model predicts for each of them.
        predict: Returns the predicted classes for some batches.
        layout: Where a batch has its inputs and targets.
        batch_size: The most rows to give the model at once.
        max_rows: The most rows to give it in all. Below the default, every measurement uses fewer pairs.
        device: Where the focuses run, as they do in training.
    """

    def __init__(
        self,
        pool: Any,
        predicted: Tensor,
        predict: Callable[[Iterable[Any]], Tensor],
        layout: Layout,
        batch_size: int,
        max_rows: int,
        device: torch.device,
    ) -> None:
        self.pool, self.predicted, self.layout = pool, predicted, layout
        self.max_rows, self.rows_used = max_rows, 0
        self._predict, self._batch_size, self._device = predict, batch_size, device

    @property
    def share_left(self) -> float:
        return 1 - self.rows_used / self.max_rows

    def rows_of(self, index: Tensor) -> Any:
        return map_tensors(
            lambda tensor: tensor.to(self._device),
            rows.take(self.pool, len(self.predicted), index),
        )

    def pairs(self, number: int, purpose: str, donors: Tensor | None = None) -> Pairs:
        """Draw pairs evenly over the predicted classes. ``donors`` marks the rows, all of one class, to draw from."""
        number = max(_FEWEST_PAIRS, number * self.max_rows // DEFAULT_MAX_ROWS)
        generator, classes = draws.generator("audit", purpose), self.predicted
        weights = 1 / classes.bincount()[classes].clamp_min(_SMALL_CLASS)

        def one_each(chances: Tensor) -> Tensor:
            totals = chances.double().cumsum(1)
            drawn = (1 - torch.rand(number, 1, generator=generator)) * totals[:, -1:]
            return torch.searchsorted(totals, drawn)[:, 0]

        given = one_each((weights if donors is None else donors).expand(number, -1))
        samples = one_each(weights * (classes != classes[given, None]))
        alike = (classes == classes[samples, None]).float()
        return Pairs(samples, given, one_each(alike.scatter(1, samples[:, None], 1e-6)))

    def altered(
        self, focus: Any, samples: Tensor, donors: Tensor, kept: Sequence[Any] = ()
    ) -> Any:
        """Return the samples with the donors' part, except for the parts of the focuses ``kept``."""
        context = FocusContext(
            0.0, draws.generator("audit"), self.layout.input_key, self.layout.target_keys
        )
        own = self.rows_of(samples)
        batch = as_batch_focus(focus)._swap(own, self.rows_of(donors), context)
        for narrower in kept:
            batch = as_batch_focus(narrower)._swap(batch, own, context)
        return batch

    def pull(self, focus: Any, pairs: Pairs, kept: Sequence[Any] = ()) -> Pull:
        samples, donors = pairs.samples.repeat(2), torch.cat([pairs.donors, pairs.controls])
        chunks = zip(samples.split(self._batch_size), donors.split(self._batch_size), strict=True)
        predicted = self._run(
            (self.altered(focus, *chunk, kept) for chunk in chunks), len(samples)
        )
        return Pull(pairs, *(predicted.view(2, -1) == self.predicted[pairs.donors]))

    def agreement(self) -> float:
        """Return how often some unaltered samples are predicted as they were in the batches that they came from."""
        samples = self.pairs(128, "check").samples
        predicted = self._run(map(self.rows_of, samples.split(self._batch_size)), len(samples))
        return float((predicted == self.predicted[samples]).float().mean())

    def _run(self, batches: Iterable[Any], size: int) -> Tensor:
        if self.rows_used + size > self.max_rows:
            raise OutOfRows
        self.rows_used += size
        return self._predict(batches)
