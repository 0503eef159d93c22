"""Running a model over one loader, and keeping its ``Outputs``. The ranks of a DDP run may share the work."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_fax._data import group_lists, rows
from lightning_fax._data.labels import exposed_labels
from lightning_fax._data.loaders import batches_at, is_indexed, reachable_indices
from lightning_fax._data.logits import labels_of
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.row_values import RowValues
from lightning_fax._data.wrapper import unwrapped
from lightning_fax._model.mirroring import mirrored
from lightning_fax._model.runner import Read, Runner, View
from lightning_fax._model.transfer import has_transfer_hooks
from lightning_fax._util import limits, ranks
from lightning_fax._util.seeding import seeded

MOST_STREAMED = 200_000  # rows of a training stream, which may have no end
_TITLES = {
    "train": "Training data",
    "val": "Validation data",
    "test": "Test data",
    "pool": "Unlabeled pool",
}
_SENT = 2**24  # elements in one message between ranks


class Focusing(Protocol):
    """What a FaXDataModule offers, if its focus hides a shortcut."""

    @property
    def mirror_scale(self) -> float: ...

    def focused_batch(self, batch: Any, index: int = 0) -> Any: ...

    def swapper(
        self, batches: Iterable[Any], transfer: Callable[[Any], Any] | None = None
    ) -> View: ...


class Pass(NamedTuple):
    """One pass over a split.

    Attributes:
        loader: The user's loader.
        split: "train", "val" or "test".
        batches: This rank's batches.
        indices: The places of each batch's rows in the data set, where they are known.
        is_share: Whether the ranks have divided one data set between them.
    """

    loader: Any
    split: str
    batches: Iterable[Any]
    indices: list[list[int]] | None = None
    is_share: bool = False


class Reader:
    """With ``shared``, every rank must make the same calls. Each runs its part of the batches, and gets all rows."""

    def __init__(self, runner: Runner, shared: bool = False) -> None:
        self._runner, self._trainer = runner, runner.trainer
        self._ranks = runner.trainer.world_size if shared else 1
        self.ignored: dict[str, int] = {}  # by split, the rows whose label the loss ignores

    def plan(self, loader: Any, split: str) -> Pass:
        """Return a pass that meets each sample once, whatever the loader's sampler repeats, pads or drops."""
        if not is_indexed(loader):
            return Pass(loader, split, loader)
        in_order = group_lists.collates_in_order(self._runner.layout, loader)
        is_plain = group_lists.samples_alike(loader) and ranks.distributed_sampler(loader) is None
        if split != "train" and is_plain:
            indices = [list(batch) for batch in loader.batch_sampler]
        else:
            reachable, size = (
                reachable_indices(loader),
                getattr(loader.batch_sampler, "batch_size", None),
            )
            if reachable is None:
                with seeded(0):
                    drawn = itertools.chain.from_iterable(loader.batch_sampler)
                    reachable = (
                        torch.tensor(list(itertools.islice(drawn, 2 * len(loader.dataset))))
                        .long()
                        .unique()
                    )
            if size is None:  # a batch sampler of the user's own
                with seeded(0):
                    size = len(next(iter(loader.batch_sampler), [0]))
            indices = [batch.tolist() for batch in reachable.split(size) if len(batch)]
        if is_share := self._ranks > 1 and self._same_on_all_ranks(loader, indices):
            indices = [indices[number] for number in self.mine(torch.arange(len(indices)))]
        batches = (
            loader
            if split != "train" and is_plain and not is_share
            else batches_at(loader, indices)
        )
        return Pass(loader, split, batches, indices if in_order else None, is_share)

    def outputs(
        self, plan: Pass, *, view: View | None = None, each: Callable[[Read], None] | None = None
    ) -> list[Outputs]:
        """Return the outputs for the rows as they are, and then for their ``view`` if there is one.

        ``each`` is called with every batch as it is. Training rows keep no logits where they have features.
        """
        runner, data = self._runner, unwrapped(self._runner.data)
        values = RowValues(runner.layout, data, plan.loader, plan.split, plan.indices)
        size = None if plan.indices is None else sum(map(len, plan.indices))
        keeps_logits = plan.split != "train" or runner.head is None
        collected = [_Collector(size, keeps_logits) for _ in range(2 if view else 1)]
        most = (
            MOST_STREAMED
            if plan.split == "train" and limits.size_of(plan.loader) == math.inf
            else math.inf
        )
        with (
            ranks.failing_together(self._trainer) if self._ranks > 1 else nullcontext(),
            seeded(0),
        ):
            for reads in self._reads(plan, view):
                values(reads[0])
                if each:
                    each(reads[0])
                for collector, read in zip(collected, reads, strict=True):
                    collector.add(read)
                if len(values.index) >= most:
                    break
        mine = [collector.finish(values) for collector in collected]
        is_own = plan.is_share or (self._ranks > 1 and not self._all_equal(_fingerprint(mine[0])))
        self.ignored[plan.split] = (
            sum(ranks.objects(self._trainer, values.ignored)) if is_own else values.ignored
        )
        return [(self._gathered(part) if is_own else part).outputs() for part in mine]

    def training(self, plan: Pass, focusing: Focusing | None) -> Outputs:
        """Return the rows as they are or, with a focus, twice each: to either side of the focused features."""
        if focusing is None:
            return self.outputs(plan)[0]
        numbers = itertools.count()
        full, focused = self.outputs(
            plan, view=lambda batch: focusing.focused_batch(batch, next(numbers))
        )
        if full.features is None or focused.features is None:
            return full
        features = mirrored(full.features, focused.features, focusing.mirror_scale)
        labels = torch.cat([torch.as_tensor(full.labels)] * 2)
        return Outputs(
            labels,
            features=features,
            groups=full.groups and full.groups * 2,
            multilabel=full.multilabel,
        )

    def mine(self, items: Tensor) -> Tensor:
        """Return this rank's share."""
        return items.tensor_split(self._ranks)[self._trainer.global_rank if self._ranks > 1 else 0]

    def _reads(self, plan: Pass, view: View | None) -> Iterator[Sequence[Read]]:
        """Each batch loads once, so both views have the same augmentation. One is a copy, as hooks may change it."""
        runner, title, listed = self._runner, _TITLES[plan.split], self._listed_groups(plan)
        read = partial(runner.read, keep_ignored=plan.split == "pool")
        if view is None and plan.batches is plan.loader:
            return zip(read(plan.loader, title, groups=listed))
        shown = runner.progress(plan.batches, title, (plan.indices and len(plan.indices)) or None)
        if view is None:
            return zip(read(shown, groups=listed))
        views = itertools.cycle([lambda batch: batch, view])
        reads = read(
            (each for batch in shown for each in (copy.deepcopy(batch), batch)),
            view=lambda batch: next(views)(batch),
            groups=listed and (each for names in listed for each in (names, names)),
        )
        return zip(reads, reads, strict=True)

    def _listed_groups(self, plan: Pass) -> Iterator[list[str]] | None:
        layout, data = self._runner.layout, unwrapped(self._runner.data)
        if plan.indices is None:
            return (
                None if plan.split == "train" else group_lists.by_batch(layout, data, plan.loader)
            )
        listed = group_lists.by_sample(layout, data, plan.loader.dataset, plan.split)
        return (
            None
            if listed is None
            else ([listed[index] for index in batch] for batch in plan.indices)
        )

    def _same_on_all_ranks(self, loader: Any, indices: list[list[int]]) -> bool:
        """A DataModule may hand each rank its own slice, which is then not to be divided again."""
        with seeded(0):
            first = [rows.tensors_in(batch) for batch in batches_at(loader, indices[:1])]
        sums = [
            float(tensor.double().nan_to_num().sum()) for tensors in first for tensor in tensors
        ]
        return self._all_equal([len(indices), sum(map(sum, indices)), sum(sums)])

    def _all_equal(self, figures: list[float]) -> bool:
        found = torch.tensor(ranks.objects(self._trainer, figures), dtype=torch.float64)
        return torch.allclose(found, found[:1], rtol=1e-7)

    def _gathered(self, mine: "_Rows") -> "_Rows":
        width = sum(part.shape[1] for part in (mine.logits, mine.features) if part is not None)
        sizes, widths = zip(*ranks.objects(self._trainer, (len(mine.labels), width)), strict=True)
        step = _SENT // max(*widths, 1)
        parts = [
            self._trainer.strategy.broadcast(
                mine.part(at, step) if rank == self._trainer.global_rank else None, rank
            )
            for rank, size in enumerate(sizes)
            for at in range(0, size, step)
        ]
        return _Rows(*map(_joined, zip(*parts, strict=True))) if parts else mine


