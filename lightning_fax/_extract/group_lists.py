"""Groups that are no field of the batch: a list in ``groups=``, or a data set's own ``groups``."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils import data

from lightning_fax._core import draws, fields
from lightning_fax._core.checks import UsageError
from lightning_fax._core.groups import CANNOT_FOLLOW, SPLITS, check_number, named
from lightning_fax._core.logits import labels_of
from lightning_fax._extract.labels import is_plain
from lightning_fax._lightning.relay import fetch
from lightning_fax._lightning.trainer import first_of

_PROBED = 32
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def by_sample(layout: fields.Layout, datamodule: Any, dataset: Any) -> list[str] | None:
    """Return the group of each sample of ``dataset``, from ``groups=`` or else from its own ``groups``."""
    if layout.group_keys or not hasattr(dataset, "__len__"):
        return None
    if layout.groups is not None:
        given = _given(layout.groups, datamodule, dataset)
        return None if given is None else _few(named([given], layout))
    try:
        exposed = _exposed(dataset)
        return None if exposed is None else _few(named([exposed], layout))
    except UsageError as error:  # nobody asked for these
        warnings.warn(f"The data set's `groups` are left aside. {error}", stacklevel=2)
        return None


def by_batch(layout: fields.Layout, datamodule: Any, loader: Any) -> Iterator[list[str]] | None:
    """Return ``by_sample`` in the order of the loader's batches."""
    found = by_sample(layout, datamodule, getattr(loader, "dataset", None))
    if found is None:
        return None
    if not _keeps_order(layout, loader):
        problem = f"The held-out loader shuffles, sorts or drops samples, {CANNOT_FOLLOW}"
        if layout.groups is not None:
            raise UsageError(problem)
        warnings.warn(problem, stacklevel=2)
        return None
    return ([found[index] for index in batch] for batch in loader.batch_sampler)


def _keeps_order(layout: fields.Layout, loader: Any) -> bool:
    batches = loader.batch_sampler
    if batches is None or isinstance(getattr(batches, "sampler", None), _RANDOM) or list(batches) != list(batches):
        return False
    if loader.collate_fn is not data.default_collate:
        with suppress(Exception), isolate_rng():  # a probe that cannot run steps aside
            drawn = torch.randint(len(loader.dataset), (_PROBED,), generator=draws.generator("order"))
            samples = fetch(loader.dataset, drawn.tolist())
            together, *alone = (
                labels_of(layout.targets(loader.collate_fn(part))) for part in (list(samples), *([s] for s in samples))
            )
            return torch.equal(together, torch.cat(alone))
    return True


def _few(groups: list[str]) -> list[str]:
    check_number(len(set(groups)), len(groups))
    return groups


def _given(groups: Any, datamodule: Any, dataset: Any) -> Any:
    """Return the entry of ``groups`` for the split of ``dataset``. A bare list goes to the first split of its size."""
    datasets = {split: found for split in SPLITS if (found := _dataset_of(datamodule, split)) is not None}
    sizes = {split: len(found) for split, found in datasets.items()}
    if not isinstance(groups, Mapping):
        if len(groups) not in sizes.values():
            raise UsageError(f"`groups` has {len(groups)} entries, but the data sets have {sizes}.")
        groups = {next(split for split, size in sizes.items() if size == len(groups)): groups}
    same = [split for split, found in datasets.items() if found is dataset]
    splits = same or [split for split, size in sizes.items() if size == len(dataset)]
    if (split := next((split for split in splits if split in groups), None)) is None:
        return None
    if len(splits) > 1 and not same:
        raise UsageError(
            f"The splits {splits} have one size and are built anew for each loader, so `groups=` cannot tell them "
            "apart. Give each data set a `groups` attribute, or use `group_key`."
        )
    if len(groups[split]) != len(dataset):
        raise UsageError(f"`groups` has {len(groups[split])} entries, but the {split} set has {len(dataset)} samples.")
    return groups[split]


def _dataset_of(datamodule: Any, split: str) -> Any:
    try:
        dataset = first_of(getattr(datamodule, f"{split}_dataloader")()).dataset
        return dataset if len(dataset) else None
    except Exception:  # it has no such split, or none in this stage
        return None


def _exposed(dataset: Any) -> np.ndarray | None:
    if is_plain(dataset, data.Subset):
        found = _exposed(dataset.dataset)
        return None if found is None else found[np.asarray(dataset.indices, dtype=int)]
    if is_plain(dataset, data.ConcatDataset):
        parts = [found for part in dataset.datasets if (found := _exposed(part)) is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    values: Any = getattr(dataset, "groups", None)
    if isinstance(values, Mapping) or not hasattr(values, "__len__") or len(values) != len(dataset):
        return None
    return np.asarray(values.tolist() if isinstance(values, Tensor) else values, dtype=object)
