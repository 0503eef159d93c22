"""A head is a head only if it explains the model's output, and a change counts only if the predictions show it."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fax._data.logits import same_predictions
from lightning_fax._model.applying import Applier, NotApplicable
from lightning_fax._model.explaining import find_explaining_head, head_weights
from lightning_fax._model.head import Shift
from lightning_fax._model.runner import running
from tests.support import Data, Net, same_weights, trainer, weights

RUN = partial(running, trainer=None, data=None)
BATCHES = list(Data().val_dataloader())
X = Data().val_set.tensors[0]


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
    head, found = find_explaining_head(Then(after), None, RUN, BATCHES)
    assert (head, found[: len(reason)]) == (None, reason)
    with pytest.raises(
        ValueError, match=r"'head' (is not the whole|has 3 outputs, but the model predicts 4)"
    ):
        find_explaining_head(Then(after), "head", RUN, BATCHES)


@pytest.mark.parametrize(
    ("name", "message"), [("unused", "is not called"), ("body.0", "has 8 outputs")]
)
def test_an_unused_or_hidden_layer_is_no_head(name, message):
    model = Then(torch.clone)
    assert find_explaining_head(model, None, RUN, BATCHES)[0].name == "head"
    with pytest.raises(ValueError, match=message):
        find_explaining_head(model, name, RUN, BATCHES)


def test_one_member_of_an_ensemble_is_no_head_even_where_it_predicts_alike():
    model = Then(torch.clone)
    model.forward = lambda x: model.head(model.body(x)) + 0.3 * model.unused(model.body(x))
    labels = torch.arange(60) % 3
    inputs = X[:60] + 20 * F.one_hot(labels, 6)
    assert torch.equal(model.eval()(inputs).argmax(1), model.head(model.body(inputs)).argmax(1))
    assert find_explaining_head(model, None, RUN, [(inputs, labels)])[0] is None


def test_only_ties_within_the_precision_may_differ():
    expected, logits = (
        torch.tensor([[1.0, 0.99, -1e9], [0, 2, -torch.inf]]),
        torch.tensor([[0.0, 1, 0], [0, 1, 0]]),
    )
    assert same_predictions(expected, logits, half=True)
    assert not same_predictions(expected, logits)
    assert not same_predictions(expected, logits.flip(0).roll(1, 1), half=True)


def applier_for(model):
    head = find_explaining_head(model, None, RUN, BATCHES)[0]
    moved = head_weights(head, trainer()).shifted(torch.tensor([0.0, 0, 3]))
    return Applier(model, head, {"moved": moved}, RUN, BATCHES)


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
    applier = applier_for(model)
    change(model)
    before = weights(model)
    with pytest.raises(NotApplicable, match=cause):
        applier(model, "moved")
    assert same_weights(weights(model), before)


def test_offsets_reach_a_model_with_a_class_switched_off():
    model, offsets = Then(lambda logits: logits / 2), torch.tensor([0.0, 1, 5])
    model.head.bias.data[2] = -torch.inf
    before = model.eval()(X)
    assert find_explaining_head(model, None, RUN, BATCHES)[0].name == "head"
    Applier(model, None, {"moved": Shift.zero(before).shifted(offsets)}, RUN, BATCHES)(
        model, "moved"
    )
    torch.testing.assert_close(model(X), before + offsets)
