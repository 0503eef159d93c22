"""Offsets at the end of the callback's run."""

from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.metrics import precision_recall_curve
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from lightning_fax import SelMixDataModule, SelMixFineTune, fine_tune_head
from lightning_fax.objectives import Constrained, PrecisionAtLeast, Recall, RecallAtLeast
from lightning_fax.recipes import Classifier
from tests import support
from tests.support import Data, Net, blobs, condition, confusion_of, same_weights, trainer, weights

tune = partial(support.tune, offsets=True)
BINARY = Data(blobs([150, 12]), blobs([300, 60], 1))
PRECISE = Constrained(Recall(1), [PrecisionAtLeast(0.95, classes=1)])
FLOORED = Constrained("accuracy", [RecallAtLeast(0.98, classes=2)])


class OneLogit(Net):
    def __init__(self):
        super().__init__(classes=1)
        self.head.weight.data = torch.tensor([[-1.0, 1, 0, 0, 0, 0, 0, 0]])

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch[0])[:, 0], batch[1].float())

    validation_step = training_step


class Tempered(Net):
    def forward(self, x):
        return (super().forward(x) / 4).log_softmax(1)


def margins(model):
    logits = model.eval()(BINARY.val_set.tensors[0]).detach()
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


@pytest.mark.parametrize("build", [OneLogit, lambda: Net(2), lambda: Tempered(2)])
def test_a_floor_that_a_threshold_meets_is_met_with_no_less_recall(build):
    model, labels = build(), BINARY.val_set.tensors[1]
    precision, recall, _ = precision_recall_curve(labels, margins(model))
    state = condition(model.train())
    report = tune(model, BINARY, objective=PRECISE).report
    assert condition(model) == state
    positive = margins(model) > 0
    assert labels[positive].float().mean() >= 0.95
    assert positive[labels == 1].double().mean() == pytest.approx(report.best.value)
    assert report.best.value + 1e-6 >= np.max(recall[precision >= 0.95]) > 0


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
@pytest.mark.slow
def test_the_result_is_the_same_in_the_report_in_memory_and_on_disk(precision):
    model, options = Net(), {"precision": precision, "max_epochs": 1}
    selmix = tune(model, objective=FLOORED, lr=1e-3, best_path="best.ckpt", options=options)
    report = selmix.report
    assert (min(report.violations) > 0.3, report.best.violation, len(report.offsets)) == (
        True,
        0,
        3,
    )
    assert same_weights(weights(model.float()), weights(Net.load_from_checkpoint("best.ckpt")))
    again = tune(model, objective=FLOORED, options=options).report
    assert torch.equal(again.start.confusion, report.best.confusion)


def test_without_offsets_or_a_place_for_them_the_best_round_stands():
    for model, settings, note in [
        (Net(), {"offsets": False}, None),
        (Net(bias=False), {}, "has no bias"),
        (Net(), {"restore_best": False}, "restore_best=False"),
    ]:
        report = tune(model, objective=FLOORED, lr=1e-3, **settings).report
        assert (report.offsets, report.best.violation) == (None, min(report.violations))
        assert [note in text for text in report.notes] == ([True] if note else [])


def test_offsets_that_the_head_ignores_are_left_out():
    model = Net()
    model.head.forward = lambda features: F.linear(features, model.head.weight)
    report = tune(model, objective=FLOORED, lr=1e-3).report
    assert report.offsets is None
    assert "left out" in report.notes[0]
    assert torch.equal(report.best.confusion, confusion_of(model, Data().val_set))


def test_offsets_that_fall_short_in_the_model_are_pushed_once_within_five_passes():
    class Damping(Net):
        """Its logits get only nine tenths of what is added to the bias."""

        def forward(self, x):
            return super().forward(x) - 0.1 * self.head.bias

        def validation_step(self, batch, batch_idx):
            if batch_idx == 0:
                biases.append(self.head.bias.detach().clone())
            super().validation_step(batch, batch_idx)

    biases = []
    model = Damping()
    report = tune(model, objective=FLOORED, lr=1e-3).report
    *candidates, first, pushed = biases[len(report.values) :]
    assert 1 <= len(candidates) <= 3
    assert pushed[2] - pushed[0] > first[2] - first[0] > 1
    assert torch.equal(model.head.bias, pushed)
    assert any(
        torch.allclose(pushed - torch.tensor(report.offsets), bias, atol=1e-5)
        for bias in candidates
    )
    assert torch.equal(report.best.confusion, confusion_of(model, Data().val_set))


@pytest.mark.slow
def test_a_finished_run_goes_on_from_its_weights_without_offsets():
    def fit(epochs, ckpt_path=None):
        model, selmix = Net(lr=1e-3), SelMixFineTune(FLOORED, verbose=False)
        run = trainer(
            selmix, ModelCheckpoint(save_top_k=0), max_epochs=epochs, enable_checkpointing=True
        )
        run.fit(model, SelMixDataModule(Data(), steps_per_epoch=5), ckpt_path=ckpt_path)
        run.save_checkpoint(f"after-{epochs}.ckpt")
        assert same_weights(
            weights(Net.load_from_checkpoint(selmix.best_model_path)), weights(model)
        )
        return selmix.report, weights(model)

    short, whole = fit(2), fit(4)
    with pytest.warns(UserWarning, match="took no step"):
        again = fit(2, "after-2.ckpt")
    for (report, found), (expected, wanted) in ((again, short), (fit(4, "after-2.ckpt"), whole)):
        assert (report, report.offsets is not None) == (expected, True)
        assert same_weights(found, wanted)


@pytest.mark.parametrize("run", ["callback", "fine_tune_head"])
@pytest.mark.slow
def test_offsets_do_no_harm_at_a_hundred_classes_with_fifty_rows_each(run):
    """The model starts as the best possible classifier, so that all that offsets can fit is noise."""
    rng = torch.Generator().manual_seed(0)
    means = 0.6 * torch.randn(100, 16, generator=rng)
    train, validation, test = (
        TensorDataset(
            means.repeat(rows, 1) + torch.randn(100 * rows, 16, generator=rng),
            torch.arange(100).repeat(rows),
        )
        for rows in (20, 50, 200)
    )

    def recalls(offsets):
        model = Classifier(head := torch.nn.Linear(16, 100))
        data = SelMixDataModule.from_datasets(
            train, validation, batch_size=1000, steps_per_epoch=2
        )
        head.load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})
        if run == "callback":
            trainer(SelMixFineTune(lr=3e-3, offsets=offsets, verbose=False), max_epochs=1).fit(
                model, data
            )
        else:
            fine_tune_head(model, data, steps=2, offsets=offsets, verbose=False)
        return confusion_of(model, test, 100).diag() / 200

    with_offsets, without = recalls(True), recalls(False)
    assert with_offsets.mean() >= without.mean()
    assert with_offsets.min() > 0
