"""The audit's one pass over the data. Besides the outputs, it keeps what the checks need to know of the inputs."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._audit.classes import Classes
from lightning_fax._audit.findings import Example
from lightning_fax._audit.inputs import Inputs
from lightning_fax._audit.kinds import further_fields, has_rows, inputs_of
from lightning_fax._audit.texts import Tokens
from lightning_fax._data import fields, rows
from lightning_fax._data.columns import files_in
from lightning_fax._data.loaders import PlainBatches
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.reservoir import Reservoir, Sample
from lightning_fax._data.splits import NOT_SCORED
from lightning_fax._data.vocabulary import Vocabulary
from lightning_fax._model.collector import Batch
from lightning_fax._model.passes import Pass
from lightning_fax._model.reading import SplitReader
from lightning_fax._model.runner import Runner
from lightning_fax._util import limits
from lightning_fax._util.checks import UsageError

_SPLIT_NAMES = {"train": "train", "val": "validation", "test": "test"}
_LARGE_BATCH = 2**25  # bytes


class AuditedSplit:
    """The labelled rows that were read of one split.

    Attributes:
        name: "train", "validation" or "test".
        outputs: What the model gave for the rows.
        index: Each row's place in the data set or, where rows cannot be loaded again, in the pass.
        can_load: Whether a row can be loaded again.
        files: Each row's file, or none where the data set does not list them.
    """

    def __init__(self, name: str, outputs: Outputs, plan: Pass) -> None:
        assert outputs.targets.index is not None
        self.name = name
        self.outputs = outputs
        self.index: list[int] = outputs.targets.index.tolist()
        self.can_load = plan.indices is not None and -1 not in self.index
        self._loader = plan.loader
        listed = files_in(plan.loader.dataset) if self.can_load else []
        self.files = [listed[index] for index in self.index] if listed else []

    def file(self, row: int) -> str | None:
        return self.files[row] if self.files else None

    def load(self, row: int) -> Any:
        """Load one row again, as a batch that has not yet been through the transfer hooks."""
        batches = PlainBatches(self._loader.dataset, self._loader.collate_fn)
        return batches[[self.index[row]]]


class AuditData:
    """Runs the model once over all splits, and holds what the checks need. They add to ``tried`` and ``notes``.

    The arguments are those of ``audit``. ``needs_pool`` keeps samples to swap even if no input has parts to try.

    Attributes:
        splits: The splits that were read, by name, with the training data first.
        classes: The classes that findings are about.
        inputs: The fields of the inputs, each with the checks for its kind.
        further: The other fields that every batch has. The model may read them too.
        probes: A few samples on which to find out which fields it reads.
        fingerprints: For a field and a split's name, the fingerprints of each batch.
        descriptions: For a field, the description of each validation batch.
        batch_size: The most rows that the model got at once.
        layer: The head whose features the outputs have.
        no_head: Why the outputs have no features, if they have none.
        both_sources: With new data, a sample of it and of the validation data, as the strata 1 and 0.
        tried: What was checked, in sentences.
        notes: What was left out, and why.
    """

    def __init__(
        self,
        runner: Runner,
        tokenizer: Any,
        column_names: Sequence[str] | None,
        max_samples: int,
        needs_pool: bool,
        examples: bool,
        has_new_data: bool = False,
    ) -> None:
        self.runner = runner
        self.has_examples = examples
        self.inputs: list[Inputs] = []
        self.further: list[Inputs] = []
        self.probes = Reservoir("probes", max_rows=256, max_bytes=2**25, fewest_rows=16)
        self.fingerprints = defaultdict[tuple[Inputs, str], list[Tensor]](list)
        self.descriptions = defaultdict[Inputs, list[Any]](list)
        self.batch_size = 1
        self.tried: list[str] = []
        self.notes: list[str] = []
        self.both_sources = Reservoir("sources", 512, 2**27, 48) if has_new_data else None
        self._needs_pool = needs_pool
        self._reservoir = Reservoir("pool", max_rows=4096, max_bytes=2**28, fewest_rows=48)
        self._offered_strata: list[Tensor] = []

        # The reader sets the data up, which may be what gives it a tokenizer or column names.
        reader = SplitReader(runner, max_samples=max_samples, each=self._watch)
        self._vocabulary = Vocabulary.of(tokenizer, runner.source.base, runner.model)
        self._column_names = _column_names(column_names, runner.source.base)

        read = reader.read_validation(with_training=False)
        read = reader.read_training(read, use_groups=False)
        read = reader.read_test(read)
        self.classes = Classes.of(read.task)
        self.layer = reader.layer
        self.no_head = reader.no_head
        self.splits: dict[str, AuditedSplit] = {}
        for split, name in _SPLIT_NAMES.items():
            if split in reader.outputs and (split != "test" or read.test is not None):
                outputs = reader.outputs[split]
                self.splits[name] = AuditedSplit(name, outputs, reader.passes[split])
                if split in reader.sampled:
                    self.notes.append(_sampling_note(name, len(outputs), reader.sampled[split]))

        for note in read.notes:
            self.notes.append(note.replace(NOT_SCORED, "The test data was not checked."))
        self.notes += [
            f"The {name} split is not read from a data set by index, so its findings have no "
            "examples, and their indices count the samples in the order in which they came."
            for name, split in self.splits.items()
            if not split.can_load
        ]

    def pool(self, reservoir: Reservoir | None = None) -> tuple[Sample, float]:
        """Return a sample of training and validation rows to swap, even over the predicted classes and the splits.

        A row's stratum is twice its predicted class, plus 1 in the validation data. The sample has the rows of the
        commonest shape. The second result is their share of all that were sampled. It can be taken only once.
        """
        by_shape = (reservoir or self._reservoir).by_shape()
        sizes = [sum(map(len, parts)) for parts in by_shape]
        parts = by_shape[sizes.index(max(sizes))]
        limits.return_freed_memory()
        pool = Sample.join(parts)
        # Joining pads with zeros, which need not be the id that the model takes for padding.
        for field in self._token_fields():
            blocks = field.values(pool.batch).split([len(part) for part in parts])
            for ids, part in zip(blocks, parts, strict=True):
                ids[:, field.values(part.batch).shape[1] :] = field.pad_id
        parts.clear()  # large images would otherwise be held twice
        limits.return_freed_memory()
        return pool, len(pool) / sum(sizes)

    @property
    def pooled_splits(self) -> list[AuditedSplit]:
        """The splits that the pool is drawn from, in the order in which its ``places`` count their rows."""
        return [self.splits[name] for name in ("validation", "train") if name in self.splits]

    def pool_weights(self, pool: Sample) -> Tensor:
        """Return how many rows of the data each row of the pool stands for."""
        offered = torch.cat(self._offered_strata).bincount()
        return offered[pool.strata] / pool.strata.bincount()[pool.strata]

    def example(self, split: AuditedSplit, row: int, caption: str = "") -> Example | None:
        """Load a row again, and return it as the page shows it. Return None if it cannot or may not be shown."""
        field = self.inputs[0]
        if not (self.has_examples and split.can_load and field.can_show):
            return None
        return field.example(self.runner.transferred(split.load(row)), caption)

    def keep_for_shift(self, batch: Any, size: int, is_new: bool) -> None:
        if self.both_sources:
            sources = torch.full((size,), int(is_new))
            self.both_sources.add(batch, size, self._shape_of(batch), sources)

    def _watch(self, split: str, read: Batch) -> None:
        """Keep what the checks need of a batch's labelled rows."""
        outputs = read.counted
        size = len(outputs)
        if size == 0:
            return
        batch = read.data
        if size < len(read.kept):
            batch = rows.take(batch, len(read.kept), read.kept.nonzero()[:, 0])
        if sum(tensor.nbytes for tensor in rows.tensors_in(batch)) > _LARGE_BATCH:
            limits.return_freed_memory()
        if not self.inputs:
            self.inputs, notes = inputs_of(
                batch, size, self.runner.layout, self._vocabulary, self._column_names
            )
            self.notes += notes
            if self.inputs[0].is_known:
                self.further = further_fields(batch, size, self.inputs)

        for number, field in enumerate(self.inputs):
            if not field.accepts(batch):
                self.inputs[number] = Inputs(field.layout, field.key)
                self.notes.append(
                    "The inputs change their form between batches, so some checks were left out."
                )
        self.further = [field for field in self.further if has_rows(field, batch, size)]
        known = [field for field in self.inputs if field.is_known]
        for field in known + self.further:
            self.fingerprints[field, _SPLIT_NAMES[split]].append(field.fingerprints(batch).cpu())
        if split != "test":
            self.batch_size = max(self.batch_size, size)
            if len(known + self.further) > 1:
                self.probes.add(batch, size, self._shape_of(batch))

        if split == "val":
            for field in known:
                self.descriptions[field].append(field.describe(batch))
            self.keep_for_shift(batch, size, is_new=False)
        if split != "test" and (self._needs_pool or any(field.tried for field in self.inputs)):
            assert outputs.logits is not None
            predicted = Classes.of(outputs.task).predicted(outputs.logits)
            strata = 2 * predicted + (split == "val")
            self._offered_strata.append(strata)
            self._reservoir.add(batch, size, self._shape_of(batch), strata)

    def _shape_of(self, batch: Any) -> Hashable:
        """Return a key that batches share if they can be joined. Texts of any length can, as they are padded."""
        has_tokens = bool(self._token_fields())
        sizes = [
            tensor.ndim if has_tokens and not tensor.is_floating_point() else tensor.shape[1:]
            for tensor in rows.tensors_in(batch)
        ]
        return *fields.keys_of(batch), *sizes

    def _token_fields(self) -> list[Tokens]:
        return [field for field in self.inputs if isinstance(field, Tokens)]


def _column_names(given: Any, datamodule: Any) -> list[str] | None:
    names = getattr(datamodule, "column_names", None) if given is None else given
    if isinstance(names, str):
        raise UsageError(
            "`column_names` must be a list with one name for each column, but is the text "
            f"{names!r}."
        )
    return None if names is None else list(map(str, names))


def _sampling_note(split: str, size: int, total: int | None) -> str:
    which = f"the first {size:,}" if total is None else f"a random {size:,} of the {total:,}"
    return (
        f"Only {which} samples of the {split} split were read, so wrong labels and copies among "
        "the others are missed. Raise `max_samples` (`--max_samples` in the command) to read more."
    )
