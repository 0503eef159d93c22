"""What a model gave for the rows of one split, and the one parser of users' labels and logits."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data.column_order import column_names, column_order
from lightning_fax._data.fields import Layout
from lightning_fax._data.groups import Groups
from lightning_fax._data.output_kind import OutputKind
from lightning_fax._data.row_keys import group_keys, unit_codes, unit_keys
from lightning_fax._data.sketches import name_digests
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass, Task, parse_targets, refuse_class_minus_one
from lightning_fax._stored import migrated, stamped
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import join_truncated

PASS_FORWARD = "Pass `forward=`, a function (model, batch) that returns the logits."


class Outputs:
    """A model's saved outputs on one split, for ``compare_outputs``. They may come from any framework.

    Every argument has one entry for each row, as a tensor, a NumPy array, a list, or a pandas column or table.

    Args:
        labels: The true classes, as indices, names or one-hot rows. Rows with a negative index are left out. With
            several labels a sample, an N by K table of 0 and 1, with NaN or -1 where a label is unknown.
        logits: N by K logits or probabilities. For two classes, it may be one value a row, for the second class.
            The named columns of a table are matched with the classes and with the other splits by name.
        probabilities: Whether ``logits`` holds probabilities. By default, it does if all its values lie in [0, 1]
            and, where each class has a column and a sample has one class, each row sums to 1.
        features: N by D embeddings, such as the input of the model's last layer.
        groups: Each row's site, device or sex, as an integer or a string. The columns of a table are crossed.
        overlapping_groups: Whether a row may be in several groups. ``groups`` is then a table of flags, or a list of
            groups for each row.
        keep_together: Each row's patient, user or day. Rows with the same value are not treated as independent.
        multilabel: Whether a sample has several labels. By default, it has if the labels are rows of 0 and 1 that do
            not each sum to 1.

    Raises:
        ValueError: If the arguments differ in length, the logits or features are not finite numbers, or
            ``probabilities`` is true of values that cannot be probabilities.

    Examples:
        >>> logits = [[2.0, 0.0], [0.5, 1.0], [1.0, 0.5]]
        >>> outputs = Outputs(["cat", "dog", "dog"], logits=logits, keep_together=[7, 7, 9])
        >>> len(outputs)
        3
    """

    targets: Targets
    logits: Tensor | None  # always logits, also where the model gave probabilities
    features: Tensor | None
    probabilities: Tensor | None = None  # what the model gave, where that was probabilities
    kind = OutputKind()  # how the logits follow from what the model gave
    # Where `test_step` changes the head's logits, what it adds to them.
    step_shift: Tensor | None = None
    labels_are_names = False  # if so, they are numbered in sorted order until `with_task`
    logit_names: tuple[str, ...] = ()  # the columns of a table of logits
    label_names: tuple[str, ...] = ()  # the columns of a table of labels
    feature_names: tuple[str, ...] = ()  # the columns of a table of features

    def __init__(
        self,
        labels: Any,
        *,
        logits: Any = None,
        probabilities: bool | None = None,
        features: Any = None,
        groups: Any = None,
        overlapping_groups: bool = False,
        keep_together: Any = None,
        multilabel: bool | None = None,
    ) -> None:
        task, parsed = _parse_labels(labels, multilabel)
        check_lengths(
            len(parsed),
            logits=logits,
            features=features,
            groups=groups,
            keep_together=keep_together,
        )
        self.labels_are_names = task.class_names is not None
        self.logit_names = column_names(logits)
        self.label_names = column_names(labels)
        self.feature_names = column_names(features)
        self.targets = Targets(task, parsed)
        if groups is not None:
            keys = group_keys([groups], Layout(overlapping_groups=overlapping_groups))
            self.targets = replace(self.targets, groups=Groups.of(keys))
        if keep_together is not None:
            units = unit_keys(keep_together)
            self.targets = replace(
                self.targets, units=unit_codes(units), unit_digests=name_digests(units)
            )
        self.features = None if features is None else as_features(features)
        self.logits = None if logits is None else as_logits(logits)
        self.settle(probabilities)

    @classmethod
    def of(
        cls,
        targets: Targets,
        logits: Tensor | None = None,
        features: Tensor | None = None,
        probabilities: Tensor | None = None,
        kind: OutputKind | None = None,
    ) -> "Outputs":
        """Return the outputs for tensors that are in our form already. Nothing is parsed or guessed."""
        outputs = cls.__new__(cls)
        outputs.targets = targets
        outputs.logits = logits
        outputs.features = features
        outputs.probabilities = probabilities
        outputs.kind = kind or OutputKind()
        return outputs

    @property
    def task(self) -> Task:
        return self.targets.task

    @property
    def labels(self) -> Tensor:
        return self.targets.labels

    @property
    def given(self) -> Tensor | None:
        """The logits or the probabilities, whichever the model gave."""
        if self.probabilities is not None:
            return self.probabilities
        if self.logits is None or self.kind.cut is None:
            return self.logits
        return self.logits + self.logits.new_tensor(self.kind.cut)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Tensor | slice) -> "Outputs":
        part = copy.copy(self)
        part.targets = self.targets[rows]
        for name in ("logits", "features", "probabilities", "step_shift"):
            if getattr(self, name) is not None:
                setattr(part, name, getattr(self, name)[rows])
        return part

    def __repr__(self) -> str:
        parts = {
            "labels": self.labels,
            "logits": self.logits,
            "features": self.features,
            "groups": self.targets.groups,
            "keep_together": self.targets.units,
        }
        held = ", ".join(name for name, part in parts.items() if part is not None)
        return f"Outputs({len(self):,} rows with {held})"

    def __copy__(self) -> "Outputs":
        copied = Outputs.__new__(Outputs)
        vars(copied).update(vars(self))
        return copied

    def __getstate__(self) -> dict[str, Any]:
        task, groups = self.task, self.targets.groups
        targets = {
            **vars(self.targets),
            "task": [task.multilabel, task.num_classes, task.class_names],
            "groups": groups and [groups.keys, groups.codes],
        }
        return stamped(vars(self) | {"targets": targets, "kind": asdict(self.kind)})

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state = migrated("Outputs", stored)
        targets = state["targets"] | {"task": Task.of(*state["targets"]["task"])}
        if targets["groups"]:
            keys, codes = targets["groups"]
            targets["groups"] = replace(Groups.from_keys(keys), codes=codes)
        vars(self).update(state, targets=Targets(**targets), kind=OutputKind(**state["kind"]))

    def with_targets(self, **changes: Any) -> "Outputs":
        """Return these outputs with some fields of their ``Targets`` changed."""
        changed = copy.copy(self)
        changed.targets = replace(self.targets, **changes)
        return changed

    def with_task(self, task: Task, what: str = "labels") -> "Outputs":
        """Return the labelled rows, checked against the classes of ``task`` and numbered as it numbers them."""
        labels = self.labels
        if self.labels_are_names:
            labels = _places(self.task.class_names or (), task.class_names or (), what)[labels]
        outputs = self.with_targets(task=task, labels=labels)
        outputs.labels_are_names = False
        labelled = task.is_labelled(labels)
        if not labelled.all():
            outputs = outputs[labelled]
        task.check(outputs.labels, what)
        return outputs

    def settle(self, probabilities: bool | None) -> None:
        """Settle, in place, the kind of the values in ``logits``, which are all that a user has of a split."""
        if not isinstance(probabilities, bool | np.bool_ | None):
            raise UsageError(
                "`probabilities` is True or False, and says what `logits` holds. Pass the values "
                "themselves as `logits`."
            )
        given = self.logits
        if given is None:
            return
        told = None if probabilities is None else bool(probabilities)
        kind = OutputKind.of(self.task, given, told)
        kind.check(self.task, given, "`probabilities` is true", "Leave it out for logits.")
        vars(self).update(vars(self.read_as(kind.fitted(self.task, given))))

    def read_as(self, kind: OutputKind) -> "Outputs":
        """Return these outputs with the logits that follow if what the model gave is of this kind."""
        given = self.given
        if given is None:
            return self
        outputs = copy.copy(self)
        outputs.kind = kind
        outputs.logits = kind.logits(self.task, given)
        outputs.probabilities = given if kind.probabilities else None
        return outputs

    def arranged(
        self, class_names: Sequence[str] | None, like: "Outputs | None" = None
    ) -> "Outputs":
        """Return these outputs with their named columns in the order of the classes, or of another split."""
        outputs = copy.copy(self)
        logit_names, label_names, feature_names = (
            (like.logit_names, like.label_names, like.feature_names) if like else ((), (), ())
        )
        order = column_order("logits", self.logit_names, logit_names, class_names, label_names)
        if order and self.logits is not None:
            outputs.logit_names = tuple(self.logit_names[place] for place in order)
            outputs.logits = self.logits[:, order]
            if self.probabilities is not None:
                outputs.probabilities = self.probabilities[:, order]

        order = column_order("features", self.feature_names, feature_names)
        if order and self.features is not None:
            outputs.feature_names = tuple(self.feature_names[place] for place in order)
            outputs.features = self.features[:, order]

        if len(self.label_names) < 2:  # a single column holds the classes themselves
            return outputs
        classes = class_names, outputs.logit_names or logit_names
        order = column_order("labels", self.label_names, label_names, *classes)
        if order:
            outputs.label_names = tuple(self.label_names[place] for place in order)
            labels = self.labels  # one-hot rows have become indices
            labels = (
                labels[:, order] if labels.ndim == 2 else torch.tensor(order).argsort()[labels]
            )
            outputs.targets = replace(self.targets, labels=labels)
        return outputs


def check_lengths(rows: int, **columns: Any) -> None:
    """Refuse an argument that does not have an entry for each of the labels."""
    for name, values in columns.items():
        if values is not None:
            found = values.shape[0] if hasattr(values, "shape") else len(values)
            if found != rows:
                raise UsageError(f"`{name}` has {found} rows, but there are {rows} labels.")


def logits_field(output: Any) -> Any:
    """Take the logits out of a mapping or a Hugging Face-style output."""
    if isinstance(output, Mapping):
        return output.get("logits")
    return getattr(output, "logits", output)


def by_class(output: Any, rows: int, num_classes: int | None = None) -> Tensor:
    """Return a model's output as N by K logits. A single logit l stands for (0, l)."""
    logits = logits_field(output)
    if isinstance(logits, np.ndarray):
        logits = torch.tensor(logits)
    if isinstance(logits, Tensor):
        if rows == 1 == logits.ndim:  # after `squeeze()`
            logits = logits[None]
        if logits.numel() == rows and (rows or logits.shape[1:] <= (1,)):
            logits = F.pad(logits.reshape(rows, 1), (1, 0))
        if logits.ndim == 2 and logits.shape == (rows, num_classes or logits.shape[1]):
            return logits
        found = f"the shape {tuple(logits.shape)}"
    else:
        found = f"a {type(output).__name__}"
    raise UsageError(
        f"Expected logits of shape ({rows}, {num_classes or 'K'}), but got {found}. {PASS_FORWARD}"
    )


