"""FaX through a real Trainer. Inputs are ones and the focus gives zeros, so a blended input is its alpha."""

import csv
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import IterableDataset, TensorDataset

from lightning_fax import AlphaScheduler, FaXDataModule, schedules
from tests.support import Data, Interrupt, Net, Seen, same_weights, trainer, weights

ONES = TensorDataset(torch.ones(64, 6), torch.arange(64) % 3)
ZEROS = TensorDataset(torch.zeros(64, 6), torch.arange(64) % 3)
SOURCES = {"focus": {"focus": torch.zeros_like}, "focused": {"focused": ZEROS}}
LOADERS = {
    "plain": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def blended(source="focus", **loader):
    return FaXDataModule(Data(ONES, ONES, **loader), strategy="blend", **SOURCES[source])


def alphas(seen):
    assert all(batch[0].unique().numel() == 1 for batch in seen.train)
    return pytest.approx([float(batch[0][0, 0]) for batch in seen.train], abs=1e-6)


def fit(scheduler, data=None, *callbacks, ckpt_path=None, model=None, **options):
    seen = Seen()
    trainer(scheduler, seen, *callbacks, **options).fit(
        Net() if model is None else model, data or blended(), ckpt_path=ckpt_path
    )
    return seen


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.slow
def test_every_sample_carries_its_epochs_alpha_also_after_a_resume(source, loader):
    expected = [epoch / 4 for epoch in range(4) for _ in range(4)]
    saving = ModelCheckpoint(
        ".", "step{step}", every_n_train_steps=6, save_top_k=-1, auto_insert_metric_name=False
    )
    by_epoch = ModelCheckpoint(".", "epoch{epoch}", save_top_k=-1, auto_insert_metric_name=False)
    seen = fit(
        AlphaScheduler(),
        blended(source, **LOADERS[loader]),
        saving,
        by_epoch,
        max_epochs=4,
        enable_checkpointing=True,
    )
    assert alphas(seen) == expected
    assert all((batch[0] == 1).all() for batch in seen.held_out)
    for path, done in (("epoch1.ckpt", 8), ("step6.ckpt", 6), ("step12.ckpt", 12)):
        resumed = fit(
            AlphaScheduler(), blended(source, **LOADERS[loader]), ckpt_path=path, max_epochs=4
        )
        assert alphas(resumed) == expected[done:], path


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({"duration": 2.0}, {}, [0] * 4 + [0.5] * 4 + [1] * 4),
        ({"duration": 1.0}, {}, [0] * 4 + [1] * 8),
        ({"duration": 0.5}, {"max_epochs": 4}, [0] * 4 + [0.5] * 4 + [1] * 8),
        ({"schedule": lambda progress: progress**2}, {"max_epochs": 2}, [0] * 4 + [0.25] * 4),
        ({"schedule": schedules.Step(0.5, 0.7)}, {"max_epochs": 2}, [0] * 4 + [0.7] * 4),
        ({"interval": "step"}, {"max_epochs": 2}, [step / 8 for step in range(8)]),
        (
            {"interval": "step"},
            {"max_epochs": 2, "accumulate_grad_batches": 3},
            [0, 0, 0, 0.25, 0.5, 0.5, 0.5, 0.75],
        ),
        ({"interval": "step"}, {"max_epochs": -1, "max_steps": 5}, [0, 0.2, 0.4, 0.6, 0.8]),
        ({}, {"max_epochs": None, "max_steps": 6}, [0] * 4 + [0.5] * 2),
        ({}, {"max_epochs": 2, "limit_train_batches": 1}, [0, 0.5]),
        ({}, {"max_epochs": 2, "overfit_batches": 2}, [0, 0, 0.5, 0.5]),
        ({}, {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}, [0] * 4 + [0.5] * 4),
        ({}, {"fast_dev_run": True}, [0]),
        *(
            ({}, {"max_epochs": 2, "precision": p}, [0] * 4 + [0.5] * 4)
            for p in ("bf16-mixed", "bf16-true", "64-true")
        ),
    ],
)
@pytest.mark.slow
def test_alpha_follows_the_trainer(source, settings, options, expected):
    assert alphas(fit(AlphaScheduler(**settings), blended(source), **options)) == expected


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("path", "done"), [("step=10.ckpt", 10), ("step=20.ckpt", 20), ("step=15.ckpt", 15)]
)
@pytest.mark.slow
def test_a_resumed_run_draws_the_same(source, path, done):
    def run(seed, *callbacks, **options):
        torch.manual_seed(seed)
        model, data = Net(), Data()
        given = {"focus": torch.zeros_like} if source == "focus" else {"focused": ZEROS}
        seen = fit(
            AlphaScheduler(schedules.Linear(0.3, 0.7)),
            FaXDataModule(data, **given),
            *callbacks,
            model=model,
            **options,
        )
        return [batch[0].any(1).tolist()[:12] for batch in seen.train], weights(model)

    saving = ModelCheckpoint(
        ".", "{step}", save_top_k=-1, every_n_train_steps=None if done % 10 == 0 else 15
    )
    draws, final = run(0, saving, enable_checkpointing=True)
    resumed_draws, resumed = run(1, ckpt_path=path)
    assert resumed_draws == draws[done:]
    assert done % 10 or same_weights(final, resumed)


