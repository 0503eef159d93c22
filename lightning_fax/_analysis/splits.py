"""Each sample's features, computed once."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Split:
    """A training group that the validation data lacks is -1."""

    features: Tensor
    labels: Tensor
    groups: Tensor | None = None


@dataclass(frozen=True)
class Splits:
    """On the host, in float32, or float64 for such a head. For a model with no linear head, it holds logits.

    With a focus, the training rows are mirrored, the validation rows are swapped, and ``full`` has the latter as they
    are. The test rows are always as they are.
    """

    validation: Split
    train_counts: Tensor
    class_names: tuple[str, ...] | None = None
    group_names: tuple[str, ...] | None = None
    full: Tensor | None = None
    training: Split | None = None
    pool: Tensor | None = None
    test: Split | None = None
    test_group_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()

    @property
    def view(self) -> str | None:
        return None if self.full is None else "swapped"

    @property
    def num_groups(self) -> int:
        return len(self.group_names or ()) or 1

    @property
    def has_training_groups(self) -> bool:
        return self.training is not None and self.training.groups is not None
