"""A refitted head names some of the rows that it learned from, in the last bit of its first weights.

``load_from_checkpoint`` and ``load_state_dict`` run no code of ours, and an extra key would break strict loading. So
the weights are the only place that every way of saving a model keeps. A weight moves by about one part in ten million.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from lightning_fax._data.marks import Marks
from lightning_fax._model.head import Head

_BITS = 32  # for each row that is named; a head with fewer weights can hardly learn rows by heart
_NAMED = 8


def signed(head: Head, rows: Marks) -> Head:
    """Return the head with the signature of these rows, unless it is too small or not in single precision."""
    weight = head.weight
    if weight is None or head.dtype != torch.float32 or len(rows.contents) == 0:
        return head
    names = _names(rows)[: min(_NAMED, weight.numel() // _BITS)]
    bits = (names[:, None] >> torch.arange(_BITS)) & 1
    values = weight.to("cpu", copy=True).contiguous()
    first = values.view(-1).view(torch.int32)[: bits.numel()]
    # A weight of 0 would become a subnormal number, which some processors flush or are slow with.
    first.masked_fill_(first.view(torch.float32) == 0, 1 << 24)
    first.copy_((first & ~1) | bits.flatten())
    return replace(head, weight=values.to(weight.device))


def has_signed(model: nn.Module, rows: Marks, num_classes: int) -> bool:
    """Return whether a head of the model names one of these rows."""
    if len(rows.contents) == 0:
        return False
    names = torch.cat([rows.contents, _name_of_all(rows)]) % 2**_BITS
    for weight in model.parameters():
        if nn.parameter.is_lazy(weight) or weight.dtype != torch.float32:
            continue
        if weight.ndim == 2 and len(weight) in (1, num_classes):
            size = min(_NAMED, weight.numel() // _BITS) * _BITS
            bits = weight.detach().flatten()[:size].cpu().view(torch.int32) & 1
            named = (bits.view(-1, _BITS).long() << torch.arange(_BITS)).sum(1)
            # Round numbers end in zeros, and 0 stands for an unknown row.
            if torch.isin(named[named != 0], names).any():
                return True
    return False


def _names(rows: Marks) -> Tensor:
    """Return the rows to name. Where any row could occur again by chance, only all together are telling."""
    return rows.distinctive[:_NAMED] if len(rows.distinctive) else _name_of_all(rows)


def _name_of_all(rows: Marks) -> Tensor:
    return rows.contents.sum()[None]
