"""The ``Outputs`` of all splits, with their classes, groups and units numbered alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_fax._data import groups
from lightning_fax._data.fields import Layout
from lightning_fax._data.logits import class_counts, in_range, is_counted
from lightning_fax._data.outputs import Outputs, unit_numbers
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import join_truncated

NOT_SCORED = "The test data is not scored."


@dataclass(frozen=True)
class Split:
    """The rows of one split, as tensors on the host.

    Attributes:
        features: What enters the head. It has no columns where only logits are at hand.
        labels: Each row's class, or its flags where a sample has several labels.
        groups: Each row's group. A training group that the validation data lacks is -1.
        logits: The model's own output.
        units: Each row's ``keep_together`` value, numbered from 0.
        index: Each row's place in its data set.
    """

    features: Tensor
    labels: Tensor
    groups: Tensor | None = None
    logits: Tensor | None = None
    units: Tensor | None = None
    index: Tensor | None = None

    def __getitem__(self, rows: Tensor | slice) -> "Split":
        return Split(*(None if part is None else part[rows] for part in vars(self).values()))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Splits:
    """All that the remedies work on.

    With a focus, the training rows are mirrored, the validation rows are swapped, and ``full`` has the latter as they
    are. The test rows are always as they are. ``train_counts`` is None where there is no training data.
    ``from_probabilities`` says that a model with several labels a sample gave probabilities, which are now logits.
    """

    validation: Split
    num_classes: int
    class_names: tuple[str, ...] | None = None
    group_names: tuple[str, ...] | None = None
    train_counts: Tensor | None = None
    full: Split | None = None
    training: Split | None = None
    pool: Tensor | None = None
    test: Split | None = None
    test_group_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    from_probabilities: bool = False

    @classmethod
    def of(
        cls,
        validation: Outputs,
        num_classes: int,
        class_names: Sequence[str] | None,
        layout: Layout | None = None,
    ) -> "Splits":
        """Start from the validation data, which decides the groups. ``layout`` gives their order."""
        names = None if class_names is None else tuple(map(str, class_names))
        if names is not None and len(names) != num_classes:
            raise UsageError(
                f"There are {len(names)} class names for {num_classes} classes. Give one for each."
            )
        group_names = (
            groups.in_order(validation.groups, layout or Layout()) if validation.groups else None
        )
        groups.check_number(len(group_names or ()), len(validation))
        empty = cls(Split(torch.empty(0, 0), torch.empty(0)), num_classes, names, group_names)
        split, notes = empty._numbered(validation, "validation", group_names)
        return replace(empty, validation=split, notes=notes)

    @property
    def view(self) -> str | None:
        return None if self.full is None else "swapped"

    @property
    def multilabel(self) -> bool:
        return self.validation.labels.ndim == 2

    @property
    def num_groups(self) -> int:
        return len(self.group_names or ()) or 1

    @property
    def has_features(self) -> bool:
        return self.validation.features.shape[1] > 0

    @property
    def has_training_groups(self) -> bool:
        return self.training is not None and self.training.groups is not None

    def noting(self, *notes: str) -> "Splits":
        return replace(self, notes=(*self.notes, *notes))

    def with_full(self, full: Outputs) -> "Splits":
        return replace(self, full=self._numbered(full, "validation", self.group_names)[0])

    def with_training(self, training: Outputs, use_groups: bool) -> "Splits":
        """Add the training labels, and the features if there are any. Groups count if most rows are of known ones."""
        split, notes = self._numbered(
            training, "training", self.group_names if use_groups and not self.multilabel else None
        )
        is_mirrored = self.full is not None and training.features is not None
        counts = class_counts(split.labels, self.num_classes) // (2 if is_mirrored else 1)
        if split.groups is not None:
            split, note = self._with_shared_groups(split, set(training.groups or ()))
            notes += (note,) if note else ()
        has_features = self.has_features and training.features is not None
        return replace(self, training=split if has_features else None, train_counts=counts).noting(
            *notes
        )

    def with_stand_in_training(self) -> "Splits":
        """Let the validation rows stand in for the training data, so that mistakes show before that is read."""
        counts = class_counts(self.validation.labels, self.num_classes)
        return replace(
            self, training=self.validation if self.has_features else None, train_counts=counts
        )

    def with_test(self, test: Outputs, layout: Layout | None = None) -> "Splits":
        names = (
            groups.in_order([*(self.group_names or ()), *test.groups], layout or Layout())
            if test.groups
            else None
        )
        split, notes = self._numbered(test, "test", names)
        if len(split.labels) == 0:
            return self.noting(f"{NOT_SCORED} It has no labelled rows.")
        return replace(self, test=split, test_group_names=names).noting(*notes)

    def _numbered(
        self, outputs: Outputs, name: str, group_names: Sequence[str] | None
    ) -> tuple[Split, tuple[str, ...]]:
        """Return the labelled rows, and a note if there were others."""
        labels = (
            outputs.labels
            if isinstance(outputs.labels, Tensor)
            else self._classes_named(outputs.labels, name)
        )
        split = Split(
            torch.empty(len(labels), 0) if outputs.features is None else outputs.features,
            labels,
            groups.numbered(outputs.groups, group_names)
            if outputs.groups and group_names
            else None,
            outputs.logits,
            unit_numbers(outputs.keep_together),
            outputs._index,
        )
        if ignored := int((~is_counted(labels)).sum()):
            split = split[is_counted(labels)]
            if split.units is not None:
                split = replace(split, units=split.units.unique(return_inverse=True)[1])
        in_range(split.labels, self.num_classes, f"{name} labels")
        return split, (ignored_note(ignored, name),) if ignored else ()

    def _classes_named(self, labels: list[str], split: str) -> Tensor:
        numbers = groups.numbered(labels, self.class_names or ())
        if unknown := sorted(
            {label for label, number in zip(labels, numbers.tolist(), strict=True) if number < 0}
        ):
            raise UsageError(
                f"The {split} labels {join_truncated([repr(label) for label in unknown])} are not among the classes "
                f"({join_truncated(self.class_names or ())}). Check their spelling, and `class_names`."
            )
        return numbers

    def _with_shared_groups(self, split: Split, in_training: set[str]) -> tuple[Split, str]:
        assert split.groups is not None
        in_validation, known = set(self.group_names or ()), split.groups >= 0
        sides = {
            "training": in_training - in_validation,
            "validation": in_validation - in_training,
        }
        notes = [
            f"Only the {side} data has the groups {join_truncated(sorted(only))}."
            for side, only in sides.items()
            if only
        ]
        if known.float().mean() < 0.5 or len(split.labels[known].unique()) < len(
            split.labels.unique()
        ):
            return replace(split, groups=None), " ".join(
                [*notes, "So training balances the classes, not the groups."]
            )
        if not known.all():
            notes.append(
                f"SelMix does not draw the {int((~known).sum()):,} training rows that are of no shared group."
            )
        return split, " ".join(notes)


def ignored_note(count: int, split: str) -> str:
    return f"{count:,} rows of the {split} data have a label that the loss ignores, and were left out."