def test_draws_differ_within_an_accumulated_step_and_leave_the_global_generator_alone():
    def run(data, *callbacks):
        torch.manual_seed(3)
        seen = Seen()
        trainer(seen, *callbacks, accumulate_grad_batches=4).fit(Net(), data)
        return seen, torch.rand(())

    seen, after = run(
        FaXDataModule(Data(ONES), focus=torch.zeros_like), AlphaScheduler(schedules.Constant(0.5))
    )
    assert len({tuple(batch[0][:, 0].tolist()) for batch in seen.train}) == 12
    assert after == run(Data(ONES))[1]


@pytest.mark.parametrize(
    ("interval", "expected"), [("epoch", [0, 0.5]), ("step", [step / 8 for step in range(8)])]
)
def test_alpha_is_logged(interval, expected):
    scheduler, logger = AlphaScheduler(interval=interval), CSVLogger(".")
    fit(scheduler, max_epochs=2, logger=logger, log_every_n_steps=1)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        assert [
            float(row["fax/alpha"]) for row in csv.DictReader(file) if row["fax/alpha"]
        ] == expected
    assert scheduler.alpha == expected[-1]


def test_other_stages_need_no_callback_and_see_full_inputs():
    seen = Seen()
    for stage in ("validate", "test", "predict"):
        getattr(trainer(seen), stage)(Net(), blended())
    assert [bool((batch[0] == 1).all()) for batch in seen.held_out] == [True] * 3


