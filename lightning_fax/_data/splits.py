"""The ``Outputs`` of all splits, with their classes and groups numbered alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from lightning_fax._data.groups import Groups, in_order, names_in
from lightning_fax._data.held_out import HeldOut
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.task import Task
from lightning_fax._util.text import join_truncated

NOT_SCORED = "The test data is not scored."


@dataclass(frozen=True)
class Splits:
    """All the rows that the remedies work on. Only labelled rows are kept.

    Attributes:
        validation: The validation rows. With a focus, they are swapped.
        full: With a focus, the validation rows as they are.
        training: The training rows, if they have features. With a focus, they are mirrored. A row of a group that the
            validation data lacks has the group -1.
        train_counts: Each class's number of training samples, or None where there is no training data.
        pool: The features of an unlabeled pool.
        test: The test rows, which are always as they are.
        notes: What a reader of the result must know about the data.
        held_out: For "validation" and "test", the rows that the model has learned from, once they were sought.
    """

    validation: Outputs
    full: Outputs | None = None
    training: Outputs | None = None
    train_counts: Tensor | None = None
    pool: Tensor | None = None
    test: Outputs | None = None
    notes: tuple[str, ...] = ()
    held_out: dict[str, HeldOut] = field(default_factory=dict)

    @classmethod
    def of(cls, validation: Outputs, task: Task) -> "Splits":
        """Start from the validation data, which decides the groups."""
        if validation.targets.groups is not None:
            validation.targets.groups.check(len(validation))
        labelled = validation.with_task(task, "validation labels")
        return cls(labelled).noting_ignored(len(validation) - len(labelled), "validation")

    @property
    def task(self) -> Task:
        return self.validation.task

    @property
    def groups(self) -> Groups | None:
        """The groups of the validation rows."""
        return self.validation.targets.groups

    @property
    def view(self) -> str | None:
        """The view of the inputs that ``validation`` holds, or None for the data as it is."""
        return None if self.full is None else "swapped"

    @property
    def has_features(self) -> bool:
        return self.validation.features is not None

    @property
    def has_training_groups(self) -> bool:
        return self.training is not None and self.training.targets.groups is not None

    def noting(self, *notes: str) -> "Splits":
        return replace(self, notes=(*self.notes, *notes))

    def noting_ignored(self, rows: int, split: str) -> "Splits":
        return self.noting(ignored_note(rows, split)) if rows else self

    def with_full(self, full: Outputs) -> "Splits":
        return replace(self, full=full.with_task(self.task, "validation labels"))

    def keeping_validation(self, rows: Tensor) -> "Splits":
        """Return the splits with only some of the validation rows."""
        full = None if self.full is None else self.full[rows]
        return replace(self, validation=self.validation[rows], full=full)

    def with_training(self, training: Outputs, use_groups: bool) -> "Splits":
        """Add the training labels, and the features if there are any."""
        labelled = training.with_task(self.task, "training labels")
        splits = self.noting_ignored(len(training) - len(labelled), "training")
        counts = labelled.targets.class_counts()
        if self.full is not None and training.features is not None:
            counts //= 2  # mirroring has made two rows of each sample

        # Only the remedies for one class a sample balance the groups.
        use_groups = self.task.choose(one_class=use_groups, tags=False)
        groups = None
        if use_groups and self.groups is not None and labelled.targets.groups is not None:
            groups, sentences = _shared_groups(
                labelled.labels, labelled.targets.groups, self.groups
            )
            splits = splits.noting(" ".join(sentences)) if sentences else splits

        has_features = self.has_features and training.features is not None
        kept = labelled.with_targets(groups=groups) if has_features else None
        return replace(splits, training=kept, train_counts=counts)

    def with_stand_in_training(self) -> "Splits":
        """Let the validation rows stand in for the training data, so that mistakes show before that is read."""
        return replace(
            self,
            training=self.validation if self.has_features else None,
            train_counts=self.validation.targets.class_counts(),
        )

    def with_test(self, test: Outputs, group_order: Sequence[str] | None = None) -> "Splits":
        """Add the test rows. Their groups include those of the validation data, in the user's order."""
        labelled = test.with_task(self.task, "test labels")
        if len(labelled) == 0:
            return self.noting(f"{NOT_SCORED} It has no labelled rows.")
        if labelled.kind.probabilities and self.validation.kind.probabilities:
            # Exact zeros count as they do for the rule.
            labelled = labelled.read_as(replace(labelled.kind, floor=self.validation.kind.floor))
        if (own := labelled.targets.groups) is not None:
            keys = in_order([*(self.groups.keys if self.groups else ()), *own.keys], group_order)
            labelled = labelled.with_targets(groups=Groups.from_keys(keys).with_rows_of(own))
        return replace(self, test=labelled).noting_ignored(len(test) - len(labelled), "test")


def ignored_note(count: int, split: str) -> str:
    return f"{count:,} rows of the {split} data have a label that the loss ignores, and were left out."


def _shared_groups(
    labels: Tensor, training: Groups, validation: Groups
) -> tuple[Groups | None, list[str]]:
    """Return the training rows' groups as the validation data numbers them, and sentences on those not shared.

    The groups are None unless most rows, and some of every class, are of a shared group.
    """
    in_training = names_in(training.keys[code] for code in training.codes.unique().tolist())
    in_validation = set(validation.names)
    sides = {"training": in_training - in_validation, "validation": in_validation - in_training}
    sentences = [
        f"Only the {side} data has the groups {join_truncated(sorted(only))}."
        for side, only in sides.items()
        if only
    ]
    groups = validation.with_rows_of(training)
    shared = groups.codes >= 0
    if shared.float().mean() < 0.5 or len(labels[shared].unique()) < len(labels.unique()):
        return None, [*sentences, "So training balances the classes, not the groups."]
    if others := int((~shared).sum()):
        what = "group" if validation.members is None else "combination of groups"
        sentences.append(
            f"SelMix does not draw the {others:,} training rows that are of no shared {what}."
        )
    return groups, sentences
