"""The best round's file, and runs that break off."""

import os
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileOpener
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_fax import SelMixDataModule, SelMixFineTune
from tests.selmix.test_trainer import resumable
from tests.support import Data, Interrupt, Net, condition, same_weights, trainer, tune, weights

SAVING = {"enable_checkpointing": True}


@pytest.mark.parametrize("allowed", [0, 1], ids=["first write", "later write"])
def test_a_write_that_lightning_passes_over_stops_the_run(allowed, monkeypatch):
    def commit(file, writes=iter(range(9)), real=LocalFileOpener.commit):  # noqa: B008
        if next(writes) < allowed:
            return real(file)
        os.remove(file.temp)
        raise PermissionError

    monkeypatch.setattr(LocalFileOpener, "commit", commit)
    with pytest.raises(ValueError, match=r"could not be written to .*selmix-best.ckpt"):
        tune(Net(), None, ModelCheckpoint("out", save_top_k=0), options=SAVING)
    assert [path.stat().st_size > 0 for path in Path("out").iterdir()] == [True] * allowed


def test_a_run_that_starts_while_another_writes_takes_another_name():
    class Overtake(Callback):
        def on_save_checkpoint(self, *_):
            if not others:
                others.append(
                    tune(
                        Net(), None, ModelCheckpoint("out", save_top_k=0), lr=1e-9, options=SAVING
                    )
                )

    others, model = [], Net()
    first = tune(model, None, Overtake(), ModelCheckpoint("out", save_top_k=0), options=SAVING)
    assert same_weights(weights(Net.load_from_checkpoint(first.best_model_path)), weights(model))
    assert Path(others[0].best_model_path).name == "selmix-best-v1.ckpt"


def first_fit(saver):
    trainer(saver, max_epochs=2, **SAVING).fit(Net(), Data())


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        ({"filename": "plain"}, "plain"),
        ({"filename": "{epoch}", "save_top_k": -1}, "epoch=1"),
        ({"save_last": True}, "last"),
        ({"save_last": "link"}, "last"),
    ],
)
@pytest.mark.slow
def test_no_checkpoint_callback_writes_over_init_from(settings, start):
    settings = {"enable_version_counter": False, **settings}
    start = Path(f"out[1]/{start}.ckpt")
    first_fit(ModelCheckpoint("out[1]", **settings))
    before = start.read_bytes()
    with pytest.raises(ValueError, match="would overwrite `init_from`"):
        tune(Net(), None, ModelCheckpoint("out[1]", **settings), init_from=start, options=SAVING)
    assert start.read_bytes() == before


@pytest.mark.parametrize(
    ("settings", "new"),
    [
        ({"filename": "plain"}, "plain-v1"),
        ({"save_last": "link"}, "last"),
        ({"filename": "{epoch}", "enable_version_counter": False}, "epoch=2"),
    ],
)
def test_a_checkpoint_callback_that_takes_another_name_may_share_the_folder(settings, new):
    first_fit(ModelCheckpoint("out", "plain"))
    start = Path("out/plain.ckpt")
    before = start.read_bytes()
    tune(Net(), None, ModelCheckpoint("out", **settings), init_from=start, options=SAVING)
    assert start.read_bytes() == before
    assert "SelMixFineTune" in str(list(torch.load(f"out/{new}.ckpt")["callbacks"]))


def test_the_callback_that_wrote_init_from_does_not_delete_it():
    saver = ModelCheckpoint("out")
    first_fit(saver)
    start = saver.best_model_path
    tune(Net(), None, saver, init_from=start, options=SAVING)
    assert saver.best_model_path != start
    assert Path(start).exists()


def test_init_from_outlives_a_callback_that_writes_after_an_exception():
    first_fit(ModelCheckpoint(".", "start"))
    start = Path("start.ckpt")
    before = start.read_bytes()
    saver = ModelCheckpoint(".", "start", save_on_exception=True, enable_version_counter=False)
    run = trainer(SelMixFineTune(init_from=start), Interrupt(1), saver, **SAVING)
    with pytest.raises(RuntimeError, match="interrupted"), pytest.warns(match="was not saved"):
        run.fit(Net(), SelMixDataModule(Data()))
    assert start.read_bytes() == before
    run.save_checkpoint(start)  # after the fit, the Trainer is the user's again
    assert start.read_bytes() != before


class Configured(Net):
    def __init__(self, body, head):
        super().__init__()
        self.save_hyperparameters()
        self.body, self.head = body, head


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_network_among_the_hyperparameters_is_saved_as_it_came(weights_only):
    model = Configured(Net().body, Net().head)
    before = condition(model.body), condition(model.head)
    saver = ModelCheckpoint("out", every_n_train_steps=2, save_weights_only=weights_only)
    tune(model, None, saver, options=SAVING)
    for path in saver.best_model_path, "out/selmix-best.ckpt":
        stored = torch.load(path, weights_only=False)["hyper_parameters"]
        assert (condition(stored["body"]), condition(stored["head"])) == before


def test_init_from_is_trusted_as_far_as_fit_trusts():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    def fit(**trust):
        selmix = SelMixFineTune(init_from="start.ckpt", offsets=False, verbose=False)
        data = SelMixDataModule(Data(), steps_per_epoch=1)
        trainer(selmix, max_epochs=1).fit(Net(), data, **trust)

    torch.save({"state_dict": weights(Net()), "hyper_parameters": Payload()}, "start.ckpt")
    for trust in {}, {"weights_only": True}:
        with pytest.raises(ValueError, match="pass `weights_only=False` to `fit`"):
            fit(**trust)
    assert not Path("ran").exists()
    fit(weights_only=False)
    assert Path("ran").exists()


def test_a_remote_folder(tmp_path):
    model, folder = Net(), f"memory://{tmp_path.name}"
    path = tune(model, None, ModelCheckpoint(folder), options=SAVING).best_model_path
    assert fsspec.filesystem("memory").exists(f"{folder}/selmix-best.ckpt")
    assert same_weights(weights(Net.load_from_checkpoint(path)), weights(model))
    assert not list(tmp_path.iterdir())


def test_a_logger_is_told_of_the_final_file():
    class Uploading(CSVLogger):
        def after_save_checkpoint(self, checkpoint_callback):
            if "selmix" in (path := checkpoint_callback.best_model_path):
                uploads.append(weights(Net.load_from_checkpoint(path)))

    uploads, model = [], Net()
    tune(model, options={**SAVING, "logger": Uploading(".")})
    assert [same_weights(upload, weights(model)) for upload in uploads] == [True]


@pytest.mark.parametrize("batch", [0, 1, 2])
@pytest.mark.slow
def test_a_run_that_breaks_off_in_a_validation_resumes_with_that_round_whole(batch):
    class Break(Callback):
        def on_validation_batch_start(self, run, module, _, index, dataloader_idx=0):
            if (run.current_epoch, index) == (2, batch):
                raise RuntimeError("interrupted")

    model, selmix, *_ = resumable()
    with pytest.raises(RuntimeError, match="interrupted"):
        resumable(Break(), OnExceptionCheckpoint(".", "broken"))
    again, resumed, *_ = resumable(ckpt_path="broken.ckpt")
    assert resumed.report == selmix.report
    assert same_weights(weights(again), weights(model))
