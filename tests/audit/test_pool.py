import torch

from lightning_fax._audit.pool import Pool


def test_rare_classes_are_kept_whole_and_common_ones_are_sampled_evenly():
    pool, numbers = Pool(), torch.arange(40_000)
    predicted = (numbers % 400 == 0).long() + 2 * (numbers >= 30_000)
    for chunk in numbers.split(500):
        pool.add(
            (chunk[:, None], [f"row {number}" for number in chunk.tolist()]), predicted[chunk]
        )
    (kept, names), classes, share = pool.joined([])
    assert (classes.bincount().tolist(), share) == ([1998, 75, 1998, 25], 1)
    assert torch.equal(classes, predicted[kept[:, 0]]) and names == [
        f"row {int(number)}" for number in kept
    ]
    assert abs(float(kept[classes == 0].float().mean()) - 15_000) < 700
