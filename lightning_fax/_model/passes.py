"""Which rows a pass over a loader meets, and what they carry besides their inputs and labels."""

import itertools
import math
import warnings
import zlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_fax._data import fields, loaders
from lightning_fax._data.groups import GroupKey
from lightning_fax._data.row_keys import groups_in_batch, unit_keys
from lightning_fax._data.source import Source
from lightning_fax._util import draws, ranks
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import first_of

_PROBED = 64  # samples by which two data sets are told apart
_GROUPS_CANNOT_FOLLOW = (
    "so a list of groups cannot follow it. Turn that off, or put the groups in the batch: "
    "`group_key`."
)
_UNITS_CANNOT_FOLLOW = (
    "The loader streams, shuffles, sorts or drops samples, so a list in `keep_together` cannot "
    "follow its rows. Put the values in the batch, and give that field's key."
)


@dataclass(frozen=True)
class Pass:
    """One pass over a loader.

    Attributes:
        loader: The user's loader.
        split: "train", "val", "test" or "pool", where the caller knows it.
        batches: This rank's batches.
        indices: The places of each batch's rows in the data set, where they were chosen beforehand.
        is_share: Whether the ranks are known to have divided one data set between them.
        real_rows: How many rows come before the duplicates with which a sampler evens out the ranks.
        sampled_from: How many rows the data set has, if these are a random sample of them.
        left_out: The places in the data set of the rows that do not count. The loader must keep its order.
    """

    loader: Any
    split: str | None
    batches: Iterable[Any]
    indices: list[list[int]] | None = None
    is_share: bool = False
    real_rows: float = math.inf
    sampled_from: int | None = None
    left_out: torch.Tensor | None = None

    @classmethod
    def of_fit(cls, trainer: Trainer) -> "Pass":
        """Return the pass that a running fit makes over its first validation loader."""
        loader = first_of(trainer.val_dataloaders)
        limit = trainer.num_val_batches[0]
        sampler = ranks.distributed_sampler(loader)
        # `chain` starts the loader late, so that it draws its seed once the global generator is
        # set aside.
        batches = itertools.islice(
            itertools.chain(loader), None if limit == math.inf else int(limit)
        )
        is_share = sampler is not None
        return cls(loader, "val", batches, is_share=is_share, real_rows=ranks.real_rows(sampler))


def plan_pass(
    loader: Any,
    split: str,
    layout: fields.Layout,
    max_samples: int | None = None,
    sharing: Trainer | None = None,
) -> Pass:
    """Return a pass that meets each sample once, whatever the loader's sampler repeats, pads or drops.

    Args:
        loader: The user's loader. One that is not read by index is taken as it comes.
        split: "train", "val" or "test".
        layout: Where the batches keep what.
        max_samples: The size of the random sample that stands for a larger data set.
        sharing: The Trainer whose ranks divide the batches between them. All must then make this call.
    """
    if not loaders.is_indexed(loader):
        return Pass(loader, split, loader)
    is_plain = (
        split != "train"
        and loaders.samples_alike(loader)
        and ranks.distributed_sampler(loader) is None
    )
    indices = list(map(list, loader.batch_sampler)) if is_plain else _each_sample_once(loader)

    size = sum(map(len, indices))
    sampled_from = None
    if max_samples and size > max_samples:
        sampled_from = size
        order = torch.randperm(size, generator=draws.generator("audit", split))
        chosen = torch.tensor([*itertools.chain(*indices)])[order[:max_samples]].sort().values
        indices = [batch.tolist() for batch in chosen.split(max(map(len, indices)))]
    is_share = sharing is not None
    if sharing:
        indices = _shared_batches(sharing, loader, indices)

    is_whole = is_plain and not is_share and not sampled_from
    batches = loader if is_whole else loaders.batches_at(loader, indices)
    known = indices if loaders.collates_in_order(layout, loader) else None
    return Pass(loader, split, batches, known, is_share, sampled_from=sampled_from)


