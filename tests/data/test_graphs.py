"""Taking and joining graphs gives what collating those graphs gives."""

import pytest
import torch

from lightning_fax._data import rows


def graph(number):
    """A ring, which has as many edges as nodes. Every third graph has no edges."""
    nodes = torch.arange(2 + number % 3)
    edges = torch.stack([nodes, nodes.roll(1)])[:, : len(nodes) * bool(number % 3)]
    return {
        "x": torch.randn(len(nodes), 2),
        "edge_index": edges,
        "edge_attr": torch.randn(edges.shape[1]),
        "y": torch.tensor([number]),
    }


def collate(graphs, keys):
    sizes = torch.tensor([len(one["x"]) for one in graphs])
    ptr = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    batch = {key: torch.cat([one[key] for one in graphs]) for key in ("x", "edge_attr", "y")}
    edges = [one["edge_index"] + start for one, start in zip(graphs, ptr, strict=False)]
    batch["edge_index"] = torch.cat(edges, 1)
    batch |= {"batch": torch.repeat_interleave(sizes), "ptr": ptr}
    return {key: batch[key] for key in keys}


@pytest.mark.parametrize("extra", [(), ("edge_index", "edge_attr", "ptr")])
@pytest.mark.parametrize("numbers", [range(6), (1, 2, 4, 5)])
def test_whole_graphs_are_taken_and_joined(numbers, extra):
    graphs, keys = [graph(number) for number in numbers], ("x", "y", "batch", *extra)
    batch, order = collate(graphs, keys), [3, 0, 0, 2]
    assert rows.size_of(batch, batch["x"]) == len(graphs)

    picked = [graphs[k] for k in order]
    taken = rows.take(batch, len(graphs), torch.tensor(order))
    torch.testing.assert_close(taken, collate(picked, keys))
    joined = rows.concat([(batch, batch["y"]), (taken, taken["y"])], len(graphs))
    expected = collate(graphs + picked, keys)
    torch.testing.assert_close(joined, (expected, expected["y"]))


def test_a_column_that_is_named_batch_makes_no_graphs():
    table = {"x": torch.randn(4, 2), "y": torch.arange(4), "batch": torch.tensor([0, 0, 1, 1])}
    assert rows.owners(table) is None
    assert rows.take(table, 4, torch.tensor([2]))["batch"].tolist() == [1]
