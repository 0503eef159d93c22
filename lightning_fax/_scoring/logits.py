"""Logits and labels in the forms that users have, brought to one form: (N, K) logits and (N,) class indices."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._core import fields as _fields
from lightning_fax._core.checks import UsageError
from lightning_fax._core.fields import Key

_PASS_FORWARD = "Pass `forward=`, a function (model, batch) that returns the logits."
PROBABILITIES = (
    "The model's single output always lies in [0, 1], like a probability. It is read as a logit, so all above 0 counts "
    "as class 1. Score the value before the sigmoid, or `torch.logit` of the output."
)


@dataclass(frozen=True)
class Caller:
    """How we call the user's model, and where its batches keep the labels."""

    input_key: Key
    target_keys: tuple[Key, ...]
    forward: Callable[..., Any] | None = None

    def targets(self, batch: Any) -> Any:
        return _fields.get(batch, self.target_keys[0], "target_key")

    def labels(self, batch: Any) -> Tensor:
        return labels_of(self.targets(batch))

    def logits(self, model: nn.Module, batch: Any, num_classes: int | None = None) -> Tensor:
        output = self.forward(model, batch) if self.forward else self._call(model, batch)
        return by_class(output, len(self.targets(batch)), num_classes)

    def _call(self, model: nn.Module, batch: Any) -> Any:
        """Call the model on the input field, and on the mapping's other fields that it names, such as a mask."""
        inputs = _fields.get(batch, self.input_key, "input_key")
        signature = inspect.signature(model.forward)
        named = list(signature.parameters)
        if isinstance(inputs, Mapping) and named and named[0] in inputs:
            args, kwargs = (), dict(inputs)
        else:
            fields = batch if isinstance(batch, Mapping) else {}
            others = [name for name in named[1:] if name in fields and name not in (self.input_key, *self.target_keys)]
            args, kwargs = (inputs,), {name: fields[name] for name in others}  # type: ignore[assignment]
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"The model cannot be called on the inputs alone ({error}). {_PASS_FORWARD}") from error
        try:
            return model(*args, **kwargs)
        except NotImplementedError as error:
            raise UsageError(f"The model cannot be called ({error}). {_PASS_FORWARD}") from error
        except RuntimeError as error:
            error.add_note(f"The model was called on the inputs alone. Does it need more of the batch? {_PASS_FORWARD}")
            raise


def unwrapped(output: Any) -> Any:
    """Take the logits out of a mapping or a Hugging Face-style output."""
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)


def by_class(output: Any, rows: int, num_classes: int | None = None) -> Tensor:
    """Return a model's output as (N, K) logits. A single logit l stands for (0, l)."""
    logits = unwrapped(output)
    if isinstance(logits, Tensor) and logits.numel() == rows:
        logits = torch.nn.functional.pad(logits.reshape(rows, 1), (1, 0))
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape != (rows, num_classes or logits.shape[1]):
        found = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(output).__name__}"
        raise UsageError(f"Expected logits of shape ({rows}, {num_classes or 'K'}), but got {found}. {_PASS_FORWARD}")
    return logits


def like_probabilities(logits: Tensor) -> bool:
    """Whether these come, through ``by_class``, from a single output that stays in [0, 1]."""
    return logits.shape[1] == 2 and bool(((logits[:, 0] == 0) & (logits[:, 1] >= 0) & (logits[:, 1] <= 1)).all())


def predictions(logits: Tensor) -> Tensor:
    best, classes = logits.max(1)
    if best.isnan().any():
        raise UsageError("The model gives NaN logits. Look for NaN in the inputs, or lower the learning rate.")
    return classes


def labels_of(targets: Any) -> Tensor:
    """Return class indices from indices, 0/1 floats, a column of either, or one-hot or smoothed rows."""
    try:
        values = torch.as_tensor(targets)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"Targets must be class indices, but are {targets!r:.60}. Check `target_key`.") from error
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 1 and (not values.is_floating_point() or (values == values.round()).all()):
        return values.long()
    if values.ndim == 2 and ((values.float().sum(1) - 1).abs() < 0.02).all():
        return values.float().argmax(1)
    raise UsageError(
        f"Each sample needs one class, as an index or a one-hot row, but the targets ({values.dtype}, shape "
        f"{tuple(values.shape)}) hold something else. Check `target_key`; several labels a sample are not supported."
    )


def in_range(labels: Tensor, num_classes: int, what: str = "labels") -> Tensor:
    low, high = (int(end) for end in labels.aminmax()) if len(labels) else (0, 0)
    if low < 0 or high >= num_classes:
        raise UsageError(
            f"The {what} run from {low} to {high}, outside the range of the head's {num_classes} classes (0 to "
            f"{num_classes - 1}). Number the classes from 0, and check `head` and `target_key`."
        )
    return labels


def count_into(confusion: Tensor, labels: Tensor, predicted: Tensor) -> None:
    """Add a batch to the counts in place. Unlike a bincount, that builds no K by K temporary."""
    confusion.index_put_((labels, predicted), torch.ones_like(labels), accumulate=True)


def ranks_alike(logits: Tensor, other: Tensor) -> bool:
    """Whether ``other`` orders each row's classes as ``logits`` does, as a softmax or a temperature would."""
    ordered, order = logits.float().sort(1)
    clear = ordered.diff(dim=1) > 0.02 * ordered.abs().amax(1, keepdim=True) * (logits.element_size() < 4)
    return not (clear & (other.float().gather(1, order).diff(dim=1) < 0)).any()
