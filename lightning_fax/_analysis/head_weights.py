"""A head's weights, apart from any model."""

from dataclasses import dataclass, replace

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_fax._core.logits import by_class, predictions
from lightning_fax._extract.head import Head

_HALVES = {"16": torch.float16, "bf16": torch.bfloat16}
CHUNK = 2048  # rows at a time, which bounds the temporaries


@dataclass(frozen=True)
class HeadWeights:
    """Shaped as the model's layer, so one row stands for two classes. It computes in float32 or more.

    Its values are those that ``dtype``, the layer's own, can hold, so it predicts as the model will.
    """

    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    half: torch.dtype | None = None  # what the model rounds the layer's inputs and outputs to

    @classmethod
    def of(cls, head: Head) -> "HeadWeights":
        weight, bias = head.layer.weight, head.layer.bias
        if not isinstance(weight, nn.Parameter):
            raise head.problem("computes its weight from other parameters", "Use the SelMixFineTune callback.")
        wide = weight.detach().to("cpu", torch.promote_types(weight.dtype, torch.float32))
        return cls(wide, None, weight.dtype).holding(weight, bias)

    def under(self, trainer: Trainer) -> "HeadWeights":
        """Return it on the Trainer's device, and rounding as the Trainer's precision does."""
        own = self.dtype if self.dtype.itemsize < 4 else None
        half = _HALVES.get(trainer.precision_plugin.precision.partition("-")[0], own)
        return replace(self.to(trainer.strategy.root_device), half=half)

    def to(self, device: torch.device | str) -> "HeadWeights":
        return replace(self, weight=self.weight.to(device), bias=None if self.bias is None else self.bias.to(device))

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
        """Return what was added to each class's bias."""
        assert self.bias is not None and start.bias is not None
        return F.pad(self.bias - start.bias, (self.num_classes - len(self.bias), 0))

    def logits(self, features: Tensor) -> Tensor:
        """N by K, on the host."""
        return torch.cat([self._logits(rows).cpu() for rows in features.split(CHUNK)])

    def predict(self, features: Tensor) -> Tensor:
        return torch.cat([predictions(self._logits(rows)).cpu() for rows in features.split(CHUNK)])

    def state_dict(self) -> dict[str, Tensor]:
        return {name: value.to("cpu", self.dtype) for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _logits(self, rows: Tensor) -> Tensor:
        def rounded(values: Tensor) -> Tensor:
            return values.to(self.half or values.dtype).to(self.weight)

        bias = None if self.bias is None else rounded(self.bias)
        return by_class(rounded(F.linear(rounded(rows), rounded(self.weight), bias)), len(rows))


class Shift(HeadWeights):
    """Stands in for the head of a model that has no linear one. Its features are the model's logits."""

    @classmethod
    def zero(cls, logits: Tensor) -> "Shift":
        return cls(logits.new_zeros(logits.shape[1], 0), logits.new_zeros(logits.shape[1]), logits.dtype)

    def _logits(self, rows: Tensor) -> Tensor:
        return rows if self.bias is None else rows + self.bias
