"""Focuses that are made of others."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields, rows
from lightning_fax._util.checks import UsageError
from lightning_fax.focus._base import BatchFocus, FocusContext, Normalized, with_copied_inputs
from lightning_fax.focus._color import Grayscale
from lightning_fax.focus._functions import as_batch_focus
from lightning_fax.focus._hide import Hide
from lightning_fax.focus._photometric import Blur, FixedExposure

# A config may give the classes that are named here, and their subclasses, by their short names.
AnyFocus = BatchFocus | Grayscale | Hide | Blur | FixedExposure | Callable[..., Any]
_ONE_CLASS = 16  # rows; a shuffled batch of fewer is often of one class


class Swapped(BatchFocus):
    """Give each sample the part that ``focus`` removes from another sample, so that the shortcut says nothing.

    The other sample comes from the same batch, so the training data must be shuffled. What is swapped depends on the
    focus: columns, pixels or tokens (``Hide``, ``Words``), hue and saturation (the colour focuses), fine texture
    (``Blur``), brightness and contrast (``FixedExposure``) or the background (``Foreground``). For a focus of your own,
    sample i becomes focused(i) + full(j) - focused(j); integer inputs get j's values wherever the focus changes them.

    Args:
        focus: A focus that hides the shortcut. A random focus of your own is applied as it is, with no swap.

    Raises:
        ValueError: If ``focus`` mixes samples and removes nothing, as ``MixUp`` and ``CutMix`` do.

    Examples:
        >>> rows = torch.tensor([[1, 10], [2, 20]])
        >>> Swapped(Hide(columns=0))((rows,), FocusContext(0.0, torch.Generator()))[0].tolist()
        [[2, 10], [1, 20]]
    """

    def __init__(self, focus: AnyFocus) -> None:
        if as_batch_focus(focus).changes_targets:
            raise UsageError(
                f"{type(focus).__name__} mixes samples and removes nothing, so there is nothing to swap."
            )
        self.focus = focus

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        size = rows.count(context.inputs(batch))
        if size == 1:  # an epoch's last batch may have no donor
            return as_batch_focus(self.focus)(batch, context)
        order = torch.randperm(size, generator=context.generator)
        donors = order.roll(1)[order.argsort()]  # one cycle, so that no sample is its own donor
        return self._swap(batch, rows.take(batch, size, donors), context)

    def _swap(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        return as_batch_focus(self.focus)._swap(batch, donors, context)

    def _check_values(self, batch: Any, context: FocusContext) -> None:
        as_batch_focus(self.focus)._check_values(batch, context)
        key, size = context.target_keys[0], rows.count(context.inputs(batch))
        targets = fields.get(batch, key) if fields.has(batch, key) else None
        if size == 1 or (
            size >= _ONE_CLASS and isinstance(targets, Tensor) and (targets == targets[:1]).all()
        ):
            warnings.warn(
                "Swapped takes its donors from the same batch, and the first batch has only one class. If the "
                "training data is sorted, the shortcut stays: use `shuffle=True`, and batches of several samples.",
                stacklevel=2,
            )


class Compose(BatchFocus):
    """Apply several focuses one after another, for data with several shortcuts.

    Args:
        focuses: Built-in focuses, functions or transforms.

    Raises:
        ValueError: If ``focuses`` is empty or is not a list.

    Examples:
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
            batch = part(
                with_copied_inputs(batch, context), context
            )  # the last result may be an expanded view
        return batch

    def clean(self, batch: Any, context: FocusContext) -> Any:
        for part in self._parts():
            batch = part.clean(batch, context)
        return batch

    def _swap(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        for part in self._parts():
            batch = part._swap(batch, donors, context)
        return batch

    def _check_values(self, batch: Any, context: FocusContext) -> None:
        for part in self._parts():
            part._check_values(batch, context)
            batch = part(with_copied_inputs(batch, context), context)

    def _parts(self) -> list[BatchFocus]:
        return [as_batch_focus(focus) for focus in self.focuses]


def without_swapping(focus: Any) -> Any:
    """Return the focus that only hides what ``focus`` swaps or hides."""
    if isinstance(focus, Compose):
        return Compose([without_swapping(part) for part in focus.focuses])
    return without_swapping(focus.focus) if isinstance(focus, Swapped) else focus


def normalization_of(focus: Any) -> Normalized | None:
    """Return the first part of ``focus`` that was told the inputs' normalisation."""
    focus = without_swapping(focus)
    if isinstance(focus, Compose):
        return next(filter(None, map(normalization_of, focus.focuses)), None)
    return focus if isinstance(focus, Normalized) and focus.mean is not None else None
