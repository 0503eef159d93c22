"""What a model gave for the rows of one split."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fax._data.fields import Layout
from lightning_fax._data.groups import named
from lightning_fax._data.logits import PROBABILITIES, by_class, labels_of, like_probabilities
from lightning_fax._data.multilabel import as_flags
from lightning_fax._util.checks import UsageError


class Outputs:
    """A model's saved outputs on one split, for ``compare_outputs``. They may come from any framework.

    Every argument has one entry for each row, as a tensor, a NumPy array, a list, or a pandas column or table.

    Args:
        labels: The true classes, as indices, names or one-hot rows. Rows with a negative index are left out. With
            several labels a sample, an N by K table of 0 and 1, with NaN or -1 where a label is unknown.
        logits: N by K logits or probabilities, or one logit a row for two classes.
        features: N by D embeddings, such as the input of the model's last layer.
        groups: Each row's site, device or sex, as an integer or a string. The columns of a table are crossed.
        overlapping_groups: Whether a row may be in several groups. ``groups`` is then a table of flags, or a list of
            groups for each row.
        keep_together: Each row's patient, user or day. Rows with the same value are not treated as independent.
        multilabel: Whether a sample has several labels. By default, it has if the labels are rows of 0 and 1 that do
            not each sum to 1.

    Raises:
        ValueError: If the arguments differ in length, or the logits or features are not finite numbers.

    Examples:
        >>> logits = [[2.0, 0.0], [0.5, 1.0], [1.0, 0.5]]
        >>> outputs = Outputs(["cat", "dog", "dog"], logits=logits, keep_together=[7, 7, 9])
        >>> len(outputs)
        3
    """

    def __init__(
        self,
        labels: Any,
        *,
        logits: Any = None,
        features: Any = None,
        groups: Any = None,
        overlapping_groups: bool = False,
        keep_together: Any = None,
        multilabel: bool | None = None,
    ) -> None:
        self.labels = _labels(labels, multilabel)
        given = {
            "logits": logits,
            "features": features,
            "groups": groups,
            "keep_together": keep_together,
        }
        for name, values in given.items():
            if values is not None and (
                rows := values.shape[0] if hasattr(values, "shape") else len(values)
            ) != len(self):
                raise UsageError(f"`{name}` has {rows} rows, but there are {len(self)} labels.")
        self.logits = None if logits is None else as_logits(logits)
        self.features = None if features is None else as_features(features)
        self.groups = (
            None
            if groups is None
            else named([groups], Layout(overlapping_groups=overlapping_groups))
        )
        self.keep_together = None if keep_together is None else unit_values(keep_together)
        self._logit_names = [str(name) for name in getattr(logits, "columns", ())]
        self._label_names = label_names(labels, logits) if self.multilabel else None
        self._index: Tensor | None = (
            None  # each row's place in its data set, where the rows were read from one
        )

    @property
    def multilabel(self) -> bool:
        """Whether a sample has several labels."""
        return isinstance(self.labels, Tensor) and self.labels.ndim == 2

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        held = [
            name
            for name in ("logits", "features", "groups", "keep_together")
            if getattr(self, name) is not None
        ]
        return f"Outputs({len(self):,} rows with {', '.join(['labels', *held])})"


def as_logits(values: Any) -> Tensor:
    """Return a user's logits or probabilities as an N by K tensor on the host."""
    numbers = _numbers("logits", values)
    if numbers.ndim not in (1, 2):
        raise UsageError(
            f"`logits` must have one row for each sample, but its shape is {tuple(numbers.shape)}."
        )
    logits = by_class(numbers, len(numbers))
    if len(logits) and not logits.amax(1).isfinite().all():
        raise UsageError("The model gives NaN or infinite logits. Look for NaN in the inputs.")
    return logits


def as_features(values: Any) -> Tensor:
    """Return a user's embeddings as an N by D tensor on the host."""
    features = _numbers("features", values)
    if features.ndim != 2:
        raise UsageError(
            f"`features` must have one row for each sample, but its shape is {tuple(features.shape)}."
        )
    if features.numel() and not torch.stack(features.aminmax()).isfinite().all():
        raise UsageError(
            "`features` holds NaN or infinite values. Fill them in, or leave those rows out."
        )
    return features


def check_not_probability(logits: Tensor) -> None:
    """Refuse a single output that looks like a probability, since it would be read as a logit."""
    if like_probabilities(logits):
        raise UsageError(PROBABILITIES)


def label_names(labels: Any, logits: Any) -> list[str] | None:
    """Return the column names of a table of labels, or else of logits. If both have the same, the order must agree."""
    own, of_logits = (
        [str(name) for name in getattr(table, "columns", ())] for table in (labels, logits)
    )
    if own != of_logits and sorted(own) == sorted(of_logits):
        raise UsageError(
            "The labels and the logits have the same columns in different orders. Put them in one order."
        )
    return own or of_logits or None


def unit_values(values: Any) -> list[Hashable]:
    """Return the values of ``keep_together`` as a list. A row whose value is missing stands alone."""
    listed = np.asarray(values.cpu() if isinstance(values, Tensor) else values, dtype=object)
    if listed.ndim == 2 and listed.shape[1] == 1:
        listed = listed[:, 0]
    if listed.ndim != 1:
        raise UsageError(
            "`keep_together` must give one value for each sample, such as a patient's number."
        )
    return [
        object() if str(value).strip() in ("", "None", "nan", "<NA>", "NaT") else value
        for value in listed
    ]


def unit_numbers(values: list[Hashable] | None) -> Tensor | None:
    """Return each row's unit as a number from 0."""
    if values is None:
        return None
    numbers: dict[Hashable, int] = {}
    return torch.tensor(
        [numbers.setdefault(value, len(numbers)) for value in values], dtype=torch.long
    )


def _labels(labels: Any, multilabel: bool | None) -> Tensor | list[str]:
    if isinstance(labels, Tensor):
        return labels_of(labels.detach().cpu(), multilabel)
    if multilabel or as_flags(labels) is not None:
        return labels_of(labels, multilabel)
    try:
        array = np.asarray(labels)
    except ValueError as error:
        raise UsageError(
            "The rows of `labels` differ in length. Give several labels a sample as a table with a column of 0 and 1 "
            "for each label, as scikit-learn's MultiLabelBinarizer makes it."
        ) from error
    if array.dtype.kind not in "OUS":
        return labels_of(array.copy())
    values = array.reshape(-1).tolist()
    if not any(isinstance(value, str) for value in values):
        return labels_of(array.tolist())
    if len(values) != len(array) or not all(isinstance(value, str) for value in values):
        raise UsageError(
            "Some labels are names and others are missing or numbers. Leave out the unlabelled rows."
        )
    return values


def _numbers(name: str, values: Any) -> Tensor:
    """Return a tensor on the host, in float32 unless the values came as float64 tensors."""
    if isinstance(values, Tensor):
        return values.detach().cpu().to(torch.promote_types(values.dtype, torch.float32))
    try:
        return torch.from_numpy(
            np.array(values.toarray() if hasattr(values, "toarray") else values, dtype=np.float32)
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"`{name}` must hold numbers only: {error}") from error