def test_a_second_fit_starts_again_or_goes_on_with_its_trainer():
    scheduler, data, seen = AlphaScheduler(duration=4), blended(), Seen()
    fit(scheduler, data)
    again = trainer(scheduler, seen, max_epochs=2)
    again.fit(Net(), data)
    again.fit_loop.max_epochs = 3
    again.fit(Net(), data)
    assert alphas(seen) == [0] * 4 + [0.25] * 4 + [0.5] * 4


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.slow
def test_the_tuner(source):
    seen, model, data = Seen(), Net(), blended(source, batch_size=4)
    run = trainer(AlphaScheduler(), seen, max_epochs=2)
    Tuner(run).lr_find(model, datamodule=data, num_training=15, update_attr=False)
    size = Tuner(run).scale_batch_size(
        model, datamodule=data, init_val=8, max_trials=2, steps_per_trial=1
    )
    run.fit(model, data)
    assert data.base.batch_size == size == len(seen.train[0][0]) > 4
    assert alphas(seen) == [0] * (64 // size) + [0.5] * (64 // size)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ONES[k] for k in range(32))


def test_an_iterable_data_set():
    data = FaXDataModule(Data(Stream()), focus=torch.zeros_like, strategy="blend")
    assert alphas(fit(AlphaScheduler(), data, max_epochs=2)) == [0, 0, 0.5, 0.5]
    with pytest.raises(ValueError, match="Stream is an IterableDataset"):
        fit(AlphaScheduler(), FaXDataModule(Data(Stream()), focused=ZEROS))


@pytest.mark.slow
def test_manual_optimisation_and_compilation():
    class Manual(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    for model in (Manual(), torch.compile(Net(), backend="eager")):
        assert alphas(fit(AlphaScheduler(interval="step"), model=model, max_epochs=1)) == [
            0,
            0.25,
            0.5,
            0.75,
        ]


class BestAtFirst(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(self.current_epoch))


def test_early_stopping_and_an_early_best_checkpoint_warn():
    with pytest.warns(UserWarning, match="stopped early, at alpha = 0.20.*hold_back"):
        fit(
            AlphaScheduler(),
            None,
            EarlyStopping("val_loss", patience=2),
            model=BestAtFirst(),
            max_epochs=10,
        )
    with pytest.warns(UserWarning, match="best checkpoint by 'val_loss' is from before"):
        fit(
            AlphaScheduler(),
            None,
            ModelCheckpoint(monitor="val_loss"),
            model=BestAtFirst(),
            enable_checkpointing=True,
        )


@pytest.mark.parametrize("crash", [False, True])
def test_hold_back_waits_for_the_last_tenth(crash):
    def run(*extra, **options):
        best, stopping = (
            ModelCheckpoint(".", "{epoch}", monitor="val_loss"),
            EarlyStopping("val_loss", patience=2),
        )
        scheduler = AlphaScheduler(duration=10, hold_back=True)
        options.update(model=BestAtFirst(), max_epochs=20, enable_checkpointing=True)
        return fit(scheduler, None, best, stopping, *extra, **options).positions[-1][
            0
        ], best.best_model_path

    if crash:
        with pytest.raises(RuntimeError, match="interrupted"):
            run(Interrupt(22))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*few full inputs")
        last_epoch, path = run(ckpt_path="epoch=4.ckpt" if crash else None)
    assert (last_epoch, path[-12:]) == (11, "epoch=9.ckpt")


def test_runs_that_never_show_a_full_input_warn():
    with pytest.warns(UserWarning, match="random_blend.* shows no full sample"):
        fit(
            AlphaScheduler(),
            FaXDataModule(Data(), focus=torch.zeros_like, strategy="random_blend"),
        )
    with pytest.warns(UserWarning, match="only 3 epoch"):
        fit(AlphaScheduler(duration=50))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: fit(AlphaScheduler(), Data()), "AlphaScheduler needs its wrapper"),
        (lambda: trainer().fit(Net(), blended()), "FaXDataModule needs its callback"),
        (lambda: fit(AlphaScheduler(), max_epochs=-1), "duration=...* as a count"),
        (lambda: fit(AlphaScheduler(duration=0.5), max_epochs=-1), "as a count"),
        (lambda: fit(AlphaScheduler(), max_epochs=None, max_time={"minutes": 1}), "as a count"),
        (lambda: AlphaScheduler(lambda progress: 2 * progress), r"Keep it within \[0, 1\]"),
        (lambda: AlphaScheduler(duration=2.5), "whole number"),
        (lambda: AlphaScheduler(schedules.Linear), "an instance"),
        (lambda: AlphaScheduler(interval="batch"), "Choose one of: epoch, step"),
        (
            lambda: FaXDataModule(Data(), focus=abs, strategy="fade"),
            "Choose one of: mix, swap, blend, random_blend",
        ),
        (lambda: FaXDataModule(Data()), "exactly one of"),
        (
            lambda: fit(
                AlphaScheduler(schedules.Constant(1)),
                FaXDataModule(Data(), focus=lambda x: x[:, :2]),
            ),
            "shape",
        ),
    ],
)
def test_mistakes(run, message):
    with pytest.raises(ValueError, match=message):
        run()
