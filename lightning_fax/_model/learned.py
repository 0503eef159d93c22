"""Finding the held-out rows that a model has learned from. The model does not run for that."""

import itertools
import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._data import fields, loaders
from lightning_fax._data.columns import column, files_in
from lightning_fax._data.held_out import HeldOut, Leaks, joined, leaks_from, rows_to_score
from lightning_fax._data.marks import Marks
from lightning_fax._data.relay import fetch
from lightning_fax._data.row_keys import unit_keys
from lightning_fax._data.setting_up import is_unseeded
from lightning_fax._data.sketches import PARTS, name_digests, sketch_of_batch
from lightning_fax._data.source import Source
from lightning_fax._data.targets import Targets
from lightning_fax._model import quiet, record
from lightning_fax._model.collector import Collector
from lightning_fax._model.passes import plan_pass
from lightning_fax._model.signature import has_signed
from lightning_fax._model.tunings import Tuning
from lightning_fax._util import draws
from lightning_fax._util.trainer import first_of

MOST_STREAMED = 200_000  # rows of a training stream, which may have no end
_PROBED = 16  # samples that show whether a data set augments


class Learned:
    """What can be seen of the rows that a model has learned from.

    Args:
        model: The model. Its record names the rows that tuned it, and its Trainer has the loader of its last fit.
        source: The user's data.
        loader: The data's training loader, if it has one.
        tunings: What has tuned the model. By default, all that its record holds.
        has_fixed_split: Whether the caller seeds every ``setup``, so that the split cannot move.

    Attributes:
        training: The training rows. Unless a pass of the model has read them, they are loaded when they are needed.
    """

    def __init__(
        self,
        model: nn.Module,
        source: Source,
        loader: Any = None,
        *,
        tunings: Sequence[Tuning] | None = None,
        has_fixed_split: bool = False,
    ) -> None:
        self._tunings = tunings
        self._has_fixed_split = has_fixed_split
        self.training: Marks | None = None
        self._model = model
        self._source = source
        self._loader = loader
        self._last_fit = source.trained_with
        if self._last_fit is None:
            self._last_fit = _last_training_loader(model)

    def is_unseeded(self, split: str | None) -> bool:
        """Return whether the split is drawn anew by each ``setup``, and may not be that of the model's training."""
        dataset = getattr(self._loader, "dataset", None)
        is_kept = dataset is not None and dataset is getattr(self._last_fit, "dataset", None)
        return is_unseeded(self._source.base, split) and not (is_kept or self._has_fixed_split)

    def leaks(self, rows: Marks, size: int, num_classes: int) -> Leaks:
        """Return which of ``size`` rows the model has learned from, by cause."""
        found = [leaks_from(training, rows, size) for training in self._trained_on]
        tuned = torch.zeros(size, dtype=torch.bool)
        for tuning in record.tunings_of(self._model) if self._tunings is None else self._tunings:
            tuned |= tuned_on(tuning.rows, rows, size)
        # A signature names only a few rows, so it casts doubt on all that come with them.
        if not tuned.any() and has_signed(self._model, rows, num_classes):
            tuned = ~tuned
        return joined(*found, {"tuning": tuned})

    def rows_to_score(
        self, collector: Collector, loader: Any, split: str | None
    ) -> tuple[Tensor, HeldOut]:
        """Return a mask of those rows of a pass that are to be scored, and the counts of the others."""
        targets = collector.targets()
        rows = marks_of(targets, loader, collector.places())
        leaks = self.leaks(rows, len(targets), targets.task.num_classes)
        return rows_to_score(leaks, len(targets), self.is_unseeded(split))

    def load_training(self) -> Marks:
        """Return the marks of the data's training rows."""
        if self.training is None:
            self.training = _training_marks(self._source, self._loader)
        return self.training

    @cached_property
    def _trained_on(self) -> list[Marks]:
        found = []
        if self._loader is not None:
            found.append(self.load_training())
        if self._last_fit is None:
            return found
        # The last fit may have had other batches than this data, and its files may be gone.
        with suppress(Exception):
            if not found or self.is_unseeded("val") or self._source.trained_with is not None:
                layout = self._source.layout
                source = Source(None, replace(layout, keep_together=layout.unit_key))
                found.append(_training_marks(source, self._last_fit))
            else:
                found.append(_placed(Marks(), self._last_fit, _reachable(self._last_fit)))
        return found


def tuned_on(tuned: Marks, rows: Marks, size: int) -> Tensor:
    """Return a mask of the ``size`` rows that are among those on which a head was tuned."""
    if tuned.are_same(rows):
        return torch.ones(size, dtype=torch.bool)
    return tuned.copies_among(rows, size) | tuned.units_among(rows, size)


