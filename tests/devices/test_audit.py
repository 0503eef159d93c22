"""An audit on the device finds what it finds on the CPU."""

import pytest
import torch

from lightning_fax import audit
from tests.audit.test_audit import Reads, red_patch, splits
from tests.support import Data, Net, trainer


def words():
    ids = torch.randint(3, 20, (200, 8)).index_fill(1, torch.tensor([6, 7]), 0)
    ids[::2, 3] = 2
    return Reads(lambda ids: (ids == 2).sum(1) - 0.5), splits(ids, (ids[:, 3] == 2).long())


@pytest.mark.parametrize(
    "task", [red_patch, words, lambda: (Net(), Data())], ids=["images", "texts", "table"]
)
def test_the_first_part_is_the_same(device, task):
    model, data = task()
    there, here = (
        audit(model, data, trainer=make(), max_rows=2500) for make in (device.trainer, trainer)
    )
    assert there.notes == here.notes
    assert (there.parts[0].name, there.parts[0].pull) == (
        here.parts[0].name,
        pytest.approx(here.parts[0].pull, abs=0.05),
    )
