"""The two kinds of classification task: one class a sample, or any number of tags.

This is the only module that asks which of the two a data set has. An entry point settles the ``Task`` once, with
``parse_targets``, and all later code calls its methods.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data import flags
from lightning_fax._data.groups import Groups
from lightning_fax._data.tally import Tally
from lightning_fax._util import limits
from lightning_fax._util.checks import UsageError

UNLABELED = (
    -1
)  # the label of a row that is left out, and the prediction for a case that is referred

Option = TypeVar("Option")


@dataclass(frozen=True)
class Task(ABC):
    """How the labels, logits and predictions of a data set are read and counted.

    Logits are always N by K. A prediction has the same form as a label.

    Attributes:
        num_classes: K, or 0 while it is not known.
        class_names: The name of each class or tag, where the data has names.
    """

    num_classes: int = 0
    class_names: tuple[str, ...] | None = None

    multilabel: ClassVar[bool]  # for public attributes and stored results, not for branching
    noun: ClassVar[str]
    plural: ClassVar[str]
    default_objective: ClassVar[str]
    count_dims: ClassVar[int]  # of the counts of one group

    @staticmethod
    def of(
        multilabel: bool, num_classes: int = 0, class_names: Iterable[str] | None = None
    ) -> "Task":
        """Return the task that a stored result or a user's setting describes."""
        task = Tags() if multilabel else OneClass()
        return task.with_classes(num_classes, class_names)

    def with_classes(self, num_classes: int, class_names: Iterable[str] | None = None) -> Self:
        """Return this kind of task with its number of classes and their names."""
        names = None if class_names is None else tuple(map(str, class_names))
        if names is not None and len(names) != num_classes:
            raise UsageError(
                f"There are {len(names)} class names for {num_classes} classes. Give one for each."
            )
        return replace(self, num_classes=num_classes, class_names=names)

    def name(self, index: int) -> str:
        """Return the name of a class, or its index where the data has no names."""
        return self.class_names[index] if self.class_names else str(index)

    def choose(self, *, one_class: Option, tags: Option) -> Option:
        """Return one of two algorithms, for a higher layer whose method differs between the tasks."""
        return tags if self.multilabel else one_class

    def require_one_class(self, needed_by: str) -> None:
        """Refuse several labels a sample."""
        if self.multilabel:
            raise UsageError(
                f"{needed_by} needs one class a sample, and this data has several labels a sample. "
                "Use `compare`, which tunes a threshold for each label and refits the last layer."
            )

    def check_size(self) -> None:
        """Refuse more classes than a confusion matrix can hold. Tags need no such matrix."""
        if not self.multilabel:
            limits.check_classes(self.num_classes)

    def class_counts(self, labels: Tensor) -> Tensor:
        """Return how many rows have each class."""
        _, classes = self.occurrences(labels)
        return classes.bincount(minlength=self.num_classes)

    def add_counts(
        self, counts: Tensor, labels: Tensor, predicted: Tensor, groups: Groups | None
    ) -> None:
        """Add a batch to ``counts`` in place."""
        counts += self.count(labels, predicted, groups)

    def is_decided(self, predicted: Tensor) -> Tensor:
        """Return a mask of the rows that were not referred to a person."""
        return self.is_labelled(predicted)

    def predict(self, logits: Tensor) -> Tensor:
        """Return each row's prediction, and refuse NaN."""
        if logits.amax(1).isnan().any():
            raise UsageError(
                "The model gives NaN logits. Look for NaN in the inputs, or lower the learning "
                "rate."
            )
        return self.decide(logits)

    def distinct_classes(self, labels: Tensor) -> set[int]:
        """Return the classes that occur, the negative ones included."""
        _, classes = self.occurrences(labels)
        return set(classes.unique().tolist())

    @abstractmethod
    def parse(self, targets: Any) -> Tensor:
        """Return the labels in a user's targets. Their range is not checked yet."""

    @abstractmethod
    def check(self, labels: Tensor, what: str = "labels") -> None:
        """Refuse labels that do not fit the classes. Leave out the unlabelled rows first."""

    @abstractmethod
    def is_labelled(self, labels: Tensor, ignored: Collection[int] = ()) -> Tensor:
        """Return a mask of the rows that count. ``ignored`` lists further labels that do not."""

    @abstractmethod
    def occurrences(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return a row and a class for each time that a row has a class."""

    @abstractmethod
    def at(self, labels: Tensor, rows: Tensor, classes: Tensor) -> Tensor:
        """Return whether each of ``rows`` has its entry of ``classes``: 1, 0, or -1 for unknown."""

    @abstractmethod
    def strata(self, labels: Tensor) -> Tensor:
        """Return a number for each row, by which the rows are spread evenly over folds."""

    @abstractmethod
    def decide(self, logits: Tensor) -> Tensor:
        """Return each row's prediction. No branch depends on the values, so this can be exported."""

    @abstractmethod
    def margins(self, logits: Tensor) -> Tensor:
        """Return how far each row is from another prediction."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the N by K probabilities that the logits stand for."""

    @abstractmethod
    def are_probabilities(self, outputs: Tensor) -> bool:
        """Return whether a model's N by K outputs look like probabilities, and not like logits."""

    @abstractmethod
    def to_logits(self, probabilities: Tensor, floor: float = 0.0) -> Tensor:
        """Return logits for probabilities. One under ``floor`` counts as that."""

    @abstractmethod
    def centred(self, logits: Tensor) -> Tensor:
        """Return the logits without any part that cannot change a prediction."""

    @abstractmethod
    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy of each label, in the shape of ``labels``."""

    @abstractmethod
    def counts_shape(self) -> tuple[int, ...]:
        """Return the shape of one group's counts."""

    @abstractmethod
    def count(self, labels: Tensor, predicted: Tensor, groups: Groups | None = None) -> Tensor:
        """Return the counts, with a first dimension for the groups if there are any.

        A row that was referred to a person does not count.
        """

    @abstractmethod
    def tally(self, counts: Tensor) -> Tally:
        """Return the tally of what ``count`` returned. It holds counts, and not yet shares."""

    @abstractmethod
    def same_classes(self, expected: Tensor, logits: Tensor, rounding: float) -> bool:
        """Return whether two sets of logits predict alike, apart from ties within ``rounding``.

        ``rounding`` is relative to the size of the expected logits.
        """


class OneClass(Task):
    """Each sample has one class. Labels are N class indices, and counts are K by K."""

    multilabel = False
    noun = "class"
    plural = "classes"
    default_objective = "mean_recall"
    count_dims = 2

    def parse(self, targets: Any) -> Tensor:
        """Take indices, 0/1 floats, a column of either, or one-hot or smoothed rows."""
        try:
            # A pandas Series is read by position, not by its index.
            values = targets.to_numpy(copy=True) if hasattr(targets, "to_numpy") else targets
            values = torch.as_tensor(values)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"Targets must be class indices, but are {targets!r:.60}. Check `target_key`."
            ) from error
        if values.ndim == 2 and values.shape[1] == 1:
            values = values[:, 0].nan_to_num(UNLABELED)
        if values.ndim == 1 and (
            not values.is_floating_point() or values.eq(values.round()).all()
        ):
            return values.long()
        if values.ndim == 2 and ((values.float().sum(1) - 1).abs() < 0.02).all():
            return values.float().argmax(1)
        if flags.as_flags(values) is not None:
            raise UsageError(
                "Some samples have several labels or none, where one class a sample was expected. "
                "SelMix always needs one class a sample, so use `compare` in its place. Anywhere "
                "else, set `multilabel` to true."
            )
        raise UsageError(
            "Each sample needs one class, as an index or a one-hot row, but the targets "
            f"({values.dtype}, shape {tuple(values.shape)}) hold something else. Check "
            "`target_key`. Only classifiers are scored: not regression, and not a class for each "
            "token or pixel. Give several labels a sample as a row of 0 and 1."
        )

    def check(self, labels: Tensor, what: str = "labels") -> None:
        if len(labels) == 0:
            return
        low, high = map(int, labels.aminmax())
        if low < 0 or high >= self.num_classes:
            raise UsageError(
                f"The {what} run from {low} to {high}, outside the range of the head's "
                f"{self.num_classes} classes (0 to {self.num_classes - 1}). Number the classes "
                "from 0, and check `head` and `target_key`."
            )

    def is_labelled(self, labels: Tensor, ignored: Collection[int] = ()) -> Tensor:
        if not ignored:
            return labels >= 0
        return (labels >= 0) & ~torch.isin(labels, labels.new_tensor(list(ignored)))

    def occurrences(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        return torch.arange(len(labels), device=labels.device), labels

    def at(self, labels: Tensor, rows: Tensor, classes: Tensor) -> Tensor:
        return (labels[rows] == classes).to(torch.int8)

    def strata(self, labels: Tensor) -> Tensor:
        return labels

    def decide(self, logits: Tensor) -> Tensor:
        return logits.max(1).indices  # on a CPU, this is quicker than `argmax`

    def margins(self, logits: Tensor) -> Tensor:
        best = logits.topk(2).values
        return best[:, 0] - best[:, 1]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def are_probabilities(self, outputs: Tensor) -> bool:
        if len(outputs) == 0 or outputs.min() < 0:
            return False
        return bool((outputs.sum(1) - 1).abs().max() < 0.01)

    def to_logits(self, probabilities: Tensor, floor: float = 0.0) -> Tensor:
        return probabilities.clamp_min(max(floor, torch.finfo(probabilities.dtype).tiny)).log()

    def centred(self, logits: Tensor) -> Tensor:
        return logits - logits.mean(-1, keepdim=True)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none")

    def counts_shape(self) -> tuple[int, ...]:
        return self.num_classes, self.num_classes

    def count(self, labels: Tensor, predicted: Tensor, groups: Groups | None = None) -> Tensor:
        shape = self.counts_shape() if groups is None else (groups.size, *self.counts_shape())
        places = self._cells(labels, groups) * self.num_classes + predicted
        return places[predicted >= 0].bincount(minlength=math.prod(shape)).view(shape)

    def add_counts(
        self, counts: Tensor, labels: Tensor, predicted: Tensor, groups: Groups | None
    ) -> None:
        # Unlike `count`, this builds no K by K temporary for each batch.
        places = self._cells(labels, groups), predicted
        by_cell = counts.view(-1, self.num_classes)
        by_cell.index_put_(places, torch.ones_like(labels), accumulate=True)

    def tally(self, counts: Tensor) -> Tally:
        return Tally.of(counts)

    def same_classes(self, expected: Tensor, logits: Tensor, rounding: float) -> bool:
        leading = expected.topk(2).values
        sizes = leading.nan_to_num(0, 0, 0).abs().amax(1)
        chosen = expected.gather(1, logits.argmax(1, keepdim=True))[:, 0]
        return bool((leading[:, 0] - chosen <= rounding * (sizes + sizes.mean())).all())

    def _cells(self, labels: Tensor, groups: Groups | None) -> Tensor:
        if groups is None:
            return labels
        return groups.codes.to(labels.device) * self.num_classes + labels


class Tags(Task):
    """Each sample has any number of labels. Labels are N by K flags, and counts are K by 2 by 2.

    A flag is 1, 0, or -1 where the label is unknown. A label is predicted where its logit is above 0.
    """

    multilabel = True
    noun = "label"
    plural = "labels"
    default_objective = "macro_f1"
    count_dims = 3

    def parse(self, targets: Any) -> Tensor:
        labels = flags.as_flags(targets)
        if labels is None:
            raise UsageError(
                "With several labels a sample, the targets need a column for each label, which "
                f"holds 0, 1, or NaN or -1 where it is unknown. These are {targets!r:.60}. Check "
                "`target_key` and `multilabel`."
            )
        return labels

    def check(self, labels: Tensor, what: str = "labels") -> None:
        if labels.shape[1] != self.num_classes:
            raise UsageError(
                f"The targets have {labels.shape[1]} labels a sample, and the model has "
                f"{self.num_classes} outputs. Several labels a sample need one logit for each "
                "label. Check `target_key`."
            )

    def is_labelled(self, labels: Tensor, ignored: Collection[int] = ()) -> Tensor:
        return labels.amax(-1) >= 0

    def is_decided(self, predicted: Tensor) -> Tensor:
        return predicted[..., 0] >= 0  # a case is referred as a whole

    def occurrences(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        rows, classes = (labels == 1).nonzero().T
        return rows, classes

    def at(self, labels: Tensor, rows: Tensor, classes: Tensor) -> Tensor:
        return labels[rows, classes]

    def strata(self, labels: Tensor) -> Tensor:
        """Go by each row's rarest label, so that every fold has some of its positives."""
        rows, classes = self.occurrences(labels)
        rarity = classes.bincount(minlength=self.num_classes).argsort(stable=True).argsort()
        without_label = torch.full((len(labels),), self.num_classes)
        return without_label.scatter_reduce(0, rows, rarity[classes], "amin")

    def decide(self, logits: Tensor) -> Tensor:
        return (logits > 0).to(torch.int8)

    def margins(self, logits: Tensor) -> Tensor:
        return logits.abs().amin(1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def are_probabilities(self, outputs: Tensor) -> bool:
        return outputs.numel() > 0 and bool(outputs.min() >= 0) and bool(outputs.max() <= 1)

    def to_logits(self, probabilities: Tensor, floor: float = 0.0) -> Tensor:
        floor = max(floor, 1e-7)  # float32 can tell no smaller step below 1
        return probabilities.float().clamp(floor, 1 - floor).logit()

    def centred(self, logits: Tensor) -> Tensor:
        return logits

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.softplus(logits.where(labels == 0, -logits)) * (labels >= 0)

    def counts_shape(self) -> tuple[int, ...]:
        return self.num_classes, 2, 2

    def count(self, labels: Tensor, predicted: Tensor, groups: Groups | None = None) -> Tensor:
        return flags.count(labels, predicted, groups)

    def tally(self, counts: Tensor) -> Tally:
        return Tally.of_labels(counts)

    def same_classes(self, expected: Tensor, logits: Tensor, rounding: float) -> bool:
        differ = (expected > 0) != (logits > 0)
        size = expected.nan_to_num(0, 0, 0).abs().mean()
        return bool((expected[differ].abs() <= rounding * size).all())


def parse_targets(targets: Any, multilabel: bool | None = None) -> tuple[Task, Tensor]:
    """Return the kind of task that a user's targets show, and their labels.

    Args:
        targets: Class indices, one-hot rows, or a table of flags.
        multilabel: The user's setting. With None, rows of flags that are not all one-hot mean several labels.
    """
    table = None if multilabel is False else flags.as_flags(targets)
    if table is None:
        task = Tags() if multilabel else OneClass()
        return task, task.parse(targets)
    if table.shape[1] == 1:  # a single label is a task with two classes
        return OneClass(), table[:, 0].long()
    if not multilabel and flags.is_one_hot(table):
        return OneClass(), table.argmax(1)
    return Tags(), table


def is_undecided(targets: Any) -> bool:
    """Return whether these targets are one-hot rows, which several labels a sample can be by chance."""
    if getattr(targets, "ndim", 0) != 2 or targets.shape[1] < 2:
        return False
    table = flags.as_flags(targets)
    return table is not None and flags.is_one_hot(table)


def refuse_class_minus_one(seen: set[int]) -> None:
    """Refuse a whole split in which -1 seems to be a class, since its rows would be left out in silence."""
    if seen == {-1, 1}:
        raise UsageError(
            "The labels run from -1 to 1, and -1 seems to be a class, but a negative "
            "label marks a row to leave out. Number the classes from 0 in the data."
        )
