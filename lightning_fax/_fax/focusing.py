"""A FaXDataModule's settings, and the focused and swapped views that they give of a batch outside training."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from lightning_fax._data import rows
from lightning_fax._data.fields import Layout
from lightning_fax._data.reservoir import Reservoir
from lightning_fax._data.source import View
from lightning_fax._fax import expansion
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError
from lightning_fax.focus import FocusContext
from lightning_fax.focus._combined import denormalized, without_swapping
from lightning_fax.focus._functions import as_batch_focus

_MAX_DONORS = 8192
_MAX_DONOR_BYTES = 2**27


@dataclass(frozen=True)
class Focusing:
    """A focus and its settings.

    The batches that it takes have been through the user's transfer hooks, and still have their ``drop_keys``. A batch's
    ``index`` in its pass seeds the draws, so every model meets the same views.
    """

    focus: expansion.Focus | None
    focused: Any
    strategy: str
    layout: Layout
    mirror_scale: float
    heads: tuple[str, ...]

    @property
    def hides_shortcut(self) -> bool:
        """Whether any batch has a focused and a swapped form. It has none under ``focused=`` or ``MixUp``."""
        return self.focus is not None and not as_batch_focus(self.focus).changes_targets

    def require_views(self, needed_by: str) -> None:
        if not self.hides_shortcut:
            raise UsageError(
                f"{needed_by} needs a `focus=` that keeps the targets, and so hides a shortcut. "
                "Score a focused set, or a model that was trained with MixUp or CutMix, with "
                "`evaluate`."
            )

    def context(self, alpha: float, generator: torch.Generator) -> FocusContext:
        return FocusContext(alpha, generator, self.layout.input_key, self.layout.target_keys)

    def original_inputs(self, batch: Any) -> Any:
        """Return a batch's inputs without the normalisation that the focus was told of."""
        return denormalized(self.focus, self.layout.inputs(batch))

    def focused_batch(self, batch: Any, index: int = 0) -> Any:
        """Return the focused form of a batch, with nothing swapped in."""
        context = self.context(0.0, draws.generator("focused", index))
        focus = without_swapping(self.focus)
        with draws.seeded(context.generator.initial_seed()):
            if index == 0:
                as_batch_focus(focus).check_values(batch, context)
            return expansion.focus_all(batch, focus, context)

    def swapped_batch(self, batch: Any, index: int, donors: Reservoir) -> Any:
        """Return a batch in which each sample has the removed part of one of ``donors``."""
        context = self.context(0.0, draws.generator("swapped", index))
        focus = as_batch_focus(without_swapping(self.focus))
        inputs = context.inputs(batch)
        size = rows.count(inputs)
        device = rows.tensors_in(inputs)[0].device
        places, drawn = zip(*donors.draw(size, device, context.generator), strict=True)
        with draws.seeded(context.generator.initial_seed()):
            if index == 0:
                focus.check_values(batch, context)
            if len(drawn) == 1:
                swapped = focus.swap_removed_part(batch, drawn[0], context)
            else:
                # Donors of different shapes come in separate batches, each for some of the rows.
                parts = [
                    focus.swap_removed_part(rows.take(batch, size, served), some, context)
                    for served, some in zip(places, drawn, strict=True)
                ]
                joined = rows.concat(parts, len(places[0]))
                swapped = rows.take(joined, size, torch.cat(places).argsort())
        return expansion.conformed(batch, swapped, context)

    def donors(self, batches: Iterable[Any], transfer: View | None = None) -> Reservoir:
        """Return a random sample of a whole split, whose batches are often sorted by class."""
        donors = Reservoir("donors", _MAX_DONORS, _MAX_DONOR_BYTES)
        with draws.seeded(0), torch.no_grad():
            for batch in map(transfer, batches) if transfer else batches:
                inputs = self.layout.inputs(batch)
                shape = tuple(tensor.shape[1:] for tensor in rows.tensors_in(inputs))
                donors.add(batch, rows.count(inputs), shape)
        return donors

    def swapper(self, batches: Iterable[Any], transfer: View | None = None) -> View:
        """Return the swapped view for one pass, with donors from ``batches``."""
        return for_one_pass(self.swapped_batch, self.donors(batches, transfer))


def for_one_pass(view: Callable[..., Any], *arguments: Any) -> View:
    """Return a function of a batch that calls ``view`` with the batch, its index in the pass and ``arguments``."""
    indices = itertools.count()
    return lambda batch: view(batch, next(indices), *arguments)