def training_labels(runner: Runner, loader: Any, given: Any = None) -> Tensor:
    """Return the labels of the training rows. The model does not run, and no sample loads if the labels are known."""
    plan, key = Reader(runner).plan(loader, "train"), runner.layout.target_keys[0]
    several, dataset = bool(runner.multilabel), getattr(loader, "dataset", None)
    known = exposed_labels(dataset, key, several) if given is None else labels_of(given, several)
    if (
        known is not None
        and plan.indices is not None
        and not has_transfer_hooks(runner.trainer, runner.data)
    ):
        return known.cpu()[list(itertools.chain(*plan.indices))]
    found, most = [], MOST_STREAMED if plan.indices is None else math.inf
    with seeded(0):
        for batch in runner.progress(plan.batches, "Training labels"):
            found.append(
                labels_of(runner.layout.targets(runner.transferred(batch)), several).cpu()
            )
            if (most := most - len(found[-1])) <= 0:
                break
    return torch.cat(found)


class _Rows(NamedTuple):
    labels: Tensor
    logits: Tensor | None
    features: Tensor | None
    groups: list[str] | None
    units: list[Any] | None
    places: Tensor

    def part(self, start: int, size: int) -> "_Rows":
        """A view of a tensor would be pickled with all of its storage, so this copies."""
        cut: list[Any] = [
            None if values is None else values[start : start + size] for values in self
        ]
        return _Rows._make(
            values.clone() if isinstance(values, Tensor) else values for values in cut
        )

    def outputs(self) -> Outputs:
        outputs = Outputs(
            self.labels,
            logits=self.logits,
            features=self.features,
            multilabel=self.labels.ndim == 2,
        )
        outputs.groups, outputs.keep_together, outputs._index = (
            self.groups,
            self.units,
            self.places,
        )
        return outputs


