"""Each callback alone does what it does with its explicit wrapper, and hands the Trainer back as it came."""

import json
import multiprocessing
import warnings
from contextlib import suppress
from functools import cache

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader, random_split

from lightning_fax import AlphaScheduler, FaXDataModule, SelMixDataModule, SelMixFineTune, focus
from lightning_fax._data import pairing
from lightning_fax.cli import FaXCLI
from tests.packages import QUIET, OldData, OldNet, trainer_of
from tests.support import Data, Interrupt, Net, Seen, blobs, same_weights, trainer, weights

FOCUS = focus.Hide(columns=0)
TRAIN, VAL = blobs([30, 12, 6]), blobs([20] * 3, seed=1)
METHODS = pytest.mark.parametrize("method", ["fax", "selmix"])


def selmix(**options):
    return SelMixFineTune(
        lr=0.05, restore_best=False, offsets=False, check_model=False, verbose=False, **options
    )


def alone(method):
    return AlphaScheduler(focus=FOCUS) if method == "fax" else selmix(steps_per_epoch=3)


def explicit(method, data):
    if method == "fax":
        return AlphaScheduler(), FaXDataModule(data, focus=FOCUS)
    return selmix(), SelMixDataModule(data, steps_per_epoch=3)


class Scaling:
    """Its own transfer hooks must run, whoever gives the loaders."""

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + 0.1, batch[1]]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] * 0.5, batch[1]]


@cache
def expected_weights(method, **options):
    model, (callback, data) = (
        type("Model", (Scaling, Net), {})(),
        explicit(method, Data(TRAIN, VAL)),
    )
    trainer(callback, max_epochs=2, **options).fit(model, data)
    return weights(model)


def arguments_of_fit(package, source):
    net, rows = (OldNet, OldData) if package is pytorch_lightning else (Net, Data)
    model, data = type("Model", (Scaling, net), {})(), rows(TRAIN, VAL)
    if source == "datamodule":
        return model, data
    if source == "loaders":
        return model, data.train_dataloader(), data.val_dataloader()
    model.train_dataloader, model.val_dataloader = data.train_dataloader, data.val_dataloader
    return (model,)


@METHODS
@pytest.mark.parametrize("source", ["datamodule", "loaders", "module"])
@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning], ids=["unified", "old"])
def test_the_weights_are_the_explicit_wrappers_also_after_a_resume(package, source, method):
    expected = expected_weights(method)
    assert not same_weights(expected, weights(Net()))
    for checkpoint in (None, "first/epoch=0.ckpt"):
        folder = "second" if checkpoint else "first"
        saver = package.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        run = trainer_of(package, alone(method), saver, max_epochs=2, enable_checkpointing=True)
        model, *data = arguments_of_fit(package, source)
        run.fit(model, *data, ckpt_path=checkpoint)
        assert same_weights(weights(model), expected)
        assert run.datamodule is (data[0] if source == "datamodule" else None)


def check_in_each_process(options):
    """``tests.distributed`` calls this in the processes that it has started."""
    for method in ("fax", "selmix"):
        torch.manual_seed(0)
        expected = expected_weights(method, **options)
        for source in ("datamodule", "loaders", "module"):
            model, *data = arguments_of_fit(lightning.pytorch, source)
            trainer(alone(method), max_epochs=2, **options).fit(model, *data)
            assert same_weights(weights(model), expected), (method, source)


class OwnLoaders(Scaling, Net):
    def train_dataloader(self):
        return Data(TRAIN, VAL).train_dataloader()

    def val_dataloader(self):
        return Data(TRAIN, VAL).val_dataloader()


def test_a_section_of_our_command_line_needs_no_datamodule():
    def fitted(**options):
        hide = {"class_path": "Hide", "init_args": {"columns": 0}}
        config = {"trainer": {**QUIET, "max_epochs": 2}, "fax": {"focus": hide, **options}}
        arguments = ["fit", f"--config={json.dumps(config)}", "--seed_everything=0"]
        return FaXCLI(OwnLoaders, save_config_callback=None, args=arguments).model

    assert same_weights(weights(fitted()), expected_weights("fax"))
    with pytest.raises(SystemExit, match="Setting drop_keys needs a DataModule"):
        fitted(drop_keys=2)


