"""The one count: a confusion matrix, and where there are features, each class's prototype."""

import torch
from torch import Tensor

from lightning_fax._core.checks import UsageError
from lightning_fax._scoring import limits
from lightning_fax._scoring.logits import in_range, predictions

_CHUNK = 4096


class Counts:
    """On the host and in full precision. Nothing is kept for single samples, and the first batch gives the sizes."""

    def __init__(self) -> None:
        self.confusion = torch.zeros(0, 0, dtype=torch.long)
        self.feature_sums = torch.zeros(0, 0, dtype=torch.float64)

    def add(self, labels: Tensor, logits: Tensor, features: Tensor | None = None) -> None:
        size = logits.shape[1]
        if len(self.confusion) == 0:
            limits.check_classes(size)
            self.confusion = self.confusion.new_zeros(size, size)
            self.feature_sums = self.feature_sums.new_zeros(size, 0 if features is None else features.shape[1])
        labels = in_range(labels.cpu(), size)
        count_into(self.confusion, labels, predictions(logits).cpu())
        if features is not None:
            for rows, part in zip(labels.split(_CHUNK), features.split(_CHUNK), strict=True):
                self.feature_sums.index_add_(0, rows, part.cpu().double())

    @property
    def prototypes(self) -> Tensor:
        """Each class's mean feature, and zeros for a class with no samples."""
        return self.feature_sums / self.confusion.sum(1, keepdim=True).clamp_min(1)


def count_into(confusion: Tensor, labels: Tensor, predicted: Tensor) -> None:
    """Add a batch to the counts in place. Unlike a bincount, that builds no K by K temporary."""
    confusion.index_put_((labels, predicted), torch.ones_like(labels), accumulate=True)


def finite(features: Tensor) -> Tensor:
    if not features.isfinite().all():
        raise UsageError(
            "The features that enter the head hold NaN or infinite values. Look for NaN in the inputs; if the "
            "backbone trains, lower its learning rate."
        )
    return features
