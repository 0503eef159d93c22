"""A rule is a fixed function of one row: it knows what it takes, and matches named columns by name."""

import copy
import itertools
import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, f1_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import Outputs, Rule, compare, compare_outputs, evaluate_logits
from lightning_fax._commands import export_formats
from lightning_fax._commands.export import _Deciding
from lightning_fax.objectives import Constrained, RecallAtLeast
from tests.support import ROOT, Data, Net

pytestmark = [
    pytest.mark.filterwarnings("ignore:Few (validation )?samples"),
    pytest.mark.usefixtures("short_searches"),
]

NAMES = np.array(["ant", "bee", "cat"])
FLOOR = Constrained("accuracy", [RecallAtLeast(0.9, classes=1, confidence=None)])


def drawn(task, size=200):
    """Return labels and logits. The first rows could be taken for probabilities."""
    if task == "tags":
        labels = (torch.rand(size, 3) < 0.3).long()
        logits = torch.randn(size, 3) + 2 * labels - 2
    elif task == "single":
        labels = (torch.rand(size) < 0.3).long()
        logits = torch.randn(size, 1) + 2 * labels[:, None] - 2
    else:
        labels = torch.randint(task, (size,))
        logits = torch.randn(size, task) + 2 * torch.eye(task)[labels] - torch.arange(task)
    logits[:3] = torch.randn(3, logits.shape[1]).softmax(1)
    logits[3] = torch.eye(logits.shape[1])[-1]
    return labels, logits


def squashed(task, logits):
    return logits.sigmoid() if task in ("tags", "single") else logits.softmax(1)


FORMS = {
    "logits": lambda task, logits: logits,
    "probabilities": squashed,
    "rounded probabilities": lambda task, logits: squashed(task, 3 * logits).round(decimals=3),
    "features": lambda task, logits: torch.cat([logits, torch.randn(len(logits), 2)], 1),
}


def assert_alike(found, expected):
    assert torch.equal(found.classes, expected[0])
    assert torch.allclose(found.probabilities, expected[1], atol=1e-5)
    assert torch.equal(found.referred, expected[2])


@pytest.mark.parametrize(
    ("task", "form"), list(itertools.product(["single", 2, 3, "tags"], FORMS))
)
def test_a_row_gets_one_answer_alone_in_any_batch_after_saving_and_as_exported(task, form):
    takes = form.split()[-1]
    labels, logits = drawn(task)
    field = "features" if takes == "features" else "logits"
    method = {"logits": "offsets", "features": "refit" if task == "tags" else "dfr"}[field]
    outputs = Outputs(labels, **{field: FORMS[form](task, logits)})
    train = outputs[:100] if method == "refit" else None
    rule = compare_outputs(outputs[100:], train=train, methods=method, refer=0.2).rule(method)
    assert rule.takes == takes

    rows = FORMS[form](task, drawn(task, 60)[1])
    whole = rule(rows)
    rule.save("rule.json")
    opened = Rule.load("rule.json")
    in_range = ((rows >= 0) & (rows <= 1)).all(1).nonzero()[:, 0]
    shuffled = torch.randperm(60)
    for batch in [
        *torch.arange(20)[:, None],
        torch.arange(4),
        in_range,
        torch.arange(0),
        *shuffled.split(7),
    ]:
        expected = [part[batch] for part in whole]
        assert_alike(rule(rows[batch]), expected)
        assert_alike(opened(rows[batch].numpy()), expected)
    assert_alike(rule(Outputs(labels[:3], **{field: rows[:3]})), [part[:3] for part in whole])

    if field == "logits":  # a rule that takes features is exported as the model's head
        example = {"outputs": rows[:3]}
        deciding = _Deciding(nn.Identity(), rule, example, head_name=None)
        program = export_formats.traced(deciding, [example])
        for batch in (slice(3, 4), slice(None)):
            _, probabilities, referred = program.module()(rows[batch])
            assert torch.allclose(probabilities, whole.probabilities[batch], atol=1e-5)
            assert torch.equal(referred, whole.referred[batch])


def rule_from(labels, values, **options):
    outputs = Outputs(labels, logits=values, **options)
    return compare_outputs(outputs, methods="offsets").rule("offsets")


