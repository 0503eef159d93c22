"""Mixup and CutMix as focuses, after appendix C of the Focus-and-eXpand paper."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data import fields
from lightning_fax._util.checks import UsageError, count
from lightning_fax.focus._base import BatchFocus, FocusContext, beside, describe


class _PairedRows(BatchFocus):
    """The base class of the focuses that combine each sample, and its targets, with another of the batch."""

    changes_targets = True

    def __init__(self, num_classes: int) -> None:
        self.num_classes = count("num_classes", num_classes, low=2)

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        generator = context.generator
        share = (1 - context.alpha) * float(torch.rand((), generator=generator)) + context.alpha
        partners = beside(inputs, torch.randperm(len(inputs), generator=generator))
        combined, share = self._combine(inputs, inputs[partners], share, generator)
        changes = {context.input_key: combined}
        for key, targets in self._soft_targets(batch, context).items():
            changes[key] = targets[partners].lerp(targets, share)
        return fields.replace(batch, changes)

    def clean(self, batch: Any, context: FocusContext) -> Any:
        return fields.replace(batch, self._soft_targets(batch, context))

    def check_values(self, batch: Any, context: FocusContext) -> None:
        name = type(self).__name__
        inputs = context.inputs(batch)
        if not isinstance(inputs, Tensor):
            raise UsageError(
                f"{name} needs a tensor of inputs, but got {describe(inputs)}. Check `input_key`."
            )
        for key in context.target_keys:
            targets = fields.get(batch, key, "target_key")
            if not self._can_mix(targets):
                raise UsageError(
                    f"{name} needs class indices from 0 to {self.num_classes - 1}, or "
                    f"probabilities of shape (N, {self.num_classes}), but field {key!r} "
                    f"({describe(targets)}) holds something else. Check `num_classes` and "
                    "`target_key`."
                )

    @abstractmethod
    def _combine(
        self, inputs: Tensor, others: Tensor, share: float, generator: torch.Generator
    ) -> tuple[Tensor, float]:
        """Return the combined inputs, and the share that ``inputs`` really has in them."""

    def _soft_targets(self, batch: Any, context: FocusContext) -> dict[fields.Key, Tensor]:
        """Return each field of targets as class probabilities."""
        dtype = torch.promote_types(context.inputs(batch).dtype, torch.float32)
        soft = {}
        for key in context.target_keys:
            targets = fields.get(batch, key, "target_key")
            if targets.ndim != 2:
                targets = F.one_hot(targets.long(), self.num_classes)
            soft[key] = targets.to(dtype)
        return soft

    def _can_mix(self, targets: Any) -> bool:
        if not isinstance(targets, Tensor):
            return False
        if targets.ndim == 1 and not targets.is_floating_point():
            return bool(((targets >= 0) & (targets < self.num_classes)).all())
        return targets.shape[1:] == (self.num_classes,)


class MixUp(_PairedRows):
    """Mixup (Zhang et al., 2018) that fades out as alpha grows.

    A batch is left as it is with probability alpha. Otherwise each sample keeps the share (1 - alpha) * u + alpha of
    itself, with u uniform on (0, 1), and takes the rest from another sample. Your module always gets the targets as
    class probabilities of shape (N, K).

    Args:
        num_classes: The number of classes, K.

    Raises:
        ValueError: When the inputs are not floating-point, or the targets are neither class indices nor probabilities.

    Examples:
        >>> batch = torch.rand(4, 8), torch.tensor([0, 1, 2, 0])
        >>> MixUp(num_classes=3)(batch, FocusContext(0.0, torch.Generator()))[1].shape
        torch.Size([4, 3])
    """

    def _combine(
        self, inputs: Tensor, others: Tensor, share: float, generator: torch.Generator
    ) -> tuple[Tensor, float]:
        if not inputs.is_floating_point():
            raise UsageError(
                f"MixUp cannot interpolate {inputs.dtype} inputs. Convert them to float first."
            )
        return others.lerp(inputs, share), share


class CutMix(_PairedRows):
    """CutMix (Yun et al., 2019) that fades out as alpha grows.

    It works like ``MixUp``, but the other image's share is a box that is pasted in. The targets are mixed by the area
    of that box, after it has been clipped to the image.

    Args:
        num_classes: The number of classes, K.

    Raises:
        ValueError: When the inputs are not images, or the targets are neither class indices nor probabilities.

    Examples:
        >>> batch = torch.rand(4, 3, 8, 8), torch.tensor([0, 1, 2, 0])
        >>> CutMix(num_classes=3)(batch, FocusContext(0.0, torch.Generator()))[1].shape
        torch.Size([4, 3])
    """

    def _combine(
        self, inputs: Tensor, others: Tensor, share: float, generator: torch.Generator
    ) -> tuple[Tensor, float]:
        if inputs.ndim < 4:
            raise UsageError(
                "CutMix needs images of shape (N, C, H, W), but the inputs have "
                f"{describe(inputs)}."
            )
        side = math.sqrt(1 - share)
        rows = _random_span(inputs.shape[-2], side, generator)
        columns = _random_span(inputs.shape[-1], side, generator)
        box = others[..., rows, columns]
        combined = inputs.clone()
        combined[..., rows, columns] = box
        return combined, 1 - box.numel() / inputs.numel()


def _random_span(size: int, share: float, generator: torch.Generator) -> slice:
    """Return a span around a random centre that covers ``share`` of a side, or less where it meets an edge."""
    center = int(torch.randint(size, (), generator=generator))
    half = int(size * share) // 2
    return slice(max(center - half, 0), center + half)
