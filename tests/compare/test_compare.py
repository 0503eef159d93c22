import copy
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import (
    FaXDataModule,
    Outputs,
    SelMixDataModule,
    compare,
    evaluate,
    evaluate_focus,
    fine_tune_head,
    focus,
)
from lightning_fax._compare.problem import Problem
from lightning_fax._compare.remedies import ONE_CLASS_REMEDIES, Remedy
from lightning_fax._compare.retraining import Retraining
from lightning_fax._data.saved import saved_splits
from lightning_fax._model.head import Head
from lightning_fax._selmix import remedy
from lightning_fax.objectives import Constrained, PrecisionAtLeast, RecallAtLeast
from tests.selmix import test_models as models
from tests.selmix.test_wrapper import POOL, Exposing
from tests.support import Data, Net, blobs, condition, confusion_of, same_weights, trainer, weights

TEST = blobs([40, 50, 60], seed=2)


@pytest.fixture(autouse=True)
def short_selmix(monkeypatch):
    schedule = remedy.Schedule
    monkeypatch.setattr(remedy, "Schedule", lambda **given: schedule(**given | {"steps": 30}))


class Tested(Data):
    __test__ = False
    class_names = ("a", "b", "c")
    test_set = TEST

    def test_dataloader(self):
        return DataLoader(self.test_set, 64)


@pytest.mark.slow
def test_each_head_predicts_the_test_data_as_reported(capsys):
    model, training = Net(), Exposing(None)
    before, state, generator = weights(model), condition(model), torch.get_rng_state()
    found = compare(model, SelMixDataModule(Tested(training), unlabeled=POOL))
    assert list(found.validation) == [
        "as_is",
        "logit_adjustment",
        "offsets",
        "balanced",
        "refit",
        "dfr",
        "selmix",
    ]
    assert same_weights(weights(model), before) and condition(model) == state
    assert torch.equal(torch.get_rng_state(), generator)
    assert training.loads <= len(training) + 1
    assert "Remedies" in capsys.readouterr().err
    assert torch.equal(found.validation["as_is"].confusion, confusion_of(model, Data().val_set))
    assert found.test[found.best].value > found.test["as_is"].value + 0.05
    assert found.test[found.best].class_names == ("a", "b", "c")
    for name in reversed(found.validation):
        found.apply(model, name)
        assert torch.equal(found.test[name].confusion, confusion_of(model, TEST))
        if name in found.offsets:
            assert model.head.bias.tolist() == pytest.approx(
                (before["head.bias"] + torch.tensor(found.offsets[name])).tolist()
            )
    assert same_weights(weights(model), before)


@pytest.mark.parametrize("name", list(ONE_CLASS_REMEDIES)[1:])
@pytest.mark.slow
def test_a_held_fold_has_no_influence_on_its_head(name):
    start = Head(torch.randn(1, 6), torch.zeros(1))
    held = frozenset({1})
    x, y = blobs([50, 20]).tensors
    training = Outputs(y, features=x, groups=["other", "p", "q"] * 23 + ["other"])
    x, y = blobs([30, 22], 1).tensors
    objective = Constrained("worst_group", [RecallAtLeast(0.9, classes=1)])
    heads = []
    for _ in range(2):
        validation = Outputs(y, features=x, groups=["p", "q"] * 26)
        splits = saved_splits(validation, training, None, None, use_groups=True)
        assert splits.has_training_groups
        problem = Problem.of(objective, splits, start)
        head = ONE_CLASS_REMEDIES[name].fit(problem, Retraining(problem), held)
        heads.append({"weight": head.weight, "bias": head.bias})
        x = x.where(problem.usable(held)[:, None], -3 * x)
    assert same_weights(*heads)


