"""Batches of graphs, laid out as in PyTorch Geometric: a row for each node, and its graph in the field ``batch``."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields


def owners(batch: Any) -> Tensor | None:
    """Return the graph of each node, or None for a batch with a row for each sample."""
    if "batch" not in fields.keys_of(batch):
        return None
    columns = _columns(batch)
    owner = fields.get(batch, "batch")
    if not isinstance(owner, Tensor) or owner.ndim != 1 or owner.dtype != torch.long:
        return None
    if "edge_index" in columns or "ptr" in columns:
        return owner
    # A table may have a column of that name too, such as the lab's batch. It has no field for each graph.
    lengths = {_length(column) for column in columns.values()} - {None, len(owner)}
    return owner if lengths and int(owner[-1]) + 1 in lengths else None


def count(batch: Any) -> int | None:
    """Return the number of graphs, or None for a batch with a row for each sample."""
    owner = owners(batch)
    if owner is None:
        return None
    return len(fields.get(batch, "ptr")) - 1 if fields.has(batch, "ptr") else int(owner[-1]) + 1


def take(batch: Any, index: Tensor, take_rows: Callable[[Any], Any]) -> Any:
    """Return the graphs ``index``. ``take_rows`` picks them from a field that has a row for each graph."""
    columns = _columns(batch)
    owner = columns["batch"]
    size = count(batch) or 0
    index = index.to(owner.device)
    nodes, new_owner = _members(owner, index, size)
    ptr = _ptr(new_owner, len(index))
    edges = None
    taken = {"batch": new_owner, "ptr": ptr}
    if "edge_index" in columns:
        edges, edge_owner = _members(owner[columns["edge_index"][0]], index, size)
        shift = ptr[:-1] - _ptr(owner, size)[index]
        taken["edge_index"] = columns["edge_index"][:, edges] + shift[edge_owner]

    for key in columns.keys() - taken.keys():
        column = columns[key]
        if edges is not None and _is_by_edge(key, columns):
            taken[key] = column[edges]
        elif _length(column) == len(owner):
            taken[key] = column[nodes]
        else:
            taken[key] = take_rows(column)
    return _rebuilt(batch, taken, lambda: batch.index_select(index.tolist()))


def concat(batches: Sequence[Any], join_rows: Callable[[list[Any]], Any]) -> Any:
    """Return the graphs of all batches. ``join_rows`` joins a field that has a row for each graph."""
    parts = [_columns(batch) for batch in batches]
    first = parts[0]
    graphs_before = list(itertools.accumulate((count(one) or 0 for one in batches), initial=0))
    nodes_before = itertools.accumulate((len(part["batch"]) for part in parts), initial=0)

    def renumbered(key: str, starts: Any) -> Tensor:
        return torch.cat(
            [part[key] + start for part, start in zip(parts, starts, strict=False)], -1
        )

    joined = {"batch": renumbered("batch", graphs_before)}
    joined["ptr"] = _ptr(joined["batch"], graphs_before[-1])
    if "edge_index" in first:
        joined["edge_index"] = renumbered("edge_index", nodes_before)
    for key in first.keys() - joined.keys():
        values = [part[key] for part in parts]
        is_by_node = _length(first[key]) == len(first["batch"])
        joined[key] = (
            torch.cat(values) if is_by_node or _is_by_edge(key, first) else join_rows(values)
        )
    return _rebuilt(
        batches[0], joined, lambda: [graph for one in batches for graph in one.to_data_list()]
    )


def _rebuilt(batch: Any, columns: dict[Any, Any], graphs: Callable[[], list[Any]]) -> Any:
    """Return a batch like this one with other columns. PyG's ``Batch`` also knows its graphs, so it is built anew."""
    keys = fields.keys_of(batch)
    maker: Any = next(
        (kind for kind in type(batch).__mro__ if "from_data_list" in vars(kind)), None
    )
    if maker is None:
        return fields.replace(batch, {key: columns[key] for key in keys})
    rebuilt = maker.from_data_list(graphs())
    for key in keys:  # it lacks the fields that were added after collation
        rebuilt[key] = columns[key]
    return rebuilt


def _members(owner: Tensor, index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the nodes or edges of the graphs ``index``, and for each its graph's place in ``index``."""
    ptr = _ptr(owner, size)
    places = torch.repeat_interleave(ptr.diff()[index])
    within = torch.arange(len(places), device=owner.device) - _ptr(places, len(index))[places]
    return owner.argsort(stable=True)[ptr[index][places] + within], places


def _ptr(owner: Tensor, size: int) -> Tensor:
    """Return where each graph starts, and where the last one ends."""
    return torch.nn.functional.pad(owner.bincount(minlength=size).cumsum(0), (1, 0))


def _is_by_edge(key: Any, columns: dict[Any, Any]) -> bool:
    # There may be as many edges as nodes, so the name counts too.
    has_edges = "edge" in str(key) and "edge_index" in columns
    return has_edges and _length(columns[key]) == columns["edge_index"].shape[1]


def _columns(batch: Any) -> dict[Any, Any]:
    return {key: fields.get(batch, key) for key in fields.keys_of(batch)}


def _length(column: Any) -> int | None:
    return len(column) if isinstance(column, Tensor) and column.ndim else None
