"""Several labels a sample, from a user's module and DataModule."""

from pathlib import Path

import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import (
    FaXDataModule,
    SelMixDataModule,
    SelMixFineTune,
    audit,
    compare,
    compare_focus,
    evaluate,
    evaluate_focus,
    evaluate_logits,
    fine_tune_head,
    focus,
)
from tests.support import trainer
from tests.tagging import NAMES, Tagger, Tags, biased_logits, tagged

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:Few (validation )?samples",
    "ignore:.*workers",
    "ignore:`pytorch_lightning` is imported",
)


class Squashing(Tagger):
    def forward(self, x):
        return self.head(x).sigmoid()

    def validation_step(self, batch, batch_idx):
        F.binary_cross_entropy(self(batch[0]), batch[1])


class Tempered(Tagger):
    def forward(self, x):
        return self.head(x) / 2


class Convolving(Tagger):
    def __init__(self):
        super().__init__()
        linear, self.head = self.head, nn.Conv1d(6, 4, 1)
        self.head.load_state_dict({"weight": linear.weight[..., None], "bias": linear.bias})

    def forward(self, x):
        return self.head(x[..., None])[..., 0]


@pytest.mark.parametrize("kind", [Tagger, Squashing])
def test_evaluate_finds_several_labels_after_batches_that_are_one_hot(kind):
    inputs, labels = tagged(200)
    order = (labels.sum(1) != 1).argsort(stable=True)
    batches = iter(DataLoader(TensorDataset(inputs[order], labels[order]), 8))
    assert evaluate(kind(), batches, "macro_f1") == evaluate_logits(
        biased_logits(inputs), labels, "macro_f1"
    )


def test_a_late_surprise_names_the_setting():
    labels = torch.eye(4).repeat(200, 1)
    labels[-1] = 1
    loader = DataLoader(TensorDataset(torch.randn(800, 6), labels), 200)
    with pytest.raises(ValueError, match="set `multilabel` to true"):
        evaluate(Tagger(), loader)
    assert evaluate(Tagger(), loader, multilabel=True).support.tolist() == [201, 201, 201, 200]


def test_evaluate_takes_groups_units_and_unknown_labels():
    inputs, labels = tagged(200)
    labels[::7, 1], labels[3], groups, units = (
        torch.nan,
        -1,
        torch.arange(200) % 2,
        torch.arange(200) // 4,
    )
    loader = DataLoader(TensorDataset(inputs, labels, groups), 64)
    found = evaluate(
        Tagger(), loader, "worst_group", group_key=2, drop_keys=2, keep_together=units
    )
    assert found == evaluate_logits(
        biased_logits(inputs), labels, "worst_group", groups=groups, keep_together=units
    )


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (Tagger, "threshold"),
        (Tagger, "refit"),
        (Squashing, "offsets"),
        (Tempered, "offsets"),
        (Convolving, "threshold"),
    ],
)
@pytest.mark.slow
def test_the_applied_model_and_both_rules_decide_as_was_scored(kind, method):
    model, data = kind(), Tags()
    comparison = compare(model, data, methods=method)
    inputs, labels = data.test_set.tensors
    assert comparison.test[method].value > comparison.test["as_is"].value
    assert comparison.test[method].class_names == tuple(NAMES)
    rule = comparison.rule(method)
    before = rule(inputs if rule.takes == "features" else model(inputs))
    after = comparison.apply(model, method)(model(inputs))
    assert comparison.test[method].value == pytest.approx(
        metrics.f1_score(labels, after.classes, average="macro")
    )
    assert torch.equal(before.classes, after.classes)
    assert torch.allclose(before.probabilities, after.probabilities, atol=1e-3)
    assert (
        evaluate(model, data.test_dataloader(), "macro_f1", datamodule=data)
        == comparison.test[method]
    )


