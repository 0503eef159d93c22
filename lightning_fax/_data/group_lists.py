"""Values for each sample that are no field of the batch: a list from the user, or a data set's own attribute."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils import data

from lightning_fax._data import fields
from lightning_fax._data.groups import CANNOT_FOLLOW, SPLITS, check_number, named
from lightning_fax._data.labels import is_plain
from lightning_fax._data.logits import labels_of
from lightning_fax._data.relay import fetch
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import first_of

_PROBED = 32
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def by_sample(
    layout: fields.Layout, datamodule: Any, dataset: Any, split: str | None = None
) -> list[str] | None:
    """Return the group of each sample of ``dataset``, from ``groups=`` or else from its own ``groups``."""
    if layout.group_keys or not hasattr(dataset, "__len__"):
        return None
    if layout.groups is not None:
        given = given_for(dataset, "groups", layout.groups, datamodule, split)
        return None if given is None else _few(named([given], layout))
    try:
        exposed = exposed_by(dataset, "groups")
        return None if exposed is None else _few(named([exposed], layout))
    except UsageError as error:  # nobody asked for these
        warnings.warn(f"The data set's `groups` are not used. {error}", stacklevel=2)
        return None


def by_batch(layout: fields.Layout, datamodule: Any, loader: Any) -> Iterator[list[str]] | None:
    """Return ``by_sample`` in the order of the loader's batches."""
    found = by_sample(layout, datamodule, getattr(loader, "dataset", None))
    if found is None:
        return None
    if not keeps_order(layout, loader):
        problem = f"The held-out loader shuffles, sorts or drops samples, {CANNOT_FOLLOW}"
        if layout.groups is not None:
            raise UsageError(problem)
        warnings.warn(problem, stacklevel=2)
        return None
    return ([found[index] for index in batch] for batch in loader.batch_sampler)


def keeps_order(layout: fields.Layout, loader: Any) -> bool:
    """Whether the loader's rows come in the order of its batch sampler, and in the same order on every pass."""
    return samples_alike(loader) and collates_in_order(layout, loader)


def samples_alike(loader: Any) -> bool:
    batches = getattr(loader, "batch_sampler", None)
    if batches is None or isinstance(loader.dataset, data.IterableDataset):
        return False
    return not isinstance(getattr(batches, "sampler", None), _RANDOM) and list(batches) == list(
        batches
    )


def collates_in_order(layout: fields.Layout, loader: Any) -> bool:
    if loader.collate_fn is not data.default_collate:
        with suppress(Exception), isolate_rng():  # a probe that cannot run steps aside
            drawn = torch.randint(
                len(loader.dataset), (_PROBED,), generator=draws.generator("order")
            )
            samples = fetch(loader.dataset, drawn.tolist())
            together, *alone = (
                layout.targets(loader.collate_fn(part))
                for part in (list(samples), *([s] for s in samples))
            )
            several = labels_of(together, None).ndim == 2
            together, *alone = (labels_of(targets, several) for targets in (together, *alone))
            return torch.equal(together, torch.cat(alone))
    return True


def _few(groups: list[str]) -> list[str]:
    check_number(len(set(groups)), len(groups))
    return groups


def given_for(dataset: Any, option: str, given: Any, datamodule: Any, split: str | None) -> Any:
    """Return the entry of the user's ``option`` for ``dataset``. A bare list goes to the first split of its size."""
    if not isinstance(given, Mapping) or split is None:
        datasets = {
            name: found for name in SPLITS if (found := _dataset_of(datamodule, name)) is not None
        }
        datasets = datasets or {"val": dataset}
        sizes = {name: len(found) for name, found in datasets.items()}
    if not isinstance(given, Mapping):
        if len(given) not in sizes.values():
            raise UsageError(
                f"`{option}` has {len(given)} entries, but the data sets have {sizes}. Give one entry for each sample."
            )
        given = {next(name for name, size in sizes.items() if size == len(given)): given}
    if split is None:
        same = [name for name, found in datasets.items() if found is dataset]
        splits = same or [name for name, size in sizes.items() if size == len(dataset)]
        split = next((name for name in splits if name in given), None)
        if split and len(splits) > 1 and not same:
            raise UsageError(
                f"The splits {splits} have one size and are built anew for each loader, so `{option}=` cannot tell "
                f"them apart. Give each data set a `{option}` attribute, or put the values in the batch."
            )
    if split not in given:
        return None
    if len(given[split]) != len(dataset):
        raise UsageError(
            f"`{option}` has {len(given[split])} entries, but the {split} set has {len(dataset)} samples. Give one "
            "entry for each sample."
        )
    return given[split]


def _dataset_of(datamodule: Any, split: str) -> Any:
    try:
        dataset = first_of(getattr(datamodule, f"{split}_dataloader")()).dataset
        return dataset if len(dataset) else None
    except Exception:  # it has no such split, or none in this stage
        return None


def exposed_by(dataset: Any, attribute: str) -> np.ndarray | None:
    if is_plain(dataset, data.Subset):
        found = exposed_by(dataset.dataset, attribute)
        return None if found is None else found[np.asarray(dataset.indices, dtype=int)]
    if is_plain(dataset, data.ConcatDataset):
        parts = [
            found
            for part in dataset.datasets
            if (found := exposed_by(part, attribute)) is not None
        ]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    values: Any = getattr(dataset, attribute, None)
    if (
        isinstance(values, Mapping | str)
        or not hasattr(values, "__len__")
        or len(values) != len(dataset)
    ):
        return None
    return np.asarray(values.tolist() if isinstance(values, Tensor) else values, dtype=object)
