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
    # Only the run of `pad_id` at the end is padding.
    return (ids != pad_id).flip(-1).cumsum(-1).flip(-1) > 0


def with_mask(holder: Any, is_text: Tensor) -> Any:
    """Return a batch, or its inputs, with another attention mask."""
    return fields.replace(holder, {MASK: is_text.to(fields.get(holder, MASK).dtype)})


def is_among(values: Tensor, listed: Collection[int]) -> Tensor:
    """Return what ``torch.isin`` does, which would wait for the device once the list is long."""
    ordered = beside(values, sorted(listed))
    places = torch.searchsorted(ordered, values.long().contiguous())
    return ordered[places.clamp_max(len(ordered) - 1)] == values


def spliced(
    ids: Tensor,
    is_text: Tensor,
    is_removed: Tensor,
    donor_ids: Tensor,
    is_given: Tensor,
    pad_id: int,
) -> tuple[Tensor, Tensor]:
    """Return each text with its donor's given tokens in place of its removed ones, and the new mask of its tokens.

    With equally many, each token takes its counterpart's place. Otherwise the removed tokens are cut out and the given
    ones are inserted, so that nothing shows how many the text had.
    """
    given_first = donor_ids.gather(-1, (~is_given).byte().argsort(dim=-1, stable=True))
    counterparts = (is_removed.cumsum(-1) - 1).clamp(0, donor_ids.shape[-1] - 1)
    replaced = torch.where(is_removed, given_first.gather(-1, counterparts), ids)

    joined, length = _inserted(ids, is_text & ~is_removed, donor_ids, is_given)
    width = ids.shape[-1]
    pads_on_left = (~is_text[..., 0]).any()
    places = torch.arange(width, device=ids.device) - (width - length) * pads_on_left
    is_filled = (places >= 0) & (places < length)
    padded = joined.gather(-1, places.clamp_min(0)).masked_fill(~is_filled, pad_id)

    equally_many = is_removed.sum(-1, keepdim=True) == is_given.sum(-1, keepdim=True)
    return (
        torch.where(equally_many, replaced, padded),
        torch.where(equally_many, is_text, is_filled),
    )


def _inserted(
    ids: Tensor, is_kept: Tensor, donor_ids: Tensor, is_given: Tensor
) -> tuple[Tensor, Tensor]:
    """Return rows that start with the kept and the given tokens, and how many those are.

    The given tokens go where the donor has its first, but before the text's last token, which may mark its end. A text
    that grows too long loses the tokens before that one.
    """
    width = ids.shape[-1]
    num_given = is_given.sum(-1, keepdim=True)
    rank = is_kept.cumsum(-1) - 1
    last_rank = rank[..., -1:]
    is_kept = is_kept & ((rank < width - num_given - 1) | (rank == last_rank))
    entry = torch.minimum(is_given.byte().argmax(-1, keepdim=True), last_rank)

    # Kept tokens get odd sort keys, and the given ones an even key between two of those.
    unused = 2 * width + 2
    keys = [torch.where(is_kept, 2 * rank + 1, unused), torch.where(is_given, 2 * entry, unused)]
    order = torch.cat(keys, -1).argsort(dim=-1, stable=True)
    length = (is_kept.sum(-1, keepdim=True) + num_given).clamp_max(width)
    return torch.cat([ids, donor_ids], -1).gather(-1, order), length
