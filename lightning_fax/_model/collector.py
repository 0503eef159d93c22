"""Keeping what a pass gives: only its counts, its predictions, or all its rows."""

import itertools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, distributed

from lightning_fax._data.counts import Counts
from lightning_fax._data.groups import GroupKey, Groups, in_order
from lightning_fax._data.loaders import is_indexed
from lightning_fax._data.output_kind import OutputKind
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.row_keys import unit_codes
from lightning_fax._data.sketches import PARTS, name_digests
from lightning_fax._data.source import Source
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass, Task
from lightning_fax._model.passes import Pass, RowFollower, all_equal, checksums, hold_same_rows
from lightning_fax._util import limits, ranks

_SENT = 2**24  # elements in one message between ranks


@dataclass(frozen=True)
class Batch:
    """One batch, with what the model gave for it.

    Attributes:
        outputs: The outputs for every row. The labels are on the host, and the rest is on the model's device.
        data: The batch after the transfer hooks and the view, with the fields that the step does not get.
        kept: A mask of the rows whose label counts.
    """

    outputs: Outputs
    data: Any
    kept: Tensor

    @property
    def counted(self) -> Outputs:
        """The outputs for the rows whose label counts."""
        return self.outputs if self.kept.all() else self.outputs[self.kept]

    @property
    def predicted(self) -> Tensor:
        """The prediction for every row, on the host."""
        return _predicted(self.outputs)