def test_a_remedy_needs_only_its_entry_in_the_table(monkeypatch):
    def fit(problem, retraining, held):
        return problem.start.shifted(torch.tensor([0.0, 1.0, 2.0]))

    entry = Remedy("more for the later classes", fit, [], only_shifts=True)
    monkeypatch.setitem(ONE_CLASS_REMEDIES, "slope", entry)
    found = compare(model := Net(), Tested(), methods="slope")
    assert found.offsets["slope"] == pytest.approx((0, 1, 2))
    assert "The best method is slope (more for the later classes)" in str(found)
    assert found.apply(model).takes == "logits"
    assert torch.equal(found.test["slope"].confusion, confusion_of(model, TEST))


@pytest.mark.slow
def test_noise_is_not_mistaken_for_skill_and_test_data_has_no_say():
    """With more features than samples, a refit gets all of its own rows right."""
    torch.manual_seed(0)
    splits = [TensorDataset(torch.randn(200, 300), torch.arange(200) % 2) for _ in range(3)]
    model, methods = nn.Sequential(nn.Linear(300, 2)), ["offsets", "refit"]
    found = compare(
        model, SelMixDataModule.from_datasets(*splits, batch_size=100), methods=methods
    )
    alone = compare(
        model, SelMixDataModule.from_datasets(*splits[:2], batch_size=100), methods=methods
    )
    assert (alone.validation, alone.best, alone.test) == (found.validation, found.best, {})
    found.apply(model, "refit")
    assert (
        found.validation["refit"].value
        < 0.6
        < 0.7
        < evaluate(model, DataLoader(splits[1], 100)).value
    )


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(
    "floor",
    [
        RecallAtLeast(0.95, classes=1, confidence=None),
        PrecisionAtLeast(0.95, classes=1, confidence=None),
    ],
)
@pytest.mark.slow
def test_a_floor_that_a_threshold_can_meet_is_met(outputs, floor):
    model = nn.Sequential(nn.Linear(6, outputs))
    model[0].load_state_dict(
        {"weight": torch.eye(2, 6)[-outputs:], "bias": torch.tensor([0.0, -1.0])[-outputs:]}
    )
    data, objective = Data(blobs([150, 20]), blobs([150, 60], 1)), Constrained("accuracy", [floor])
    x, y = data.val_set.tensors
    margins = x[:, 1] - x[:, 0] * (outputs - 1)
    rate = (lambda hit: hit[y == 1]) if isinstance(floor, RecallAtLeast) else (lambda hit: y[hit])
    swept = max(
        ((margins >= t) == y).double().mean()
        for t in margins
        if rate(margins >= t).double().mean() >= 0.95
    )
    found = compare(model, data, objective, methods=["offsets", "refit"])
    assert found.floors_met == {
        "as_is": not found.validation["as_is"].violation,
        "offsets": True,
        "refit": True,
    }
    for name in ("offsets", "refit"):
        found.apply(tuned := copy.deepcopy(model), name)
        assert evaluate(tuned, data.val_dataloader(), objective).violation == 0
    report = fine_tune_head(model, data, objective, steps=50, verbose=False)
    assert torch.equal(report.best.confusion, evaluate(model, data.val_dataloader()).confusion)
    assert report.best.violation == 0 and report.best.value >= swept - 1e-9


