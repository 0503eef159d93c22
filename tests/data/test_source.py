from types import SimpleNamespace

import pytest

from lightning_fax._data.source import Source
from tests.support import Data


def test_a_loader_is_the_validation_data_and_a_mapping_names_its_splits():
    train, val = Data().train_dataloader(), Data().val_dataloader()
    splits = "train", "val", "test"
    assert list(map(Source.of(val).loader, splits)) == [None, val, None]
    assert list(map(Source.of({"val": val, "train": train}).loader, splits)) == [train, val, None]
    mistakes = {"DataLoader": val.dataset, "Unknown split": {"dev": val}, '"val"': {"test": val}}
    for message, data in mistakes.items():
        with pytest.raises(ValueError, match=message):
            Source.of(data)


@pytest.mark.parametrize(("per_node", "expected"), [(True, [0, 2]), (False, [0])])
def test_data_is_prepared_once_on_the_ranks_that_lightning_picks(per_node, expected):
    prepared = []

    class Downloading(Data):
        def prepare_data(self):
            prepared.append(self.trainer.global_rank)

    for rank in range(4):
        data = Downloading()
        data.prepare_data_per_node = per_node
        data.trainer = SimpleNamespace(world_size=4, global_rank=rank, local_rank=rank % 2)
        source = Source.of(data)
        source.loader("val")
        source.loader("test")
    assert prepared == expected
