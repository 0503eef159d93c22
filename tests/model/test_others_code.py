"""Habits of other people's modules and data, which pass a plain fit."""

import copy

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import audit, compare, evaluate, fine_tune_head
from lightning_fax.recipes import Classifier
from tests.support import Data, Net, blobs, confusion_of, same_weights, trainer, weights

VALIDATION = Data().val_set


class Linear(nn.Module):
    """A library's own linear layer, as PyG has."""

    def __init__(self, like):
        super().__init__()
        self.weight, self.bias = like.weight, like.bias

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class OwnLinear(Net):
    def __init__(self):
        super().__init__()
        self.head = Linear(self.head)


class CallsTwice(Net):
    def validation_step(self, batch, batch_idx):
        self.log("largest", self(batch[0]).max())
        self.log("loss", -self(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).mean())


@pytest.mark.parametrize("kind", [OwnLinear, CallsTwice])
@pytest.mark.filterwarnings("error:.*validation_step")
def test_the_head_is_trained_as_a_plain_one(kind):
    plain, model = Net(), kind()
    for each in (plain, model):
        fine_tune_head(each, Data(), steps=20, lr=0.05, verbose=False)
    assert same_weights(weights(model), weights(plain))
    assert not same_weights(weights(model), weights(Net()))


class Averaged(Net):
    """The steps use the trained head, and predictions an average of it."""

    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(self.head)
        self.average.bias.data[0] += 0.1

    def validation_step(self, batch, batch_idx):
        self.log("loss", F.cross_entropy(self.head(self.body(batch[0])), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self.average(self.body(batch[0]))


class AveragedInForward(Averaged):
    predict_step = LightningModule.predict_step

    def forward(self, x):
        return self.average(self.body(x))


def test_apply_takes_a_predict_step_whose_classes_do_not_change():
    model = Classifier(nn.Linear(1, 2)).eval()
    model.network.weight.data = torch.tensor([[-1.0], [1.0]])
    model.network.bias.data.zero_()
    labels = (torch.arange(40) % 4 == 0).long()
    data = {
        split: DataLoader(TensorDataset((scale * (2 * labels - 1))[:, None], labels), 40)
        for split, scale in {"train": 5.0, "val": 6.0}.items()
    }
    compare(model, data, methods="logit_adjustment").apply(model, "logit_adjustment")
    assert model.network.bias[1] > model.network.bias[0]


@pytest.mark.parametrize(
    ("kind", "method", "name"),
    [(Averaged, "balanced", "Trainer.predict"), (AveragedInForward, "offsets", "Trainer.predict")],
)
def test_apply_changes_the_copy_that_predicts_or_nothing(kind, method, name):
    model = kind().eval()
    with pytest.raises(ValueError, match=f"`{name}` does not use the layer.*forward="):
        compare(model, Data(), methods=method).apply(model, method)
    assert same_weights(weights(model), weights(kind()))

    def predict(model, batch):
        return model.average(model.body(batch[0]))

    found = compare(model, Data(), methods=method, forward=predict)
    found.apply(model, method)
    inputs, labels = Data().test_rows.tensors
    hits = predict(model, [inputs]).argmax(1) == labels
    assert (
        hits.sum() == found.test[method].confusion.trace() > found.test["as_is"].confusion.trace()
    )


class Normalising(Data):
    """It builds its data set anew for each loader, and its hook asks the Trainer for the stage."""

    def val_dataloader(self):
        return DataLoader(TensorDataset(VALIDATION[:][0] - 5, VALIDATION[:][1]), 64)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + 5 * self.trainer.validating, batch[1]]


def test_a_bare_loader_gets_the_transfer_hooks_of_its_datamodule():
    model, data = Net(), Normalising()
    trainer().validate(model, data, verbose=False)
    expected = confusion_of(Net(), VALIDATION)
    assert torch.equal(evaluate(model, data.val_dataloader()).confusion, expected)
    found = compare(model, data.val_dataloader(), methods="offsets")
    assert torch.equal(found.validation["as_is"].confusion, expected)

    other = blobs([30] * 3, seed=7)
    with pytest.warns(UserWarning, match="Normalising.on_after_batch_transfer"):
        scores = evaluate(model, DataLoader(other, 64))
    assert torch.equal(scores.confusion, confusion_of(Net(), other))


@pytest.mark.parametrize(
    ("names", "keys"),
    [(("x", "label"), {}), (("row", "kind"), {"input_key": "row", "target_key": "kind"})],
)
def test_audit_takes_keys_groups_and_a_plain_loader(names, keys):
    inputs = torch.randn(400, 3)
    sites = ["north", "south"] * 200
    labels = (inputs[:, 1] > 0) & (torch.arange(400) % 2 == 0)  # the south has no class 1
    rows = zip(inputs, labels.long(), sites, strict=True)
    loader = DataLoader([dict(zip((*names, "site"), row, strict=True)) for row in rows], 200)
    model = nn.Linear(3, 1, bias=False)
    model.weight.data = torch.tensor([[0.0, 1, 0]])
    found = audit(model, loader, groups="site", class_names=["no", "yes"], max_rows=2500, **keys)
    assert found.parts[0].name.endswith("column 1")
    assert any("south" in part.name for part in found.slices)
    assert (list(found.class_names), found.batch_keys) == (["no", "yes"], keys)
    assert evaluate(model, loader, **keys).support.tolist() == labels.long().bincount().tolist()
