"""Reading chosen samples of a user's DataLoader, with its own collate function and workers."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from lightning_fax._data.fields import Layout
from lightning_fax._data.relay import fetch, loader_like
from lightning_fax._data.task import parse_targets
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError

_PROBED = 32  # samples that show whether a `collate_fn` sorts
_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@dataclass(frozen=True)
class PlainBatches:
    dataset: Any
    collate: Any

    @property
    def datasets(self) -> list[Any]:
        return [self.dataset]

    def __getitem__(self, indices: list[int]) -> Any:
        return self.collate(fetch(self.dataset, indices))


def is_indexed(loader: Any) -> bool:
    """Whether the loader's batches can be rebuilt from indices, unlike a stream's or ready-made ones."""
    plain = (
        isinstance(loader, data.DataLoader) and type(loader).__iter__ is data.DataLoader.__iter__
    )
    return (
        plain
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, data.IterableDataset)
    )


def batches_at(loader: Any, indices: Iterable[list[int]]) -> Iterator[Any]:
    """Yield one batch for each list of indices."""
    return raising(loader_like(loader, PlainBatches(loader.dataset, loader.collate_fn), indices))


def raising(loader: Iterable[Any]) -> Iterator[Any]:
    with draws.isolated():
        for batch in loader:
            if isinstance(batch, UsageError):
                raise batch
            yield batch


def reachable_indices(loader: Any) -> Tensor | None:
    """Return, sorted, the indices that the loader's sampler can give, or None for an unknown sampler."""
    batches = loader.batch_sampler
    if isinstance(batches, list | tuple):
        return torch.tensor(
            [index for batch in batches for index in batch], dtype=torch.long
        ).unique()
    sampler = batches.sampler if _iterates_as(batches, data.BatchSampler) else batches
    if _iterates_as(sampler, data.SequentialSampler, data.RandomSampler):
        return torch.arange(len(sampler.data_source))
    if _iterates_as(sampler, data.DistributedSampler):
        return torch.arange(len(sampler.dataset))
    if _iterates_as(sampler, data.WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0]
    listed = sampler.indices if _iterates_as(sampler, data.SubsetRandomSampler) else sampler
    if isinstance(listed, list | tuple | range) or hasattr(listed, "__array__"):
        return torch.as_tensor(listed, dtype=torch.long).unique()
    return None


def _iterates_as(sampler: Any, *kinds: Any) -> bool:
    return any(
        isinstance(sampler, kind) and type(sampler).__iter__ is kind.__iter__ for kind in kinds
    )


def keeps_order(layout: Layout, loader: Any) -> bool:
    """Return whether the loader's rows come in the order of its batch sampler, the same on every pass."""
    return samples_alike(loader) and collates_in_order(layout, loader)


def samples_alike(loader: Any) -> bool:
    """Return whether the loader's batch sampler gives the same batches on every pass."""
    batches = getattr(loader, "batch_sampler", None)
    if batches is None or isinstance(loader.dataset, data.IterableDataset):
        return False
    is_random = isinstance(getattr(batches, "sampler", None), _RANDOM_SAMPLERS)
    return not is_random and list(batches) == list(batches)


def collates_in_order(layout: Layout, loader: Any) -> bool:
    """Return whether the loader's ``collate_fn`` leaves the samples in their order. If that cannot be told, it does."""
    if loader.collate_fn is data.default_collate:
        return True
    with suppress(Exception), draws.isolated():
        drawn = torch.randint(len(loader.dataset), (_PROBED,), generator=draws.generator("order"))
        samples = fetch(loader.dataset, drawn.tolist())
        task, together = parse_targets(layout.targets(loader.collate_fn(list(samples))))
        alone = [task.parse(layout.targets(loader.collate_fn([sample]))) for sample in samples]
        return torch.equal(together, torch.cat(alone))
    return True
