"""A wrapper keeps all that its base does."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import (
    AlphaScheduler,
    FaXDataModule,
    SelMixDataModule,
    SelMixFineTune,
    evaluate,
    focus,
)
from tests.support import TRAIN_COUNTS, VAL_COUNTS, Data, Net, Seen, blobs, trainer

METHODS = {
    "fax": (FaXDataModule, {"focus": torch.zeros_like}, AlphaScheduler),
    "selmix": (SelMixDataModule, {"steps_per_epoch": 2}, SelMixFineTune),
}
both = pytest.mark.parametrize(("kind", "options", "callback"), METHODS.values(), ids=METHODS)


class Stateful(Data):
    def __init__(self, size=3):
        super().__init__()
        self.save_hyperparameters()
        self.calls, self.token, self.prepare_data_per_node = [], None, False

    def prepare_data(self):
        self.calls.append("prepare")

    def setup(self, stage):
        self.calls.append(f"setup {self.trainer.max_epochs}")

    def teardown(self, stage):
        self.calls.append("teardown")

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [torch.ones_like(batch[0]), batch[1]]

    def state_dict(self):
        return {"token": self.token}

    def load_state_dict(self, state):
        self.token = state["token"]


@both
def test_hooks_attributes_and_state_reach_the_base(kind, options, callback):
    base, seen = Stateful(size=7), Seen()
    wrapped, run = kind(base, **options), trainer(callback(), seen)
    wrapped.token, wrapped.batch_size = "kept", 8
    run.fit(Net(), wrapped)
    run.save_checkpoint("wrapped.ckpt")
    assert base.calls == ["prepare", "setup 3", "teardown"]
    assert (wrapped.hparams.size, wrapped.prepare_data_per_node, len(seen.train[0][0])) == (
        7,
        False,
        8,
    )
    assert (seen.held_out[0][0] == 1).all()
    for fresh in (Stateful(), kind(Stateful(), **options)):
        trainer().test(Net(), fresh, ckpt_path="wrapped.ckpt", verbose=False)
        assert fresh.token == "kept"
    assert Stateful.load_from_checkpoint("wrapped.ckpt").hparams.size == 7


@both
def test_from_datasets_and_from_loaders_go_through_the_wrapper(kind, options, callback):
    train, val = blobs(TRAIN_COUNTS), blobs(VAL_COUNTS)
    built = kind.from_datasets(train, val, batch_size=8, **options)
    for data in (built, kind.from_loaders(DataLoader(train, 8), DataLoader(val, 8), **options)):
        seen = Seen()
        trainer(callback(), seen, max_epochs=1).fit(
            Net(), pickle.loads(pickle.dumps(copy.deepcopy(data)))
        )
        x, y = seen.train[0]
        assert len(x) == 8
        assert not x.any() if kind is FaXDataModule else torch.equal(y[::2], y[1::2])


def test_a_base_without_validation():
    class TrainOnly(LightningDataModule):
        def train_dataloader(self):
            return Data().train_dataloader()

    run = trainer(AlphaScheduler())
    run.fit(Net(), FaXDataModule(TrainOnly(), focus=abs))
    assert run.global_step == 30
    with pytest.raises(ValueError, match="SelMix needs validation data"):
        trainer(SelMixFineTune()).fit(Net(), SelMixDataModule(TrainOnly()))


@both
def test_mistakes(kind, options, callback):
    with pytest.raises(ValueError, match="cannot wrap a SelMixDataModule"):
        kind(SelMixDataModule(Data()), **options)
    with pytest.raises(ValueError, match="from_loaders"):
        kind(Data().train_dataloader(), **options)


@pytest.mark.parametrize("key", [2, -1])
def test_held_out_batches_need_no_masks(key):
    x, y = blobs(TRAIN_COUNTS).tensors
    data = FaXDataModule(
        Data(TensorDataset(x, y, x > 0)), focus=focus.Foreground(key), drop_keys=key
    )
    model, run = Net(), trainer(AlphaScheduler(), max_epochs=1)
    run.fit(model, data)
    (tested,) = run.test(model, data, verbose=False)
    assert tested["test_accuracy"] == pytest.approx(
        evaluate(model, data.test_dataloader(), "accuracy", datamodule=data).value
    )
