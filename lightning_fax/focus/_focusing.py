"""A FaXDataModule's settings, and the focused and swapped views that they give of a batch outside training."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields, rows
from lightning_fax._data.fields import Layout
from lightning_fax._data.reservoir import Reservoir
from lightning_fax._data.source import View
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError
from lightning_fax.focus._base import BatchFocus, FocusContext, apply_to_copy, describe
from lightning_fax.focus._combined import denormalized, without_swapping
from lightning_fax.focus._donors import class_keys
from lightning_fax.focus._functions import as_batch_focus
from lightning_fax.focus._graphs import aligned
from lightning_fax.focus._saving import rebuilt, saved

_MAX_DONORS = 8192
_MAX_DONOR_BYTES = 2**27

Focus = BatchFocus | Callable[..., Any]


@dataclass(frozen=True)
class Focusing:
    """A focus and its settings.

    The batches that it takes have been through the user's transfer hooks, and still have their ``drop_keys``. A batch's
    ``index`` in its pass seeds the draws, so every model meets the same views.
    """

    focus: Focus | None
    focused: Any
    strategy: str
    layout: Layout
    mirror_scale: float
    heads: tuple[str, ...]

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> "Focusing | None":
        """Return what ``to_dict`` describes, or None if its focus is a user's own function or class."""
        focus = rebuilt(state)
        if focus is None:
            return None
        layout = Layout().with_options(**state["keys"])
        return cls(focus, None, "mix", layout, state["mirror_scale"], ())

    def to_dict(self) -> dict[str, Any]:
        """Return all that the views depend on, as tensors and plain values. "name" is the focus's."""
        keys = {**self.layout.given_keys, "drop_keys": list(self.layout.drop_keys)}
        focus = saved(without_swapping(self.focus))
        return {**focus, "keys": keys, "mirror_scale": self.mirror_scale}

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

    def context(self, batch: Any, alpha: float, generator: torch.Generator) -> FocusContext:
        """Return the context for a batch. Keys that were not given get the names that they have in it."""
        layout = self.layout.resolved(batch)
        return FocusContext(alpha, generator, layout.input_key, layout.target_keys)

    def original_inputs(self, batch: Any) -> Any:
        """Return a batch's inputs without the normalisation that the focus was told of."""
        return denormalized(self.focus, self.layout.inputs(batch))

    def focused_batch(self, batch: Any, index: int = 0) -> Any:
        """Return the focused form of a batch, with nothing swapped in."""
        context = self.context(batch, 0.0, draws.generator("focused", index))
        focus = without_swapping(self.focus)
        with draws.seeded(context.generator.initial_seed()):
            if index == 0:
                as_batch_focus(focus).check_values(batch, context)
            return focus_all(batch, focus, context)

    def swapped_batch(self, batch: Any, index: int, donors: Reservoir) -> Any:
        """Return a batch in which each sample has the removed part of one of ``donors``."""
        context = self.context(batch, 0.0, draws.generator("swapped", index))
        focus = as_batch_focus(without_swapping(self.focus))
        inputs = context.inputs(batch)
        size = rows.size_of(batch, inputs)
        device = rows.tensors_in(inputs)[0].device
        places, drawn = zip(*donors.draw(size, device, context.generator), strict=True)
        with draws.seeded(context.generator.initial_seed()):
            if index == 0:
                focus.check_values(batch, context)
            if len(drawn) == 1:
                swapped = focus.swap_removed_part(batch, aligned(drawn[0], batch), context)
            else:
                # Donors of different shapes come in separate batches, each for some of the rows.
                parts = [
                    focus.swap_removed_part(rows.take(batch, size, served), some, context)
                    for served, some in zip(places, drawn, strict=True)
                ]
                joined = rows.concat(parts, len(places[0]))
                swapped = rows.take(joined, size, torch.cat(places).argsort())
        return conformed(batch, swapped, context)

    def donors(self, batches: Iterable[Any], transfer: View | None = None) -> Reservoir:
        """Return a sample of a whole split, whose batches are often sorted by class. It draws the classes evenly."""
        donors = Reservoir("donors", _MAX_DONORS, _MAX_DONOR_BYTES)
        classes: dict[float, int] = {}
        with draws.seeded(0), torch.no_grad():
            for batch in map(transfer, batches) if transfer else batches:
                inputs = self.layout.inputs(batch)
                size = rows.size_of(batch, inputs)
                shape = tuple(tensor.shape[1:] for tensor in rows.tensors_in(inputs))
                keys = class_keys(batch, self.layout.target_keys[0], size).tolist()
                strata = [classes.setdefault(key, len(classes)) for key in keys]
                donors.add(batch, size, shape, torch.tensor(strata))
        return donors

    def swapper(self, batches: Iterable[Any], transfer: View | None = None) -> View:
        """Return the swapped view for one pass, with donors from ``batches``."""
        return for_one_pass(self.swapped_batch, self.donors(batches, transfer))


def for_one_pass(view: Callable[..., Any], *arguments: Any) -> View:
    """Return a function of a batch that calls ``view`` with the batch, its index in the pass and ``arguments``."""
    indices = itertools.count()
    return lambda batch: view(batch, next(indices), *arguments)


def focus_all(batch: Any, focus: Focus, context: FocusContext) -> Any:
    """Return the batch with every sample focused."""
    focused = apply_to_copy(as_batch_focus(focus), batch, context)
    if fields.keys_of(focused) != fields.keys_of(batch):
        raise UsageError(
            f"{type(focus).__name__} must return the whole batch, with the fields "
            f"{fields.keys_of(batch)}. Return `context.with_inputs(batch, focused)`, and remove "
            "fields with `drop_keys`."
        )
    return conformed(batch, focused, context)


def conformed(batch: Any, changed: Any, context: FocusContext) -> Any:
    """Return ``changed`` with the dtype of the batch's inputs. Refuse it if its inputs have another shape."""
    inputs = rows.map_tensors(shaped_like, context.inputs(batch), context.inputs(changed))
    return context.with_inputs(changed, inputs)


def shaped_like(full: Tensor, focused: Any) -> Tensor:
    if not isinstance(focused, Tensor) or focused.shape != full.shape:
        raise UsageError(
            f"The focus turned inputs of {describe(full)} into {describe(focused)}. It must keep "
            "the shape: put a neutral value in place of what it removes (for a gray image, repeat "
            "the channel)."
        )
    if focused.is_floating_point() and not full.is_floating_point():
        raise UsageError(
            f"The focus turned {full.dtype} inputs into {focused.dtype}. It must keep their dtype."
        )
    return focused.to(full.dtype)