def share_of(size: int, sharing: Trainer | None) -> torch.Tensor:
    """Return the indices of this rank's part of so many items."""
    items = torch.arange(size)
    return items.tensor_split(sharing.world_size)[sharing.global_rank] if sharing else items


def all_equal(trainer: Trainer, figures: list[float]) -> bool:
    """Return whether all ranks have these figures, apart from rounding."""
    lists = ranks.objects(trainer, figures)
    if any(len(other) != len(figures) for other in lists):
        return False
    found = torch.tensor(lists, dtype=torch.float64)
    return torch.allclose(found, found[:1], rtol=1e-9)


def hold_same_rows(trainer: Trainer, loader: Any) -> bool:
    """Return whether the ranks' loaders, which are read by index, give the same samples in some order."""
    places = list(itertools.chain(*_each_sample_once(loader)))
    same_places = all_equal(trainer, [len(places), hash(tuple(places)) % 2**20])
    return same_places and _is_one_data_set(trainer, loader, places)


def checksums(value: Any) -> list[float]:
    """Return a number for each tensor and text in a batch. Their sum does not depend on how the rows are batched."""
    if isinstance(value, str):
        return [zlib.crc32(value.encode(errors="replace")) / 2**32]
    if isinstance(value, torch.Tensor) and value.ndim and value.layout == torch.strided:
        columns = value.detach().cpu().double().nan_to_num(0, 0, 0).sum(0).flatten()
        # Each column has its own weight, or all one-hot rows would look alike.
        return [float(columns @ torch.arange(len(columns)).double().cos())]
    if not fields.has_fields(value):
        return []
    return [part for key in fields.keys_of(value) for part in checksums(fields.get(value, key))]


class RowFollower:
    """Follows a pass, and gives each row's place in the data set, its group and its ``keep_together`` value.

    The values come from a field of the batch, or from a list with one entry for each sample. A list can only follow a
    loader that keeps its order.

    Args:
        source: The user's data.
        plan: The pass.
        groups: Whether the groups are wanted.
        units: Whether the values of ``keep_together`` are wanted.
    """

    def __init__(self, source: Source, plan: Pass, groups: bool, units: bool) -> None:
        layout = source.layout
        dataset = getattr(plan.loader, "dataset", None)
        self._layout = layout
        self._loader = plan.loader
        self._split = plan.split
        self._wants_groups = groups
        self._unit_key = layout.unit_key if units else None
        self._groups = source.groups(dataset, plan.split) if groups else None
        self._units = source.units(dataset, plan.split) if units else None
        self._rows_seen = 0

        needs_units = units and layout.keep_together is not None and layout.unit_key is None
        indices = plan.indices
        has_lists = self._groups or self._units or needs_units or plan.left_out is not None
        if indices is None and has_lists and loaders.keeps_order(layout, plan.loader):
            indices = plan.loader.batch_sampler
        self._indices: Iterator[Any] | None = None if indices is None else iter(indices)
        if indices is None:
            self._give_up_lists(needs_units)
        elif needs_units and self._units is None and plan.split == "val":
            raise UsageError(
                '`keep_together` has no values for the validation data. Give them by split, as in `{"val": ..., '
                '"test": ...}`.'
            )

    def next_places(self, size: int) -> list[int]:
        """Return the places of the next batch's rows in the data set, or else in the pass. -1 means unknown."""
        self._rows_seen += size
        if self._indices is None:
            return list(range(self._rows_seen - size, self._rows_seen))
        places = list(map(int, next(self._indices)))
        if len(places) == size:
            return places
        # A collate function or a hook has dropped samples.
        if self._groups:
            raise UsageError(f"A batch has lost or gained samples, {_GROUPS_CANNOT_FOLLOW}")
        if self._units:
            raise UsageError(_UNITS_CANNOT_FOLLOW)
        return [-1] * size

    def in_data_set(self, places: torch.Tensor) -> torch.Tensor | None:
        """Turn what ``next_places`` gave in a whole pass into places in the data set, if the order is known."""
        if self._indices is not None:
            return places
        loader = self._loader
        if not loaders.is_indexed(loader) or not loaders.keeps_order(self._layout, loader):
            return None
        order = torch.tensor([int(place) for batch in loader.batch_sampler for place in batch])
        return order[places] if len(order) == self._rows_seen else None

    def groups(self, batch: Any, places: list[int]) -> list[GroupKey] | None:
        if self._groups:
            return [self._groups[place] for place in places]
        return groups_in_batch(self._layout, batch) if self._wants_groups else None

    def units(self, batch: Any, places: list[int]) -> list[Hashable] | None:
        if self._units:
            return [self._units[place] for place in places]
        key = self._unit_key
        if key is not None and self._layout.has_extra(batch, key):
            return unit_keys(fields.get(batch, key))
        if key is not None and self._split == "val":
            raise UsageError(
                f"`keep_together` is {key!r}, but the held-out batches have no such field "
                "besides their inputs and targets. Add it to the samples, or give a list with "
                "one value for each sample."
            )
        return None

    def _give_up_lists(self, needs_units: bool) -> None:
        """Go on without the lists, unless the user has asked for them on data that is scored."""
        if (needs_units or self._units) and self._split in ("val", None):
            raise UsageError(_UNITS_CANNOT_FOLLOW)
        if self._groups and self._split != "train":
            problem = (
                f"The held-out loader shuffles, sorts or drops samples, {_GROUPS_CANNOT_FOLLOW}"
            )
            if self._layout.groups is not None:
                raise UsageError(problem)
            warnings.warn(problem, stacklevel=2)
        self._groups = self._units = None


