"""The full form of a focus, which sees the whole batch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_fax._core import fields
from lightning_fax._core.checks import UsageError
from lightning_fax._core.fields import Key


@dataclass(frozen=True)
class FocusContext:
    """What a :class:`BatchFocus` knows about the batch in hand.

    Attributes:
        alpha: The share of the full input.
        generator: A CPU generator, seeded for this batch and rank. Draw from it, and a resumed run draws the same.
        input_key: The field that holds the inputs.
        target_keys: The fields that hold the targets.
    """

    alpha: float
    generator: torch.Generator
    input_key: Key = 0
    target_keys: tuple[Key, ...] = (1,)

    def inputs(self, batch: Any) -> Any:
        """Return the batch's input field."""
        return fields.get(batch, self.input_key, "input_key")

    def with_inputs(self, batch: Any, inputs: Any) -> Any:
        """Return a batch of the same type with other inputs."""
        return fields.replace(batch, {self.input_key: inputs})


class BatchFocus(ABC):
    """A focus that needs other fields of the batch, random draws or alpha.

    Return the fully focused batch; the wrapper mixes or blends it with the full one.

    Attributes:
        changes_targets: Set it in a focus that rewrites the targets. Whole batches are then focused or left clean,
            and blending is refused.
    """

    changes_targets: bool = False

    @abstractmethod
    def __call__(self, batch: Any, context: FocusContext) -> Any:
        """Return the focused batch, with the same fields."""

    def clean(self, batch: Any, context: FocusContext) -> Any:
        """With ``changes_targets``: return a batch that is left unfocused, with targets in the focused ones' form."""
        return batch

    def _check_values(self, batch: Any, context: FocusContext) -> None:  # noqa: B027
        """Run the checks that wait for the device. Only a fit's first batch gets them."""


def per_channel(name: str, values: float | Sequence[float], like: Tensor) -> Tensor:
    """Return one number, or one for each channel, as a tensor that broadcasts over the batch ``like``."""
    tensor = torch.tensor(values, dtype=like.dtype).reshape(-1, *[1] * (like.ndim - 2))
    if len(tensor) not in (1, like.shape[1]):
        raise UsageError(
            f"`{name}` has {len(tensor)} values, but the inputs have {like.shape[1]} channels. "
            "Give one value, or one for each channel."
        )
    return tensor.to(like.device, non_blocking=like.is_cuda)


def describe(value: Any) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