def test_outputs_that_cannot_be_of_the_stored_kind_are_refused():
    labels, logits = drawn(2)
    of_logits, of_softmax = rule_from(labels, logits), rule_from(labels, logits.softmax(1))
    for rule, values, message in [
        (of_logits, logits.softmax(1), "takes logits, but these rows are a softmax"),
        (of_logits, logits[:, 1], "takes 2 logits for each sample, but got 1"),
        (rule_from(labels, logits.diff()), logits, "takes 1 logits for each sample, but got 2"),
        (of_softmax, logits, r"takes probabilities, but some values lie outside \[0, 1\]"),
        (of_softmax, logits.sigmoid(), "do not sum to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            rule(values)


def test_one_column_of_probabilities_says_what_two_do():
    labels, logits = drawn(2)
    both = logits.softmax(1)
    expected = rule_from(labels, both)(both)
    for made_from, given in itertools.product([both, both[:, 1]], repeat=2):
        assert torch.equal(rule_from(labels, made_from)(given).classes, expected.classes)


def test_the_user_can_say_that_values_in_range_are_logits():
    labels = torch.arange(100) % 2
    values = 0.1 + 0.6 * labels + 0.2 * torch.rand(100)
    assert evaluate_logits(values, labels, "accuracy").value == 1
    assert evaluate_logits(values, labels, "accuracy", probabilities=False).value == 0.5
    assert rule_from(labels, values, probabilities=False).takes == "logits"


def test_an_old_rule_reads_a_softmax_as_it_did_and_a_single_logit_as_a_logit():
    def stored(name):
        path = ROOT / "tests" / "stored" / "release-3" / f"{name}.json"
        return Rule.load(path), torch.tensor(json.loads(path.read_text())["bias"])

    rule, bias = stored("rule-logits")
    logits = torch.randn(200, 3)
    for values in (logits, logits.softmax(1)):
        assert torch.equal(rule(values).classes, (logits + bias).argmax(1))
    binary, _ = stored("rule-binary")
    assert_alike(binary([1.0]), [part[:1] for part in binary([1.0, -3.0])])


def test_exact_zeros_calibrate_as_well_as_clipped_ones():
    rng = np.random.default_rng(1)
    labels = rng.integers(2, size=3300)
    inputs = rng.normal(size=(3300, 4)) + 1.2 * labels[:, None]
    forest = RandomForestClassifier(10, random_state=0).fit(inputs[:300], labels[:300])
    votes = forest.predict_proba(inputs)
    held, test = slice(300, 1300), slice(1300, None)
    clipped = np.log(votes.clip(0.02)) @ [[-1], [1]]
    peer = LogisticRegression().fit(clipped[held], labels[held]).predict_proba(clipped[test])
    found = rule_from(labels[held], votes[held])(votes[test]).probabilities
    assert (votes == 0).mean() > 0.2
    ours, theirs = (brier_score_loss(labels[test], p[:, 1]) for p in (found.numpy(), peer))
    assert ours < theirs + 0.001


@pytest.mark.parametrize("labels_as", ["indices", "names", "one-hot table", "tags"])
def test_named_columns_are_matched_by_name(labels_as):
    labels, logits = drawn("tags" if labels_as == "tags" else 3)
    decided = (logits > 0).long() if labels_as == "tags" else logits.argmax(1)
    right = f1_score(labels, decided, average="macro")
    table = pd.DataFrame(logits.numpy(), columns=NAMES)
    moved = table[["bee", "cat", "ant"]]
    if labels_as == "names":
        labels = NAMES[labels]
    elif labels_as != "indices":
        flags = labels if labels.ndim == 2 else torch.eye(3)[labels]
        labels = pd.DataFrame(flags.numpy(), columns=NAMES)[["cat", "ant", "bee"]]
    own, other = Outputs(labels, logits=table), Outputs(labels, logits=moved)
    plain = {"objective": "macro_f1", "methods": "as_is"}

    # Doubled logits decide alike, and are not taken for the validation rows over again.
    found = compare_outputs(own, test=Outputs(labels, logits=2 * moved), **plain)
    renamed = compare_outputs(other, class_names=NAMES, **plain)
    scores = [found.validation["as_is"], found.test["as_is"], renamed.validation["as_is"]]
    scores.append(evaluate_logits(moved, labels, "macro_f1", class_names=NAMES))
    assert [one.value for one in scores] == pytest.approx([right] * 4)
    for rule, given in itertools.product([found.rule(), renamed.rule()], [moved, other, logits]):
        assert torch.equal(rule(given).classes.long(), decided)
    with pytest.raises(ValueError, match=r"columns of the logits \(bee; cat; dog\) do not match"):
        found.rule()(moved.rename(columns={"ant": "dog"}))


def test_named_features_are_matched_by_name():
    labels, logits = drawn(3)
    table = pd.DataFrame(logits.numpy(), columns=["age", "mass", "length"])
    moved = table[["length", "age", "mass"]]
    test = Outputs(labels[100:], features=moved[100:])
    found = compare_outputs(Outputs(labels[:100], features=table[:100]), test=test, methods="dfr")
    decided = found.rule()(logits)
    assert_alike(found.rule()(moved), decided)
    assert found.test["dfr"].confusion.trace() == (decided.classes == labels)[100:].sum()


def test_every_rule_predicts_as_was_scored_before_and_after_apply():
    model, data = Net(), Data()
    inputs, labels = data.test_rows.tensors
    found = compare(model, data, FLOOR, methods=["offsets", "balanced"])
    earlier = found.rule("offsets")
    found.apply(copy.deepcopy(model), "balanced")  # the compared model is as it was
    for applied in (None, "offsets", "balanced"):
        if applied:
            found.apply(model, applied)
        for method, scores in found.test.items():
            classes = found.rule(method).predict(model, inputs).classes
            assert torch.equal((3 * labels + classes).bincount().view(3, 3), scores.confusion), (
                applied,
                method,
            )
    assert model.training and not model.head._forward_hooks
    with pytest.raises(ValueError, match="before `apply` is for the unchanged model"):
        earlier.predict(model, inputs)


@pytest.mark.parametrize("head", [nn.Linear(3, 3), nn.Conv1d(3, 3, 1)], ids=["linear", "other"])
def test_a_second_comparisons_rule_allows_for_the_offsets_that_the_model_holds(head):
    labels, logits = drawn(3)
    head.load_state_dict({"weight": torch.eye(3).view_as(head.weight), "bias": torch.zeros(3)})
    inputs = logits if isinstance(head, nn.Linear) else logits[..., None]
    model, loader = (
        nn.Sequential(head, nn.Flatten()),
        DataLoader(TensorDataset(inputs, labels), 100),
    )
    first = compare(model, loader, FLOOR, methods="offsets").apply(model, "offsets")
    second = compare(model, loader, FLOOR, methods="offsets")
    assert head.bias.any()
    assert_alike(second.rule("offsets").predict(model, inputs), first.predict(model, inputs))
    assert torch.equal(second.rule("as_is").predict(model, inputs).classes, logits.argmax(1))


def test_predict_takes_a_tokenizers_mapping_and_an_embedder():
    class Keywords(Net):
        def forward(self, x, scale=1):
            return super().forward(x * scale)

    model, (inputs, labels) = Keywords().eval(), Data().val_set.tensors
    features = model.body(inputs).detach()
    rule = compare_outputs(Outputs(labels, features=features), methods="dfr").rule()
    assert_alike(rule.predict(model, {"x": inputs / 2, "scale": 2}), rule(features))
    assert_alike(rule.predict(model.body, inputs), rule(features))


def test_predict_refuses_a_model_whose_step_changes_its_outputs():
    class Lifting(Net):
        def validation_step(self, batch, batch_idx):
            return {"logits": self(batch[0]) + torch.tensor([0, 0, 2.0])}

    model = Lifting()
    rule = compare(model, Data().val_dataloader(), methods="offsets").rule()
    with pytest.raises(ValueError, match="values that `validation_step` decides by"):
        rule.predict(model, torch.zeros(2, 6))


@pytest.mark.parametrize("distance", [-1000, 8, 100])
def test_a_threshold_far_from_all_rows_is_found(distance):
    labels = torch.arange(200) % 2
    scores = torch.randn(200, 1) / 2 + labels[:, None] - 0.5
    model = nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.tensor([distance])})
    loader = DataLoader(TensorDataset(scores, labels), 100)
    compare(model, loader, "accuracy", methods="offsets").apply(model)
    best = ((scores[:, 0] > 0) == labels).float().mean()
    assert ((model(scores)[:, 0] > 0) == labels).float().mean() > best - 0.02
