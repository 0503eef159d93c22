"""The hook on the head that mixes each pair's features. After FaX, it mirrors them first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._core.mirroring import mirrored
from lightning_fax._core.paired_dropout import PairedDropout
from lightning_fax._extract.head import Head
from lightning_fax._lightning.changes import Changes
from lightning_fax._selmix.pairs import mix_pairs


class FeatureMixer:
    """It works between ``arm`` and ``disarm``. ``mixed`` says whether it has run since it was last armed."""

    def __init__(self, head: Head, mirror_scale: float | None, changes: Changes) -> None:
        self._head, self._mirror_scale, self.mixed = head, mirror_scale, False
        self._betas: Tensor | None = None
        self._dropout = None if mirror_scale is None else PairedDropout(head.model, changes)
        eager: Callable[..., Any] = torch.compiler.disable
        changes.enter_context(head.layer.register_forward_pre_hook(eager(self._mix)))

    def arm(self, betas: Tensor) -> None:
        self._betas, self.mixed = betas, False
        if self._dropout:
            self._dropout.rows = len(betas)

    def disarm(self) -> None:
        self._betas = None
        if self._dropout:
            self._dropout.rows = None

    def _mix(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self._betas is None or not args:
            return None
        self._head.check_features(args[0], len(self._betas))
        self.mixed = True
        full, focused = args[0].chunk(2)
        features = args[0] if self._mirror_scale is None else mirrored(full, focused, self._mirror_scale)
        return (mix_pairs(features, self._betas), *args[1:])
