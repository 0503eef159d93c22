from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split

from lightning_fax import (
    FaXDataModule,
    SelMixDataModule,
    evaluate,
    evaluate_focus,
    fine_tune_head,
    objectives,
)
from tests.selmix import test_models as models
from tests.selmix.test_wrapper import POOL, Exposing
from tests.support import (
    Data,
    Net,
    blobs,
    condition,
    confusion_of,
    same_weights,
    trainer,
    tune,
    weights,
)


def plain_module():
    net = Net()
    return nn.Sequential(net.body, net.head)


@pytest.mark.parametrize("pool", [None, POOL], ids=["supervised", "pool"])
@pytest.mark.slow
def test_it_runs_the_same_rounds_as_the_callback(pool):
    cached, model = plain_module(), Net()
    state = condition(cached)
    report = fine_tune_head(
        cached,
        SelMixDataModule(Data(), steps_per_epoch=5, unlabeled=pool),
        "min_recall",
        steps=40,
        lr=0.05,
        offsets=False,
    )
    assert (
        report
        == tune(model, lr=0.05, options={"max_epochs": 8}, wrapper={"unlabeled": pool}).report
    )
    assert report.best.value > report.start.value + 0.2
    assert torch.allclose(cached[1].weight, model.head.weight, atol=1e-5)
    assert same_weights(weights(cached[0]), weights(Net().body))
    assert condition(cached) == state


def test_each_sample_is_loaded_once_and_progress_shows(capsys):
    dataset = Exposing(None)
    fine_tune_head(Net(), Data(dataset), steps=60)
    assert dataset.loads == len(dataset)
    assert "SelMix rounds" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_the_trainer_gives_the_precision_and_the_model_keeps_its_own(precision):
    model = Net()
    report = fine_tune_head(
        model,
        Data(),
        "min_recall",
        steps=100,
        lr=0.03,
        offsets=False,
        trainer=trainer(precision=precision),
    )
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert report.best_round > 0
    assert (confusion_of(model, Data().val_set) - report.best.confusion).abs().sum() <= 4


def test_a_cache_that_cannot_fit_is_refused_before_any_sample_loads(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    with pytest.raises(ValueError, match=r"The cache .* the SelMixFineTune callback"):
        fine_tune_head(Net(), Data(dataset := Exposing(None)))
    assert dataset.loads == 0


def interrupted(gain):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Net, {"objective": lambda c: c.sum() * torch.nan}, "not NaN"),
        (Net, {"objective": objectives.CostMatrix(torch.eye(2))}, "2 by 2"),
        (Net, {"sampling": interrupted}, None),
        (Net, {"steps": 0}, "from 1 up"),
        (models.Functional, {}, "is not called"),
        (models.AdjustedInForward, {}, "changed afterwards"),
        (models.Cosine, {}, "cosine head"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(kind, options, message):
    model = kind()
    before, state = weights(model), condition(model)
    with pytest.raises(ValueError if message else KeyboardInterrupt, match=message):
        fine_tune_head(model, Data(), **options)
    assert same_weights(weights(model), before)
    assert condition(model) == state


class Resplit(Data):
    seed = None

    def setup(self, stage):
        generator = torch.default_generator if self.seed is None else torch.manual_seed(self.seed)
        self.train_set, self.val_set = random_split(blobs([60] * 3), [0.5, 0.5], generator)


@pytest.mark.parametrize(
    "run",
    [
        lambda data: fine_tune_head(Net(), data, steps=2),
        lambda data: tune(Net(), data),
        lambda data: evaluate_focus(Net(), FaXDataModule(data, focus=abs)),
    ],
    ids=["fine_tune_head", "callback", "evaluate_focus"],
)
@pytest.mark.slow
def test_an_unseeded_split_is_kept(run, recwarn):
    for seed in (None, 3):
        data = Resplit()
        data.seed = seed
        data.setup("fit")
        held_out = data.val_set.indices
        recwarn.clear()
        run(data)
        assert data.val_set.indices == held_out
        assert any("train_set, val_set anew" in str(found.message) for found in recwarn) == (
            seed is None
        )


@pytest.mark.parametrize(
    "run",
    [
        lambda model, **options: fine_tune_head(model, Data(), steps=2, **options).start,
        lambda model, **options: evaluate(model, Data().val_dataloader(), **options),
        lambda model, **options: evaluate_focus(
            model, FaXDataModule(Data(), focus=abs), split="val", **options
        )["full"],
    ],
    ids=["fine_tune_head", "evaluate", "evaluate_focus"],
)
def test_a_step_that_prepares_its_inputs_is_followed_unless_there_is_a_forward(run):
    class Preparing(Net):
        def validation_step(self, batch):
            self(batch[0].flip(1))

    x, y = Data().val_set.tensors
    assert torch.equal(
        run(Preparing()).confusion, confusion_of(Net(), TensorDataset(x.flip(1), y))
    )
    scores = run(Preparing(), forward=lambda model, batch: model(-batch[0]))
    assert torch.equal(scores.confusion, confusion_of(Net(), TensorDataset(-x, y)))


@pytest.mark.parametrize(
    "run", [lambda data: fine_tune_head(Net(), data, steps=2), lambda data: tune(Net(), data)]
)
def test_classes_that_are_numbered_differently_are_refused(run):
    data = Data()
    data.train_set.classes, data.val_set.classes = ["a", "b", "c"], ["a", "c"]
    with pytest.raises(ValueError, match="Class 1 is 'b' in training, but 'c'"):
        run(data)


def test_it_trains_under_inference_mode():
    model = Net()
    with torch.inference_mode():
        assert (
            fine_tune_head(
                model, Data(), "min_recall", steps=100, lr=0.05, offsets=False
            ).best_round
            > 0
        )
