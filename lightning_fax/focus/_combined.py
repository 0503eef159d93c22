"""Focuses that are made of others."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lightning_fax._data import fields, rows
from lightning_fax._util.checks import UsageError
from lightning_fax.focus._base import BatchFocus, FocusContext, Normalized, apply_to_copy
from lightning_fax.focus._color import Grayscale
from lightning_fax.focus._donors import donors_for
from lightning_fax.focus._functions import as_batch_focus
from lightning_fax.focus._graphs import aligned
from lightning_fax.focus._hide import Hide
from lightning_fax.focus._photometric import Blur, FixedExposure

# A config may give the classes that are named here, and their subclasses, by their short names.
AnyFocus = BatchFocus | Grayscale | Hide | Blur | FixedExposure | Callable[..., Any]

# A smaller batch is often of one class even if the data is shuffled.
_LARGE_BATCH = 16


class Swapped(BatchFocus):
    """Give each sample the part that ``focus`` removes from another sample, so that the shortcut says nothing.

    The other sample's class is drawn evenly, so that the seam of a swap does not give a rare class away. It comes from
    the same batch or a recent one, so the training data must be shuffled.

    What is swapped depends on the focus: columns, pixels or tokens (``Hide``, ``Words``), hue and saturation (the
    colour focuses), fine texture (``Blur``), brightness and contrast (``FixedExposure``) or the background
    (``Foreground``). For a focus of your own, sample i becomes focused(i) + full(j) - focused(j); integer inputs get
    j's values wherever the focus changes them.

    Args:
        focus: A focus that hides the shortcut. A random focus of your own is applied as it is, with no swap.

    Raises:
        ValueError: If ``focus`` mixes samples and removes nothing, as ``MixUp`` and ``CutMix`` do.

    Examples:
        >>> import torch
        >>> rows = torch.tensor([[1, 10], [2, 20]])
        >>> Swapped(Hide(columns=0))((rows,), FocusContext(0.0, torch.Generator()))[0].tolist()
        [[2, 10], [1, 20]]
    """

    def __init__(self, focus: AnyFocus) -> None:
        if as_batch_focus(focus).changes_targets:
            raise UsageError(
                f"{type(focus).__name__} mixes samples and removes nothing, so there is nothing "
                "to swap."
            )
        self.focus = focus

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        donors = donors_for(batch, context)
        if donors is None:
            return as_batch_focus(self.focus)(batch, context)
        return self.swap_removed_part(batch, aligned(donors, batch), context)

    def swap_removed_part(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        return as_batch_focus(self.focus).swap_removed_part(batch, donors, context)

    def check_values(self, batch: Any, context: FocusContext) -> None:
        as_batch_focus(self.focus).check_values(batch, context)
        size = rows.size_of(batch, context.inputs(batch))
        key = context.target_keys[0]
        targets: Any = fields.get(batch, key) if fields.has(batch, key) else None
        is_telling = size >= _LARGE_BATCH and isinstance(targets, Tensor)
        if size == 1 or (is_telling and (targets == targets[:1]).all()):
            warnings.warn(
                "Swapping takes its donors from nearby in the epoch, and the first batch has only "
                "one class. If the training data is sorted, the shortcut stays: use "
                "`shuffle=True`, and batches of several samples.",
                stacklevel=2,
            )


class Compose(BatchFocus):
    """Apply several focuses one after another, for data with several shortcuts.

    Under swapping, all parts come from one donor. To swap one part and hide another, list ``Swapped`` of the first.

    Args:
        focuses: Built-in focuses, functions or transforms.

    Raises:
        ValueError: If ``focuses`` is empty or is not a list.

    Examples:
        >>> import torch
        >>> both = Compose([Hide(columns=0), Hide(columns=2)])
        >>> both((torch.tensor([[7, 8, 9]]),), FocusContext(0.0, torch.Generator()))[0].tolist()
        [[0, 8, 0]]
    """

    def __init__(self, focuses: Sequence[AnyFocus]) -> None:
        if not isinstance(focuses, Sequence) or not focuses:
            raise UsageError(
                f"`focuses` must be a list of at least one focus, but is {focuses!r}."
            )
        self.focuses = tuple(focuses)
        self.changes_targets = any(part.changes_targets for part in self._parts())

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        for part in self._parts():
            # Each part gets a copy, since the one before may have returned an expanded view.
            batch = apply_to_copy(part, batch, context)
        return batch

    def clean(self, batch: Any, context: FocusContext) -> Any:
        for part in self._parts():
            batch = part.clean(batch, context)
        return batch

    def swap_removed_part(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        for part in self._parts():
            batch = part.swap_removed_part(batch, donors, context)
        return batch

    def check_values(self, batch: Any, context: FocusContext) -> None:
        for part in self._parts():
            part.check_values(batch, context)
            batch = apply_to_copy(part, batch, context)

    def _parts(self) -> list[BatchFocus]:
        return [as_batch_focus(focus) for focus in self.focuses]


def without_swapping(focus: Any) -> Any:
    """Return the focus that only hides what ``focus`` swaps or hides."""
    if isinstance(focus, Compose):
        return Compose([without_swapping(part) for part in focus.focuses])
    return without_swapping(focus.focus) if isinstance(focus, Swapped) else focus


def swaps(focus: Any) -> bool:
    """Return whether some part of ``focus`` is ``Swapped``."""
    if isinstance(focus, Compose):
        return any(map(swaps, focus.focuses))
    return isinstance(focus, Swapped)


def denormalized(focus: Any, inputs: Any) -> Any:
    """Return images in their original colours, if some part of ``focus`` was told their normalisation."""
    part = _normalized_part(without_swapping(focus))
    return part.denormalize(inputs) if part and isinstance(inputs, Tensor) else inputs


def _normalized_part(focus: Any) -> Normalized | None:
    if isinstance(focus, Compose):
        return next(filter(None, map(_normalized_part, focus.focuses)), None)
    return focus if isinstance(focus, Normalized) and focus.mean is not None else None
