"""What a round needs from the validation data. Nothing is kept for single samples."""

import torch
from torch import Tensor

from lightning_fax._core.checks import UsageError
from lightning_fax._scoring.logits import count_into


class Statistics:
    """Confusion counts and per-class feature sums, on the host and in full precision."""

    def __init__(self, num_classes: int, width: int) -> None:
        self.confusion = torch.zeros(num_classes, num_classes, dtype=torch.long)
        self.sums = torch.zeros(num_classes, width, dtype=torch.float64)

    def add(self, labels: Tensor, predicted: Tensor, features: Tensor) -> None:
        labels = labels.cpu()
        count_into(self.confusion, labels, predicted.cpu())
        self.sums.index_add_(0, labels, finite(features.cpu().double()))

    @property
    def prototypes(self) -> Tensor:
        """Each class's mean feature, and zeros for a class with no samples."""
        return self.sums / self.confusion.sum(1, keepdim=True).clamp_min(1)


def finite(features: Tensor) -> Tensor:
    if not features.isfinite().all():
        raise UsageError(
            "The features that enter the head hold NaN or infinite values. Look for NaN in the inputs; if the "
            "backbone trains, lower its learning rate."
        )
    return features
