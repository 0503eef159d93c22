"""Finding tokens in padded texts, and swapping them between texts that may have any number of them."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields
from lightning_fax.focus._base import beside

MASK = "attention_mask"


def is_not_padding(ids: Tensor, pad_id: int, *holders: Any) -> Tensor:
    """Mark the tokens of each text, by the attention mask of the first holder that has one, or else by ``pad_id``."""
    for holder in holders:
        if fields.has(holder, MASK):
            return fields.get(holder, MASK) != 0
    return (ids != pad_id).flip(-1).cumsum(-1).flip(-1) > 0


def is_among(values: Tensor, listed: Collection[int]) -> Tensor:
    """Like ``torch.isin``, which waits for the device once the list is long."""
    ordered = beside(values, sorted(listed))
    return (
        ordered[
            torch.searchsorted(ordered, values.long().contiguous()).clamp_max(len(ordered) - 1)
        ]
        == values
    )


def spliced(
    own: Tensor, mine: Tensor, real: Tensor, other: Tensor, theirs: Tensor, pad: int
) -> tuple[Tensor, Tensor]:
    """Return the ids ``own`` with the donor's hidden tokens in place of their own, and which of them are no padding.

    With equally many, each takes its counterpart's place. Otherwise the text's own go, and the donor's come in where
    the donor has its first, but before the text's last token, which may mark its end. A text that grows too long
    loses the tokens before that one. Nothing is left to show how many the text had.
    """
    width, places = own.shape[-1], torch.arange(own.shape[-1], device=own.device)
    kept, given = real & ~mine, theirs.sum(-1, keepdim=True)
    in_order = other.gather(-1, (~theirs).byte().argsort(dim=-1, stable=True))
    replaced = torch.where(
        mine, in_order.gather(-1, (mine.cumsum(-1) - 1).clamp(0, other.shape[-1] - 1)), own
    )

    rank, length = kept.cumsum(-1) - 1, kept.sum(-1, keepdim=True)
    kept &= (rank < width - given - 1) | (rank == length - 1)
    entry = torch.minimum(theirs.byte().argmax(-1, keepdim=True), length - 1)
    last = 2 * width + 2
    order = torch.cat(
        [torch.where(kept, 2 * rank + 1, last), torch.where(theirs, 2 * entry, last)], -1
    )
    joined = torch.cat([own, other], -1).gather(-1, order.argsort(dim=-1, stable=True))
    total = (kept.sum(-1, keepdim=True) + given).clamp_max(width)
    places = places - (width - total) * (~real[..., 0]).any()  # a tokeniser may pad on the left
    filled = (places >= 0) & (places < total)
    joined = joined.gather(-1, places.clamp_min(0)).masked_fill(~filled, pad)

    equal = mine.sum(-1, keepdim=True) == given
    return torch.where(equal, replaced, joined), torch.where(equal, real, filled)
