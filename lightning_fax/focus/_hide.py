"""The focus for a shortcut in a known place: some columns, a part of the image, or some tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields
from lightning_fax._util.checks import UsageError, count
from lightning_fax.focus._base import FocusContext, Normalized, beside, describe, per_channel
from lightning_fax.focus._tokens import MASK, is_among, is_not_padding, spliced, with_mask

# An index into a tensor.
Place = tuple[Any, ...]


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
        places = columns, region, border, token_ids, positions
        if sum(place is not None for place in places) != 1:
            raise UsageError(
                "Hide needs exactly one of `columns`, `region`, `border`, `token_ids` and "
                "`positions`. Join several with Compose."
            )
        self.columns = whole_numbers("columns", columns)
        self.region = whole_numbers("region", region)
        self.token_ids = whole_numbers("token_ids", token_ids)
        self.positions = whole_numbers("positions", positions)
        self.border = None if border is None else count("border", border)
        self.fill: Any = count("fill", fill, low=0) if self._hides_tokens else fill
        self.key = key
        self.pad_id = count("pad_id", pad_id, low=0)
        if self.region and (len(self.region) != 4 or min(self.region[2:]) < 1):
            raise UsageError(
                "`region` must be (top, left, height, width), with sides from 1 up, but is "
                f"{region!r}."
            )
        if mean is not None and not (self.region or self.border):
            raise UsageError(
                "`mean` and `std` go with `region` or `border`. For columns, give `fill` in the "
                "inputs' own units."
            )
        if self.columns and torch.as_tensor(fill).numel() not in (1, len(self.columns)):
            raise UsageError(
                f"`fill` must be one value, or one for each of the {len(self.columns)} `columns`."
            )

    def __call__(self, inputs: Any) -> Any:
        values = self._values(inputs)
        if self._hides_tokens:
            is_hidden = self._is_hidden(values, self._is_text(values, inputs))
            return self._with_values(inputs, values.masked_fill(is_hidden, self.fill))
        places = self._places(values)
        fill = self._fill_for(values)
        hidden = values.clone()
        for place in places:
            hidden[place] = fill
        return self._with_values(inputs, hidden)

    def swap_removed_part(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        if self._hides_tokens:
            return self._swap_tokens(batch, donors, context)
        inputs = context.inputs(batch)
        swapped = self._values(inputs).clone()
        given = self._values(context.inputs(donors))
        for place, donors_place in zip(self._places(swapped), self._places(given), strict=True):
            swapped[place] = _tiled(given[donors_place], swapped[place].shape)
        return context.with_inputs(batch, self._with_values(inputs, swapped))

    # The field that is changed

    def _key(self, inputs: Any) -> int | str | None:
        if self.key is None and self._hides_tokens and isinstance(inputs, Mapping):
            return "input_ids"
        return self.key

    def _values(self, inputs: Any) -> Tensor:
        key = self._key(inputs)
        values = inputs if key is None else fields.get(inputs, key)
        if not isinstance(values, Tensor):
            raise UsageError(
                f"Hide needs a tensor, but got {describe(values)}. Check `input_key`, or pass "
                "`key`."
            )
        return values

    def _with_values(self, inputs: Any, values: Tensor) -> Any:
        key = self._key(inputs)
        return values if key is None else fields.replace(inputs, {key: values})

    # Columns and pixels

    def _fill_for(self, values: Tensor) -> Tensor:
        if not values.is_floating_point() and torch.as_tensor(self.fill).double().frac().any():
            raise UsageError(
                f"`fill` is {self.fill!r}, which {values.dtype} inputs cannot hold. Give whole "
                "numbers."
            )
        if self.columns:
            return beside(values, self.fill, values.dtype)
        return self._normalize(per_channel("fill", self.fill, values), values)

    def _places(self, values: Tensor) -> list[Place]:
        """Return indices into ``values`` that together cover the hidden part."""
        if self.columns:
            return [_columns_in(values, self.columns)]
        if self.border:
            return _border_of(values, self.border)
        return [_region_in(values, self.region)]

    # Tokens

    @property
    def _hides_tokens(self) -> bool:
        return bool(self.token_ids or self.positions)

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
        is_listed = is_among(from_start, self.positions) | is_among(from_end, self.positions)
        return is_text & is_listed

    def _swap_tokens(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        ids = self._values(inputs)
        is_text = self._is_text(ids, inputs, batch)
        is_removed = self._is_hidden(ids, is_text) & is_text

        donor_inputs = context.inputs(donors)
        donor_ids = self._values(donor_inputs)
        is_given = self._is_hidden(donor_ids, self._is_text(donor_ids, donor_inputs, donors))

        ids, is_text = spliced(ids, is_text, is_removed, donor_ids, is_given, self.pad_id)
        inputs = self._with_values(inputs, ids)
        if fields.has(inputs, MASK):
            inputs = with_mask(inputs, is_text)
        elif fields.has(batch, MASK):
            batch = with_mask(batch, is_text)
        return context.with_inputs(batch, inputs)


def whole_numbers(name: str, given: Any) -> tuple[int, ...]:
    """Return a user's number, list or array as a tuple of ints. None gives an empty one."""
    if given is None:
        return ()
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, Sequence | set):
        values = [values]
    values = [value.item() if hasattr(value, "item") else value for value in values]
    if not values or any(type(value) is not int for value in values):
        raise UsageError(
            f"`{name}` must hold whole numbers, not names or a mask, and at least one, but is "
            f"{given!r}."
        )
    return tuple(values)


def _columns_in(values: Tensor, columns: Sequence[int]) -> Place:
    if values.ndim < 2 or min(columns) < -values.shape[-1] or max(columns) >= values.shape[-1]:
        raise UsageError(
            f"Inputs of {describe(values)} lack some of the `columns` {list(columns)}."
        )
    return ..., beside(values, columns)


def _border_of(images: Tensor, width: int) -> list[Place]:
    if images.ndim < 3 or 2 * width >= min(images.shape[-2:]):
        raise UsageError(
            f"A `border` of {width} pixels leaves nothing of inputs of {describe(images)}."
        )
    first = slice(width)
    last = slice(-width, None)
    return [(..., first, slice(None)), (..., last, slice(None)), (..., first), (..., last)]


def _region_in(images: Tensor, region: Sequence[int]) -> Place:
    top, left, height, width = region
    if images.ndim >= 3:
        image_height, image_width = images.shape[-2:]
        if top < 0:
            top += image_height
        if left < 0:
            left += image_width
        if 0 <= top <= image_height - height and 0 <= left <= image_width - width:
            return ..., slice(top, top + height), slice(left, left + width)
    raise UsageError(
        f"The `region` {region} (top, left, height, width) does not lie within inputs of "
        f"{describe(images)}. Give it in the pixels that the model gets, after any resizing."
    )


def _tiled(part: Tensor, shape: Sequence[int]) -> Tensor:
    """Give a donor's part the sample's shape: a shorter series or edge is repeated, and a longer one is cut."""
    for dim, size in enumerate(shape):
        if part.shape[dim] != size:
            repeating = torch.arange(size, device=part.device) % part.shape[dim]
            part = part.index_select(dim, repeating)
    return part
