"""What a row carries besides its inputs and its label: its place in the data set, and its ``keep_together`` value."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch

from lightning_fax._data import fields
from lightning_fax._data.group_lists import exposed_by, given_for, keeps_order
from lightning_fax._data.groups import SPLITS
from lightning_fax._data.outputs import unit_values
from lightning_fax._model.runner import Read
from lightning_fax._util.checks import UsageError, choice


def by_split(keep_together: Any) -> Any:
    """Return the user's ``keep_together`` as a field of a ``Layout``."""
    if isinstance(keep_together, Mapping):
        return {choice("split", split, SPLITS): values for split, values in keep_together.items()}
    return keep_together


class RowValues:
    """Follows one pass. Call it with each batch in turn, and read the attributes afterwards.

    Args:
        layout: Where the batches keep what.
        datamodule: The user's DataModule, if there is one.
        loader: The loader whose rows are read.
        split: "train", "val" or "test", where the caller knows it.
        indices: Each batch's places in the data set. By default, those of a loader that keeps its order.

    Attributes:
        units: Each row's ``keep_together`` value, or None where the data has none.
        index: Each row's place in its data set, or else in the pass.
        ignored: How many rows were left out for their label.
    """

    def __init__(
        self,
        layout: fields.Layout,
        datamodule: Any,
        loader: Any,
        split: str | None = None,
        indices: Iterable[list[int]] | None = None,
    ) -> None:
        if indices is None and keeps_order(layout, loader):
            indices = loader.batch_sampler
        self._indices = None if indices is None else iter(indices)
        self._units_of = _unit_source(
            layout, datamodule, getattr(loader, "dataset", None), split, indices is not None
        )
        self.units: list[Hashable] | None = None if self._units_of is None else []
        self.index: list[int] = []
        self.ignored = 0

    def __call__(self, read: Read) -> None:
        size, seen = (
            len(read.labels if read.kept is None else read.kept),
            len(self.index) + self.ignored,
        )
        places = list(
            range(seen, seen + size) if self._indices is None else map(int, next(self._indices))
        )
        if len(places) != size:  # a collate function or a hook has dropped samples
            places = [-1] * size
        rows = range(size) if read.kept is None else torch.nonzero(read.kept)[:, 0].tolist()
        self.index += [places[row] for row in rows]
        self.ignored += size - len(rows)
        if self._units_of is not None and self.units is not None:
            values = self._units_of(read.batch, places)
            if values is None:
                self.units = None
            else:
                self.units += [values[row] for row in rows]


def _unit_source(
    layout: fields.Layout, datamodule: Any, dataset: Any, split: str | None, ordered: bool
) -> Callable[[Any, list[int]], list[Hashable] | None] | None:
    """Return a function from a batch and its places to its ``keep_together`` values. Only validation needs them."""
    key = layout.unit_key

    def from_field(batch: Any, places: list[int]) -> list[Hashable] | None:
        assert key is not None
        if layout.has_extra(batch, key):
            return unit_values(fields.get(batch, key))
        if split in ("train", "test"):
            return None
        raise UsageError(
            f"`keep_together` is {key!r}, but the held-out batches have no such field besides their inputs and "
            "targets. Add it to the samples, or give a list with one value for each sample."
        )

    def from_list(batch: Any, places: list[int]) -> list[Hashable]:
        if -1 in places:
            raise UsageError(_CANNOT_FOLLOW)
        return [listed[place] for place in places]

    if key is not None:
        return from_field
    asked, sized = layout.keep_together is not None, hasattr(dataset, "__len__")
    if asked and sized:
        values = given_for(dataset, "keep_together", layout.keep_together, datamodule, split)
    else:
        values = exposed_by(dataset, "keep_together") if sized else None
    if asked and split == "val" and (values is None or not ordered):
        raise UsageError(_CANNOT_FOLLOW if not ordered else _NONE_FOR_VALIDATION)
    if values is None or not ordered:
        if asked and split is None and not ordered:
            raise UsageError(_CANNOT_FOLLOW)
        return None
    listed = unit_values(values)
    return from_list


_CANNOT_FOLLOW = (
    "The loader streams, shuffles, sorts or drops samples, so a list in `keep_together` cannot follow its rows. Put "
    "the values in the batch, and give that field's key."
)
_NONE_FOR_VALIDATION = '`keep_together` has no values for the validation data. Give them by split, as in `{"val": ..., "test": ...}`.'
