"""The part of a FaXDataModule that others work with: its settings, and the views that it gives of a batch."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from lightning_fax._data import fields, rows
from lightning_fax._fax import expansion
from lightning_fax._fax.donors import Donors
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError
from lightning_fax._util.seeding import seeded
from lightning_fax.focus import FocusContext
from lightning_fax.focus._combined import without_swapping
from lightning_fax.focus._functions import as_batch_focus


@dataclass(frozen=True)
class Focusing:
    """A focus and its settings. Batches come after the user's transfer hooks, and still have their ``drop_keys``."""

    focus: expansion.Focus | None
    focused: Any
    strategy: str
    layout: fields.Layout
    mirror_scale: float
    heads: tuple[str, ...]

    def context(self, alpha: float, generator: Any) -> FocusContext:
        return FocusContext(alpha, generator, self.layout.input_key, self.layout.target_keys)

    @property
    def hides_shortcut(self) -> bool:
        """Whether any batch has a focused and a swapped form. It has none under ``focused=`` or ``MixUp``."""
        return self.focus is not None and not as_batch_focus(self.focus).changes_targets

    def require_views(self, needed_by: str) -> None:
        if not self.hides_shortcut:
            raise UsageError(
                f"{needed_by} needs a `focus=` that keeps the targets, and so hides a shortcut. Score a focused set, "
                "or a model that was trained with MixUp or CutMix, with `evaluate`."
            )

    def focused_batch(self, batch: Any, index: int = 0) -> Any:
        """Return the focused form of a batch, with nothing swapped in. Its ``index`` seeds a random focus."""
        context, focus = (
            self.context(0.0, draws.generator("focused", index)),
            without_swapping(self.focus),
        )
        with seeded(context.generator.initial_seed()):
            if index == 0:
                as_batch_focus(focus)._check_values(batch, context)
            return expansion.focus_all(batch, focus, context)

    def swapped_batch(self, batch: Any, index: int, donors: Donors) -> Any:
        """Return a batch in which each sample has the removed part of one of ``donors``."""
        context = self.context(0.0, draws.generator("swapped", index))
        inputs, focus = context.inputs(batch), as_batch_focus(without_swapping(self.focus))
        size, device = rows.count(inputs), rows.tensors_in(inputs)[0].device
        served, drawn = zip(*donors.draw(size, device, context.generator), strict=True)
        with seeded(context.generator.initial_seed()):
            if index == 0:
                focus._check_values(batch, context)
            if len(drawn) == 1:
                return expansion.conformed(batch, focus._swap(batch, drawn[0], context), context)
            parts = [
                focus._swap(rows.take(batch, size, k), some, context)
                for k, some in zip(served, drawn, strict=True)
            ]
        swapped = rows.take(rows.concat(parts, len(served[0])), size, torch.cat(served).argsort())
        return expansion.conformed(batch, swapped, context)

    def donors(
        self, batches: Iterable[Any], transfer: Callable[[Any], Any] | None = None
    ) -> Donors:
        """Read a whole split, through ``transfer``, and keep a sample. The global generators are left as they were."""
        with seeded(0), torch.no_grad():
            return Donors(map(transfer, batches) if transfer else batches, self.layout.input_key)

    def swapper(
        self, batches: Iterable[Any], transfer: Callable[[Any], Any] | None = None
    ) -> Callable[[Any], Any]:
        """Return a function for one pass, which swaps each batch with donors from ``batches``."""
        return with_batch_index(self.swapped_batch, self.donors(batches, transfer))


def with_batch_index(view: Callable[..., Any], *arguments: Any) -> Callable[[Any], Any]:
    """Return a function of a batch, which tells ``view`` how many came before it."""
    indices = itertools.count()
    return lambda batch: view(batch, next(indices), *arguments)
