"""Pick and join the rows of whole batches. What has no row for each sample, such as a scalar, is passed on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fax._data import fields, graphs
from lightning_fax._data.graphs import owners as owners
from lightning_fax._util.checks import UsageError


def is_container(value: Any) -> bool:
    """Whether ``value`` has fields that may hold tensors. A list of file names has none."""
    is_text = (
        type(value) in (list, tuple)
        and len(value) > 0
        and all(isinstance(item, str) for item in value)
    )
    return fields.has_fields(value) and not is_text


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if not is_container(value):
        return []
    return [
        tensor for key in fields.keys_of(value) for tensor in tensors_in(fields.get(value, key))
    ]


def map_tensors(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """Apply ``function`` to matching tensors. An input field may be a container, such as a tokeniser's output."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if not is_container(first):
        return first
    keys = fields.keys_of(first)
    if any(not fields.has_fields(other) or fields.keys_of(other) != keys for other in others):
        raise UsageError(f"The focus must return inputs with the same fields as it got: {keys}.")
    mapped = {
        key: map_tensors(function, *(fields.get(part, key) for part in (first, *others)))
        for key in keys
    }
    return fields.replace(first, mapped)


def moved_to(batch: Any, device: torch.device | str) -> Any:
    """Return the batch with all its tensors on ``device``."""
    return map_tensors(lambda tensor: tensor.to(device), batch)


def count(inputs: Any) -> int:
    """Return the number of samples in a batch's input field."""
    if size := graphs.count(inputs):
        return size
    sizes = {len(tensor) for tensor in tensors_in(inputs) if tensor.ndim}
    if len(sizes) != 1:
        raise UsageError(
            "FaX needs inputs that are tensors with one row a sample, but got a "
            f"{type(inputs).__name__} that is not. Check `input_key`, and pad or stack the "
            "samples in `collate_fn`."
        )
    return sizes.pop()


def size_of(batch: Any, inputs: Any) -> int:
    """Return the number of samples in a batch with these inputs. A graph is one sample, whatever its nodes."""
    return graphs.count(batch) or count(inputs)


def take(batch: Any, size: int, index: Tensor) -> Any:
    """Return the rows ``index`` of a batch of ``size`` samples."""

    def pick(column: Any) -> Any:
        if isinstance(column, Tensor):
            return column[index.to(column.device, non_blocking=column.is_cuda)]
        if isinstance(column, np.ndarray):
            return column[index.cpu().numpy()]
        if isinstance(column, list | tuple):
            return type(column)(column[k] for k in index.tolist())
        return graphs.take(column, index, lambda field: _map_columns(pick, [field], size, False))

    return _map_columns(pick, [batch], size)


def concat(batches: Sequence[Any], size: int) -> Any:
    """Join batches, of which the first has ``size`` samples. Narrower tensors are padded with zeros."""

    def join(*columns: Any) -> Any:
        if isinstance(columns[0], Tensor):
            widest = [
                max(sides) for sides in zip(*(column.shape[1:] for column in columns), strict=True)
            ]
            return torch.cat([fitted(column, widest) for column in columns])
        if isinstance(columns[0], np.ndarray):
            return np.concatenate(columns)
        if isinstance(columns[0], list | tuple):
            return type(columns[0])(item for column in columns for item in column)
        return graphs.concat(columns, lambda parts: _map_columns(join, parts, size, False))

    return _map_columns(join, batches, size)


def fitted(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut each row to ``shape``, or pad it with zeros."""
    if list(rows.shape[1:]) == list(shape):
        return rows
    margins = [(0, wanted - has) for wanted, has in zip(shape, rows.shape[1:], strict=True)]
    return torch.nn.functional.pad(rows, [side for margin in reversed(margins) for side in margin])


def _map_columns(
    function: Callable[..., Any], values: Sequence[Any], size: int, top: bool = True
) -> Any:
    first = values[0]
    if _has_rows(first, size) or (not top and _lists_samples(first, size)):
        return function(*values)
    if not fields.has_fields(first):
        return first
    if owners(first) is not None:
        return function(*values)
    parts = {key: [fields.get(value, key) for value in values] for key in fields.keys_of(first)}
    return fields.replace(
        first, {key: _map_columns(function, part, size, False) for key, part in parts.items()}
    )


def _has_rows(value: Any, size: int) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (size,)


def _lists_samples(value: Any, size: int) -> bool:
    """Return whether ``value`` is a list with one item for each sample, such as file names or boxes.

    A collated tuple is not: its items are whole columns.
    """
    return (
        type(value) in (list, tuple)
        and len(value) == size
        and not all(_has_rows(item, size) for item in value)
    )