class Collector:
    """Keeps the labelled rows of one pass on the host, whether our loop makes the pass or Lightning's.

    Args:
        source: The user's data.
        plan: The pass.
        keep: "counts" keeps nothing for single rows, and sums the features by cell. "predictions" keeps each row's
            label and prediction, and "rows" its logits and features. "scores" becomes "counts" where those are enough
            to score the pass, and "predictions" where the data has tags, overlapping groups or rows that belong
            together.
        groups: Whether to read the rows' groups.

    Attributes:
        task: The task of the batches, with its number of classes.
        size: How many rows were kept.
        ignored: How many rows were left out for their label.
        unit_keys: Each kept row's ``keep_together`` value as the data has it, unless only counts are kept.
        is_share: Whether the ranks hold different samples, or None until that is known.
    """

    def __init__(
        self, source: Source, plan: Pass, keep: str = "rows", groups: bool = True
    ) -> None:
        self.keep = keep
        self.split = plan.split
        self.task: Task = OneClass()
        self.size = 0
        self.ignored = 0
        self.is_share: bool | None = plan.is_share or None
        self._plan = plan
        self._kind = OutputKind()
        self._group_order = source.layout.group_names
        self._samples = limits.size_of(plan.loader)
        self._follower = RowFollower(source, plan, groups, units=keep != "counts")
        self._capacity = sum(map(len, plan.indices or ()))
        self._columns: dict[str, list[Tensor]] = defaultdict(list)
        self._groups: list[GroupKey] = []
        self.unit_keys: list[Hashable] = []
        self._counts: Counts | None = None
        # Only its rows show whether a stream is the same on all ranks.
        self._sums_rows = distributed.is_initialized() and not is_indexed(plan.loader)
        self._checksum = 0.0

    def add(self, batch: Batch) -> Batch:
        """Keep a batch's rows, and return the batch with its groups and the mask of the rows that were kept."""
        self.task = batch.outputs.task
        self._kind = batch.outputs.kind
        rows = len(batch.kept)
        if self._sums_rows and self.is_share is None:
            self._checksum += sum(checksums(batch.data))
        places = self._follower.next_places(rows)
        groups = self._follower.groups(batch.data, places)
        units = self._follower.units(batch.data, places)
        if self.keep == "scores":
            # Nearly every batch brings new combinations of overlapping groups, which is slow to count.
            overlap = groups and isinstance(groups[0], tuple)
            enough = "counts" if units is None and not overlap else "predictions"
            self.keep = self.task.choose(one_class=enough, tags="predictions")

        # A pool's labels are only stand-ins, and a sampler may end with duplicates.
        is_pool = self._plan.split == "pool"
        real_rows = int(min(rows, self._plan.real_rows - self.size - self.ignored))
        kept = batch.kept | is_pool
        kept[real_rows:] = False
        if self._plan.left_out is not None:
            kept &= ~torch.isin(torch.tensor(places), self._plan.left_out)
        mask = kept.tolist()
        kept_groups = list(itertools.compress(groups or (), mask))
        outputs = batch.outputs
        if groups is not None:
            parts = Groups.from_keys(dict.fromkeys(kept_groups))
            outputs = outputs.with_targets(groups=parts.with_rows(groups))
        batch = Batch(outputs, batch.data, kept)
        counted = batch.counted
        if not is_pool:
            self.task.check(counted.labels)

        if self.keep == "counts":
            self._counts = self._counts or Counts(self.task, self._samples)
            self._counts.add(counted.targets, _predicted(counted), counted.features)
        else:
            self._groups += kept_groups
            self.unit_keys += itertools.compress(units or (), mask)
            self._add_rows(counted, torch.tensor(places, dtype=torch.long)[kept])
        self.size += len(counted)
        self.ignored += real_rows - len(counted)
        return batch

    def counts(self) -> Counts:
        """Return the counts, with the groups in the user's order."""
        counts = self._counts
        assert counts is not None
        if counts.groups is not None:
            counts.arrange(in_order(counts.groups.keys, self._group_order))
            counts.groups.check(self._samples)
        return counts

    def targets(self) -> Targets:
        """Return the labels, groups, units and places of the rows. The task has no class names."""
        groups = Groups.of(self._groups, self._group_order) if self._groups else None
        if groups is not None and self.keep == "predictions":
            groups.check(self._samples)
        units = unit_codes(self.unit_keys) if len(self.unit_keys) == self.size > 0 else None
        return Targets(
            self.task,
            self._column("labels"),
            groups,
            units,
            self._column("index"),
            self._column("sketches"),
            None if units is None else name_digests(self.unit_keys),
        )

    def places(self) -> Tensor | None:
        """Return each row's index in the loader's data set, or None where the pass does not show it."""
        index = self._column("index")
        return None if index is None else self._follower.in_data_set(index)

    def predicted(self) -> Tensor:
        return self._column("predicted")

    def outputs(self) -> Outputs:
        """Return the rows. Those of the training data and the pool have no logits where they have features."""
        logits, features, probabilities = map(
            self._column, ("logits", "features", "probabilities")
        )
        outputs = Outputs.of(self.targets(), logits, features, probabilities, self._kind)
        given = outputs.given
        return outputs if given is None else outputs.read_as(self._kind.fitted(self.task, given))

    def join_ranks(self, trainer: Trainer) -> None:
        """Take in what the other ranks have kept, each sample once. Every rank must call this."""
        if trainer.world_size == 1:
            return
        if self.is_share is None and self._sums_rows:
            self.is_share = not all_equal(trainer, [self.size, self._checksum])
        elif self.is_share is None:
            self.is_share = not hold_same_rows(trainer, self._plan.loader)
        if self.keep == "counts":
            self._join_counts(trainer)
        else:
            self._join_rows(trainer)
        self.size = sum(self._of_ranks(trainer, self.size))
        self.ignored = sum(self._of_ranks(trainer, self.ignored))

    def _add_rows(self, rows: Outputs, places: Tensor) -> None:
        columns: dict[str, Tensor | None] = {"labels": rows.labels, "index": places}
        columns["sketches"] = rows.targets.sketches
        if rows.targets.sketches is None:
            columns["sketches"] = torch.zeros(len(rows), PARTS, dtype=torch.int32)
        if self.keep == "predictions":
            columns["predicted"] = _predicted(rows)
        else:
            columns["features"] = rows.features
            if rows.features is None or self._plan.split not in ("train", "pool"):
                columns["logits"] = rows.logits
                columns["probabilities"] = rows.probabilities
        for name, values in columns.items():
            if values is None:
                continue
            if values.is_floating_point():
                values = values.to("cpu", torch.promote_types(values.dtype, torch.float32))
            parts = self._columns[name]
            if not self._capacity:
                parts.append(values)
                continue
            # Where the number of rows is known, one tensor takes them all, so that they are never
            # held twice.
            if not parts:
                parts.append(values.new_empty(self._capacity, *values.shape[1:]))
            parts[0][self.size : self.size + len(values)] = values

    def _column(self, name: str) -> Any:
        """Return the kept values of this name as one tensor, or None if there are none."""
        parts = self._columns[name]
        if len(parts) > 1:
            parts[:] = [torch.cat(parts)]
        if parts:
            return parts[0][: self.size]
        return torch.zeros(0, dtype=torch.long) if name == "labels" else None

    def _join_counts(self, trainer: Trainer) -> None:
        counts = self._counts
        assert counts is not None
        if counts.groups is not None:
            keys = itertools.chain(*ranks.objects(trainer, counts.groups.keys))
            counts.arrange(in_order(keys, self._group_order))
        is_counted = self.is_share or trainer.is_global_zero
        counts.confusion = ranks.summed(trainer, counts.confusion * is_counted)
        counts.feature_sums = ranks.summed(trainer, counts.feature_sums * is_counted)

    def _join_rows(self, trainer: Trainer) -> None:
        columns = {name: self._column(name) for name, parts in self._columns.items() if parts}

        # A rank may have had no batch, and then knows neither the task nor the columns.
        found = ranks.objects(trainer, (self.task, self._kind))
        self.task, self._kind = max(found, key=lambda pair: pair[0].num_classes)
        self._groups = list(itertools.chain(*self._of_ranks(trainer, self._groups)))
        self.unit_keys = list(itertools.chain(*self._of_ranks(trainer, self.unit_keys)))
        pieces = [
            (name, piece)
            for name, values in columns.items()
            for piece in values.chunk(1 + values.numel() // _SENT)
        ]
        self._columns = defaultdict(list)
        for rank, number in enumerate(self._of_ranks(trainer, len(pieces))):
            for place in range(number):
                message: Any = None
                if rank == trainer.global_rank:
                    name, piece = pieces[place]
                    message = name, piece.clone()  # a view would be sent with all of its storage
                name, piece = trainer.strategy.broadcast(message, rank)
                self._columns[name].append(piece)

    def _of_ranks(self, trainer: Trainer, value: Any) -> list[Any]:
        """Return the value of each rank that counts: all of them, or only the first if they hold the same samples."""
        values = ranks.objects(trainer, value)
        return values if self.is_share else values[:1]


def _predicted(outputs: Outputs) -> Tensor:
    assert outputs.logits is not None
    return outputs.task.predict(outputs.logits).cpu()
