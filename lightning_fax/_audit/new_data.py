"""The audit's pass over data from another source, which needs no labels."""

import copy
import itertools
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_fax._audit.reading import AuditData, AuditedSplit
from lightning_fax._data import fields, rows
from lightning_fax._data.class_names import check_same_classes
from lightning_fax._data.source import Source
from lightning_fax._data.task import UNLABELED
from lightning_fax._model.collector import Collector
from lightning_fax._model.passes import plan_pass
from lightning_fax._util.checks import UsageError

_FEWEST_ROWS = 20


class NewData:
    """Runs the model once over the new data. The runner must be entered, and must give the head's features.

    The user's hooks and step expect a validation batch. So the fields that a new batch lacks, such as its labels, are
    filled with stand-ins from one.

    Attributes:
        outputs: What the model gave. The labels are -1 where there are none.
        descriptions: For a field of the inputs, the description of each batch.
        files: Each row's file, or none where the data set does not list them.
    """

    def __init__(self, data: AuditData, new_data: Any, max_samples: int) -> None:
        runner = data.runner
        validation = runner.source.loader("val")
        (self._template,) = runner.first_batches(validation, 1)
        layout = runner.layout.resolved(self._template)
        self._input_key = fields.locate(self._template, layout.input_key)

        loader = self._as_loader(new_data, validation)
        dataset = getattr(loader, "dataset", None)
        plan = plan_pass(loader, "pool", layout, max_samples)  # a pool keeps its unlabelled rows
        batches = iter(plan.batches)
        first = next(batches, None)
        given = self._own_fields(first)
        if self._input_key not in given:
            raise UsageError(
                "`new_data` has no samples with inputs like those of the validation data. Prepare "
                "them as the validation samples are prepared, with or without their labels."
            )
        self._check_stand_ins(data, first)

        has_labels = layout.target_keys[0] in given
        try:
            check_same_classes(data.classes.task.class_names, dataset)
        except UsageError:  # such as an `ImageFolder` with the one subfolder "unlabelled"
            has_labels = False
            data.notes.append("The new data names other classes, so its labels were not used.")

        # A list of `keep_together` values belongs to the other splits.
        unit_key = layout.unit_key if layout.unit_key in given else None
        source = Source(None, replace(layout, keep_together=unit_key))
        collector = Collector(source, plan, groups=False)
        logits: list[Any] = []
        self.descriptions: dict[Any, list[Any]] = {field: [] for field in data.inputs}
        completed = map(self._completed, itertools.chain([first], batches))
        for batch in runner.run(completed, title="New data"):
            collector.add(batch)
            logits.append(batch.outputs.logits)
            for field in data.inputs:
                self.descriptions[field].append(field.describe(batch.data))
            data.keep_for_shift(batch.data, len(batch.kept), is_new=True)
            if collector.size >= max_samples:
                break
        if collector.size < _FEWEST_ROWS:
            raise UsageError(
                f"`new_data` has {collector.size} samples, and a comparison needs {_FEWEST_ROWS}. "
                "Give 200 or more if you can."
            )

        self.outputs = collector.outputs()
        self.outputs.logits = torch.cat(logits).float().cpu()
        labels = self.outputs.labels
        is_labelled = runner.task.is_labelled(labels, runner.ignored_labels) & has_labels
        runner.task.check(labels[is_labelled], "labels of `new_data`")
        labels[~is_labelled] = UNLABELED
        self.files = AuditedSplit("new", self.outputs, plan).files

    def _as_loader(self, new_data: Any, validation: Any) -> Any:
        """Return a loader or a list of batches as it is, and batch a data set as the validation data is batched."""
        if isinstance(new_data, str | os.PathLike | Mapping) or hasattr(new_data, "setup"):
            raise UsageError(
                f"`new_data` must be one loader or data set, but is a {type(new_data).__name__}. "
                "For a folder of images, there is `lightning-fax audit --new_data FOLDER`."
            )
        first = next(iter(new_data), None) if isinstance(new_data, list) else None
        if not hasattr(new_data, "__getitem__") or self._input_key in self._own_fields(first):
            return new_data
        size = getattr(validation, "batch_size", None) or 32
        return DataLoader(new_data, size, collate_fn=getattr(validation, "collate_fn", None))

    def _own_fields(self, batch: Any) -> dict[Any, Any]:
        """Return the fields of a new batch that a validation batch has too. A batch may also be the inputs alone."""
        expected = _fields_of(self._template)
        if _form(batch) == _form(expected[self._input_key]):
            return {self._input_key: batch}
        return {
            key: value
            for key, value in _fields_of(batch).items()
            if key in expected and _form(value) == _form(expected[key])
        }

    def _completed(self, batch: Any, offset: int = 0) -> Any:
        """Return a batch with all the fields. With another ``offset``, each row gets other stand-ins."""
        available = self._size(self._template)
        chosen = (torch.arange(self._size(batch)) + offset) % available
        stand_ins = rows.take(self._template, available, chosen)
        return fields.replace(stand_ins, self._own_fields(batch))

    def _size(self, batch: Any) -> int:
        inputs = self._own_fields(batch)[self._input_key]
        return rows.size_of(batch, inputs) if rows.tensors_in(inputs) else len(inputs)

    def _check_stand_ins(self, data: AuditData, batch: Any) -> None:
        """Refuse a batch whose logits change with the stand-ins."""
        logits: list[Any] = []
        # Each is a pass of its own, so that a model with dropout draws the same for both.
        for offset in range(2):
            (read,) = data.runner.run([self._completed(copy.deepcopy(batch), offset)])
            logits.append(read.outputs.logits)
        if not torch.allclose(logits[0], logits[1], rtol=1e-2, atol=1e-3, equal_nan=True):
            raise UsageError(
                "The batches of `new_data` lack a field of the validation batches on which the "
                "model's outputs depend. Give them every field, with -1 for an unknown label."
            )


def _fields_of(batch: Any) -> dict[Any, Any]:
    return {key: fields.get(batch, key) for key in fields.keys_of(batch)}


def _form(value: Any) -> Any:
    """Return what two batches' values of one field share, so that a mask or a file name is not taken for a label."""
    if rows.is_container(value):
        return set(map(str, map(_form, _fields_of(value).values())))
    return getattr(value, "ndim", isinstance(value, list | tuple) and "texts")