class Convolution(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.last, self.activation = nn.Conv1d(6, 3, 1), activation
        self.last.load_state_dict(
            {"weight": torch.eye(3, 6)[..., None], "bias": torch.tensor([0, 0, -2.0])}
        )

    def forward(self, x):
        return self.activation(self.last(x[..., None])).mean(2)


def test_without_a_linear_head_the_logits_are_shifted():
    model, training = Convolution(nn.Identity()), Exposing(None)
    found = compare(model, Tested(training))
    assert list(found.validation) == ["as_is", "logit_adjustment", "offsets"]
    cause = "The last layer cannot be retrained, because only logits are available. The model has no nn.Linear."
    assert f"Left out: balanced, refit, dfr, selmix. {cause}" in str(found)
    for name in ("offsets", "logit_adjustment"):
        found.apply(model, name)
        assert torch.equal(found.test[name].confusion, confusion_of(model, TEST))
    with pytest.raises(
        ValueError, match=r"refit. cannot run\. The last layer cannot be retrained"
    ):
        compare(model, Tested(), methods="refit")


@pytest.mark.parametrize(
    "make", [lambda: Convolution(nn.ReLU()), models.Cosine, models.Functional]
)
@pytest.mark.slow
def test_offsets_that_no_bias_can_take_are_handed_over(make):
    model = make()
    before, found = weights(model), compare(model, Tested(), methods="offsets")
    offsets = torch.tensor(found.offsets["offsets"])
    shifted = evaluate(
        model, DataLoader(TEST, 64), forward=lambda model, batch: model(batch[0]) + offsets
    )
    assert torch.equal(shifted.confusion, found.test["offsets"].confusion)
    if make is not models.Functional:
        with pytest.raises(ValueError, match=r"Add `comparison.offsets\['offsets'\]`"):
            found.apply(model, "offsets")
        assert same_weights(weights(model), before)


@pytest.mark.slow
def test_what_cannot_run_is_left_out_with_its_reason():
    found = compare(Net(bias=False), Data(), lambda joint: joint.trace().item())
    assert list(found.validation) == ["as_is", "balanced", "refit", "dfr"]
    assert "logit_adjustment, offsets. The head has no bias" in found.notes[0]
    assert "selmix" in found.notes[1] and "no gradient" in found.notes[1]


@pytest.mark.parametrize(
    "labels", [(), (torch.full([150], -1),), None], ids=["none", "placeholders", "no data"]
)
def test_test_data_that_cannot_be_scored_is_left_out(labels):
    data = Tested()
    if labels is None:
        data.test_dataloader = lambda: open("missing.csv")  # noqa: SIM115
    else:
        data.test_set = TensorDataset(TEST.tensors[0], *labels)
    found = compare(Net(), data, methods="logit_adjustment")
    assert (found.test, found.best) == ({}, "logit_adjustment")
    assert found.notes[0].startswith("The test data is not scored.")


def test_apply_refuses_a_model_that_has_changed():
    model = Net()
    model.body[0].bias.data[6] = 100  # a large constant feature must not hide the change
    found = compare(model, Data(), methods="balanced")
    with torch.no_grad():
        model.body[0].weight.mul_(1.02)
    before = weights(model)
    with pytest.raises(ValueError, match="other features than the one that was compared"):
        found.apply(model)
    assert same_weights(weights(model), before)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Data(), {"methods": ["refits"]}, "Choose one of: as_is, logit_adjustment"),
        (Data(), {"methods": "reweighted"}, "needs groups"),
        (Data(), {"objective": "worst_group"}, "the data has none"),
        (Data(), {"head": "last"}, "no nn.Linear named"),
        (Data(val=blobs([2, 2, 2])), {}, "8 validation samples"),
    ],
)
def test_mistakes_stop_it_before_the_long_pass(data, options, message):
    data.train_set = Exposing(None)
    with pytest.raises(ValueError, match=message):
        compare(Net(), data, **options)
    assert data.train_set.loads == 0


def test_a_cache_that_cannot_fit_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10_000))
    with pytest.raises(ValueError, match="The cache of 8 features"):
        compare(Net(), Data(dataset := Exposing(None)))
    assert dataset.loads == 0


def test_a_hugging_face_classifier_brings_its_names():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 16,
    }
    config = transformers.BertConfig(
        vocab_size=9, id2label={0: "no", 1: "yes"}, initializer_range=0.5, **sizes
    )
    model = transformers.BertForSequenceClassification(config)
    rows = [
        {"input_ids": torch.full([3], n % 8), "attention_mask": torch.ones(3), "labels": n % 2}
        for n in range(64)
    ]
    data = SelMixDataModule.from_datasets(
        rows * 3, rows, batch_size=32, input_key="input_ids", target_key="labels"
    )
    found = compare(
        model,
        data,
        Constrained("accuracy", [RecallAtLeast(0.9, classes="yes")]),
        methods="balanced",
    )
    found.apply(model)
    assert found.validation[found.best].class_names == ("no", "yes")
    assert (
        model.eval()(torch.arange(8)[:, None].expand(8, 3)).logits.argmax(1).tolist() == [0, 1] * 4
    )


