"""A head is a head only if it explains the model's output, and a change counts only if the predictions show it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fax._data.source import Source
from lightning_fax._model.agreement import close, same_classes
from lightning_fax._model.explaining import explaining_layer
from lightning_fax._model.head import Head
from lightning_fax._model.installing import Installer, NotApplicable
from lightning_fax._model.runner import Runner
from tests.support import Data, Net, same_weights, trainer, weights

BATCHES = list(Data().val_dataloader())
X = Data().val_set.tensors[0]


def found_head(model, name, batches=BATCHES):
    return explaining_layer(Runner(model, Source(None)), name, batches)


class Then(Net):
    def __init__(self, after):
        super().__init__()
        self.after, self.unused = after, nn.Linear(8, 3)

    def forward(self, x):
        return self.after(super().forward(x))


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda logits: logits.flip(1), "The layer 'head' is not the whole classifier"),
        (
            lambda logits: F.pad(logits, (0, 1)),
            "No nn.Linear of the model has one output for each of its 4 classes",
        ),
    ],
)
def test_the_reason_names_the_cause_and_a_named_layer_raises(after, reason):
    head, found = found_head(Then(after), None)
    assert (head, found[: len(reason)]) == (None, reason)
    with pytest.raises(
        ValueError, match=r"'head' (is not the whole|has 3 outputs, but the model predicts 4)"
    ):
        found_head(Then(after), "head")


@pytest.mark.parametrize(
    ("name", "message"), [("unused", "is not called"), ("body.0", "has 8 outputs")]
)
def test_an_unused_or_hidden_layer_is_no_head(name, message):
    model = Then(torch.clone)
    assert found_head(model, None)[0].name == "head"
    with pytest.raises(ValueError, match=message):
        found_head(model, name)


def test_one_member_of_an_ensemble_is_no_head_even_where_it_predicts_alike():
    model = Then(torch.clone)
    model.forward = lambda x: model.head(model.body(x)) + 0.3 * model.unused(model.body(x))
    labels = torch.arange(60) % 3
    inputs = X[:60] + 20 * F.one_hot(labels, 6)
    assert torch.equal(model.eval()(inputs).argmax(1), model.head(model.body(inputs)).argmax(1))
    assert found_head(model, None, [(inputs, labels)])[0] is None


def test_only_ties_within_the_precision_may_differ():
    expected, logits = (
        torch.tensor([[1.0, 0.99, -1e9], [0, 2, -torch.inf]]),
        torch.tensor([[0.0, 1, 0], [0, 1, 0]]),
    )
    assert same_classes(expected, logits, half=True)
    assert not same_classes(expected, logits)
    assert not same_classes(expected, logits.flip(0).roll(1, 1), half=True)


def test_a_masked_class_does_not_hide_a_change_in_the_others():
    logits = torch.tensor([[1.0, 2, -1e9], [3, 0, -1e9]])
    assert close(logits * (1 + 1e-6), logits)
    assert not close(logits + torch.tensor([0.0, 1, 0]), logits, spread=0.005)
    assert not close(logits[:1], logits)


def installer_for(model):
    head = found_head(model, None)[0]
    moved = head.weights(trainer()).shifted(torch.tensor([0.0, 0, 3]))
    return Installer(Runner(model, Source(None)), head, {"moved": moved}, BATCHES)


def further_trained(model):
    model.body[0].bias.data += 1


def noisy(model):
    model.body.register_forward_hook(lambda *call: F.dropout(call[-1]))


def capped(model):
    model.after = lambda logits: logits.minimum(torch.tensor([99, 99, -1.0]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (further_trained, "other features"),
        (noisy, "random numbers"),
        (capped, "changed afterwards"),
    ],
)
def test_a_mismatch_restores_the_model_and_gives_the_true_cause(change, cause):
    model = Then(torch.clone)
    installer = installer_for(model)
    change(model)
    before = weights(model)
    with pytest.raises(NotApplicable, match=cause):
        installer.install(model, "moved")
    assert same_weights(weights(model), before)


def test_offsets_reach_a_model_with_a_class_switched_off():
    model, offsets = Then(lambda logits: logits / 2), torch.tensor([0.0, 1, 5])
    model.head.bias.data[2] = -torch.inf
    before = model.eval()(X)
    assert found_head(model, None)[0].name == "head"
    heads = {"moved": Head.unchanged(before).shifted(offsets)}
    Installer(Runner(model, Source(None)), None, heads, BATCHES).install(model, "moved")
    torch.testing.assert_close(model(X), before + offsets)
