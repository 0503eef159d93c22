import json
import pickle
from dataclasses import replace

import pytest
import torch
from sklearn.metrics import recall_score
from torch import nn
from torch.utils.data import TensorDataset

from lightning_fax import Outputs, Rule, SelMixDataModule, compare, compare_outputs
from lightning_fax._compare.calibration import calibration_error, reliability
from lightning_fax.objectives import AtPrior, Constrained, RecallAtLeast

pytestmark = pytest.mark.usefixtures("short_searches")

PRIOR = torch.tensor([0.7, 0.2, 0.1])
FLOOR = Constrained("accuracy", [RecallAtLeast(0.9, classes=2)])


def drawn(size):
    """Gaussian classes, whose true log posterior is 1.5 * features + log(prior). The model is overconfident."""
    labels = torch.multinomial(PRIOR, size, replacement=True)
    features = torch.randn(size, 3) + 1.5 * torch.eye(3)[labels]
    return Outputs(labels, logits=3 * (1.5 * features + PRIOR.log()), features=features)


def posterior(outputs, prior=PRIOR):
    return (1.5 * outputs.features + prior.log()).softmax(1)


@pytest.mark.parametrize("method", ["as_is", "offsets", "balanced", "refit"])
@pytest.mark.slow
def test_probabilities_are_the_true_ones_whatever_the_remedy_decides(method):
    test, methods = drawn(2000), None if method == "as_is" else method
    found = compare_outputs(
        drawn(4000), FLOOR, train=drawn(2000), test=test, methods=methods or "offsets"
    )
    decisions = found.rule(method)(test)
    assert (decisions.probabilities - posterior(test)).abs().mean() < 0.015
    assert found.test[method].recall.tolist() == pytest.approx(
        recall_score(test.labels, decisions.classes, average=None)
    )
    assert (decisions.classes != decisions.probabilities.argmax(1)).any() or method == "as_is"
    assert decisions.referred.double().mean() <= 0.01  # those with unusual features


def test_probabilities_follow_the_prior_of_the_objective():
    test, prior = drawn(500), torch.tensor([0.1, 0.1, 0.8])
    rule = compare_outputs(drawn(4000), AtPrior("accuracy", prior)).rule()
    assert (rule(test).probabilities - posterior(test, prior)).abs().mean() < 0.015


def test_calibration_error_by_hand():
    probabilities = torch.tensor([[0.85, 0.15]] * 4 + [[0.25, 0.75]] * 2)
    bins = reliability(probabilities, Outputs([0, 0, 0, 1, 1, 1]).targets)
    assert calibration_error(bins) == pytest.approx((4 * 0.1 + 2 * 0.25) / 6)


@pytest.mark.parametrize("method", ["offsets", "refit"])
@pytest.mark.slow
def test_the_requirement_is_met_on_the_cases_that_are_kept(method):
    floor, test = (
        Constrained("accuracy", [RecallAtLeast(0.9, classes=2, confidence=0.95)]),
        drawn(20_000),
    )
    given = {"validation": drawn(3000), "train": drawn(500), "test": test, "methods": method}
    found, without = (compare_outputs(objective=floor, refer=share, **given) for share in (0.2, 0))
    rule = found.rule(method)
    # The scores count the few cases that are referred for their unusual features.
    rule = replace(rule, details=replace(rule.details, familiarity=None))
    classes, _, referred = rule(test)
    assert float(referred.double().mean()) == pytest.approx(0.2, abs=0.02)
    recalls = recall_score(test.labels[~referred], classes[~referred], average=None)
    assert found.test[method].recall.tolist() == pytest.approx(recalls, abs=1e-3)
    assert 0.9 < recalls[2] < 0.975
    assert found.test[method].value > without.test[method].value + 0.02
    assert found.floors_met[method]


class Tempered(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.head, self.then = nn.Linear(3, 3), then
        self.head.load_state_dict({"weight": 4.5 * torch.eye(3), "bias": 3 * PRIOR.log()})

    def forward(self, features):
        return self.then(self.head(features))


@pytest.mark.parametrize("method", ["offsets", "balanced"])
@pytest.mark.parametrize(
    "then", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1), lambda logits: logits / 4]
)
@pytest.mark.slow
def test_apply_returns_the_rule_for_the_changed_model(then, method):
    model, splits = Tempered(then), [drawn(600) for _ in range(3)]
    data = SelMixDataModule.from_datasets(
        *(TensorDataset(s.features, s.labels) for s in splits), batch_size=200
    )
    found, features = compare(model, data, FLOOR, methods=method, refer=0.1), splits[2].features
    before = found.rule(method)(model(features) if method == "offsets" else features)
    rule = found.apply(model, method)
    after = rule(model(features))
    assert rule.takes == ("probabilities" if isinstance(then, nn.Softmax) else "logits")
    assert torch.equal(after.classes, before.classes) and torch.equal(
        after.referred, before.referred
    )
    assert torch.allclose(after.probabilities, before.probabilities, atol=1e-3)
    assert int(found.test[method].support.sum()) == int((~after.referred).sum())


@pytest.mark.parametrize("method", ["offsets", "dfr"])
@pytest.mark.slow
def test_a_saved_rule_decides_alike_and_refuses_other_outputs(method):
    validation, test = drawn(300), drawn(50)
    rule = compare_outputs(
        validation, FLOOR, class_names=["a", "b", "é"], refer=0.1, methods=method
    ).rule(method)
    rule.save("rule.json")
    opened = Rule.load("rule.json")
    assert opened == rule and all(map(torch.equal, opened(test), rule(test)))
    assert pickle.loads(pickle.dumps(rule)) == rule
    with open("rule.json", encoding="utf-8") as file:
        stored = json.load(file)
    assert (stored["objective"], stored["class_names"]) == ("accuracy", ["a", "b", "é"])
    assert stored["samples"]["validation"] == 300 and stored["version"]
    with pytest.raises(ValueError, match=f"takes 3 {rule.takes} for each sample, but got 4"):
        opened(torch.zeros(5, 4))
    for damaged, message in [
        ({**stored, "format_version": 99}, "Upgrade"),
        ({**stored, "bias": [0]}, "damaged"),
        ({**stored, "weight": None}, "damaged"),
        ([], "damaged"),
    ]:
        with open("other.json", "w") as file:
            json.dump(damaged, file)
        with pytest.raises(ValueError, match=message):
            Rule.load("other.json")


def test_a_group_whose_probabilities_are_off_is_named():
    """The logits are calibrated for a rate of one half. Two groups share it, or have 0.8 and 0.2."""
    labels, places = torch.arange(2000) % 2, torch.arange(2000) // 2 % 5
    logits = torch.randn(2000) + labels - 0.5
    even, uneven = (
        str(compare_outputs(Outputs(labels, logits=logits, groups=groups), methods="offsets"))
        for groups in (places == 0, (places == 0) ^ labels.bool())
    )
    assert "not within each group" not in even
    assert "not within each group" in uneven and (
        "share is 0.800" in uneven or "share is 0.200" in uneven
    )