def tagged(seed, honest=True):
    """The last column is the label, or else noise of the same kind."""
    x, y = blobs([150, 150], seed).tensors
    tags = y if honest else torch.arange(len(y)) % 2
    return TensorDataset(torch.cat([x[:, :5], 8.0 * tags[:, None] - 4], 1), y)


def leaning():
    model = nn.Sequential(nn.Linear(6, 2, bias=True))
    model[0].load_state_dict(
        {
            "weight": torch.tensor([[0.2, 0, 0, 0, 0, 0], [0, 0.2, 0, 0, 0, 1]]),
            "bias": torch.zeros(2),
        }
    )
    return model


@pytest.mark.parametrize("run", ["compare", "fine_tune_head"])
@pytest.mark.slow
def test_a_focus_repairs_a_model_that_has_learned_the_shortcut(run):
    model = leaning()
    data = FaXDataModule(Data(tagged(0), tagged(1)), focus=focus.Hide(columns=[5]))
    start = evaluate_focus(model, data, split="val", views=["full", "swapped"])
    if run == "compare":
        found = compare(model, SelMixDataModule(data), "accuracy", methods=["balanced", "selmix"])
        assert (found.validation["as_is"], found.views["full"]["as_is"]) == (
            start["swapped"],
            start["full"],
        )
        found.apply(model)
    else:
        found = fine_tune_head(model, data, "accuracy", steps=50, verbose=False)
        assert found.start == start["swapped"]
        assert found.best == evaluate_focus(model, data, split="val", views="swapped")["swapped"]
    assert "swapped view" in str(found)
    assert start["swapped"].value < 0.6
    assert confusion_of(model, tagged(2, honest=False), 2).trace() / 300 > 0.85


def test_a_focus_that_mixes_samples_is_not_used():
    mixing = FaXDataModule(Data(), focus=focus.MixUp(3))
    assert compare(Net(), mixing, methods="offsets") == compare(Net(), Data(), methods="offsets")


def test_half_precision_heads_are_scored_as_they_will_be_stored():
    model = Net().to(torch.bfloat16)
    found = compare(model, Tested(), methods="refit", trainer=trainer(precision="bf16-true"))
    found.apply(model, "refit")
    assert model.head.weight.dtype == torch.bfloat16
    assert (confusion_of(model, TEST) - found.test["refit"].confusion).abs().sum() <= 2


def at_sites(seed, every):
    """The last column shows the site, which goes with the label but for one sample in ``every``."""
    x, y = blobs([150, 150], seed).tensors
    sites = y ^ (torch.arange(len(y)) % every == 0)
    return TensorDataset(torch.cat([x[:, :5], 8.0 * sites[:, None] - 4], 1), y, sites)


def worst_cell(model, dataset):
    x, y, sites = dataset.tensors
    hits = (model(x).argmax(1) == y).double()
    return min(float(hits[(y == k) & (sites == g)].mean()) for k in (0, 1) for g in (0, 1))


@pytest.mark.slow
def test_groups_steer_every_remedy():
    model, splits = leaning(), (at_sites(0, 10), at_sites(1, 2), at_sites(2, 2))
    data = SelMixDataModule.from_datasets(
        *splits, batch_size=64, group_key=2, group_names=["north", "south"]
    )
    found = compare(model, data, "worst_group")
    assert list(found.validation) == list(ONE_CLASS_REMEDIES)
    assert list(found.test["dfr"].groups) == ["north", "south"]
    assert "worst cell" in str(found)
    for name in ("balanced", "reweighted", "refit", "dfr", "selmix"):
        found.apply(model, name)
        assert found.test[name].value == pytest.approx(worst_cell(model, splits[2]))
        assert found.test[name].value > 0.75 > found.test["offsets"].value + 0.5
    report = fine_tune_head(model := leaning(), data, "worst_group", steps=50, verbose=False)
    assert report.best.value == pytest.approx(worst_cell(model, splits[1]))
    assert worst_cell(model, splits[2]) > 0.75


