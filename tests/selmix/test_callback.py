"""What SelMix does in a plain run."""

import csv
import math

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from lightning_fax import SelMixDataModule, SelMixFineTune, objectives, sampling
from tests.oracle import gains_by_autograd
from tests.support import (
    Data,
    Interrupt,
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


class Rounds(Callback):
    def __init__(self):
        self.gains, self.distributions = [], []

    def on_validation_end(self, trainer, module):
        selmix = next(
            callback for callback in trainer.callbacks if isinstance(callback, SelMixFineTune)
        )
        self.gains.append(selmix.gain.clone())
        self.distributions.append(selmix.pair_distribution.clone())


def recall_of(model):
    counts = confusion_of(model, Data().val_set)
    return counts.diagonal() / counts.sum(1)


@pytest.mark.parametrize(
    "objective", ["min_recall", "mean_recall", lambda c: (c.diagonal() / c.sum(1)).prod()]
)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.slow
def test_the_worst_class_rises_and_only_the_head_changes(objective, bias):
    model = Net(bias=bias)
    before, state, start = weights(model), condition(model), recall_of(model)
    report = tune(model, objective=objective, options={"max_epochs": 6}).report
    assert recall_of(model).min() > start.min() + 0.2
    assert torch.equal(report.start.confusion, confusion_of(Net(bias=bias), Data().val_set))
    assert torch.equal(report.best.confusion, confusion_of(model, Data().val_set))
    assert (len(report.values), report.values[report.best_round]) == (7, max(report.values))
    assert all(
        torch.equal(value, before[name]) != name.startswith("head")
        for name, value in weights(model).items()
    )
    assert condition(model) == state


def test_gains_are_the_theorems_for_the_validation_data():
    model, (x, y) = Net(), Data().val_set.tensors
    selmix = tune(model, objective="mean_recall", smoothing=0, restore_best=False, beta_min=0.4)
    features = model.eval().body(x).detach().double()
    prototypes = torch.stack([features[y == k].mean(0) for k in range(3)])
    head = (model.head.weight.detach().double(), model.head.bias.detach().double())
    counts = confusion_of(model, Data().val_set)
    assert torch.equal(selmix.confusion, counts)
    assert torch.allclose(
        selmix.gain,
        gains_by_autograd(objectives.MeanRecall(), counts, prototypes, *head, 0.7),
        atol=1e-6,
    )


def test_the_default_averages_over_rounds_and_the_published_rule_does_not():
    tune(Net(), None, rounds := Rounds())
    fresh = [(2 * gain / gain.abs().max()).exp() * (gain > 0) for gain in rounds.gains]
    assert torch.allclose(rounds.distributions[0], fresh[0] / fresh[0].sum())
    assert torch.allclose(
        rounds.distributions[1], 0.7 * rounds.distributions[0] + 0.3 * fresh[1] / fresh[1].sum()
    )


@pytest.mark.parametrize("floor", [0.01, 0.99])
def test_the_authors_rule_divides_by_the_largest_multiplier(floor):
    objective = objectives.Constrained(
        "accuracy", [objectives.RecallAtLeast(floor, confidence=None)]
    )
    selmix = tune(Net(), objective=objective, sampling=sampling.Softmax(10))
    recall = selmix.confusion.diagonal() / selmix.confusion.sum(1).double()
    multiplier = 100 * (1 - ((recall.min() - floor) / 0.01).clamp_max(0).exp())
    weights = (10 * selmix.gain / (1 + multiplier)).flatten().softmax(0)
    weights *= selmix.gain.flatten() > 0
    assert torch.allclose(selmix.pair_distribution.flatten(), weights / weights.sum())


@pytest.mark.parametrize("loader", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_each_round_draws_from_its_own_distribution_and_the_head_sees_mixed_features(loader):
    def next_pair(gain):
        calls.append(None)
        return F.one_hot(torch.tensor([1, 5, 6, 0][len(calls) - 1]), 9).view(3, 3)

    next_pair.averaging, calls, heads = 0, [], []
    labels = torch.arange(30) % 3
    model, seen = Net(), Seen()
    model.body = nn.Identity()
    model.head = nn.Linear(6, 3)
    model.head.register_forward_hook(
        lambda layer, args, _: heads.append(args[0].detach()) if layer.training else None
    )
    tune(
        model,
        Data(TensorDataset(F.one_hot(labels, 6).float(), labels), **loader),
        seen,
        sampling=next_pair,
    )
    assert len(heads) == 15
    for (x, y), (epoch, _), mixed in zip(seen.train, seen.positions, heads, strict=True):
        anchor, partner = [(0, 1), (1, 2), (2, 0)][epoch]
        assert x.argmax(1).tolist() == [anchor, partner] * 8
        assert y.tolist() == [anchor] * 16
        assert mixed[:, anchor].min() >= 0.6
        assert mixed[:, anchor].unique().numel() == 16
        assert torch.allclose(mixed[:, anchor] + mixed[:, partner], torch.tensor(1.0))


def test_a_harmful_run_gives_back_the_start_in_memory_and_on_disk():
    model, selmix = (
        Net(),
        SelMixFineTune(
            "accuracy",
            lr=50,
            sampling=lambda gain: torch.diag(torch.tensor([1, 0, 0])),
            offsets=False,
        ),
    )
    before, run = weights(model), trainer(selmix, enable_checkpointing=True)
    run.fit(model, SelMixDataModule(Data()))
    assert max(selmix.report.values[1:]) < selmix.report.values[0]
    assert same_weights(weights(model), before)
    (scores,) = run.test(model, Data(), ckpt_path="best", verbose=False)
    assert scores["test_accuracy"] == pytest.approx(
        confusion_of(Net(), Data().test_rows).trace() / 165
    )
    assert same_weights(weights(Net.load_from_checkpoint(selmix.best_model_path)), before)


def test_best_means_ours_beside_the_users_monitor_and_no_file_is_overwritten():
    with pytest.warns(UserWarning, match="now means SelMix's best round"):
        first = tune(
            Net(),
            None,
            own := ModelCheckpoint("out", monitor="val_loss"),
            options={"enable_checkpointing": True},
        )
    second = tune(
        Net(),
        None,
        ModelCheckpoint("out"),
        init_from=first.best_model_path,
        options={"enable_checkpointing": True},
    )
    assert len({own.best_model_path, first.best_model_path, second.best_model_path}) == 3
    assert torch.equal(
        confusion_of(Net.load_from_checkpoint(first.best_model_path), Data().val_set),
        first.report.best.confusion,
    )
    assert second.report.start == first.report.best


def test_with_checkpointing_off_nothing_is_written(tmp_path):
    assert tune(Net()).best_model_path == ""
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.slow
def test_an_interruption_leaves_the_best_weights_and_nothing_else(error):
    model, selmix = Net(), SelMixFineTune("min_recall")
    model.body[0].bias.requires_grad = False
    model.body[2].eval()
    state = condition(model)
    with pytest.raises((RuntimeError, SystemExit)):
        trainer(selmix, Interrupt(7, error)).fit(
            model, SelMixDataModule(Data(), steps_per_epoch=5)
        )
    assert condition(model) == state
    assert torch.equal(confusion_of(model, Data().val_set), selmix.report.best.confusion)


def test_progress_reaches_the_logger_the_bar_and_the_closing_table(capsys):
    logger = CSVLogger(".")
    selmix = tune(
        Net(),
        verbose=True,
        wrapper={"class_names": ["ant", "bee", "cat"]},
        options={"logger": logger, "enable_progress_bar": True},
    )
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["selmix/objective"]]
    assert [float(row["selmix/objective"]) for row in rows] == pytest.approx(selmix.report.values)
    assert {"selmix/violation", "selmix/score"} <= rows[0].keys()
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("selmix/objective", "recall before", "cat"))


