"""The focus for a shortcut in a known place: some columns, a region of the image, or some words."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._core import fields
from lightning_fax._core.checks import UsageError, count
from lightning_fax.focus._base import FocusContext, Normalized, describe, per_channel
from lightning_fax.focus._tokens import spliced

_MASK = "attention_mask"


class Hide(Normalized):
    """Put one value in place of some columns, a region or some tokens. Give one of the three.

    >>> Hide(columns=[0])(torch.tensor([[7.0, 8.0]]))
    tensor([[0., 8.]])
    >>> Hide(token_ids=[7, 9], fill=1)(torch.tensor([[7, 8, 9]]))
    tensor([[1, 8, 1]])

    Args:
        columns: Positions in the last dimension.
        region: (top, left, height, width) in pixels, as in torchvision. A negative top or left counts from the end.
        token_ids: Ids to hide wherever they stand. The attention mask is kept.
        fill: The value, or one for each column or channel. For tokens, an id such as the tokeniser's mask token.
        key: The field to change, where the inputs have several. For tokens it is "input_ids" by default.
        pad_id: For swapping tokens: the id that pads a text. An `attention_mask` beside the ids is kept in step.
        mean: The per-channel mean of normalised images. ``fill`` is then a colour, so that 0 is black.
        std: The per-channel standard deviation that goes with ``mean``.
    """

    def __init__(
        self,
        *,
        columns: int | Sequence[int] | None = None,
        region: Sequence[int] | None = None,
        token_ids: int | Sequence[int] | None = None,
        fill: float | Sequence[float] = 0,
        key: int | str | None = None,
        pad_id: int = 0,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        super().__init__(mean=mean, std=std)
        if sum(place is not None for place in (columns, region, token_ids)) != 1:
            raise UsageError("Hide needs exactly one of `columns`, `region` and `token_ids`. Join several by Compose.")
        self.columns, self.region = _whole_numbers("columns", columns), _whole_numbers("region", region)
        self.token_ids, self.fill, self.key = _whole_numbers("token_ids", token_ids), fill, key
        self.pad_id = count("pad_id", pad_id, low=0)
        if self.region and (len(self.region) != 4 or min(self.region[2:]) < 1):
            raise UsageError(f"`region` must be (top, left, height, width), with sides from 1 up, but is {region!r}.")
        if mean is not None and not self.region:
            raise UsageError("`mean` and `std` go with `region`. For columns, give `fill` in the inputs' own units.")
        if self.token_ids:
            self.fill = count("fill", fill, low=0)
        if self.columns and torch.as_tensor(fill).numel() not in (1, len(self.columns)):
            raise UsageError(f"`fill` must be one value, or one for each of the {len(self.columns)} `columns`.")

    def __call__(self, inputs: Any) -> Any:
        values = self._values(inputs)
        if self.token_ids:
            return self._with_values(inputs, values.masked_fill(self._is_hidden(values), self.fill))  # type: ignore[arg-type]
        if not values.is_floating_point() and torch.as_tensor(self.fill).double().frac().any():
            raise UsageError(f"`fill` is {self.fill!r}, which {values.dtype} inputs cannot hold. Give whole numbers.")
        place, hidden = self._place(values), values.clone()
        if self.region:
            hidden[place] = self._redone(per_channel("fill", self.fill, values), values)
        else:
            hidden[place] = _beside(values, self.fill, values.dtype)
        return self._with_values(inputs, hidden)

    def _swap(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        own, other = self._values(inputs), self._values(context.inputs(donors))
        if self.token_ids:
            return self._with_words_of(batch, other, context)
        swapped, part = own.clone(), other[self._place(other)]
        for dim in range(1, own.ndim - 1) if self.columns else ():  # a shorter series is repeated, a longer one cut
            part = part.index_select(dim, torch.arange(own.shape[dim], device=own.device) % part.shape[dim])
        swapped[self._place(own)] = part
        return context.with_inputs(batch, self._with_values(inputs, swapped))

    def _with_words_of(self, batch: Any, other: Tensor, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        own = self._values(inputs)
        holder = next((part for part in (inputs, batch) if fields.has(part, _MASK)), None)
        mask = None if holder is None else fields.get(holder, _MASK)
        real = (own != self.pad_id).flip(-1).cumsum(-1).flip(-1) > 0 if mask is None else mask != 0
        ids, real = spliced(own, self._is_hidden(own) & real, real, other, self._is_hidden(other), self.pad_id)
        inputs = self._with_values(inputs, ids)
        if mask is not None and holder is not batch:
            inputs = fields.replace(inputs, {_MASK: real.to(mask.dtype)})
        elif mask is not None:
            batch = fields.replace(batch, {_MASK: real.to(mask.dtype)})
        return context.with_inputs(batch, inputs)

    def _is_hidden(self, ids: Tensor) -> Tensor:
        if ids.is_floating_point():
            raise UsageError(f"`token_ids` needs integer inputs, but they are {ids.dtype}. Check `input_key`.")
        listed = _beside(ids, sorted(self.token_ids))  # `isin` waits for the device, once the list is long
        return listed[torch.searchsorted(listed, ids.long().contiguous()).clamp_max(len(listed) - 1)] == ids

    def _place(self, values: Tensor) -> tuple[Any, ...]:
        if self.columns:
            if values.ndim < 2 or not -values.shape[-1] <= min(self.columns) <= max(self.columns) < values.shape[-1]:
                raise UsageError(f"Inputs of {describe(values)} lack some of the `columns` {list(self.columns)}.")
            return ..., _beside(values, self.columns)
        if values.ndim >= 3:
            sides = zip(self.region[:2], self.region[2:], values.shape[-2:], strict=True)
            spans = [(start + side * (start < 0), length, side) for start, length, side in sides]
            if all(0 <= start <= side - length for start, length, side in spans):
                return ..., *(slice(start, start + length) for start, length, _ in spans)
        raise UsageError(
            f"The `region` {self.region} (top, left, height, width) does not lie within inputs of {describe(values)}. "
            "Give it in the pixels that the model gets, after any resizing."
        )

    def _key(self, inputs: Any) -> int | str | None:
        return "input_ids" if self.key is None and self.token_ids and isinstance(inputs, Mapping) else self.key

    def _values(self, inputs: Any) -> Tensor:
        values = inputs if (key := self._key(inputs)) is None else fields.get(inputs, key, "key")
        if not isinstance(values, Tensor):
            raise UsageError(f"Hide needs a tensor, but got {describe(values)}. Check `input_key`, or pass `key`.")
        return values

    def _with_values(self, inputs: Any, values: Tensor) -> Any:
        return values if (key := self._key(inputs)) is None else fields.replace(inputs, {key: values})


def _beside(like: Tensor, values: Any, dtype: torch.dtype = torch.long) -> Tensor:
    return torch.tensor(values, dtype=dtype).to(like.device, non_blocking=like.is_cuda)


def _whole_numbers(name: str, given: Any) -> tuple[int, ...]:
    if given is None:
        return ()
    values = given.tolist() if hasattr(given, "tolist") else given
    values = list(values) if isinstance(values, Sequence | set) else [values]
    values = [value.item() if hasattr(value, "item") else value for value in values]
    if not values or any(type(value) is not int for value in values):
        raise UsageError(f"`{name}` must hold whole numbers, not names or a mask, and at least one, but is {given!r}.")
    return tuple(values)
