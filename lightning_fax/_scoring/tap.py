"""The hooks on the head: they mix the features of pairs in training, and record features in validation."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_fax._scoring.head import Head
from lightning_fax._selmix.pairs import mix_pairs


class Call(NamedTuple):
    features: Tensor
    output: Tensor


class HeadTap:
    """Does nothing unless it is armed, which lasts for one batch."""

    def __init__(self, head: Head, undo: ExitStack) -> None:
        self.head = head
        self.mixed = False
        self._betas: Tensor | None = None
        self._calls: list[Call] | None = None
        torch.compiler.reset()  # a compiled model that has already run would ignore new hooks
        eager: Callable[..., Any] = torch.compiler.disable
        undo.enter_context(head.layer.register_forward_pre_hook(eager(self._before)))
        undo.enter_context(head.layer.register_forward_hook(eager(self._after)))
        undo.callback(self.disarm)

    def mix(self, betas: Tensor) -> None:
        self._betas, self.mixed = betas, False

    def record(self) -> None:
        self._calls = []

    def disarm(self) -> list[Call]:
        """Return the calls that were recorded."""
        calls, self._calls, self._betas = self._calls, None, None
        return calls or []

    def features(self, calls: list[Call], rows: int) -> Tensor:
        """Return one feature row for each sample: the mean, where test-time augmentation calls the head again."""
        if not calls:
            raise self.not_called()
        for call in calls:
            self._check_shape(call.features, rows)
        return calls[0].features if len(calls) == 1 else torch.stack([call.features for call in calls]).mean(0)

    def not_called(self) -> Exception:
        return self.head.problem(
            "is not called on this batch", "Call it as `head(features)`, not as `F.linear(features, head.weight)`."
        )

    def _before(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self._betas is None or not args:
            return None
        self._check_shape(args[0], len(self._betas))
        self.mixed = True
        return (mix_pairs(args[0], self._betas), *args[1:])

    def _after(self, layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        if self._calls is not None and args:
            self._calls.append(Call(args[0].detach(), output.detach().clone()))  # the user may go on in place

    def _check_shape(self, features: Tensor, rows: int) -> None:
        if features.shape != (rows, self.head.layer.in_features):
            raise self.head.problem(
                f"gets features of shape {tuple(features.shape)} from a batch of {rows} samples",
                "SelMix needs one feature row for each sample, so pool before the head, and call it once a view.",
            )