class Stateful(Data):
    token = None

    def state_dict(self):
        return {"token": self.token}

    def load_state_dict(self, state):
        self.token = state["token"]


@METHODS
def test_users_code_finds_its_datamodule_and_an_error_leaves_no_trace(method):
    class Asking(Scaling, Net):
        def training_step(self, batch, batch_idx):
            assert isinstance(self.trainer.datamodule, Stateful)
            self.trainer.datamodule.token = self.trainer.datamodule.batch_size
            if batch_idx == 1:
                self.trainer.save_checkpoint("during.ckpt")
            return super().training_step(batch, batch_idx)

    data, run = Stateful(TRAIN, VAL), trainer(alone(method), Interrupt(2))
    with pytest.raises(RuntimeError, match="interrupted"):
        run.fit(Asking(), data)
    assert run.datamodule is data
    assert not [one for one in warnings.filters if "overridden" in str(one)]
    assert torch.load("during.ckpt")["Stateful"] == {"token": 16}


@METHODS
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_datamodule_from_an_earlier_run_is_not_trained_on(method, is_wrapped):
    stale, seen = Data(TRAIN, VAL), Seen()
    stale = explicit(method, stale)[1] if is_wrapped else stale
    run = trainer(alone(method), seen, max_epochs=1)
    run.test(Net(), stale, verbose=False)
    other = blobs([9] * 3, seed=7)
    run.fit(Net(), DataLoader(other, 8), DataLoader(VAL, 64))
    assert torch.isin(seen.inputs()[:, 1], other.tensors[0][:, 1]).all()
    assert run.datamodule is stale


class Splitting:
    def setup(self, stage):
        self.parts = random_split(VAL, [40, 20])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 20)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 20)


@pytest.mark.parametrize("owner", ["datamodule", "fax wrapper", "module"])
def test_selmix_validates_on_no_row_that_an_unseeded_split_had_trained_on(owner):
    model = type("Model", (Splitting, Net), {})() if owner == "module" else Net()
    data = None if owner == "module" else type("Rows", (Splitting, Data), {})()
    first, second = Seen(), Seen()
    trainer(first, max_epochs=1).fit(model, data)
    given = FaXDataModule(data, focus=FOCUS) if owner == "fax wrapper" else data
    with pytest.warns(UserWarning, match="unseeded"):
        trainer(alone("selmix"), second, max_epochs=1).fit(model, given)
    validated = torch.cat([inputs for inputs, _ in second.held_out])
    assert not torch.isin(validated[:, 1], first.inputs()[:, 1]).any()
    assert "setup" not in vars(data or model)


def test_selmix_refuses_a_training_loader_that_was_made_before_it_came():
    class Early(lightning.pytorch.Callback):
        def setup(self, trainer, module, stage):
            assert trainer.estimated_stepping_batches

    with pytest.raises(ValueError, match="Put SelMixFineTune first"):
        trainer(Early(), alone("selmix")).fit(Net(), Data())


@METHODS
def test_the_explicit_wrapper_needs_no_private_name(method, monkeypatch):
    monkeypatch.setattr(pairing, "_private_parts", lambda trainer: trainer.renamed)
    callback, wrapped = explicit(method, Data(TRAIN, VAL))
    with pytest.raises(ValueError, match=f"Pass `{type(wrapped).__name__}"):
        trainer(alone(method)).fit(Net(), Data())
    trainer(callback, max_epochs=1).fit(Net(), wrapped)


@METHODS
@pytest.mark.parametrize("failing_step", [1, None])
def test_persistent_workers_end_with_the_fit(method, failing_step):
    before = set(multiprocessing.active_children())
    data = Data(TRAIN, VAL, num_workers=1, persistent_workers=True)
    if method == "fax":
        data = FaXDataModule(data, focused=TRAIN)
    callback = AlphaScheduler() if method == "fax" else selmix(steps_per_epoch=2)
    run = trainer(callback, Interrupt(failing_step), max_epochs=2)
    with suppress(RuntimeError):
        run.fit(Net(), data)
    assert run.interrupted == (failing_step is not None)
    assert set(multiprocessing.active_children()) <= before
