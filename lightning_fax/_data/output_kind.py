"""Whether a model gives logits or probabilities. That is settled once for a model, and then holds for every row."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data.task import Tags, Task
from lightning_fax._util.checks import UsageError

_HIGHEST_FLOOR = 0.05  # so that outputs of only 0 and 1 stay apart


@dataclass(frozen=True)
class OutputKind:
    """How a model's outputs become logits. The methods take N by K outputs, where a single output x is (0, x).

    Attributes:
        probabilities: Whether the outputs are probabilities.
        single: Whether there is one output for two classes.
        sums_to_one: Whether the rows of a whole split were seen to be a distribution over the classes.
        floor: The least that a probability counts as, or None for the limit of the number type.
        cut: Where the user's step has a threshold of its own, the logit at which it lies for each class.

    Examples:
        >>> outputs = torch.tensor([[0.0, 0.5], [0.0, 0.75]])
        >>> kind = OutputKind.of(Task.of(multilabel=False), outputs)
        >>> kind.probabilities, kind.single
        (True, True)
    """

    probabilities: bool = False
    single: bool = False
    sums_to_one: bool = False
    floor: float | None = None
    cut: list[float] | None = None

    @classmethod
    def of(cls, task: Task, outputs: Tensor, probabilities: bool | None = None) -> "OutputKind":
        """Return the kind of these outputs. Unless told, they are probabilities if all of them can be."""
        has_two_classes = task.choose(one_class=outputs.shape[1] == 2, tags=False)
        kind = cls(single=has_two_classes and not outputs[:, 0].any())
        if probabilities is None:
            probabilities = kind.could_be_probabilities(task, outputs)
        return replace(kind, probabilities=probabilities)

    def could_be_probabilities(self, task: Task, outputs: Tensor) -> bool:
        if self.single:
            return Tags().are_probabilities(outputs[:, 1:])
        return task.are_probabilities(outputs)

    def check(self, task: Task, outputs: Tensor, reason: str, way_out: str) -> None:
        """Refuse outputs that cannot be of this kind. ``reason`` says why probabilities are expected."""
        if not self.probabilities or not len(outputs):
            return
        if not Tags().are_probabilities(outputs):
            raise UsageError(f"{reason}, but some values lie outside [0, 1]. {way_out}")
        if self.sums_to_one and not task.are_probabilities(outputs):
            raise UsageError(f"{reason}, but some rows do not sum to 1. {way_out}")

    def fitted(self, task: Task, outputs: Tensor) -> "OutputKind":
        """Return this kind with what only the outputs of a whole split show."""
        has_softmax = task.choose(one_class=not self.single, tags=False)
        return replace(
            self,
            sums_to_one=has_softmax and task.are_probabilities(outputs),
            floor=self._floor(task, outputs) if self.probabilities else None,
        )

    def _floor(self, task: Task, outputs: Tensor) -> float | None:
        """Return what exact zeros count as, if there are any: half the smallest step that the outputs show.

        A forest of ten trees gives 0 for anything under about 0.05. As a logit of -87, that would outweigh all other
        rows in a calibration.
        """
        values = outputs[:, 1:] if self.single else outputs
        if task.choose(one_class=self.single, tags=True):
            values = values.minimum(1 - values)
        if values.all():
            return None
        smallest = float(values.where(values > 0, 1).min())
        return min(smallest / 2, _HIGHEST_FLOOR)

    def logits(self, task: Task, outputs: Tensor) -> Tensor:
        """Return the logits that the outputs stand for. No branch depends on the values, so this can be exported."""
        logits = outputs
        if self.probabilities:
            outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
            if self.single:
                logits = F.pad(Tags().to_logits(outputs[:, 1:], self.floor or 0.0), (1, 0))
            else:
                logits = task.to_logits(outputs, self.floor or 0.0)
        return logits if self.cut is None else logits - logits.new_tensor(self.cut)