def as_logits(values: Any) -> Tensor:
    """Return a user's logits or probabilities as an N by K tensor on the host."""
    numbers = _numbers("logits", values, ndims=(1, 2))
    logits = by_class(numbers, len(numbers))
    if len(logits) and not logits.amax(1).isfinite().all():
        raise UsageError("The model gives NaN or infinite logits. Look for NaN in the inputs.")
    return logits


def as_features(values: Any) -> Tensor:
    """Return a user's embeddings as an N by D tensor on the host."""
    features = _numbers("features", values, ndims=(2,))
    if features.numel() and not torch.stack(features.aminmax()).isfinite().all():
        raise UsageError(
            "`features` holds NaN or infinite values. Fill them in, or leave those rows out."
        )
    return features


def _parse_labels(labels: Any, multilabel: bool | None) -> tuple[Task, Tensor]:
    """Return the task and the labels. Names are numbered in sorted order, and the task then holds them."""
    if isinstance(labels, Tensor):
        labels = labels.detach().cpu()
    elif not multilabel and not hasattr(labels, "toarray"):
        try:
            array = np.asarray(labels)
        except ValueError as error:
            raise UsageError(
                "The rows of `labels` differ in length. Give several labels a sample as a table "
                "with a column of 0 and 1 for each label, as scikit-learn's MultiLabelBinarizer "
                "makes it."
            ) from error
        values = array.reshape(-1).tolist() if array.dtype.kind in "OUS" else []
        if any(isinstance(value, str) for value in values):
            return _numbered(values, len(array))
        if not hasattr(labels, "columns"):
            labels = array.tolist() if values else array.copy()
    task, parsed = parse_targets(labels, multilabel)
    refuse_class_minus_one(task.distinct_classes(parsed))
    return task, parsed


