"""What is scored and applied is what the model predicts: after a sigmoid, a threshold, a `test_step` or an average."""

import copy

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import WeightAveraging
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import ObjectiveMetric, compare, evaluate, evaluate_logits
from lightning_fax.objectives import Constrained, RecallAtLeast
from tests.support import Data, Net, blobs, same_weights, trainer, tune, weights

pytestmark = [
    pytest.mark.filterwarnings("ignore:Few (validation )?samples"),
    pytest.mark.usefixtures("short_searches"),
]

X, Y = blobs([60, 60], 5).tensors
FLOOR = Constrained("accuracy", [RecallAtLeast(0.9, classes=2, confidence=None)])


def counts(predicted, labels=Y):
    return confusion_matrix(labels, predicted).tolist()


def difference():
    layer = nn.Linear(6, 1)
    layer.load_state_dict({"weight": torch.eye(6)[:2].diff(dim=0), "bias": torch.tensor([0.5])})
    return layer


class Hidden(nn.Module):
    """Gives its outputs through NumPy, so that only their values can tell their kind."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return torch.tensor(self.network(x).numpy())


@pytest.mark.parametrize("wrap", [nn.Sequential, Hidden])
@pytest.mark.parametrize("end", [nn.Identity(), nn.Sigmoid()], ids=["logit", "probability"])
def test_a_single_output_is_cut_where_its_kind_says_whatever_the_first_batch(wrap, end):
    model = wrap(nn.Sequential(difference(), end)).requires_grad_(False)
    logits = difference()(X)[:, 0].detach()
    order = (logits - 0.4).abs().argsort()  # the first logits lie in [0, 1]
    loader = DataLoader(TensorDataset(X[order], Y[order]), 4)
    metric = ObjectiveMetric("accuracy", 2)
    for inputs, labels in loader:
        metric.update(model(inputs), labels)
    comparison = compare(model, loader, methods="offsets")
    found = [evaluate(model, loader), metric.scores(), evaluate_logits(model(X), Y)]
    for scores in (*found, comparison.validation["as_is"]):
        assert scores.confusion.tolist() == counts(logits > 0)
    rule = comparison.rule("as_is")
    assert rule.takes == ("probabilities" if isinstance(end, nn.Sigmoid) else "logits")
    assert torch.equal(rule.predict(model, X).classes.bool(), logits > 0)


def test_timid_logits_that_all_lie_in_range_are_logits():
    model = difference()
    model.weight.data /= 100
    assert evaluate(model, DataLoader(TensorDataset(X, Y), 60)).recall.tolist() == [0, 1]


class Binary(Net):
    def __init__(self, step, outputs=1, end=nn.Identity):
        super().__init__(outputs)
        self.step, self.end = step, end()
        if outputs == 1:
            self.head.weight.data = torch.eye(8)[:2].diff(dim=0)

    def forward(self, x):
        return self.end(super().forward(x))

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy(self(batch[0])[:, 0], batch[1].float())

    def validation_step(self, batch, batch_idx):
        return self.step(self(batch[0]), batch[1])


def test_the_callback_and_the_rule_read_a_model_that_ends_in_a_sigmoid():
    def loss(outputs, y):
        F.binary_cross_entropy(outputs[:, 0], y.float())

    model, data = Binary(loss, end=nn.Sigmoid), Data(*[TensorDataset(X, Y)] * 2)
    assert tune(model, data).report.best.confusion.tolist() == counts(model.eval()(X) > 0.5)
    rule = compare(model, data.val_dataloader(), methods="offsets").apply(model, "offsets")
    assert rule.takes == "probabilities"
    assert torch.equal(rule(model(X)).classes.bool(), model(X)[:, 0] > 0.5)


def test_a_rule_takes_what_the_model_gives_and_not_the_steps_sigmoid_of_it():
    model = Binary(lambda outputs, y: {"logits": outputs.sigmoid()}).eval()
    rule = compare(model, DataLoader(TensorDataset(X, Y), 60), methods="as_is").rule()
    assert rule.takes == "logits"
    assert torch.equal(rule.predict(model, X).classes.bool(), model(X)[:, 0] > 0)


def share_right(predicted, y):
    return (predicted.long() == y).float().mean()


@pytest.mark.parametrize(
    ("outputs", "step", "threshold"),
    [
        (1, lambda o, y: share_right(o[:, 0].sigmoid() > 0.2, y), 0.2),
        (1, lambda o, y: share_right(o[:, 0] >= 1, y), 0.7311),
        (1, lambda o, y: torchmetrics.functional.recall(o[:, 0], y, "binary", 0.2), 0.2),
        (2, lambda o, y: share_right(o.softmax(1)[:, 1] > 0.2, y), 0.2),
        # A count of the confident rows is no decision.
        (1, lambda o, y: (o.sigmoid() > 0.9).sum(), 0.5),
    ],
)
def test_the_steps_own_threshold_counts(outputs, step, threshold):
    model = Binary(step, outputs).eval()
    loader = DataLoader(TensorDataset(X, Y), 60)

    def decided():
        return F.pad(model(X), (2 - outputs, 0)).softmax(1)[:, 1] > threshold

    assert evaluate(model, loader).confusion.tolist() == counts(decided())
    objective = Constrained("accuracy", [RecallAtLeast(0.99, classes=1, confidence=None)])
    rule = compare(model, loader, objective, methods="offsets").apply(model, "offsets")
    assert decided()[Y == 1].all()
    assert torch.equal(rule.predict(model, X).classes.bool(), decided())


def test_a_metric_that_misreads_the_first_batch_sets_no_threshold():
    model = Binary(lambda o, y: torchmetrics.functional.recall(o[:, 0], y, "binary")).eval()
    logits = model(X)[:, 0].detach()
    order = (logits - 0.4).abs().argsort()
    found = evaluate(model, DataLoader(TensorDataset(X[order], Y[order]), 4))
    assert found.confusion.tolist() == counts(logits > 0)


class Testing(Net):
    """Keeps what its `test_step` predicts, which is the argmax of ``decide(model, inputs)``."""

    __test__ = False

    def __init__(self, decide):
        super().__init__()
        self.decide, self.predicted = decide, []
        self.average = copy.deepcopy(self.head)

    def test_step(self, batch, batch_idx):
        self.predicted.append(self.decide(self, batch[0]).argmax(1))

    def counts_of_trainer(self, data):
        self.predicted = []
        trainer().test(self, data, verbose=False)
        return counts(torch.cat(self.predicted), data.test_rows.tensors[1])


@pytest.mark.parametrize(
    "decide",
    [
        lambda model, x: model(x) + torch.tensor([0, 2.0, 0]),
        lambda model, x: (model(x) + model(x.roll(1, 1))) / 2,
        lambda model, x: model(x * model.trainer.testing),
    ],
    ids=["threshold", "views", "asks the trainer"],
)
def test_the_test_scores_are_those_of_trainer_test(decide):
    model, data = Testing(decide), Data()
    found = compare(model, data, FLOOR, methods=["offsets", "balanced"])
    for method, scores in found.test.items():
        found.apply(model, method)
        assert scores.confusion.tolist() == model.counts_of_trainer(data)
    scores = evaluate(model, data.test_dataloader(), datamodule=data)
    assert scores.confusion.tolist() == model.counts_of_trainer(data)


class SwapsForTesting(Testing):
    def on_test_start(self):
        self.head.bias.data, self.average.bias.data = self.average.bias.data, self.head.bias.data

    on_test_end = on_test_start


@pytest.mark.parametrize(
    "model",
    [
        lambda: Testing(lambda model, x: model.average(model.body(x))),
        lambda: SwapsForTesting(lambda model, x: model(x)),
    ],
    ids=["copy", "hook"],
)
def test_apply_refuses_a_change_that_test_step_would_not_see(model):
    model = model()
    before = weights(model)
    with pytest.raises(ValueError, match="`test_step` does not use the weights"):
        compare(model, Data(), FLOOR, methods="offsets").apply(model, "offsets")
    assert same_weights(weights(model), before)


def test_a_test_step_that_fails_gives_way_to_validation_step():
    with pytest.warns(UserWarning, match="test data goes through `validation_step`"):
        found = compare(Testing(None), Data(), methods="as_is")
    assert found.test == compare(Net(), Data(), methods="as_is").test


def test_apply_refuses_an_average_that_only_validation_calls():
    class Averaged(Testing):
        test_step = None

        def validation_step(self, batch, batch_idx):
            F.cross_entropy(self.average(self.body(batch[0])), batch[1])

    model = Averaged(None)
    with pytest.raises(ValueError, match=r"`Trainer.predict` does not use the layer"):
        compare(model, Data().val_dataloader(), FLOOR, methods="offsets").apply(model, "offsets")


def test_the_applied_model_is_saved_and_validated_under_weight_averaging():
    model, data, run = Net(), Data(), trainer(WeightAveraging())
    run.fit(model, data)
    trained = weights(model)
    compare(model, data, FLOOR, methods="offsets").apply(model, "offsets")
    applied = weights(model)
    run.save_checkpoint("tuned.ckpt")
    assert not same_weights(applied, trained)
    assert same_weights(weights(Net.load_from_checkpoint("tuned.ckpt")), applied)
    (logged,) = run.validate(model, data, verbose=False)
    inputs, labels = data.val_set.tensors
    loss = F.cross_entropy(model.eval()(inputs), labels)
    assert logged["val_loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_with_several_labels_the_default_objective_is_macro_f1():
    flags = (X[:, :3] > 0.5).long()
    expected = evaluate_logits(X[:, :3], flags, "macro_f1")
    assert evaluate_logits(X[:, :3], flags) == expected
    assert evaluate(nn.Identity(), DataLoader(TensorDataset(X[:, :3], flags), 60)) == expected
