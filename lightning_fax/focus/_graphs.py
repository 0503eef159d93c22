"""Batches of graphs, in which a sample has a row for each of its nodes or edges."""

from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields, rows


def owners_of(batch: Any, key: fields.Key) -> Tensor | None:
    """Return the graph of each row in a field of nodes or of edges, and None for any other field."""
    owners = rows.owners(batch)
    if owners is None:
        return None
    # As in PyTorch Geometric, the name tells where there are as many edges as nodes.
    if "edge" in str(fields.locate(batch, key)) and fields.has(batch, "edge_index"):
        owners = owners[fields.get(batch, "edge_index")[0]]
    values = fields.get(batch, key)
    return owners if isinstance(values, Tensor) and values.shape[:1] == owners.shape else None


def aligned(donors: Any, batch: Any) -> Any:
    """Return the donors with a row for each node and edge of ``batch``. Each graph is repeated or cut to fit."""
    if rows.owners(batch) is None:
        return donors
    changes = {}
    for key in fields.keys_of(batch):
        own = owners_of(batch, key)
        other = owners_of(donors, key)
        if own is None or other is None:
            if key not in ("edge_index", "ptr"):  # the rows are joined as in `batch`
                changes[key] = fields.get(donors, key)
            continue
        places = torch.arange(len(own), device=own.device)
        starts = torch.searchsorted(other, own)
        sizes = torch.searchsorted(other, own + 1) - starts
        chosen = starts + (places - torch.searchsorted(own, own)) % sizes.clamp_min(1)
        # A donor with no edges has nothing to give, so the sample keeps its own.
        values = torch.cat([fields.get(donors, key), fields.get(batch, key)])
        changes[key] = values[torch.where(sizes > 0, chosen, len(other) + places)]
    return fields.replace(batch, changes)
