"""Mixup and CutMix as focuses, after appendix C of the Focus-and-eXpand paper."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields
from lightning_fax._util.checks import UsageError, count
from lightning_fax.focus._base import BatchFocus, FocusContext, describe


class _PairedRows(BatchFocus):
    changes_targets = True

    def __init__(self, num_classes: int) -> None:
        self.num_classes = count("num_classes", num_classes, low=2)

    @abstractmethod
    def _combine(
        self, inputs: Tensor, others: Tensor, share: float, rng: torch.Generator
    ) -> tuple[Tensor, float]:
        """Return the combined inputs, and the share that ``inputs`` really has in them."""

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        inputs, rng = context.inputs(batch), context.generator
        share = (1 - context.alpha) * float(torch.rand((), generator=rng)) + context.alpha
        order = torch.randperm(len(inputs), generator=rng).to(
            inputs.device, non_blocking=inputs.is_cuda
        )
        combined, share = self._combine(inputs, inputs[order], share, rng)
        targets = {
            key: soft[order].lerp(soft, share)
            for key, soft in self._soft_targets(batch, context).items()
        }
        return fields.replace(batch, {context.input_key: combined, **targets})

    def clean(self, batch: Any, context: FocusContext) -> Any:
        return fields.replace(batch, self._soft_targets(batch, context))

    def _soft_targets(self, batch: Any, context: FocusContext) -> dict[fields.Key, Tensor]:
        inputs = context.inputs(batch)
        dtype = torch.promote_types(inputs.dtype, torch.float32)
        targets = {key: fields.get(batch, key, "target_key") for key in context.target_keys}
        return {
            key: (
                target
                if target.ndim == 2
                else torch.nn.functional.one_hot(target.long(), self.num_classes)
            ).to(dtype)
            for key, target in targets.items()
        }

    def _check_values(self, batch: Any, context: FocusContext) -> None:
        name, inputs = type(self).__name__, context.inputs(batch)
        if not isinstance(inputs, Tensor):
            raise UsageError(
                f"{name} needs a tensor of inputs, but got {describe(inputs)}. Check `input_key`."
            )
        for key in context.target_keys:
            target = fields.get(batch, key, "target_key")
            if not self._fits(target):
                raise UsageError(
                    f"{name} needs class indices from 0 to {self.num_classes - 1}, or probabilities of shape "
                    f"(N, {self.num_classes}), but field {key!r} ({describe(target)}) holds something else. "
                    "Check `num_classes` and `target_key`."
                )

    def _fits(self, target: Any) -> bool:
        if not isinstance(target, Tensor):
            return False
        if target.ndim == 1 and not target.is_floating_point():
            return bool(((target >= 0) & (target < self.num_classes)).all())
        return target.shape[1:] == (self.num_classes,)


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
        self, inputs: Tensor, others: Tensor, share: float, rng: torch.Generator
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
        self, inputs: Tensor, others: Tensor, share: float, rng: torch.Generator
    ) -> tuple[Tensor, float]:
        if inputs.ndim < 4:
            raise UsageError(
                f"CutMix needs images of shape (N, C, H, W), but the inputs have {describe(inputs)}."
            )
        rows, columns = (_span(size, math.sqrt(1 - share), rng) for size in inputs.shape[-2:])
        combined, box = inputs.clone(), others[..., rows, columns]
        combined[..., rows, columns] = box
        return combined, 1 - box.numel() / inputs.numel()


def _span(size: int, share: float, rng: torch.Generator) -> slice:
    center, half = int(torch.randint(size, (), generator=rng)), int(size * share) // 2
    return slice(max(center - half, 0), min(center + half, size))
