"""SelMix under the Trainer's options, and across a resume."""

import multiprocessing
import subprocess
import sys

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    LambdaCallback,
    ModelCheckpoint,
)
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lightning_fax import AlphaScheduler, FaXDataModule, SelMixDataModule, SelMixFineTune
from lightning_fax.objectives import Constrained, RecallAtLeast
from tests.support import (
    Data,
    Net,
    Seen,
    blobs,
    condition,
    confusion_of,
    same_weights,
    trainer,
    tune,
    weights,
)

pytestmark = pytest.mark.usefixtures("short_searches")

POOL = blobs([20] * 3, seed=5).tensors[0]


@pytest.mark.parametrize("pool", [None, POOL], ids=["supervised", "pool"])
@pytest.mark.parametrize(
    "options",
    [
        *({"precision": precision} for precision in ("bf16-mixed", "bf16-true", "64-true")),
        {"accumulate_grad_batches": 2},
        {"max_epochs": -1, "max_steps": 12},
        {"limit_train_batches": 4},
        {"limit_train_batches": 0.8, "gradient_clip_val": 2.0},
        {"num_sanity_val_steps": 0},
        {"reload_dataloaders_every_n_epochs": 1},
        {"inference_mode": False},
    ],
    ids=str,
)
@pytest.mark.slow
def test_trainer_options(options, pool):
    model = Net()
    report = tune(model, lr=0.02, options=options, wrapper={"unlabeled": pool}).report
    assert report.best.value > report.start.value + 0.1
    assert report.start.support.tolist() == [60, 55, 50]
    slack = 4 if "bf16" in str(options) else 0
    assert (report.best.confusion - confusion_of(model, Data().val_set)).abs().sum() <= slack


@pytest.mark.parametrize(
    "options", [{"fast_dev_run": True}, {"overfit_batches": 2}, {"limit_val_batches": 1}], ids=str
)
def test_short_runs(options):
    model, seen = Net(), Seen()
    selmix = tune(model, None, seen, options=options, restore_best=False)
    assert selmix.pair_distribution.sum() == pytest.approx(1)
    assert all(torch.equal(y[::2], y[1::2]) for _, y in seen.train)
    assert not torch.equal(model.head.weight, Net().head.weight)


@pytest.mark.slow
def test_a_compiled_model_that_has_already_run():
    compiled = torch.compile(Net(), backend="aot_eager")
    trainer().validate(compiled, Data(), verbose=False)
    assert tune(compiled).report == tune(Net()).report