def test_a_floor_is_met_or_named():
    def floored(*floors):
        objective = objectives.Constrained("accuracy", floors)
        return tune(
            Net(), objective=objective, wrapper={"class_names": "abc"}, options={"max_epochs": 6}
        ).report

    report = floored(objectives.RecallAtLeast(0.95, classes="c"))
    assert report.start.recall[2] < 0.5
    assert report.best.recall[2] >= 0.95
    with pytest.warns(UserWarning, match="No round met the constraints.*recall of [abc] is"):
        report = floored(objectives.RecallAtLeast(0.999))
    assert report.best.violation == min(report.violations) > 0


def test_lr_replaces_the_modules_scheduler_with_a_cosine():
    class OneCycle(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [
                {
                    "scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 4),
                    "interval": "step",
                }
            ]

        def on_before_optimizer_step(self, optimizer):
            rates.append(optimizer.param_groups[0]["lr"])

    rates = []
    tune(OneCycle(), lr=0.2)
    assert rates == pytest.approx(
        [0.1 * (1 + math.cos(math.pi * step / 15)) for step in range(15)]
    )


@pytest.mark.parametrize(("lr", "rate"), [(None, 0.05), (0.2, 0.2)])
def test_a_trainable_backbone_moves_at_a_tenth_with_fixed_statistics(lr, rate):
    class Stubborn(Net):
        def training_step(self, batch, batch_idx):
            self.train()
            return super().training_step(batch, batch_idx)

    model, start = Stubborn(), Net()
    tune(model, lr=lr, freeze_backbone=False, restore_best=False, options={"max_steps": 1})
    for (name, new), old in zip(model.named_parameters(), start.parameters(), strict=True):
        assert new.grad.any()
        assert torch.allclose(
            old - new, new.grad * rate * (1 if name.startswith("head") else 0.1), atol=1e-6
        )
    assert not model.body[1].running_mean.any()


def test_init_from_loads_a_head_built_in_setup():
    class Late(Net):
        def __init__(self):
            super().__init__()
            del self.head, self.body

        def setup(self, stage):
            self.body, self.head = Net().body, nn.Linear(8, 3)

    torch.save({"state_dict": Net().state_dict()}, "trained.ckpt")
    report = tune(model := Late(), init_from="trained.ckpt").report
    assert torch.equal(report.start.confusion, confusion_of(Net(), Data().val_set))
    assert report.best_round > 0
    assert same_weights(weights(model.body), weights(Net().body))


@pytest.mark.parametrize(
    ("columns", "bias", "warns"),
    [([3, 4, 5], 0, True), ([0, 1, 2], 0, False), ([0, 1, 2], 50, False)],
    ids=["reads noise", "trained", "gives the common class"],
)
def test_a_model_at_chance_is_pointed_to_init_from(columns, bias, warns, recwarn):
    model = Net()
    model.head.weight.data = torch.eye(8)[columns]
    model.head.bias.data[0] += bias
    tune(model, options={"max_epochs": 1})
    assert any("`init_from`" in str(found.message) for found in recwarn) == warns


def test_init_from_mistakes(tmp_path):
    torch.save(Net(classes=4).state_dict(), "other.ckpt")
    (tmp_path / "cut.ckpt").write_bytes((tmp_path / "other.ckpt").read_bytes()[:500])
    for path, message in (
        ("none.ckpt", "no such file"),
        ("other.ckpt", "does not fit"),
        ("cut.ckpt", "is damaged"),
    ):
        with pytest.raises(ValueError, match=message):
            tune(Net(), init_from=path)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_outside_fit_init_from_needs_a_checkpoint(stage):
    path = tune(Net(), best_path="best.ckpt").best_model_path
    with pytest.raises(ValueError, match="would score untrained weights"):
        getattr(trainer(SelMixFineTune(init_from=path)), stage)(Net(), Data())
    assert getattr(trainer(SelMixFineTune(init_from="gone.ckpt")), stage)(
        Net(), Data(), ckpt_path=path
    )


def run_with(*callbacks, data=None):
    return lambda model: trainer(*callbacks).fit(model, data)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda m: tune(m, steps_per_epoch=7), "give these to it alone"),
        (lambda m: tune(m, target_key=0), "give these to it alone"),
        (
            run_with(SelMixFineTune(), data=Data().train_dataloader()),
            "`fit` got no validation loader",
        ),
        (run_with(data=SelMixDataModule(Data())), "SelMixDataModule needs its callback"),
        (lambda m: tune(m, objective="worst"), "Choose one of: mean_recall, min_recall"),
        (lambda m: tune(m, objective=lambda c: c.sum() * torch.nan), "not NaN"),
        (lambda m: tune(m, objective=lambda c: float(c.trace())), "no gradient"),
        (lambda m: tune(m, objective=objectives.CostMatrix(torch.eye(2))), "2 by 2"),
        (
            lambda m: tune(
                m,
                objective=objectives.Constrained(
                    "accuracy", [objectives.RecallAtLeast(0.9, classes="x")]
                ),
            ),
            "no names",
        ),
        (lambda m: tune(m, head="fc"), r"candidates are 'body.0' \(6 -> 8\), 'head' \(8 -> 3\)"),
        (lambda m: tune(m, Data(blobs([9] * 4))), "training labels run from 0 to 3"),
        (lambda m: tune(m, Data(val=blobs([9] * 4))), "validation labels run from 0 to 3"),
        (lambda m: tune(m, Data(val=[])), "validation loader gave no batch"),
        (lambda m: tune(m, options={"limit_val_batches": 0}), "turns validation off"),
        (
            lambda m: tune(m, options={"check_val_every_n_epoch": 2}),
            "One epoch is one SelMix round",
        ),
        (lambda m: tune(m, options={"val_check_interval": 0.5}), "One epoch is one SelMix round"),
        (lambda m: tune(m, wrapper={"unlabeled": []}), "pool is empty"),
        (lambda m: tune(m, wrapper={"batch_size": 7}), "must be even"),
        (lambda m: tune(m, wrapper={"class_names": ["a"]}), "1 class names for 3 classes"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_model_as_it_was(run, message):
    model = Net()
    before, state = weights(model), condition(model)
    with pytest.raises(ValueError, match=message):
        run(model)
    assert same_weights(weights(model), before)
    assert condition(model) == state


def test_the_backbone_stays_still_when_the_module_unfreezes_it():
    class Staged(Net):
        def on_train_epoch_start(self):
            self.unfreeze()

    model = Staged()
    body, head = weights(model.body), weights(model.head)
    tune(model, restore_best=False)
    assert same_weights(weights(model.body), body)
    assert not same_weights(weights(model.head), head)
