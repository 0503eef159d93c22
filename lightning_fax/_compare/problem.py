"""What every remedy works on: the splits, an objective, the model's head, and folds of the validation rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from lightning_fax._compare.familiarity import Familiarity
from lightning_fax._compare.logistic import head_of_zeros
from lightning_fax._compare.offsets import correct_rounding, useful_offsets
from lightning_fax._compare.offsets.space import device_with_room, highest
from lightning_fax._compare.thresholds import Curves, Histogram
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.splits import Splits
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import Task
from lightning_fax._model.head import Head
from lightning_fax._scoring.ordering import WORST, verdict_key
from lightning_fax._scoring.score import score
from lightning_fax._scoring.scores import Scores
from lightning_fax._util.checks import UsageError
from lightning_fax.objectives._base import BoundObjective, ObjectiveLike
from lightning_fax.objectives._binding import bind

# The folds that a head must not use, for training or for any choice. The other rows are "usable".
Held = frozenset[int]
NONE_HELD: Held = frozenset()

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Problem:
    """The data and the objective for which a better head is sought.

    Logits and predictions that its methods take or return are of all validation rows, held or not.
    The logits are on ``device``, and the predictions on the host.

    Attributes:
        objective: The objective, bound to the validation data.
        splits: The rows.
        start: The model's own head. Where that is not known, it leaves the model's logits unchanged. Where there are
            no logits either, it is a head of zeros.
        refer: The share of cases to send to a person.
        no_head: Why the model's head is not known, if a model was given.
        device: Where the work on the validation logits is done.
        image_statistics: Those of the validation images, where a model ran on images.
    """

    objective: BoundObjective
    splits: Splits
    start: Head
    refer: float = 0.0
    no_head: str | None = None
    device: torch.device = _HOST
    image_statistics: Tensor | None = None

    @classmethod
    def of(
        cls,
        objective: ObjectiveLike | BoundObjective | None,
        splits: Splits,
        head: Head | None = None,
        refer: float = 0.0,
        no_head: str | None = None,
        device: torch.device | None = None,
    ) -> "Problem":
        """Bind the objective, so that a ``confidence`` allows for the best method being picked afterwards.

        By default, the device is that of the head's weight.
        """
        rows = splits.validation
        bound = bind(objective, rows.targets, train_counts=splits.train_counts, picked=True)
        if head is None:
            head = head_of_zeros(rows) if rows.logits is None else Head.unchanged(rows.logits)
        device = device or (_HOST if head.weight is None else head.weight.device)
        # The thresholds of tags are chosen from histograms, which the host counts.
        device = rows.task.choose(one_class=device, tags=_HOST)
        device = device_with_room(device, len(rows) * rows.task.num_classes)
        return cls(bound, splits, head, refer, no_head, device)

    def with_facts(self, **changes: bool) -> "Problem":
        """Return this problem with these fields of its objective's ``Facts`` changed."""
        return replace(self, objective=self.objective.with_facts(**changes))

    @property
    def task(self) -> Task:
        return self.splits.task

    @property
    def targets(self) -> Targets:
        """The labels, groups and units of the validation rows."""
        return self.splits.validation.targets

    @property
    def test(self) -> Outputs | None:
        """The test rows, unless the objective needs groups that they lack."""
        test = self.splits.test
        lacks_groups = test is not None and test.targets.groups is None
        return None if lacks_groups and self.objective.needs_groups else test

    @cached_property
    def linear(self) -> Head:
        """A head with the shape, the type and the device that the fitted ones must have."""
        return head_of_zeros(self.splits.validation) if self.start.weight is None else self.start

    @cached_property
    def rows(self) -> Outputs:
        """The validation rows, with their features on the device if they fit, since many heads run on them."""
        rows = self.splits.validation
        if rows.features is None:
            return rows
        features = rows.features.to(device_with_room(self.device, rows.features.numel()))
        return Outputs.of(rows.targets, rows.logits, features)

    @cached_property
    def _own_logits(self) -> Tensor | None:
        logits = self.splits.validation.logits
        return None if logits is None else logits.to(self.device)

    @cached_property
    def familiarity(self) -> Familiarity | None:
        """What the validation data is like, as it is and not swapped."""
        return Familiarity.fit(self.splits.full or self.splits.validation, self.image_statistics)

    @cached_property
    def folds(self) -> Tensor:
        """The fold of each validation row."""
        return self.targets.folds()

    @property
    def needs_fresh_head(self) -> bool:
        """Whether SelMix should start from a refitted head, as its own steps are too small to unlearn a shortcut."""
        has_weights = self.start.weight is not None and self.start.weight.any()
        return not has_weights or self.splits.view is not None or self.splits.has_training_groups

    def usable(self, held: Held) -> Tensor:
        """Return a mask of the validation rows that lie outside the held folds."""
        return ~torch.isin(self.folds, torch.tensor(list(held), dtype=torch.long))

    def logits(self, head: Head) -> Tensor:
        """Return the logits of ``head``. Do not change them in place, as they may be the model's own."""
        own = self._own_logits
        if own is None or head.weight is not None or head.bias is None:
            return head.logits(self.rows, self.device)
        # With many labels the table is large, so it is not copied where nothing is added.
        return own + head.bias.to(self.device) if head.bias.any() else own

    def measured(self, head: Head, held: Held = NONE_HELD) -> Outputs:
        """Return the usable rows with the logits of ``head``, on the host."""
        return Outputs.of(self.targets, self.logits(head).cpu())[self.usable(held)]

    def scores(self, predicted: Tensor, held: Held = NONE_HELD) -> Scores:
        """Return the scores of the predictions on the usable rows."""
        rows = self.usable(held)
        return score(self.objective, self.targets[rows], predicted[rows])

    def scores_of(self, head: Head, held: Held = NONE_HELD) -> Scores:
        return self.scores(head.predict(self.rows), held)

    def rank_key(self, predicted: Tensor, held: Held = NONE_HELD) -> tuple[float, ...]:
        """Return a key that ends in the value, and is higher for better predictions.

        Those for which a user's function gives NaN rank last.
        """
        try:
            return verdict_key(self.scores(predicted, held))
        except UsageError:
            return WORST

    def best(self, heads: Iterable[Head], held: Held) -> Head:
        """Return the best-scoring head. Ties go to the first."""
        return max(heads, key=lambda head: self.rank_key(head.predict(self.rows), held))

    def histogram(self, logits: Tensor) -> Histogram:
        """Return the histogram of each fold's logits, with several labels a sample."""
        targets = self.targets if self.objective.needs_groups else self.targets.without_groups()
        return Histogram.of(logits, targets, self.folds)

    def offsets(self, logits: Tensor, held: Held = NONE_HELD, only_floors: bool = False) -> Tensor:
        """Return the offsets to add to these logits, as chosen on the usable rows.

        With one class a sample, ``only_floors`` asks for those that the requirements need, and no others.
        """
        of_classes: Callable[..., Tensor] = partial(self._class_offsets, only_floors=only_floors)
        of_labels: Callable[..., Tensor] = self._label_offsets
        return self.task.choose(one_class=of_classes, tags=of_labels)(logits, held)

    def with_offsets(self, head: Head, held: Held, only_floors: bool = False) -> Head:
        """Return the head with useful offsets in its bias, if it has a bias. This needs one class a sample."""
        if head.bias is None:
            return head
        logits = self.logits(head)
        head = head.shifted(self._class_offsets(logits, held, only_floors))
        if head.half is not None:
            measure = partial(self.measured, held=held)
            recall = self._recall_before(logits, held)
            head, _ = correct_rounding(self.objective, head, measure, recall, device=self.device)
        return head

    def _class_offsets(self, logits: Tensor, held: Held, only_floors: bool = False) -> Tensor:
        rows = Outputs.of(self.targets, logits)[self.usable(held)]
        recall = self._recall_before(logits, held)
        offsets, _ = useful_offsets(
            self.objective, rows, recall, only_floors=only_floors, device=self.device
        )
        return offsets

    def _label_offsets(self, logits: Tensor, held: Held) -> Tensor:
        return Curves(self.objective, self.histogram(logits), held).label_offsets()

    def _recall_before(self, logits: Tensor, held: Held) -> Tensor:
        """Return each class's recall on the usable rows under the model's own logits, or else under these."""
        own = self._own_logits
        rows = self.usable(held)
        labels = self.targets.labels[rows]
        is_right = highest(logits if own is None else own).cpu()[rows] == labels
        return self.task.class_counts(labels[is_right]) / self.task.class_counts(labels)
