"""Keeping the rows that a model has learned from out of the callback's rounds, and recording what the rounds learn."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lightning_fax._data.held_out import rows_to_score
from lightning_fax._data.loaders import is_indexed, keeps_order
from lightning_fax._data.marks import Marks
from lightning_fax._model import record, tunings
from lightning_fax._model.learned import Learned, loaded_marks, training_loader
from lightning_fax._model.passes import Pass
from lightning_fax._selmix.fit import Fit
from lightning_fax._util.trainer import first_of


class ValidationRows:
    """The validation rows of one fit. Creating it loads them, and tells the run how far they are held out."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        model = fit.head.model
        source = fit.pairs.source
        run = fit.run
        if run.report is None:
            self._earlier = record.tunings_of(model)
            run.earlier_tunings = len(self._earlier)
        else:  # the checkpoint's record also has what this very run has learned so far
            self._earlier = record.of(model).tunings[: run.earlier_tunings]
        self._head_at_start = tunings.snapshot(model, fit.head.num_classes)
        for name, values in (run.weights.start or {}).items():  # the run is resumed
            if name in self._head_at_start:
                self._head_at_start[name] = values

        loader = first_of(source.base.val_dataloader())
        is_used_up_by_a_pass = isinstance(loader, Iterator)
        self._marks = Marks() if is_used_up_by_a_pass else loaded_marks(source, loader, "val")
        learned = Learned(model, source, training_loader(source), tunings=self._earlier)
        size = len(self._marks.contents)
        leaks = learned.leaks(self._marks, size, fit.head.num_classes)
        kept, held_out = rows_to_score(leaks, size, learned.is_unseeded("val"))

        self._left_out: Tensor | None = None
        if held_out.left_out and is_indexed(loader) and keeps_order(source.layout, loader):
            places = [int(place) for batch in loader.batch_sampler for place in batch]
            if len(places) == size:
                self._left_out = torch.tensor(places)[~kept]
        if self._left_out is None:  # Lightning's loop cannot be told which rows they are
            held_out = replace(held_out, left_out=0)
        run.held_out = held_out

    def plan(self) -> Pass:
        """Return the fit's pass over the validation data, in which the learned rows do not count."""
        return replace(Pass.of_fit(self._fit.trainer), left_out=self._left_out)

    def record(self) -> None:
        """Record on the model that its present weights have learned from these rows."""
        model = self._fit.head.model
        now = tunings.tensors_of(model)
        latest = tunings.Tuning.between(self._head_at_start, now, self._marks, can_undo=False)
        record.remember_tunings(model, self._earlier, latest)