@pytest.mark.slow
def test_groups_in_the_validation_data_alone_are_enough():
    model, splits = leaning(), (at_sites(0, 300), at_sites(1, 2), at_sites(2, 2))
    bare, groups = (
        (TensorDataset(*split.tensors[:2]) for split in splits),
        {"val": splits[1].tensors[2]},
    )
    found = compare(
        model, SelMixDataModule.from_datasets(*bare, batch_size=64, groups=groups), "worst_group"
    )
    assert ("reweighted" in found.validation, found.test) == (False, {})
    assert "It has no groups" in str(found)
    found.apply(model)
    assert worst_cell(model, splits[2]) > 0.75


def test_sites_that_training_never_saw_steer_by_class():
    train, validation = (
        TensorDataset(*at_sites(n, 2).tensors[:2], at_sites(n, 2).tensors[2] + 2 * n)
        for n in (0, 1)
    )
    data = SelMixDataModule.from_datasets(train, validation, batch_size=64, group_key=2)
    assert "Only the training data has the groups 0; 1." in str(
        compare(leaning(), data, "worst_group", methods="selmix")
    )
    with pytest.warns(UserWarning, match="So training balances the classes"):
        fine_tune_head(leaning(), data, "worst_group", steps=5, verbose=False)


def test_dfr_is_left_out_where_it_would_erase_a_class():
    data = SelMixDataModule(Data(val=blobs([30, 30])), groups={"val": [0, 1] * 30})
    with pytest.raises(ValueError, match="never predict the classes"):
        compare(Net(), data, methods="dfr")


@pytest.mark.parametrize("run", ["compare", "fine_tune_head"])
@pytest.mark.slow
def test_a_floor_holds_under_mixed_precision(run):
    model, data, half = (
        Net(2),
        Data(blobs([60, 20]), blobs([600, 600], 1)),
        trainer(precision="bf16-mixed"),
    )
    for floor in (0.85, 0.9, 0.95):
        objective = Constrained("accuracy", [RecallAtLeast(floor, classes=1)])
        if run == "compare":
            compare(
                tuned := copy.deepcopy(model), data, objective, methods="offsets", trainer=half
            ).apply(tuned)
        else:
            fine_tune_head(tuned := copy.deepcopy(model), data, objective, steps=5, trainer=half)
        assert (
            evaluate(tuned, DataLoader(data.val_set, 1000), objective, trainer=half).violation == 0
        )


class Bare(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.weight, self.then = nn.Parameter(100 * torch.eye(2, 6)), then

    def forward(self, x):
        return self.then(x @ self.weight.T)


def test_small_offsets_and_probabilities_do_not_pass_unseen():
    data = Data(blobs([60, 20]), blobs([150, 150], 1))
    found = compare(
        model := Bare(lambda logits: logits),
        data,
        Constrained("accuracy", [RecallAtLeast(0.95, classes=1)]),
        methods="offsets",
    )
    with pytest.raises(ValueError, match="No bias of this model"):
        found.apply(model, "offsets")
    squashed = compare(Bare(lambda logits: logits.diff().sigmoid()), data, methods="as_is")
    assert torch.equal(squashed.validation["as_is"].confusion, found.validation["as_is"].confusion)


def test_a_function_that_is_undefined_for_some_candidates_still_works():
    def precision(joint):
        return joint[1, 1] / joint[:, 1].sum()

    data = Data(blobs([3, 300]), blobs([100, 20], 1))
    found = compare(Net(2), data, precision, methods=["logit_adjustment"])
    assert found.validation["logit_adjustment"].value >= found.validation["as_is"].value - 0.2