def _each_sample_once(loader: Any) -> list[list[int]]:
    """Return batches of all the indices that the loader's sampler can give, in ascending order."""
    sampler = loader.batch_sampler
    reachable = loaders.reachable_indices(loader)
    if reachable is None:
        with draws.seeded(0):
            drawn = itertools.islice(
                itertools.chain.from_iterable(sampler), 2 * len(loader.dataset)
            )
            reachable = torch.tensor(list(drawn), dtype=torch.long).unique()
    size = getattr(sampler, "batch_size", None)
    if size is None:  # a batch sampler of the user's own
        with draws.seeded(0):
            size = len(next(iter(sampler), [0]))
    return [batch.tolist() for batch in reachable.split(size) if len(batch)]


def _shared_batches(trainer: Trainer, loader: Any, indices: list[list[int]]) -> list[list[int]]:
    """Return this rank's part of the ranks' rows. A DataModule may have handed each rank its own already."""
    found = ranks.objects(trainer, indices)
    places = sorted({place for batches in found for batch in batches for place in batch})
    if not _is_one_data_set(trainer, loader, places):
        return indices
    if any(batches != indices for batches in found):  # their samplers differ, and may overlap
        size = max(len(batch) for batches in found for batch in batches)
        indices = [batch.tolist() for batch in torch.tensor(places).split(size)]
    return [indices[number] for number in share_of(len(indices), trainer)]


def _is_one_data_set(trainer: Trainer, loader: Any, places: list[int]) -> bool:
    """Return whether all ranks have the same samples at these places, judging by some of them."""
    if not all_equal(trainer, [len(loader.dataset)]):
        return False
    batches = [[place] for place in places[:: 1 + len(places) // _PROBED]]

    def loaded() -> list[float]:
        with draws.seeded(0):
            return checksums(list(loaders.batches_at(loader, batches)))

    first = loaded()
    if all_equal(trainer, first):
        return True
    # A transform with its own generator changes a field on every load, so that field says nothing.
    steady = [value * (value == again) for value, again in zip(first, loaded(), strict=False)]
    return all_equal(trainer, steady)
