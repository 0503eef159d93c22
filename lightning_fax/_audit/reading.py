"""The pass over the data for an audit. Besides the outputs, it keeps what the audit needs to know about the inputs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lightning_fax._audit.inputs import Inputs
from lightning_fax._audit.kinds import inputs_of
from lightning_fax._audit.pool import Pool
from lightning_fax._audit.swaps import Swaps, predicted_classes
from lightning_fax._data import rows
from lightning_fax._data.files import files_of
from lightning_fax._data.loaders import PlainBatches, batches_at, is_indexed, reachable_indices
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.splits import NOT_SCORED, Splits
from lightning_fax._data.vocabulary import Vocabulary
from lightning_fax._model.extraction import Extraction
from lightning_fax._model.reading import Pass, Reader
from lightning_fax._model.runner import Read, Runner
from lightning_fax._util import draws
from lightning_fax._util.seeding import seeded

SPLIT_NAMES = {"train": "train", "val": "validation", "test": "test"}
_FEWEST_IN_POOL = 16


@dataclass
class AuditedSplit:
    """The rows of one split that were read. The two dicts have an entry for each field of the inputs."""

    plan: Pass = field(init=False)
    outputs: Outputs = field(init=False)
    size: int = 0
    fingerprints: dict[Inputs, list[Tensor]] = field(default_factory=dict)
    descriptions: dict[Inputs, list[Any]] = field(default_factory=dict)

    @property
    def labels(self) -> Tensor:
        return torch.as_tensor(self.outputs.labels)

    @cached_property
    def index(self) -> list[int]:
        assert self.outputs._index is not None
        return self.outputs._index.tolist()

    @cached_property
    def can_fetch(self) -> bool:
        """Whether ``index`` gives places in a data set, and not just in the order of reading."""
        return self.plan.indices is not None and -1 not in self.index

    @cached_property
    def files(self) -> list[str]:
        listed = files_of(self.plan.loader.dataset) if self.can_fetch else []
        return [listed[index] for index in self.index] if listed else []

    def sample(self, row: int) -> Any:
        """Load one row again, as a batch that has not yet been through the transfer hooks."""
        return PlainBatches(self.plan.loader.dataset, self.plan.loader.collate_fn)[
            [self.index[row]]
        ]

    @cached_property
    def is_augmented(self) -> bool:
        """Whether loading a sample twice gives different tensors."""
        if not self.can_fetch:
            return False
        with seeded(0):
            loads = [
                [rows.tensors_in(self.sample(row)) for _ in range(2)]
                for row in range(min(8, self.size))
            ]
        return not all(all(map(_same, *both)) for both in loads)


class AuditExtraction(Extraction):
    """Reads at most ``max_samples`` rows of each split. Every process does the whole work.

    Attributes:
        inputs: The fields of the inputs, each with the checks for its kind.
        read: The splits that were read, by their names in an ``Audit``, with the training data first.
        notes: What was left out, and why.
    """

    def read_all(
        self,
        vocabulary: Vocabulary,
        column_names: Sequence[str] | None,
        max_samples: int,
        has_own_parts: bool,
    ) -> Splits:
        self.inputs: list[Inputs] = []
        self.notes: list[str] = []
        self.shared, self._max_samples, self._pool = False, max_samples, Pool()
        self._has_own_parts = has_own_parts
        self._find_inputs = partial(
            inputs_of, vocabulary=vocabulary, column_names=column_names, notes=self.notes
        )
        self._splits = {split: AuditedSplit() for split in SPLIT_NAMES}
        self.find_head(None, with_training=False)
        splits = self.validation(partial(self._watch, "val"))
        if self.loaders["train"] is not None:
            splits = self.with_training(splits, False, partial(self._watch, "train"))
        splits = self.with_test(splits, partial(self._watch, "test"))
        present = {
            "train": self.loaders["train"] is not None,
            "val": True,
            "test": splits.test is not None,
        }
        self.read = {
            name: self._splits[split] for split, name in SPLIT_NAMES.items() if present[split]
        }
        self.notes += [
            note.replace(NOT_SCORED, "The test data was not checked.") for note in splits.notes
        ]
        return splits

    def swaps(self, runner: Runner, max_rows: int, progress: Callable[[int], Any]) -> Swaps | None:
        """Return what runs the model on altered samples, or None with a note if that cannot be done."""

        def predict(batches: Iterable[Any]) -> Tensor:
            found = []
            for read in runner.read(batches, keep_ignored=True, ready=True):
                found.append(predicted_classes(read.logits, read.labels.ndim == 2))
                progress(len(read.logits))
            return torch.cat(found)

        pool, predicted, share = self._pool.joined(self.inputs)
        device = runner.trainer.strategy.root_device
        swaps = Swaps(
            pool, predicted, predict, self.layout, self._pool.batch_size, max_rows, device
        )
        if len(predicted) < _FEWEST_IN_POOL:
            problem = f"only {len(predicted)} samples have the same shape"
        elif len(predicted.unique()) < 2:
            problem = "the model predicts the same class for every sample"
        else:
            if share < 1:
                self.notes.append(
                    f"The samples differ in shape. Parts were tried on the commonest one ({share:.0%})."
                )
            return swaps
        self.notes.append(f"No parts were tried, because {problem}.")
        return None

    def _watch(self, split: str, read: Read) -> None:
        found, batch, size = self._splits[split], read.batch, len(read.labels)
        if size == 0:
            return
        if read.kept is not None:
            batch = rows.take(batch, len(read.kept), read.kept.nonzero()[:, 0])
        self.inputs = self.inputs or self._find_inputs(batch, size, self.layout)
        for number, inputs in enumerate(self.inputs):
            if not inputs.accepts(batch):
                self.notes.append(
                    "The inputs change their form between batches, so some checks were left out."
                )
                self.inputs[number] = Inputs(self.layout, inputs.key)
            elif (fingerprints := inputs.fingerprints(batch)) is not None:
                found.fingerprints.setdefault(inputs, []).append(fingerprints.cpu())
                if split == "val":
                    found.descriptions.setdefault(inputs, []).extend(inputs.descriptions(batch))
        found.size += size
        if split != "test" and (
            self._has_own_parts or any(inputs.tried for inputs in self.inputs)
        ):
            self._pool.add(batch, predicted_classes(read.logits, read.labels.ndim == 2))

    @contextmanager
    def _reading(self) -> Iterator[tuple[Runner, Reader]]:
        with super()._reading() as (runner, _):
            yield runner, _SamplingReader(runner, self._splits, self._max_samples, self.notes)


class _SamplingReader(Reader):
    """Reads a random subset of a large data set, or the start of a stream, and hands the outputs to ``splits``."""

    def __init__(
        self, runner: Runner, splits: dict[str, AuditedSplit], most: int, notes: list[str]
    ) -> None:
        super().__init__(runner)
        self._splits, self._most, self._notes = splits, most, notes

    def plan(self, loader: Any, split: str) -> Pass:
        plan = super().plan(loader, split)
        if plan.indices is not None:
            reachable, size = (
                torch.tensor([*itertools.chain(*plan.indices)]),
                max(map(len, plan.indices), default=1),
            )
        elif is_indexed(loader) and (known := reachable_indices(loader)) is not None:
            reachable, size = known, loader.batch_size or 1
        else:
            return plan._replace(batches=self._start_of(plan))
        if len(reachable) > self._most:
            self._note(split, f"a random {self._most:,} of the {len(reachable):,}")
            order = torch.randperm(len(reachable), generator=draws.generator("audit", split))
            reachable = reachable[order[: self._most]].sort().values
        elif split != "train":
            return plan
        indices = [batch.tolist() for batch in reachable.split(size)]
        return Pass(loader, split, batches_at(loader, indices), plan.indices and indices)

    def outputs(self, plan: Pass, **options: Any) -> list[Outputs]:
        views = super().outputs(plan, **options)
        self._splits[plan.split].plan, self._splits[plan.split].outputs = plan, views[0]
        return views

    def _start_of(self, plan: Pass) -> Iterator[Any]:
        for batch in plan.batches:
            if (size := self._splits[plan.split].size) >= self._most:
                self._note(plan.split, f"the first {size:,}")
                return
            yield batch

    def _note(self, split: str, which: str) -> None:
        self._notes.append(
            f"Only {which} samples of the {SPLIT_NAMES[split]} split were read, so wrong labels and copies among the "
            "others are missed. Raise `max_samples` (`--max_samples` in the command) to read more."
        )


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.nan_to_num(), second.nan_to_num())