def _numbered(values: list[Any], rows: int) -> tuple[Task, Tensor]:
    if len(values) != rows or not all(isinstance(value, str) for value in values):
        raise UsageError(
            "Some labels are names and others are missing or numbers. Leave out the unlabelled "
            "rows."
        )
    names = tuple(sorted(set(values)))
    return OneClass(len(names), names), _places(values, names, "labels")


def _places(labels: Sequence[str], class_names: Sequence[str], what: str) -> Tensor:
    places = {name: place for place, name in enumerate(class_names)}
    if unknown := [repr(label) for label in labels if label not in places]:
        raise UsageError(
            f"The {what} {join_truncated(unknown)} are not among the classes "
            f"({join_truncated(class_names)}). Check their spelling, and `class_names`."
        )
    return torch.tensor([places[label] for label in labels], dtype=torch.long)


def _numbers(name: str, values: Any, ndims: tuple[int, ...]) -> Tensor:
    """Return a tensor on the host, in float32 unless the values came as a float64 tensor."""
    if isinstance(values, Tensor):
        numbers = values.detach().cpu().to(torch.promote_types(values.dtype, torch.float32))
    else:
        dense = values.toarray() if hasattr(values, "toarray") else values
        try:
            numbers = torch.from_numpy(np.array(dense, dtype=np.float32))
        except (TypeError, ValueError) as error:
            raise UsageError(f"`{name}` must hold numbers only: {error}") from error
    if numbers.ndim not in ndims:
        raise UsageError(
            f"`{name}` must have one row for each sample, but its shape is {tuple(numbers.shape)}."
        )
    return numbers
