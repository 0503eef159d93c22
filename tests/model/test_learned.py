"""Every entry point beside `compare` leaves out the rows that a model has learned from, or confirms nothing."""

import json
import pickle

import pytest
import torch
from lightning.pytorch import seed_everything
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, random_split

from lightning_fax import (
    FaXDataModule,
    Scores,
    SelMixFineTune,
    compare,
    compare_focus,
    evaluate,
    fine_tune_head,
    focus,
)
from lightning_fax._model import checkpoints, record
from lightning_fax.objectives import AtLeast, Constrained
from tests.support import Data, Net, blobs, confusion_of, trainer, tune

TRAIN, VALIDATION, TEST = (blobs([40] * 3, seed) for seed in range(3))
LEAKY = ConcatDataset([TensorDataset(*TRAIN[:30]), VALIDATION])
EASY = Constrained("accuracy", [AtLeast("accuracy", 0.3, confidence=0.95)])


def verdict(scores):
    (check,) = scores.constraints
    return check.verdict


def test_evaluate_leaves_out_training_rows_and_stores_their_number():
    data = Data(TRAIN, LEAKY)
    scores = evaluate(Net(), data.val_dataloader(), EASY, datamodule=data)
    assert torch.equal(scores.confusion, confusion_of(Net(), VALIDATION))
    assert verdict(scores) == "holds" and "30 of the 150 scored rows" in str(scores)
    stored = json.loads(json.dumps(scores.to_dict()))
    assert stored["held_out"]["left_out"] == 30 and str(Scores.from_dict(stored)) == str(scores)


def test_evaluate_scores_learned_rows_that_it_is_asked_for_and_confirms_nothing():
    model, data = Net(), Data(TRAIN, VALIDATION)
    trainer(max_epochs=1, limit_val_batches=0).fit(model, data)
    assert verdict(evaluate(model, data.val_dataloader(), EASY)) == "holds"
    compare(model, data, methods="refit").apply(model, "refit")
    for rows in (TRAIN, VALIDATION):
        scores = evaluate(model, DataLoader(rows, 7, shuffle=True), EASY)
        assert torch.equal(scores.confusion, confusion_of(model, rows))
        assert verdict(scores) == "not confirmed" and "confirm no requirement" in str(scores)
    unpickled = pickle.loads(pickle.dumps(model))
    assert verdict(evaluate(unpickled, data.val_dataloader(), EASY)) == "not confirmed"
    assert verdict(evaluate(model, DataLoader(TEST, 50), EASY)) == "holds"


def test_compare_focus_leaves_out_training_rows_and_refuses_before_it_trains():
    def run(validation, make_trainer):
        data = FaXDataModule(Data(TRAIN, validation), focus=focus.Hide(columns=5))
        return compare_focus(Net, data, runs="plain", make_trainer=make_trainer)

    found = run(LEAKY, lambda: trainer(max_epochs=1))
    assert found.validation["plain"].confusion.sum() == found.test["plain"].confusion.sum() == 120
    assert found.details.figure("held_out")["validation"]["learned"] == {"training": 30}
    unused = trainer()
    with pytest.raises(ValueError, match="learned from 50 of the 50"):
        run(Subset(TRAIN, range(50)), lambda: unused)
    assert unused.global_step == 0


def by_callback(model, data):
    return tune(model, data, objective=EASY, lr=0.1, options={"max_epochs": 2}).report


def by_function(model, data):
    return fine_tune_head(model, data, EASY, steps=20, lr=0.1, verbose=False)


@pytest.mark.parametrize("selmix", [by_callback, by_function])
def test_selmix_leaves_out_training_rows_and_records_the_rows_that_steered_it(selmix):
    model, data = Net(), Data(TRAIN, LEAKY)
    data.test_rows = TEST
    report = selmix(model, data)
    assert torch.equal(report.start.confusion, confusion_of(Net(), VALIDATION))
    assert torch.equal(report.best.confusion, confusion_of(model, VALIDATION))
    assert report.best.value > report.start.value and "30 of the 150 validation rows" in str(
        report
    )

    found = compare(model, data, EASY, methods="offsets")
    assert torch.equal(found.validation["as_is"].confusion, report.best.confusion)
    assert set(found.verdicts.values()) == {"not confirmed"}
    assert torch.equal(found.test["as_is"].confusion, confusion_of(model, TEST))
    assert verdict(selmix(model, data).best) == "not confirmed"


def test_a_resumed_selmix_run_does_not_take_its_own_rounds_for_a_leak():
    def run(epochs, **options):
        model = Net()
        selmix = SelMixFineTune(EASY, lr=0.1, steps_per_epoch=5, verbose=False)
        fitted = trainer(selmix, max_epochs=epochs)
        fitted.fit(model, Data(TRAIN, VALIDATION), **options)
        fitted.save_checkpoint("selmix.ckpt")
        return selmix.report

    run(1)
    assert run(2, ckpt_path="selmix.ckpt").best.details.held_out is None
    record._saved.clear()  # as in another process
    model = Net()
    checkpoints.load_weights(model, checkpoints.read("selmix.ckpt", "path"), "selmix.ckpt", "path")
    assert verdict(evaluate(model, DataLoader(VALIDATION, 50), EASY)) == "not confirmed"


class Splitting(Data):
    def __init__(self, seed: int | None = None, only_once: bool = False):
        super().__init__()
        self.seed, self.only_once, self.is_split = seed, only_once, False

    def setup(self, stage):
        if self.only_once and self.is_split:
            return
        options = {} if self.seed is None else {"generator": torch.manual_seed(self.seed)}
        self.train_set, self.val_set = random_split(blobs([80] * 3), [0.5, 0.5], **options)
        self.is_split = True


@pytest.mark.parametrize("only_once", [False, True])
def test_an_unseeded_split_on_a_new_datamodule_confirms_nothing(only_once, recwarn):
    seeded = compare(Net(), Splitting(1, only_once), EASY, methods="offsets")
    assert seeded.verdicts["as_is"] == "holds" and not any("seed" in n for n in seeded.notes)
    data = Splitting(None, only_once)
    for _ in range(2):  # the second call finds the data sets of the first
        found = compare(Net(), data, EASY, methods="offsets")
        assert set(found.verdicts.values()) == {"not confirmed"}
        assert any("its own seed" in note for note in found.notes)


def test_an_unseeded_split_that_the_fit_has_used_still_confirms():
    seed_everything(0)
    model, data = Net(), Splitting()
    trainer(max_epochs=1, limit_val_batches=0).fit(model, data)
    with pytest.warns(UserWarning, match="earlier ones were kept"):
        found = compare(model, data, EASY, methods="offsets")
    assert found.verdicts["as_is"] == "holds"
