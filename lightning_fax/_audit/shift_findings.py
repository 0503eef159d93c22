"""What an audit says of new data. It holds only plain values, so that JSON can store it."""

from dataclasses import dataclass, field
from typing import Any

from lightning_fax._audit.findings import Example


@dataclass(frozen=True)
class Difference:
    """A part or a slice in which the new data differs from the validation data.

    Attributes:
        name: What it is, such as "colour" or "age is above 50".
        pull: For a part, how often a sample that gets it from the other source then passes for one from there.
        shares: For a slice, its share of the validation data and its share of the new data.
    """

    name: str
    pull: float | None = None
    shares: tuple[float, float] | None = None


@dataclass(frozen=True)
class Shift:
    """How the new data compares with the validation data.

    Attributes:
        auc: The cross-fitted ROC AUC of a linear classifier that tells the two apart by the model's features. It is
            about 0.5 for data from one source.
        p_value: How often one source would give a classifier that separates the two as well. It is at least 0.002.
        differs: Whether that classifier, or one of the slices, shows a difference.
        unfamiliar_share: The share of the new samples whose features are unlike any in the validation data. None if
            the model has no linear last layer, or the validation data is too small.
        parts: The parts and then the slices that differ. It is empty where only the class frequencies differ.
    """

    auc: float
    p_value: float
    differs: bool
    unfamiliar_share: float | None
    parts: tuple[Difference, ...] = ()
    examples: tuple[Example, ...] = field(default=(), repr=False)
    # Where only the class frequencies differ, "frequencies" has those of the validation data and
    # the new ones. The command adds its next steps, as "labelling", "call" and "adapting".
    details: dict[str, Any] = field(default_factory=dict, repr=False)
