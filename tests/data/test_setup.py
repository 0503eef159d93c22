"""A `setup` that runs again must not move trained samples into the held-out sets."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_fax import fine_tune_head
from tests.support import Data, Net, blobs

ALL = blobs([60] * 3)
ORDERS = {
    "global": lambda fold: torch.randperm(180),
    "fresh generator": lambda fold: torch.as_tensor(np.random.default_rng().permutation(180)),
    "seeds the global one": lambda fold: torch.randperm(180, generator=torch.manual_seed(fold)),
    "own seed": lambda fold: torch.as_tensor(np.random.default_rng(fold).permutation(180)),
}


@pytest.mark.parametrize(
    "container", [list, lambda parts: dict(enumerate(parts))], ids=["list", "dict"]
)
@pytest.mark.parametrize(
    ("order", "copied"),
    [*((order, False) for order in ORDERS), ("global", True), ("seeds the global one", True)],
)
@pytest.mark.slow
def test_an_unseeded_split_is_kept_and_a_seeded_one_moves_to_its_next_fold(
    order, copied, container, recwarn
):
    class Splitting(Data):
        fold = 0

        def setup(self, stage):
            halves = ORDERS[order](self.fold).chunk(2)
            self.parts = container(
                TensorDataset(*ALL[rows]) if copied else Subset(ALL, rows) for rows in halves
            )

        def train_dataloader(self):
            return DataLoader(self.parts[0], 16)

        def val_dataloader(self):
            return DataLoader(self.parts[1], 90)

    data = Splitting()
    data.setup("fit")
    (earlier, _), data.fold = next(iter(data.val_dataloader())), 1
    fine_tune_head(Net(), data, steps=2)
    seeded = "seed" in order
    assert torch.equal(next(iter(data.val_dataloader()))[0], earlier) != seeded
    assert any("unseeded" in str(found.message) for found in recwarn) != seeded