def test_the_wrapper_settles_one_hot_rows():
    data = Tags()
    data.val_set = TensorDataset(data.val_set.tensors[0], torch.eye(4).repeat(100, 1))
    assert (
        compare(Tagger(), SelMixDataModule(data, multilabel=True), methods="offsets")
        .validation["as_is"]
        .multilabel
    )


@pytest.mark.parametrize("multilabel", [None, True])
def test_selmix_refuses_by_name(multilabel):
    with pytest.raises(ValueError, match=r"SelMix .*one class a sample"):
        fine_tune_head(Tagger(), SelMixDataModule(Tags(), multilabel=multilabel))
    with pytest.raises(ValueError, match=r"SelMix .*one class a sample"):
        trainer(SelMixFineTune()).fit(Tagger(), SelMixDataModule(Tags(), multilabel=multilabel))


def with_shortcut():
    """Column 5 gives the first label away, but not in the test data."""
    data = Tags()
    for inputs, labels in (data.train_set.tensors, data.val_set.tensors):
        inputs[:, 5] = 8 * labels[:, 0] - 4
    return FaXDataModule(data, focus=focus.Hide(columns=5))


def test_a_shortcut_is_seen_and_removed():
    model, data = Tagger(), with_shortcut()
    with torch.no_grad():
        model.head.weight[0, 5] = 3
    views = evaluate_focus(model, data, "macro_f1", split="val", views=("full", "swapped"))
    assert views["full"].f1[0] > 0.99 > 0.6 > views["swapped"].f1[0]
    assert "leans heavily" in str(views)
    comparison = compare(model, data)
    assert (comparison.best, comparison.view) == ("refit", "swapped")
    assert comparison.test["refit"].f1[0] > 0.85 > comparison.test["as_is"].f1[0]


def test_compare_focus_ranks_runs_by_label():
    comparison = compare_focus(
        Tagger,
        with_shortcut(),
        "macro_f1",
        runs=["plain", "mirroring"],
        seeds=2,
        make_trainer=lambda: trainer(max_epochs=4),
    )
    plain, mirroring = comparison.validation.values()
    assert mirroring.f1[0] > plain.f1[0] + 0.05
    assert comparison.intervals["plain"][0] < plain.value < comparison.intervals["plain"][1]
    assert "mirroring" in str(comparison)


def test_audit_finds_the_shortcut_a_failing_slice_and_wrong_labels():
    data, model = Tags(), Tagger()
    data.train_set, data.val_set = (
        TensorDataset(*tagged(800, seed, (6.0,) * 4)) for seed in (0, 1)
    )
    with torch.no_grad():
        model.head.bias.fill_(-6)
        model.head.weight[0] = torch.tensor([0, 0, 0, 0, 0, 3])
        model.head.weight[1, 4] = -4  # so anger is missed where column 4 is high
    data.test_set = TensorDataset(*tagged(100, 2, (6.0,) * 4))
    for inputs, labels in (data.val_set.tensors, data.test_set.tensors, data.train_set.tensors):
        inputs[:, 5] = 8 * labels[:, 0]
    labels[:12, 0], labels[20:60, 2] = 1 - labels[:12, 0], torch.nan
    found = audit(model, data, column_names=list("abcdef"), max_rows=5000)
    pulls = {part.name: part.pull for part in found.parts}
    assert pulls["the column f"] > 0.2 > 0.05 > abs(pulls.get("the column a", 0))
    assert ("anger", "e") in {(found.class_names[one.label], one.name[0]) for one in found.slices}
    first = found.suspect_labels[:10]
    assert len(first) == 10 and all(one.split == "train" and one.index < 12 for one in first)
    for one in first:
        given, suggested = ("joy", "not joy") if labels[one.index, 0] else ("not joy", "joy")
        assert (found.class_names[one.given], found.class_names[one.suggested]) == (
            given,
            suggested,
        )
    found.save("audit.html")
    assert "not joy" in Path("audit.html").read_text("utf-8")