def test_manual_optimisation():
    class Manual(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    assert tune(Manual(), lr=0.1).report == tune(Net(), lr=0.1).report


@pytest.mark.slow
def test_workers_that_get_pickled_data_change_nothing():
    """A fork server hands a worker as little as spawning does, but imports torch only once."""
    multiprocessing.set_forkserver_preload(["tests.support"])
    data = Data(num_workers=1, multiprocessing_context="forkserver", persistent_workers=True)
    assert tune(Net(), data).report == tune(Net()).report
    runs = [Seen(), Seen()]
    for seen, base in zip(runs, (data, Data()), strict=True):
        trainer(AlphaScheduler(), seen).fit(Net(), FaXDataModule(base, focused=blobs([5] * 3)))
    assert torch.equal(runs[0].inputs(), runs[1].inputs())


def test_early_stopping_ends_with_the_best_round():
    model = Net()
    report = tune(
        model,
        None,
        EarlyStopping("selmix/score", mode="max", patience=2),
        options={"max_epochs": 50},
    ).report
    assert len(report.values) == report.best_round + 3
    assert torch.equal(confusion_of(model, Data().val_set), report.best.confusion)


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.slow
def test_weight_averaging(ours_first, offsets):
    torch.save(Net().state_dict(), "trained.ckpt")
    objective = (
        Constrained("min_recall", [RecallAtLeast(0.98, classes=2)]) if offsets else "min_recall"
    )
    model, selmix = (
        Net(),
        SelMixFineTune(objective, init_from="trained.ckpt", lr=0.5, offsets=offsets),
    )
    torch.nn.init.zeros_(model.head.weight)
    callbacks = [selmix, EMAWeightAveraging(decay=0.7)][:: 1 if ours_first else -1]
    trainer(*callbacks, max_epochs=8, enable_checkpointing=True).fit(
        model, SelMixDataModule(Data(), steps_per_epoch=5)
    )
    assert selmix.report.offsets if offsets else 0 < selmix.report.best_round < 8
    assert torch.equal(selmix.report.start.confusion, confusion_of(Net(), Data().val_set))
    assert torch.equal(selmix.report.best.confusion, confusion_of(model, Data().val_set))
    assert same_weights(weights(Net.load_from_checkpoint(selmix.best_model_path)), weights(model))


def test_the_callbacks_before_ours_are_set_up_once():
    calls = []
    counting = LambdaCallback(setup=lambda *_, stage: calls.append(stage))
    selmix = SelMixFineTune(steps_per_epoch=1, offsets=False, verbose=False)
    run = trainer(counting, selmix, max_epochs=1, enable_checkpointing=True)
    run.fit(Net(), Data())
    assert calls == ["fit"]
    assert run.checkpoint_callback.best_model_path == selmix.best_model_path


@pytest.mark.slow
def test_the_tuner():
    model, selmix, data, seen = (
        Net(),
        SelMixFineTune("min_recall"),
        SelMixDataModule(Data(), steps_per_epoch=5),
        Seen(),
    )
    run, state = trainer(selmix, seen), condition(model)
    Tuner(run).lr_find(model, datamodule=data, num_training=15, update_attr=False)
    size = Tuner(run).scale_batch_size(
        model, datamodule=data, init_val=8, max_trials=2, steps_per_trial=1
    )
    assert condition(model) == state
    run.fit(model, data)
    assert [len(x) for x, _ in seen.train] == [size] * 15
    assert selmix.report == tune(Net(), Data(batch_size=size), offsets=True).report


def test_the_first_of_several_validation_loaders_steers():
    class Several(Data):
        def val_dataloader(self):
            return [super().val_dataloader(), DataLoader(blobs([5, 5]), 4)]

    assert tune(Net(), Several()).report == tune(Net()).report


def test_a_second_fit_and_a_validate_between():
    model, selmix, data = (
        Net(),
        SelMixFineTune("min_recall"),
        SelMixDataModule(Data(), steps_per_epoch=5),
    )
    (run := trainer(selmix)).fit(model, data)
    first = selmix.report
    run.validate(model, data, verbose=False)
    assert selmix.report is first
    trainer(selmix, max_epochs=2).fit(model, data)
    assert (selmix.report.start, len(selmix.report.values)) == (first.best, 3)
    with pytest.warns(UserWarning, match="took no step"):
        run.fit(model, data)


@pytest.mark.parametrize("kind", [FSDPStrategy, DeepSpeedStrategy])
def test_sharded_strategies_are_refused_by_name(kind, monkeypatch):
    """Neither can start without a GPU, so a real Trainer only reports having one."""
    run = trainer()
    monkeypatch.setattr(type(run), "strategy", kind.__new__(kind))
    with pytest.raises(ValueError, match=f"does not support {kind.__name__}"):
        SelMixFineTune().setup(run, Net(), "fit")


def resumable(*callbacks, seed=0, ckpt_path=None, pool=None, objective="min_recall", **settings):
    torch.manual_seed(seed)
    model, seen = Net(), Seen()
    selmix = SelMixFineTune(objective, lr=0.5, pseudo_label_every=2, **settings)
    run = trainer(selmix, seen, *callbacks, max_epochs=6, enable_checkpointing=True)
    run.fit(
        model, SelMixDataModule(Data(), steps_per_epoch=5, unlabeled=pool), ckpt_path=ckpt_path
    )
    return model, selmix, seen, run


@pytest.mark.parametrize(
    "settings", [{}, {"pool": POOL}, {"freeze_backbone": False}], ids=["plain", "pool", "backbone"]
)
@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(settings):
    by_epoch = ModelCheckpoint("epochs", "{step}", save_top_k=-1)
    by_step = ModelCheckpoint("steps", "{step}", save_top_k=-1, every_n_train_steps=1)
    model, selmix, seen, _ = resumable(by_epoch, by_step, **settings)
    for folder, done in (
        ("epochs", 5),
        ("epochs", 15),
        ("epochs", 25),
        ("steps", 12),
        ("steps", 15),
        ("steps", 20),
    ):
        again, resumed, later, _ = resumable(
            seed=9, ckpt_path=f"{folder}/step={done}.ckpt", init_from="ignored", **settings
        )
        assert torch.equal(later.inputs(), seen.inputs()[done * 16 :]), (folder, done)
        assert resumed.report == selmix.report
        assert same_weights(weights(again), weights(model))
        assert same_weights(
            weights(Net.load_from_checkpoint(resumed.best_model_path)), weights(model)
        )


def test_a_skipped_round_of_averaged_weights_warns():
    resumable(
        ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=15), EMAWeightAveraging()
    )
    with pytest.warns(UserWarning, match="skips that round's validation"):
        selmix = resumable(EMAWeightAveraging(), ckpt_path="step=15.ckpt")[1]
    assert len(selmix.report.values) == 6


def test_a_checkpoint_saved_after_the_restore_resumes_from_the_live_weights():
    class First(Callback):
        def on_train_start(self, trainer, module):
            self.weights = weights(module)

    def harmful(gain):
        return torch.diag(torch.tensor([1, 0, 0]))

    live = weights(resumable(restore_best=False, sampling=harmful)[0])
    model, _, _, run = resumable(sampling=harmful)
    assert not same_weights(weights(model), live)
    run.save_checkpoint("after.ckpt")
    longer = trainer(SelMixFineTune("min_recall"), first := First(), max_epochs=7)
    longer.fit(Net(), SelMixDataModule(Data(), steps_per_epoch=5), ckpt_path="after.ckpt")
    assert same_weights(first.weights, live)


def test_a_resume_that_would_not_go_on_with_the_same_run_is_refused():
    resumable(ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    trainer(ModelCheckpoint(".", "plain"), enable_checkpointing=True).fit(Net(), Data())
    with pytest.raises(ValueError, match="another objective"):
        resumable(ckpt_path="epoch=1.ckpt", objective="accuracy")
    with pytest.raises(ValueError, match="same pool"):
        resumable(ckpt_path="epoch=1.ckpt", pool=POOL)
    with pytest.raises(ValueError, match="pass it as `init_from`"):
        resumable(ckpt_path="plain.ckpt")


KILLED = """
import itertools, os, signal
from fsspec.implementations.local import LocalFileOpener
from lightning_fax.objectives import Constrained, RecallAtLeast
from tests.support import Net, tune

def write(self, content, writes=itertools.count()):
    if next(writes) == 1:
        self.f.write(content[:1000])
        self.f.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    return self.f.write(content)

LocalFileOpener.write = write
tune(Net(), best_path="best.ckpt")
"""


@pytest.mark.slow
def test_a_job_killed_while_it_writes_leaves_the_last_checkpoint_whole():
    assert (
        subprocess.run([sys.executable, "-c", KILLED], check=False, timeout=300).returncode == -9
    )
    assert same_weights(weights(Net.load_from_checkpoint("best.ckpt")), weights(Net()))
