"""What a data set shows of its samples without loading them: labels, files, other values, and class names."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_fax._data.fields import Key
from lightning_fax._data.task import OneClass, Task
from lightning_fax._util.checks import UsageError


def column(dataset: Any, read: Callable[[Any], Any], any_subclass: bool = False) -> Any:
    """Return a value for each sample, through any ``Subset`` and ``ConcatDataset``, or None if a part shows none.

    Args:
        dataset: The data set.
        read: Returns a tensor or an array for a data set that is made of no others, or None.
        any_subclass: Whether to look into a subclass with its own ``__getitem__`` too, which may change the values.
    """
    parts, indices = _parts(dataset, any_subclass)
    if not parts:
        return read(dataset) if hasattr(dataset, "__len__") else None
    columns = [column(part, read, any_subclass) for part in parts]
    if any(values is None for values in columns):
        return None
    if indices is not None:
        return columns[0][np.asarray(indices, dtype=int)]
    return torch.cat(columns) if isinstance(columns[0], Tensor) else np.concatenate(columns)


def labels_in(dataset: Any, key: Key, task: Task | None = None) -> Tensor | None:
    """Return every sample's label, or None where the data set does not show them.

    ``key`` is the batch field with the labels. By default, the task has one class a sample.
    """
    parse = (task or OneClass()).parse

    def read(part: Any) -> Tensor | None:
        if _is_plain(part, TensorDataset):
            has_key = key in range(-len(part.tensors), len(part.tensors))
            return parse(part.tensors[key]) if has_key else None
        if isinstance(key, int) and key not in (1, -1):  # `targets` would be some other field
            return None
        values = _first_listed(part, "targets", "labels")
        transform = getattr(part, "target_transform", None)
        try:
            if values is None or transform is None:
                return None if values is None else parse(values)
            distinct, places = OneClass().parse(values).unique(return_inverse=True)
            transformed = [torch.as_tensor(transform(label)) for label in distinct.tolist()]
            return parse(torch.stack(transformed))[places]
        except UsageError:  # such as names, which the data set turns into indices as it loads
            return None

    return column(dataset, read)


def values_in(dataset: Any, attribute: str) -> np.ndarray | None:
    """Return the data set's own ``groups`` or ``keep_together``, or None where it has none."""

    def read(part: Any) -> np.ndarray | None:
        values = _first_listed(part, attribute)
        if values is None:
            return None
        return np.asarray(values.tolist() if isinstance(values, Tensor) else values, dtype=object)

    return column(dataset, read)


def files_in(dataset: Any) -> list[str]:
    """Return each sample's file, if the data set lists them as ours and torchvision's do. Otherwise return none."""

    def read(part: Any) -> np.ndarray | None:
        listed = _first_listed(part, "files", "imgs", "samples", "paths")
        if not isinstance(listed, list):
            return None
        files = [entry[0] if isinstance(entry, tuple) else entry for entry in listed]
        return np.array([*map(str, files)], dtype=object) if all(map(_is_path, files)) else None

    files = column(dataset, read, any_subclass=True)
    return [] if files is None else files.tolist()


def class_names_in(*owners: Any, num_classes: int | None = None) -> tuple[str, ...] | None:
    """Return the first ``class_names`` or ``classes`` of these DataModules and data sets that has the right length."""
    for owner in owners:
        if getattr(owner, "target_transform", None) is not None:
            continue  # the names are those of other indices
        for attribute in ("class_names", "classes"):
            names = getattr(owner, attribute, None)
            are_names = isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)
            if are_names and names and num_classes in (None, len(names)):
                return tuple(map(str, names))
        parts, _ = _parts(owner)
        if names := class_names_in(*parts, num_classes=num_classes):
            return names
    return None


def _parts(dataset: Any, any_subclass: bool = False) -> tuple[list[Any], Any]:
    """Return the data sets that this one is made of, and the indices that a ``Subset`` takes of its one part."""
    is_kind = isinstance if any_subclass else _is_plain
    if is_kind(dataset, Subset):
        return [dataset.dataset], dataset.indices
    return dataset.datasets if is_kind(dataset, ConcatDataset) else [], None


def _is_plain(dataset: Any, kind: Any) -> bool:
    """A subclass with a ``__getitem__`` of its own may return other values than those that it holds."""
    return isinstance(dataset, kind) and type(dataset).__getitem__ is kind.__getitem__


def _first_listed(dataset: Any, *attributes: str) -> Any:
    """Return the first of these attributes that has an entry for each sample, or None."""
    for attribute in attributes:
        values: Any = getattr(dataset, attribute, None)
        is_listed = hasattr(values, "__len__") and not isinstance(values, Mapping | str)
        if is_listed and len(values) == len(dataset):
            return values
    return None


def _is_path(file: Any) -> bool:
    return isinstance(file, Path) or (isinstance(file, str) and Path(file).suffix[1:].isalnum())