def marks_of(targets: Targets, loader: Any = None, places: Tensor | None = None) -> Marks:
    """Return the marks of rows that a pass has read. ``places`` are their indices in the loader's data set."""
    marks = Marks.of(targets.sketches, targets.labels).with_units(targets.unit_digests)
    return _placed(marks, loader, places)


def loaded_marks(source: Source, loader: Any, split: str) -> Marks:
    """Load a split's inputs, and return the marks of all its rows, in the order of ``plan_pass``."""
    layout = source.layout
    sketches = []
    units: list[Hashable] = []
    rows = 0
    with draws.seeded(0):
        plan = plan_pass(loader, split, layout)
        for batch in plan.batches:
            found = sketch_of_batch(layout, batch)
            if found is None:
                break
            sketches.append(found)
            key = layout.unit_key
            if key is not None and layout.has_extra(batch, key):
                units += unit_keys(fields.get(batch, key))
            rows += len(found)
            if plan.indices is None and rows >= MOST_STREAMED:
                break
    marks = Marks.of(torch.cat([torch.zeros(0, PARTS, dtype=torch.int32), *sketches]))
    marks = marks.with_units(name_digests(units))
    if plan.indices is None:
        return marks
    places = torch.tensor(list(itertools.chain(*plan.indices)), dtype=torch.long)
    return _placed(_with_listed_units(marks, source, loader, split, places), loader, places)


def training_loader(source: Source) -> Any:
    """Return the data's training loader as the data stands, or None if it has none or was not set up for it."""
    with suppress(Exception), draws.isolated():
        loader = first_of(source.base.train_dataloader())
        if loaders.is_indexed(loader) and len(loader.dataset):
            return loader
    return None


def _training_marks(source: Source, loader: Any) -> Marks:
    """Return the marks of the training rows. They are loaded only if that can show a copy or a patient."""
    if isinstance(loader, Iterator):  # a pass would use it up
        return Marks()
    places = _reachable(loader)
    if places is None or source.layout.unit_key is not None or not _augments(source, loader):
        return loaded_marks(source, loader, "train")
    return _placed(_with_listed_units(Marks(), source, loader, "train", places), loader, places)


def _augments(source: Source, loader: Any) -> bool:
    """Return whether the first samples come out differently each time, so that none can equal a held-out one."""
    indices = _reachable(loader)
    assert indices is not None
    sketches = []
    for seed in range(2):
        with draws.seeded(seed):
            batch = loader.collate_fn(fetch(loader.dataset, indices[:_PROBED].tolist()))
        sketches.append(sketch_of_batch(source.layout, batch))
    first, second = sketches
    if first is None or second is None or first.shape != second.shape:
        return True
    return bool((first != second).any(1).all())


def _reachable(loader: Any) -> Tensor | None:
    places = loaders.reachable_indices(loader) if loaders.is_indexed(loader) else None
    return places if places is not None and len(places) else None


def _with_listed_units(
    marks: Marks, source: Source, loader: Any, split: str, places: Tensor
) -> Marks:
    listed = source.units(loader.dataset, split)
    return marks if listed is None else marks.with_units(name_digests(listed)[places])


def _placed(marks: Marks, loader: Any, places: Tensor | None) -> Marks:
    """Add where each row comes from, through any ``Subset`` and ``ConcatDataset``."""
    if places is None or not loaders.is_indexed(loader):
        return marks

    def at_places(values: Tensor | None) -> Tensor:
        if values is None or len(values) == 0:
            return torch.zeros(0, dtype=torch.long)
        # A hook may have dropped rows, and another rank's data set may be longer.
        is_known = (places >= 0) & (places < len(values))
        return values[places.clamp(0, len(values) - 1)] * is_known

    return replace(
        marks,
        places=at_places(column(loader.dataset, _place_digests, any_subclass=True)),
        files=at_places(column(loader.dataset, _file_digests, any_subclass=True)),
    )


def _place_digests(dataset: Any) -> Tensor:
    return name_digests([id(dataset)]) + torch.arange(len(dataset))


def _file_digests(dataset: Any) -> Tensor | None:
    """A file tells a sample only if it holds no other, and a bare name may stand for a file in any folder."""
    files = files_in(dataset)
    if not files or len(set(files)) < len(files) or not os.path.isfile(files[0]):
        return None
    return name_digests(map(os.path.abspath, files))


def _last_training_loader(model: nn.Module) -> Any:
    """Return the training loader of the fit that the model has been through, if its Trainer still has it."""
    with suppress(RuntimeError, AttributeError):  # the model has met no Trainer
        trainer = quiet.lightning_module_of(model).trainer
        if trainer.train_dataloader is not None and trainer.global_step > 0:
            loader = first_of(trainer.train_dataloader)
            return loader if loaders.is_indexed(loader) else None
    return None
