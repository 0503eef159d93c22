"""Giving a head new weights, with one check that the model then predicts as was assumed."""

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._core.logits import by_class, ranks_alike
from lightning_fax._extract.head import Head
from lightning_fax._extract.runner import Read, Runner
from lightning_fax._lightning.changes import Changes

_CHECKED_ROWS = 128


def linear_logits(head: Head, features: Tensor, weights: Mapping[str, Tensor] | None = None) -> Tensor:
    """Return f W^T + b on the host, with the head's own weights or with others."""
    given: Any = weights or {"weight": head.layer.weight, "bias": head.layer.bias}
    weight, *bias = (
        given[k].detach().to(features.device).float() for k in ("weight", "bias") if given.get(k) is not None
    )
    return by_class(F.linear(features.float(), weight, *bias), len(features)).cpu()


def check_linear(head: Head, read: Read, weights: Mapping[str, Tensor] | None = None) -> None:
    """Refuse a model whose logits do not rank the classes as f W^T + b does."""
    assert read.features is not None
    if not ranks_alike(linear_logits(head, read.features, weights).to(read.features.dtype), read.logits):
        raise head.not_linear()


def replace_head(
    head: Head, weights: Mapping[str, Tensor], run: Callable[[], AbstractContextManager[Runner]], loader: Iterable[Any]
) -> None:
    """Copy ``weights`` ("weight", and maybe "bias") into the head. On a mismatch or an error, the old ones stay.

    Args:
        head: The head to change.
        weights: Its new parameters.
        run: Opens ``running`` with that head.
        loader: Held-out batches, whose first few run before and after the change.
    """
    batches = list(itertools.islice(loader, -(-_CHECKED_ROWS // (getattr(loader, "batch_size", None) or 32))))
    with run() as runner:
        before = list(runner.read(copy.deepcopy(batches)))  # hooks and steps may work in place
    with Changes() as changes, torch.no_grad():
        for name, value in weights.items():
            parameter = getattr(head.layer, name)
            changes.callback(parameter.detach().copy_, parameter.detach().clone())
            parameter.copy_(value)
        with run() as runner:
            for old, new in zip(before, list(runner.read(batches)), strict=True):
                check_linear(head, new._replace(features=old.features), weights)
        changes.pop_all()