class _Collector:
    """Keeps the rows of a pass on the host. Where their number is known, they are never all held twice."""

    def __init__(self, size: int | None, keeps_logits: bool) -> None:
        self._size, self._done = size, 0
        self._parts: dict[str, list[Tensor]] = {
            name: [] for name in ("labels", "features", "logits")[: 2 + keeps_logits]
        }
        self._groups: list[str] = []

    def add(self, read: Read) -> None:
        start, self._done = self._done, self._done + len(read.labels)
        self._groups += read.groups or ()
        for name, parts in self._parts.items():
            if (values := getattr(read, name)) is None or len(values) == 0:
                continue
            values = values.to(
                "cpu",
                torch.promote_types(values.dtype, torch.float32) if name != "labels" else None,
            )
            if self._size is None:
                parts.append(values)
                continue
            if not parts:
                parts.append(values.new_empty(self._size, *values.shape[1:]))
            parts[0][start : self._done] = values

    def finish(self, values: RowValues) -> _Rows:
        found = {
            name: _joined(parts)[: self._done] for name, parts in self._parts.items() if parts
        }
        labels, places = (
            found.get("labels", torch.zeros(0, dtype=torch.long)),
            torch.tensor(values.index).long(),
        )
        return _Rows(
            labels,
            found.get("logits"),
            found.get("features"),
            self._groups or None,
            values.units,
            places,
        )


def _joined(parts: Sequence[Any]) -> Any:
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    return (
        torch.cat(list(parts)) if isinstance(parts[0], Tensor) else list(itertools.chain(*parts))
    )


def _fingerprint(found: _Rows) -> list[float]:
    """Return figures that two passes over the same rows share, whatever their order."""
    values = found.logits if found.features is None else found.features
    total = (
        0.0 if values is None else float(values.nan_to_num(0, 0, 0).abs().sum(dtype=torch.float64))
    )
    return [len(found.labels), int(found.labels.sum()), total]
