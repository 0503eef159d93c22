"""A model remembers its focus, so that `compare` on the plain data does not train the shortcut back in."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import AlphaScheduler, FaXDataModule, compare, fine_tune_head, focus, schedules
from lightning_fax._model import checkpoints, record
from lightning_fax.recipes import Classifier
from tests.support import Data, Interrupt, Net, trainer


def split(size, seed, tied=True):
    """Column 0 gives the class away where it is tied to it, and column 1 is weaker but always right."""
    draws = torch.Generator().manual_seed(seed)
    labels, others = torch.randint(2, (2, size), generator=draws)
    inputs = torch.randn(size, 3, generator=draws) * torch.tensor([0.2, 1, 1])
    inputs[:, 0] += 2 * (labels if tied else others) - 1
    inputs[:, 1] += 2 * labels - 1
    return TensorDataset(inputs, labels)


DATA = Data(split(200, 0), split(100, 1), batch_size=50)


def accuracy_without_shortcut(model):
    inputs, labels = split(1000, 2, tied=False).tensors
    return (model(inputs).argmax(1) == labels).float().mean()


def new():
    return Classifier(nn.Linear(3, 2), lr=0.1)


def trained(hide, data=DATA, **options):
    model = new()
    run = trainer(AlphaScheduler(schedules.Constant(0)), max_epochs=4, limit_val_batches=0)
    run.fit(model, FaXDataModule(data, focus=focus.Swapped(hide), **options))
    run.save_checkpoint("fax.ckpt")
    return model


def loaded():
    other = new()
    other.load_state_dict(torch.load("fax.ckpt")["state_dict"])
    return other


def loaded_elsewhere():
    record._saved.clear()
    other = new()
    checkpoints.load_weights(other, checkpoints.read("fax.ckpt", "path"), "fax.ckpt", "path")
    return other


def forms_of(model):
    yield loaded()
    yield loaded_elsewhere()
    yield copy.deepcopy(model)
    yield pickle.loads(pickle.dumps(model))
    yield Classifier(model.network)
    yield model.network


def test_every_form_of_the_model_keeps_the_shortcut_out():
    model = trained(focus.Hide(columns=0))
    assert b"Record" not in pickle.dumps(model)
    for form in forms_of(model):
        found = compare(form, DATA, "accuracy", methods="balanced")
        assert any("the focus Hide" in note for note in found.notes)
        found.apply(form, "balanced")
        assert accuracy_without_shortcut(form) > 0.75

    unrelated = new()
    compare(unrelated, DATA, "accuracy", methods="balanced").apply(unrelated, "balanced")
    assert accuracy_without_shortcut(unrelated) < 0.65


def test_saved_weights_have_the_focus_only_once_it_has_trained_them():
    def fit(*callbacks):
        fax = AlphaScheduler(focus=focus.Hide(columns=0))
        trainer(fax, *callbacks, max_epochs=2, enable_checkpointing=True).fit(Net(), Data())

    with pytest.raises(RuntimeError, match="interrupted"):
        fit(OnExceptionCheckpoint("."), Interrupt(0))
    assert record.of(Net()).is_empty
    fit(ModelCheckpoint(".", "{epoch}", save_top_k=-1, save_weights_only=True))
    assert record.of(Net.load_from_checkpoint("epoch=0.ckpt")).focus_name == "Hide"


def test_no_head_is_trained_without_a_focus_that_was_lost():
    trained(lambda inputs: inputs * torch.tensor([0, 1, 1]))
    model = loaded_elsewhere()
    assert set(compare(model, DATA).validation) <= {"as_is", "logit_adjustment", "offsets"}
    with pytest.raises(ValueError, match=r"focus <lambda>.*FaXDataModule\(data, focus="):
        fine_tune_head(model, DATA)


def test_no_head_is_trained_where_the_focus_needs_what_only_training_batches_have():
    class Masked(focus.BatchFocus):
        def __call__(self, batch, context):
            return context.with_inputs(batch, batch[0] * batch[2])

    masks = torch.tensor([0.0, 1, 1]).expand(200, -1)
    masked = Data(TensorDataset(*DATA.train_set.tensors, masks), DATA.val_set)
    model = trained(Masked(), masked, drop_keys=2)
    loaders = {"train": DataLoader(DATA.train_set, 50), "val": DATA.val_dataloader()}
    with pytest.raises(ValueError, match=r"Masked.*fails on the validation data"):
        compare(model, loaders, methods="balanced")
