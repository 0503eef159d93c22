"""A head's weights, apart from any model."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data.logits import by_class, predictions
from lightning_fax._data.splits import Split

CHUNK = 2048  # rows at a time, which bounds the temporaries


@dataclass(frozen=True)
class HeadWeights:
    """The weight and bias of a linear head, shaped as in the model, where a single row stands for two classes.

    It computes in float32 or more, but holds only values that the layer's own ``dtype`` can hold. So it predicts as
    the model will.
    """

    takes: ClassVar[str] = "features"

    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    half: torch.dtype | None = None  # what the model rounds the layer's inputs and outputs to

    def to(self, device: torch.device | str) -> "HeadWeights":
        return replace(
            self,
            weight=self.weight.to(device),
            bias=None if self.bias is None else self.bias.to(device),
        )

    @property
    def num_classes(self) -> int:
        return max(len(self.weight), 2)

    def holding(self, weight: Tensor, bias: Tensor | None) -> "HeadWeights":
        """Return a head like this one with other values, which may have a row for each class."""

        def stored(values: Tensor) -> Tensor:
            values = values if len(values) == len(self.weight) else values.diff(dim=0)
            return values.detach().to(self.dtype).to(self.weight, copy=True)

        return replace(self, weight=stored(weight), bias=None if bias is None else stored(bias))

    def shifted(self, offsets: Tensor) -> "HeadWeights":
        """Add one offset a class."""
        assert self.bias is not None, "a head with no bias gets no offsets"
        offsets = offsets if len(offsets) == len(self.bias) else offsets.diff()
        return replace(self, bias=(self.bias + offsets.to(self.bias)).to(self.dtype).to(self.bias))

    def offsets_from(self, start: "HeadWeights") -> Tensor:
        """Return what was added to each class's bias, which is 0 for a bias of minus infinity."""
        assert self.bias is not None and start.bias is not None
        return F.pad((self.bias - start.bias).nan_to_num(), (self.num_classes - len(self.bias), 0))

    def logits(self, features: Tensor) -> Tensor:
        """Return N by K logits, on the host."""
        return torch.cat([self._logits(rows).cpu() for rows in features.split(CHUNK)])

    def logits_of(self, split: Split) -> Tensor:
        """Return its logits for a split's rows, from their features or their logits, whichever it takes."""
        return self.logits(getattr(split, self.takes))

    def classes_of(self, split: Split) -> Tensor:
        return self.predict(getattr(split, self.takes))

    def predict(self, features: Tensor) -> Tensor:
        return torch.cat([predictions(self._logits(rows)).cpu() for rows in features.split(CHUNK)])

    def state_dict(self) -> dict[str, Tensor]:
        return {
            name: value.to("cpu", self.dtype)
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }

    def _logits(self, rows: Tensor) -> Tensor:
        def rounded(values: Tensor) -> Tensor:
            return values.to(self.half or values.dtype).to(self.weight)

        bias = None if self.bias is None else rounded(self.bias)
        return by_class(rounded(F.linear(rounded(rows), rounded(self.weight), bias)), len(rows))


class Shift(HeadWeights):
    """One offset a class, added to the model's own logits. It stands in for a head whose weights are not known."""

    takes = "logits"

    @classmethod
    def zero(cls, logits: Tensor) -> "Shift":
        return cls(
            logits.new_zeros(logits.shape[1], 0), logits.new_zeros(logits.shape[1]), logits.dtype
        )

    def _logits(self, rows: Tensor) -> Tensor:
        is_softmax = len(rows) and rows.min() >= 0 and (rows.sum(1) - 1).abs().max() < 0.01
        rows = rows.clamp_min(torch.finfo(rows.dtype).tiny).log() if is_softmax else rows
        return rows if self.bias is None else rows + self.bias
