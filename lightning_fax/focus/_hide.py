"""The focus for a shortcut in a known place: some columns, a part of the image, or some tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields
from lightning_fax._util.checks import UsageError, count
from lightning_fax.focus._base import FocusContext, Normalized, beside, describe, per_channel
from lightning_fax.focus._tokens import MASK, is_among, is_not_padding, spliced


class Hide(Normalized):
    """Put one value in place of some columns, a region or the border of an image, or some tokens.

    Give exactly one of ``columns``, ``region``, ``border``, ``token_ids`` and ``positions``. Inside ``Swapped``, each
    sample gets another sample's values there. To hide words by their text, use ``Words``.

    Args:
        columns: Indices into the last dimension.
        region: (top, left, height, width) in pixels, as in torchvision. A negative top or left counts from the end.
        border: The width, in pixels, of a frame along all four edges of an image.
        token_ids: The ids of tokens to hide wherever they stand. The attention mask is not changed.
        positions: The places of tokens to hide in each text. 0 is the first token and -1 the last, padding aside.
        fill: The value to put there, or one for each column or channel. For tokens it is an id, such as that of the
            tokenizer's mask token.
        key: The field to change, where the inputs have several. For tokens it is "input_ids" by default.
        pad_id: The id that pads a text. When tokens are swapped, an ``attention_mask`` beside them is updated too.
        mean: The mean of each channel of normalised images. ``fill`` is then a colour, so that 0 is black.
        std: The standard deviation of each channel, to go with ``mean``.

    Raises:
        ValueError: If not exactly one place is given, or when the inputs do not have that place.

    Examples:
        >>> Hide(columns=[0])(torch.tensor([[7.0, 8.0]]))
        tensor([[0., 8.]])
        >>> Hide(border=1)(torch.ones(1, 3, 3)).tolist()
        [[[0.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 0.0]]]
        >>> Hide(token_ids=[7, 9], fill=1)(torch.tensor([[7, 8, 9]]))
        tensor([[1, 8, 1]])
    """

    border: int = 0  # defaults for objects that were pickled before these options existed
    positions: tuple[int, ...] = ()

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
        border: int | None = None,
        positions: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(mean=mean, std=std)
        if (
            sum(place is not None for place in (columns, region, border, token_ids, positions))
            != 1
        ):
            raise UsageError(
                "Hide needs exactly one of `columns`, `region`, `border`, `token_ids` and `positions`. "
                "Join several with Compose."
            )
        self.columns, self.region = (
            whole_numbers("columns", columns),
            whole_numbers("region", region),
        )
        self.token_ids, self.positions = (
            whole_numbers("token_ids", token_ids),
            whole_numbers("positions", positions),
        )
        self.border = 0 if border is None else count("border", border)
        self.fill, self.key, self.pad_id = fill, key, count("pad_id", pad_id, low=0)
        if self.region and (len(self.region) != 4 or min(self.region[2:]) < 1):
            raise UsageError(
                f"`region` must be (top, left, height, width), with sides from 1 up, but is {region!r}."
            )
        if mean is not None and not (self.region or self.border):
            raise UsageError(
                "`mean` and `std` go with `region` or `border`. For columns, give `fill` in the inputs' own units."
            )
        if self._hides_tokens:
            self.fill = count("fill", fill, low=0)
        if self.columns and torch.as_tensor(fill).numel() not in (1, len(self.columns)):
            raise UsageError(
                f"`fill` must be one value, or one for each of the {len(self.columns)} `columns`."
            )

    @property
    def _hides_tokens(self) -> bool:
        return bool(self.token_ids or self.positions)

    def __call__(self, inputs: Any) -> Any:
        values = self._values(inputs)
        if self._hides_tokens:
            hidden = self._is_hidden(values, self._is_text(values, inputs))
            return self._with_values(inputs, values.masked_fill(hidden, self.fill))  # type: ignore[arg-type]
        if not values.is_floating_point() and torch.as_tensor(self.fill).double().frac().any():
            raise UsageError(
                f"`fill` is {self.fill!r}, which {values.dtype} inputs cannot hold. Give whole numbers."
            )
        places, hidden = self._places(values), values.clone()
        for place in places:
            if self.columns:
                hidden[place] = beside(values, self.fill, values.dtype)
            else:
                hidden[place] = self._redone(per_channel("fill", self.fill, values), values)
        return self._with_values(inputs, hidden)

    def _swap(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        if self._hides_tokens:
            return self._with_tokens_of(batch, donors, context)
        inputs = context.inputs(batch)
        own, other = self._values(inputs), self._values(context.inputs(donors))
        swapped = own.clone()
        for place, donors_place in zip(self._places(own), self._places(other), strict=True):
            part = other[donors_place]
            for dim, size in enumerate(own[place].shape):
                if (
                    part.shape[dim] != size
                ):  # a shorter series or edge is repeated, and a longer one is cut
                    part = part.index_select(
                        dim, torch.arange(size, device=own.device) % part.shape[dim]
                    )
            swapped[place] = part
        return context.with_inputs(batch, self._with_values(inputs, swapped))

    def _with_tokens_of(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        inputs, donors_inputs = context.inputs(batch), context.inputs(donors)
        own, other = self._values(inputs), self._values(donors_inputs)
        is_text = self._is_text(own, inputs, batch)
        given = self._is_hidden(other, self._is_text(other, donors_inputs, donors))
        ids, is_text = spliced(
            own, self._is_hidden(own, is_text) & is_text, is_text, other, given, self.pad_id
        )
        inputs = self._with_values(inputs, ids)
        if fields.has(inputs, MASK):
            inputs = fields.replace(inputs, {MASK: is_text.to(fields.get(inputs, MASK).dtype)})
        elif fields.has(batch, MASK):
            batch = fields.replace(batch, {MASK: is_text.to(fields.get(batch, MASK).dtype)})
        return context.with_inputs(batch, inputs)

    def _is_text(self, ids: Tensor, *holders: Any) -> Tensor:
        if ids.is_floating_point():
            raise UsageError(
                f"Hiding tokens needs integer inputs, but they are {ids.dtype}. Check `input_key`."
            )
        return is_not_padding(ids, self.pad_id, *holders)

    def _is_hidden(self, ids: Tensor, is_text: Tensor) -> Tensor:
        if self.token_ids:
            return is_among(ids, self.token_ids)
        from_start = is_text.cumsum(-1) - 1
        from_end = from_start - is_text.sum(-1, keepdim=True)
        return is_text & (
            is_among(from_start, self.positions) | is_among(from_end, self.positions)
        )

    def _places(self, values: Tensor) -> list[tuple[Any, ...]]:
        """Return indices into ``values`` that together cover the hidden part."""
        if self.columns:
            if (
                values.ndim < 2
                or not -values.shape[-1]
                <= min(self.columns)
                <= max(self.columns)
                < values.shape[-1]
            ):
                raise UsageError(
                    f"Inputs of {describe(values)} lack some of the `columns` {list(self.columns)}."
                )
            return [(..., beside(values, self.columns))]
        if self.border:
            if values.ndim < 3 or 2 * self.border >= min(values.shape[-2:]):
                raise UsageError(
                    f"A `border` of {self.border} pixels leaves nothing of inputs of {describe(values)}."
                )
            edges = slice(self.border), slice(-self.border, None)
            return [
                *((..., edge, slice(None)) for edge in edges),
                *((..., edge) for edge in edges),
            ]
        if values.ndim >= 3:
            sides = zip(self.region[:2], self.region[2:], values.shape[-2:], strict=True)
            spans = [(start + side * (start < 0), length, side) for start, length, side in sides]
            if all(0 <= start <= side - length for start, length, side in spans):
                return [(..., *(slice(start, start + length) for start, length, _ in spans))]
        raise UsageError(
            f"The `region` {self.region} (top, left, height, width) does not lie within inputs of {describe(values)}. "
            "Give it in the pixels that the model gets, after any resizing."
        )

    def _key(self, inputs: Any) -> int | str | None:
        return (
            "input_ids"
            if self.key is None and self._hides_tokens and isinstance(inputs, Mapping)
            else self.key
        )

    def _values(self, inputs: Any) -> Tensor:
        values = inputs if (key := self._key(inputs)) is None else fields.get(inputs, key, "key")
        if not isinstance(values, Tensor):
            raise UsageError(
                f"Hide needs a tensor, but got {describe(values)}. Check `input_key`, or pass `key`."
            )
        return values

    def _with_values(self, inputs: Any, values: Tensor) -> Any:
        return (
            values if (key := self._key(inputs)) is None else fields.replace(inputs, {key: values})
        )


def whole_numbers(name: str, given: Any) -> tuple[int, ...]:
    if given is None:
        return ()
    values = given.tolist() if hasattr(given, "tolist") else given
    values = list(values) if isinstance(values, Sequence | set) else [values]
    values = [value.item() if hasattr(value, "item") else value for value in values]
    if not values or any(type(value) is not int for value in values):
        raise UsageError(
            f"`{name}` must hold whole numbers, not names or a mask, and at least one, but is {given!r}."
        )
    return tuple(values)
