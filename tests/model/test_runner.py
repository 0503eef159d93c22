"""Our own pass gives a step what Lightning would, and leaves out the rows that its loss ignores."""

import pytest
import torch
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import evaluate
from lightning_fax._data.class_names import configured_names
from lightning_fax._data.source import Source
from lightning_fax._model import quiet
from lightning_fax._model.head_layer import find_head
from lightning_fax._model.runner import Runner
from tests.support import Data, Net, confusion_of, same_weights, trainer, weights

X, Y = Data().val_set.tensors


class Stepping(Net):
    def __init__(self, step, **modules):
        super().__init__()
        self.step, self.others = step, nn.ModuleDict(modules)

    def validation_step(self, batch, batch_idx):
        self.step(self, *batch)


def masking(model, x, y):
    return F.cross_entropy(model(x[y >= 0]), y[y >= 0])


@pytest.mark.parametrize(
    ("label", "model"),
    [
        (-100, Net),
        (-1, Net),
        (-1, lambda: Stepping(masking)),
        (
            255,
            lambda: Stepping(lambda model, x, y: F.cross_entropy(model(x), y, ignore_index=255)),
        ),
        (
            255,
            lambda: Stepping(
                lambda model, x, y: model(x).argmax(1), loss=nn.CrossEntropyLoss(ignore_index=255)
            ),
        ),
    ],
)
@pytest.mark.filterwarnings("error:.*validation_step")
def test_ignored_rows_are_left_out_of_every_field(label, model):
    model, kept = model(), (torch.arange(len(Y)) % 5 > 0) & (torch.arange(len(Y)) >= 20)
    dataset = TensorDataset(X, Y.where(kept, label))
    dataset.groups = (torch.arange(len(Y)) % 7).tolist()
    runner = Runner(model, Source(None), layer=find_head(model, "head"))
    batches = []
    outputs = runner.collect(DataLoader(dataset, 20), each=batches.append).outputs()
    assert label < 0 or label in runner.ignored_labels
    assert len(batches[0].counted) == 0
    assert torch.equal(torch.cat([batch.kept for batch in batches]), kept)
    assert torch.equal(outputs.labels, Y[kept])
    assert torch.equal(torch.cat([batch.data[1] for batch in batches]), Y.where(kept, label))
    assert torch.equal(outputs.targets.index, kept.nonzero()[:, 0])
    assert torch.equal(outputs.targets.groups.codes, kept.nonzero()[:, 0] % 7)
    torch.testing.assert_close(outputs.logits, model.eval()(X[kept]))
    torch.testing.assert_close(outputs.features, model.body(X[kept]))


def test_the_padding_of_another_loss_takes_no_class_away():
    def two_losses(model, x, y):
        return F.cross_entropy(model(x), y) + F.cross_entropy(x, y.roll(1), ignore_index=0)

    model = Stepping(two_losses, padded=nn.CrossEntropyLoss(ignore_index=0))
    assert torch.equal(
        evaluate(model, Data().val_dataloader()).confusion, confusion_of(Net(), Data().val_set)
    )


@pytest.mark.parametrize(
    ("labels", "message"),
    [(2 * (Y == 0) - 1, "-1 seems to be a class"), (Y * 100, "from 0 to 200")],
)
def test_labels_that_are_no_class_indices_are_not_dropped_in_silence(labels, message):
    with pytest.raises(ValueError, match=message):
        evaluate(Net().body[0], DataLoader(TensorDataset(X, labels), 64))


def test_a_class_of_minus_one_that_the_step_renumbers_is_not_dropped():
    model = Stepping(lambda model, x, y: F.cross_entropy(model(x), y + 1))
    with pytest.raises(ValueError, match="other labels"):
        evaluate(model, DataLoader(TensorDataset(X, Y - 1), 64))


def test_a_fitted_module_keeps_its_epoch():
    model = Stepping(lambda model, x, y: model(x if model.current_epoch == 2 else -x).argmax(1))
    trainer(max_epochs=2).fit(model, Data())
    expected = confusion_matrix(Y, model.eval()(X).argmax(1))
    assert evaluate(model, Data().val_dataloader()).confusion.tolist() == expected.tolist()


def test_an_average_that_refers_to_the_parameters_is_swapped_in_after_a_cast():
    class Averaged(Net):
        def on_validation_start(self):
            self.referred[0].data.copy_(self.referred[0].data.flip(0))

    model, swapped = Averaged(), Net()
    model.referred, swapped.head.weight.data = (
        (model.head.weight,),
        swapped.head.weight.data.flip(0),
    )
    found = evaluate(model, Data().val_dataloader(), trainer=trainer(precision="64-true"))
    assert torch.equal(found.confusion, confusion_of(swapped, Data().val_set))
    assert same_weights(weights(model), weights(Net()))


def test_ready_batches_skip_the_transfer_hooks():
    model = type(
        "Hooked",
        (Net,),
        {"on_after_batch_transfer": lambda self, batch, _: [batch[0] + 1, batch[1]]},
    )()
    with Runner(model, Source(None)) as runner:
        (first,) = runner.run([[X, Y]])
        (again,) = runner.run([first.data], ready=True)
    assert torch.equal(first.outputs.logits, model.eval()(X + 1))
    assert torch.equal(again.outputs.logits, first.outputs.logits)


class Masked(nn.Module):
    def forward(self, input_ids, **others):
        assert others.keys() == {"attention_mask"}
        return input_ids * others["attention_mask"]


class KeywordsOnly(Masked):
    def forward(self, **fields):
        return super().forward(**fields)


@pytest.mark.parametrize(
    "model", [Masked(), KeywordsOnly(), torch.compile(Masked(), backend="eager")]
)
def test_a_plain_module_gets_a_mask_that_it_takes_as_a_keyword(model):
    batch = {
        "input_ids": torch.ones(len(Y), 3),
        "attention_mask": F.one_hot(Y),
        "labels": Y,
        "id": Y,
    }
    assert evaluate(model, [batch], input_key="input_ids", target_key="labels").value == 1


def test_a_scripted_model_is_scored():
    scripted = torch.jit.script(nn.Sequential(Net().body, Net().head))
    assert torch.equal(
        evaluate(scripted, Data().val_dataloader()).confusion, confusion_of(Net(), Data().val_set)
    )


def test_each_rank_defaults_to_the_gpu_that_its_fit_left_current(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(quiet, "Trainer", dict)
    assert quiet.default_trainer(Net())["devices"] == [3]


def test_only_the_config_of_the_classifier_names_the_classes():
    model = nn.Sequential(Net().body, nn.Sequential(nn.Linear(8, 2)))
    model[0].config = type("Config", (), {"id2label": {0: "left", 1: "over"}})
    assert configured_names(model, 2) is None
    model[1].config = type("Config", (), {"id2label": {0: "fine", 1: "fraud"}})
    assert configured_names(model, 2) == ("fine", "fraud")
