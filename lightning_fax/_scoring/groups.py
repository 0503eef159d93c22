"""Each sample's group, by name: from fields of the batch, from a list, or from a data set's ``groups``."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils import data

from lightning_fax._core import draws, fields
from lightning_fax._core.checks import UsageError, choice
from lightning_fax._lightning.relay import fetch
from lightning_fax._lightning.trainer import first_of
from lightning_fax._scoring.labels import is_plain
from lightning_fax._scoring.logits import labels_of
from lightning_fax.objectives import Objective

_MISSING = "missing"
_CANNOT_FOLLOW = "so a list of groups cannot follow it. Turn that off, or put the groups in the batch: `group_key`."
_SPLITS = ("train", "val", "test")
_MOST_GROUPS = 10_000
_PROBED = 32
_FEW_GROUPS = 8
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def grouping(group_key: Any, groups: Any, group_names: Sequence[str] | None) -> dict[str, Any]:
    """Return the user's three options as fields of a ``Layout``."""
    if group_key is not None and groups is not None:
        raise UsageError("`group_key` and `groups` both give the groups. Keep one.")
    if isinstance(groups, Mapping):
        groups = {choice("split", split, _SPLITS): values for split, values in groups.items()}
    names = None if group_names is None else tuple(map(str, group_names))
    if names is not None and (isinstance(group_names, str) or len(set(names)) < len(names)):
        raise UsageError(f"`group_names` must list a different name for each group, but is {group_names!r}.")
    return {
        "group_keys": () if group_key is None else fields.as_keys(group_key),
        "groups": groups,
        "group_names": names,
    }


def in_batch(layout: fields.Layout, batch: Any) -> list[str] | None:
    """Return the groups that the batch's own fields give, crossed, or None where it lacks one of them."""
    if not layout.group_keys or not all(layout.has_extra(batch, key) for key in layout.group_keys):
        return None
    return _named([fields.get(batch, key) for key in layout.group_keys], layout)


def of_batch(layout: fields.Layout, batch: Any, listed: Iterator[list[str]] | None) -> list[str] | None:
    """Return a batch's groups: the next of ``listed``, or else those in its own fields."""
    if listed is None:
        return in_batch(layout, batch)
    if len(found := next(listed)) != len(layout.targets(batch)):
        raise UsageError(f"A batch has lost or gained samples, {_CANNOT_FOLLOW}")
    return found


def require(layout: fields.Layout, found: list[str] | None) -> None:
    if found is None and layout.group_keys:
        raise UsageError(
            f"`group_key` is {list(layout.group_keys)}, but the held-out batches have no such field besides their "
            "inputs and targets. Add it to the samples, or name another."
        )


def by_sample(layout: fields.Layout, datamodule: Any, dataset: Any) -> list[str] | None:
    """Return the group of each sample of ``dataset``, from ``groups=`` or else from its own ``groups``."""
    if layout.group_keys or not hasattr(dataset, "__len__"):
        return None
    if layout.groups is not None:
        given = _given(layout.groups, datamodule, dataset)
        return None if given is None else _few(_named([given], layout))
    try:
        exposed = _exposed(dataset)
        return None if exposed is None else _few(_named([exposed], layout))
    except UsageError as error:  # nobody asked for these
        warnings.warn(f"The data set's `groups` are left aside. {error}", stacklevel=2)
        return None


def by_batch(layout: fields.Layout, datamodule: Any, loader: Any) -> Iterator[list[str]] | None:
    """Return ``by_sample`` in the order of the loader's batches."""
    found = by_sample(layout, datamodule, getattr(loader, "dataset", None))
    if found is None:
        return None
    if not _keeps_order(layout, loader):
        problem = f"The held-out loader shuffles, sorts or drops samples, {_CANNOT_FOLLOW}"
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


def in_order(names: Iterable[str], layout: fields.Layout) -> tuple[str, ...]:
    """Return the distinct names: those of ``group_names`` in its order, and the rest sorted, 2 before 10."""
    places = {name: place for place, name in enumerate(layout.group_names or ())}

    def key(name: str) -> Any:
        return places.get(name, len(places)), re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name

    return tuple(sorted(set(names), key=key))


def numbered(groups: Sequence[str], names: Sequence[str]) -> Tensor:
    """Return each sample's place in ``names``, or -1."""
    places = {name: place for place, name in enumerate(names)}
    return torch.tensor([places.get(name, -1) for name in groups], dtype=torch.long)


def with_group_names(objective: Objective, names: Sequence[str] | None) -> Objective:
    """A user's own ``bind`` need not know of groups."""
    return Objective.bind(objective, group_names=names) if names else objective


def check_number(groups: int, samples: float) -> None:
    if groups > min(_MOST_GROUPS, max(samples / 2, _FEW_GROUPS)):
        raise UsageError(
            f"There are {groups:,} groups or more, so these look like ids of single samples. A group is a site, a "
            f"device or a sex, with many samples, and the limit is {_MOST_GROUPS:,}. Check `group_key` or `groups`."
        )


def _few(groups: list[str]) -> list[str]:
    check_number(len(set(groups)), len(groups))
    return groups


def _named(columns: list[Any], layout: fields.Layout) -> list[str]:
    """A table with a row a sample is several columns, too."""
    tables = [np.asarray(c.tolist() if isinstance(c, Tensor) else c, dtype=object) for c in columns]
    if any(table.ndim not in (1, 2) for table in tables):
        raise UsageError("Each sample needs one group, as an integer or a string. Check `group_key` or `groups`.")
    flat = [column.tolist() for table in tables for column in table.reshape(len(table), -1).T]
    names = layout.group_names if len(flat) == 1 else None
    spelled = [{value: _name(value, names) for value in set(column)} for column in flat]
    return [
        " / ".join(known[value] for known, value in zip(spelled, row, strict=True)) for row in zip(*flat, strict=True)
    ]


def _name(value: Any, names: Sequence[str] | None) -> str:
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, str) or not isinstance(value, int | float) or value != value:
        text = str(value).strip()
        return _MISSING if not text or (not isinstance(value, str) and text in ("None", "nan", "<NA>")) else text
    if value % 1:
        raise UsageError(
            f"A group is an integer or a string, but one is {value:g}. Put a measurement such as age into bins first."
        )
    if names is not None and not 0 <= value < len(names):
        raise UsageError(f"`group_names` has {len(names)} names, but one sample is of group {value:g}. Name each one.")
    return names[int(value)] if names else str(value if isinstance(value, bool) else int(value))


def _given(groups: Any, datamodule: Any, dataset: Any) -> Any:
    """Return the entry of ``groups`` for the split of ``dataset``. A bare list goes to the first split of its size."""
    datasets = {split: found for split in _SPLITS if (found := _dataset_of(datamodule, split)) is not None}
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
