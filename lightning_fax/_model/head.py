"""What every remedy returns: the weights of a linear head, or offsets for a model's logits."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data.outputs import Outputs, by_class
from lightning_fax._data.task import OneClass, Task

CHUNK = 2048  # rows at a time, which bounds the temporaries


@dataclass(frozen=True)
class Head:
    """Turns a model's features, or its logits, into new logits.

    It computes in float32 or more, but holds only values that the model's layer can hold. So it predicts as the model
    will once the head is installed.

    Attributes:
        weight: The weight, shaped as in the model, where a single row stands for two classes. With None, the head
            takes the model's own logits and adds the bias to them.
        bias: The bias, or None if the layer has none.
        dtype: The type of the layer's parameters.
        half: The 16-bit type to which the model rounds the layer's inputs and outputs, if any.

    Examples:
        >>> logits = torch.tensor([[2.0, 1.0]])
        >>> Head.unchanged(logits).shifted(torch.tensor([0.0, 1.5])).predict(logits)
        tensor([1])
    """

    weight: Tensor | None
    bias: Tensor | None
    dtype: torch.dtype = torch.float32
    half: torch.dtype | None = None

    @classmethod
    def unchanged(cls, logits: Tensor) -> "Head":
        """Return the head that leaves these logits as they are."""
        return cls(None, logits.new_zeros(logits.shape[1]), logits.dtype)

    @property
    def takes(self) -> str:
        """What the head is applied to: "features" or "logits"."""
        return "logits" if self.weight is None else "features"

    @property
    def num_classes(self) -> int:
        rows = self.bias if self.weight is None else self.weight
        assert rows is not None
        return max(len(rows), 2)

    def to(self, device: torch.device | str) -> "Head":
        weight = None if self.weight is None else self.weight.to(device)
        bias = None if self.bias is None else self.bias.to(device)
        return replace(self, weight=weight, bias=bias)

    def holding(self, weight: Tensor, bias: Tensor | None) -> "Head":
        """Return a head like this one with other values, which may have a row for each class."""
        own = self.weight
        assert own is not None

        def stored(values: Tensor) -> Tensor:
            if len(values) != len(own):
                values = values.diff(dim=0)  # two classes share a single logit
            return values.detach().to(self.dtype).to(own, copy=True)

        return replace(self, weight=stored(weight), bias=None if bias is None else stored(bias))

    def shifted(self, offsets: Tensor) -> "Head":
        """Return this head with one offset a class added to its bias."""
        assert self.bias is not None, "a head with no bias gets no offsets"
        if len(offsets) != len(self.bias):
            offsets = offsets.diff()
        bias = self.bias + offsets.to(self.bias)
        return replace(self, bias=bias.to(self.dtype).to(self.bias))

    def offsets_from(self, start: "Head") -> Tensor:
        """Return what was added to each class's bias, which is 0 for a bias of minus infinity."""
        assert self.bias is not None and start.bias is not None
        added = (self.bias - start.bias).nan_to_num()
        return F.pad(added, (self.num_classes - len(added), 0))

    def logits(self, rows: Outputs | Tensor, device: torch.device | str = "cpu") -> Tensor:
        """Return N by K logits on ``device``. A tensor must hold what the head ``takes``."""
        values = self._input(rows)
        if self.weight is None and (self.bias is None or not self.bias.any()):
            return values.to(device)  # a copy of many tags' logits would be large
        logits = torch.cat([self._logits(chunk).to(device) for chunk in values.split(CHUNK)])
        shift = self._step_shift(rows)
        return logits if shift is None else logits + shift.to(logits)

    def predict(self, rows: Outputs | Tensor, task: Task | None = None) -> Tensor:
        """Return each row's prediction on the host, without holding all the logits at once."""
        task = rows.task if isinstance(rows, Outputs) else task or OneClass()
        if self._step_shift(rows) is not None:
            return task.predict(self.logits(rows))
        chunks = self._input(rows).split(CHUNK)
        return torch.cat([task.predict(self._logits(chunk)).cpu() for chunk in chunks])

    def _step_shift(self, rows: Outputs | Tensor) -> Tensor | None:
        """Return what the rows' step adds after the head. The model's own logits include that already."""
        return rows.step_shift if isinstance(rows, Outputs) and self.weight is not None else None

    def _input(self, rows: Outputs | Tensor) -> Tensor:
        return getattr(rows, self.takes) if isinstance(rows, Outputs) else rows

    def _logits(self, rows: Tensor) -> Tensor:
        weight = self.weight
        if weight is None:
            return rows if self.bias is None else rows + self.bias

        def rounded(values: Tensor) -> Tensor:
            return values.to(self.half or values.dtype).to(weight)

        bias = None if self.bias is None else rounded(self.bias)
        logits = F.linear(rounded(rows), rounded(weight), bias)
        return by_class(rounded(logits), len(rows))
