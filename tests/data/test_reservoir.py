import torch

from lightning_fax._data.reservoir import Reservoir, Sample


def test_rare_classes_are_kept_whole_and_common_ones_are_sampled_evenly():
    reservoir = Reservoir("pool", max_rows=4096, max_bytes=2**28)
    numbers = torch.arange(40_000)
    predicted = (numbers % 400 == 0).long() + 2 * (numbers >= 30_000)
    for chunk in numbers.split(500):
        batch = chunk[:, None], [f"row {number}" for number in chunk.tolist()]
        reservoir.add(batch, len(chunk), "one shape", predicted[chunk])

    (parts,) = reservoir.by_shape()
    sample = Sample.join(parts)
    kept, names = sample.batch
    assert sample.strata.bincount().tolist() == [1998, 75, 1998, 25]
    assert torch.equal(sample.strata, predicted[kept[:, 0]])
    assert names == [f"row {int(number)}" for number in kept]
    assert abs(float(kept[sample.strata == 0].float().mean()) - 15_000) < 700


def test_large_rows_are_limited_by_their_memory():
    for max_bytes, expected in ((300 * 40, 300), (40, 128)):
        reservoir = Reservoir("pool", max_rows=4096, max_bytes=max_bytes)
        for _ in range(20):
            reservoir.add(torch.zeros(50, 10), 50, "one shape")
        (parts,) = reservoir.by_shape()
        assert sum(map(len, parts)) == expected


def test_every_draw_is_served_once_and_shapes_are_drawn_by_their_share():
    reservoir = Reservoir("donors", max_rows=1000, max_bytes=2**27)
    for width in [3] * 30 + [5] * 10:
        reservoir.add(torch.ones(100, width), 100, width)

    drawn = list(reservoir.draw(2000, torch.device("cpu"), torch.Generator().manual_seed(0)))
    places = torch.cat([places for places, _ in drawn])
    assert torch.equal(places.sort().values, torch.arange(2000))
    assert [batch.shape[1] for _, batch in drawn] == [3, 5]
    assert abs(len(drawn[0][1]) - 1500) < 150


def test_a_rare_stratum_is_drawn_as_often_as_a_common_one():
    reservoir = Reservoir("donors", max_rows=1000, max_bytes=2**27)
    labels = 2 * (torch.arange(400) < 10).long()
    reservoir.add(labels, 400, "one shape", labels)

    ((_, drawn),) = reservoir.draw(2000, torch.device("cpu"), torch.Generator().manual_seed(0))
    assert abs(int((drawn == 2).sum()) - 1000) < 100
