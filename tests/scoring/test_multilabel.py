"""Several labels a sample, on saved outputs. scikit-learn is the oracle."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from lightning_fax import (
    Comparison,
    ObjectiveMetric,
    Outputs,
    Rule,
    Scores,
    compare_outputs,
    evaluate_logits,
)
from lightning_fax import objectives as o
from lightning_fax._compare.logistic import Solver, head_of_zeros
from lightning_fax._data.task import Tags
from tests.tagging import NAMES, biased_logits, tagged

X, Y = tagged(600)
LOGITS = biased_logits(X)
TEST_X, TEST_Y = tagged(4000, seed=1)
TEST = Outputs(TEST_Y, logits=biased_logits(TEST_X))
ORACLES = {
    "macro_f1": ("macro_f1", lambda y, p: metrics.f1_score(y, p, average="macro")),
    "micro_f1": ("micro_f1", lambda y, p: metrics.f1_score(y, p, average="micro")),
    "f2": (o.MacroFBeta(2), lambda y, p: metrics.fbeta_score(y, p, beta=2, average="macro")),
    "mean_recall": ("mean_recall", lambda y, p: metrics.recall_score(y, p, average="macro")),
    "min_recall": ("min_recall", lambda y, p: metrics.recall_score(y, p, average=None).min()),
    "precision": (
        o.Precision(["joy", 3]),
        lambda y, p: metrics.precision_score(y, p, labels=[0, 3], average="macro"),
    ),
    "recall": (o.Recall("anger"), lambda y, p: metrics.recall_score(y[:, 1], p[:, 1])),
    "specificity": (
        o.Specificity("pride"),
        lambda y, p: metrics.recall_score(y[:, 3], p[:, 3], pos_label=0),
    ),
    "accuracy": ("accuracy", lambda y, p: 1 - metrics.hamming_loss(y, p)),
}


def compared(objective="macro_f1", labels=Y, logits=LOGITS, test=TEST, **options):
    own = {key: options.pop(key) for key in ("groups", "keep_together") if key in options}
    return compare_outputs(
        Outputs(labels, logits=logits, **own), objective, test=test, class_names=NAMES, **options
    )


@pytest.mark.parametrize(("objective", "oracle"), ORACLES.values(), ids=ORACLES)
def test_scores_equal_scikit_learns(objective, oracle):
    expected = oracle(Y.numpy(), (LOGITS > 0).numpy())
    scores = evaluate_logits(LOGITS, Y, objective, class_names=NAMES)
    assert scores.value == pytest.approx(expected)
    assert scores.confusion.tolist() == metrics.multilabel_confusion_matrix(Y, LOGITS > 0).tolist()
    metric = ObjectiveMetric(objective, 4, class_names=NAMES)
    for rows in torch.arange(600).split(128):
        metric.update(LOGITS[rows], Y[rows])
    assert float(metric.compute()) == pytest.approx(expected)


@pytest.mark.parametrize("unknown", [float("nan"), -1])
@pytest.mark.slow
def test_an_unknown_label_is_left_out_for_that_label_only(unknown):
    labels, hidden = Y.clone(), torch.randn(Y.shape) > 0.5
    labels[hidden] = unknown
    scores = evaluate_logits(LOGITS, labels, "macro_f1")
    expected = [
        metrics.f1_score(Y[~rows, k], LOGITS[~rows, k] > 0) for k, rows in enumerate(hidden.T)
    ]
    assert scores.f1.tolist() == pytest.approx(expected)
    moved = compared(labels=labels, logits=LOGITS.where(~hidden, LOGITS.roll(1, 0)))
    assert moved.offsets["offsets"] == pytest.approx(
        compared(labels=labels).offsets["offsets"], abs=0.15
    )
    assert compared(labels=labels).validation["as_is"].f1.tolist() == pytest.approx(expected)


def test_tables_probabilities_and_decisions_are_read_alike():
    expected = evaluate_logits(LOGITS, Y, "macro_f1", class_names=NAMES)
    assert (
        evaluate_logits(
            LOGITS.sigmoid().numpy(), pd.DataFrame(Y.bool(), columns=NAMES), "macro_f1"
        )
        == expected
    )
    assert (
        evaluate_logits(LOGITS.tolist(), Y.int().tolist(), "macro_f1", class_names=NAMES)
        == expected
    )
    for outputs in (LOGITS.sigmoid(), (LOGITS > 0).long()):
        assert float(ObjectiveMetric("macro_f1", 4)(outputs, Y.long())) == pytest.approx(
            expected.value
        )
    assert Scores.from_dict(json.loads(json.dumps(expected.to_dict()))) == expected
    assert "macro F1 0." in str(expected)


def test_one_hot_rows_mean_one_class_unless_told_otherwise():
    one_hot = torch.eye(4)[Y.argmax(1)]
    assert not evaluate_logits(LOGITS, one_hot).multilabel
    assert evaluate_logits(LOGITS, one_hot, multilabel=True).multilabel
    metric = ObjectiveMetric("macro_f1", 4)
    metric.update(LOGITS, one_hot)
    assert metric.scores() == evaluate_logits(LOGITS, one_hot, "macro_f1")
    metric.update(LOGITS, Y)  # the earlier batch now counts by label too
    assert metric.scores() == evaluate_logits(
        LOGITS.repeat(2, 1), torch.cat([one_hot, Y]), "macro_f1"
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evaluate_logits(LOGITS, Y, o.CostMatrix(torch.eye(4))), "`CostMatrix` needs"),
        (lambda: evaluate_logits(LOGITS, Y, torch.trace), "`trace` needs"),
        (lambda: compared("mean_recall_coverage"), "`CoverageAtLeast` needs"),
        (lambda: ObjectiveMetric("min_coverage", 4, multilabel=True), "`MinCoverage` needs"),
        (lambda: compared(methods="selmix"), "'selmix' cannot run. It needs one class"),
        (
            lambda: compared(labels=Y.argmax(1), test=None, methods="threshold"),
            "for several labels",
        ),
        (lambda: evaluate_logits(LOGITS, 2 * Y - 1), "No label is ever 0"),
        (lambda: evaluate_logits(LOGITS[:, :3], Y), "4 labels a sample, and the model has 3"),
        (lambda: Outputs(Y * 0.9, multilabel=True), "holds 0, 1, or NaN"),
        (lambda: Outputs([["a"], ["a", "b"]]), "MultiLabelBinarizer"),
        (lambda: compared(test=Outputs(torch.eye(4), logits=torch.eye(4))), "multilabel=True"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_groups_are_scored_apart_and_may_overlap():
    groups, oracle = torch.arange(600) % 3, ORACLES["macro_f1"][1]
    scores = evaluate_logits(LOGITS, Y, "macro_f1", groups=groups)
    assert scores.groups["1"].value == pytest.approx(oracle(Y[1::3], LOGITS[1::3] > 0))
    flags = torch.stack([groups > 0, groups < 2], 1)
    worst = evaluate_logits(LOGITS, Y, "worst_group", groups=flags, overlapping_groups=True)
    recalls = [metrics.recall_score(Y[rows], LOGITS[rows] > 0, average=None) for rows in flags.T]
    assert worst.value == pytest.approx(np.min(recalls))
    assert "in 1" in str(worst)
    metric = ObjectiveMetric("macro_f1", 4, group_names=[0, 1, 2])
    metric.update(LOGITS, Y, groups)
    assert metric.scores() == scores


@pytest.mark.parametrize("name", ["macro_f1", "micro_f1", "f2", "accuracy"])
def test_a_threshold_for_each_label_comes_near_the_best_possible(name):
    objective, oracle = ORACLES[name]
    comparison = compared(objective)
    assert (list(comparison.validation), comparison.best) == (
        ["as_is", "threshold", "offsets"],
        "offsets",
    )
    assert len(set(comparison.offsets["threshold"])) == 1
    found = oracle(TEST_Y.numpy(), comparison.rule()(TEST).classes.numpy())
    assert found == pytest.approx(comparison.test["offsets"].value)
    assert (
        found
        > max(oracle(TEST_Y.numpy(), (TEST_X[:, :4] > cut).numpy()) for cut in (1.5, 1.75, 2))
        - 0.04
    )
    low, high = comparison.intervals["offsets"]
    assert low - 0.02 < found < high + 0.02


def test_thresholds_do_not_flatter_noise():
    labels, logits = (torch.rand(2400, 30) < 0.05).float(), torch.randn(2400, 30)
    comparison = compare_outputs(
        Outputs(labels[:400], logits=logits[:400]), test=Outputs(labels[400:], logits=logits[400:])
    )
    assert comparison.validation["offsets"].objective == "macro F1"
    assert comparison.estimate == pytest.approx(comparison.test[comparison.best].value, abs=0.015)


def test_a_label_that_cannot_meet_its_requirement_is_named_and_sinks_no_other():
    (inputs, labels), (test_inputs, test_labels) = (
        tagged(3000, seed, (4.0, 4.0, 0.0, 4.0)) for seed in (2, 3)
    )
    labels[:, 3] = test_labels[:, 3] = 0
    objective = o.Constrained("mean_recall", [o.PrecisionAtLeast(0.9, confidence=0.95)])
    test = Outputs(test_labels, logits=biased_logits(test_inputs))
    comparison = compared(objective, labels, biased_logits(inputs), test)
    verdicts = {
        "precision of joy": "holds",
        "precision of anger": "holds",
        "precision of grief": "missed",
    }
    assert comparison.requirements == verdicts
    decided = comparison.rule()(test).classes
    assert metrics.precision_score(test_labels, decided, average=None, labels=[0, 1]).min() >= 0.9
    assert metrics.recall_score(test_labels, decided, average=None, labels=[0, 1]).min() >= 0.95
    text = " ".join(str(comparison).split())
    assert "Of 3 requirements on the validation data, 1 is missed and 2 hold." in text
    assert "no sample of these labels, so they cannot be tuned: pride." in text
    assert "Precision of joy is at least 0.9 on data like your validation data" in text
    assert (
        Comparison.from_dict(json.loads(json.dumps(comparison.to_dict()))).requirements == verdicts
    )


@pytest.mark.parametrize(
    ("floor", "oracle"),
    [
        (
            o.RecallAtLeast(0.97, classes="grief", confidence=None),
            lambda p: metrics.recall_score(Y[:, 2], p[:, 2]),
        ),
        (
            o.AtLeast(o.Specificity("joy"), 0.97, confidence=0.9),
            lambda p: 1 - p[Y[:, 0] == 0, 0].float().mean(),
        ),
        (
            o.AtLeast(o.Precision(), 0.97, confidence=None),
            lambda p: metrics.precision_score(Y, p, average="macro"),
        ),
        (
            o.RecallAtLeast(0.97, groups="each", confidence=None),
            lambda p: metrics.recall_score(Y[::2], p[::2], average=None).min(),
        ),
    ],
    ids=["one label", "with confidence", "across labels", "in each group"],
)
def test_other_requirements_are_met_and_only_just(floor, oracle):
    comparison = compared(
        o.Constrained("macro_f1", [floor]),
        test=None,
        groups=torch.arange(600) % 2,
        methods="offsets",
    )
    # All thresholds together can fit a mean over the labels, which the unseen rows then miss.
    spans_labels = comparison.validation["offsets"].constraints[0].label is None
    assert comparison.floors_met["offsets"] != spans_labels
    assert 0.97 <= oracle(comparison.rule("offsets")(LOGITS).classes) <= 1
    assert comparison.validation["offsets"].value > 0.6


def test_the_method_that_comes_nearest_wins_where_no_requirement_is_met():
    inputs, labels = tagged(300, signal=(1.0, 1.0, 1.0, 1.0))
    objective = o.Constrained("mean_recall", [o.PrecisionAtLeast(0.95, confidence=0.95)])
    assert compared(objective, labels, biased_logits(inputs), None).best == "offsets"


def test_recall_alone_gets_a_warning():
    inputs, labels = tagged(600, signal=(1.0, 1.0, 1.0, 1.0))
    text = " ".join(str(compared("min_recall", labels, biased_logits(inputs), None)).split())
    assert "Recall alone is highest that way" in text


def test_copies_of_a_sample_count_as_one():
    objective = o.Constrained("macro_f1", [o.PrecisionAtLeast(0.5, confidence=0.95)])
    rows = torch.arange(600).repeat(5)
    once, copied = (
        evaluate_logits(LOGITS, Y, objective),
        evaluate_logits(LOGITS[rows], Y[rows], objective, keep_together=rows),
    )
    assert [c.bound for c in copied.constraints] == pytest.approx(
        [c.bound for c in once.constraints]
    )
    assert torch.allclose(copied.interval, once.interval)
    comparison = compared(labels=Y[rows], logits=LOGITS[rows], keep_together=rows, methods="as_is")
    assert (comparison.details.problem.folds.view(5, -1).diff(dim=0) == 0).all()
    assert comparison.intervals["as_is"] == pytest.approx(
        compared(methods="as_is").intervals["as_is"], abs=0.01
    )


def test_intervals_agree_with_the_spread_over_new_data():
    values = [
        evaluate_logits(biased_logits(x), y, "macro_f1").value
        for x, y in map(tagged, [600] * 100, range(100))
    ]
    comparison = compared(methods="as_is")
    low, high = comparison.intervals["as_is"]
    assert (high - low) / 4 == pytest.approx(np.std(values), rel=0.3)
    low, high = (
        evaluate_logits(LOGITS, Y, o.Constrained("accuracy", [o.AtLeast("macro_f1", 0.1)]))
        .constraints[0]
        .interval
    )
    assert 1 < (high - low) / 4 / np.std(values) < 2


def test_the_solver_equals_scikit_learns():
    labels = Y.where((torch.arange(600) >= 100)[:, None], -1)
    rows = Outputs(labels, features=X).with_targets(task=Tags(4))
    head = Solver(head_of_zeros(rows), rows).fit([(rows, torch.ones(600))], 10.0, iterations=100)
    expected = LogisticRegression(C=1 / 10 / float(X.var(0).mean())).fit(X[100:], Y[100:, 1])
    assert head.weight[1].tolist() == pytest.approx(expected.coef_[0].tolist(), abs=0.03)


@pytest.mark.parametrize("with_training", [True, False])
def test_a_head_is_fitted_to_features_alone(with_training):
    train = Outputs(TEST_Y[:500], features=TEST_X[:500]) if with_training else None
    comparison = compare_outputs(
        Outputs(Y, features=X), train=train, test=Outputs(TEST_Y[500:], features=TEST_X[500:])
    )
    rule = comparison.rule()
    assert (comparison.best, rule.takes) == ("refit", "features")
    assert metrics.f1_score(TEST_Y[500:], rule(TEST_X[500:]).classes, average="macro") > 0.8


def test_a_refitted_head_is_judged_on_rows_that_it_never_saw():
    noise = Outputs((torch.rand(200, 3) < 0.2).float(), features=torch.randn(200, 150))
    comparison = compare_outputs(
        noise, o.Constrained("macro_f1", [o.PrecisionAtLeast(0.6, confidence=0.95)])
    )
    assert comparison.validation["refit"].value < 0.45
    assert "holds" not in comparison.requirements.values()


def test_folds_share_out_the_rarest_label():
    folds = compared(methods="as_is").details.problem.folds
    rare = folds[Y[:, Y.sum(0).argmin()] == 1].bincount()
    assert rare.max() - rare.min() <= 1


@pytest.mark.parametrize("form", [torch.clone, torch.sigmoid], ids=["logits", "probabilities"])
@pytest.mark.slow
def test_the_rule_is_calibrated_refers_cases_and_is_stored(form):
    objective = o.Constrained("mean_recall", [o.PrecisionAtLeast(0.9, confidence=None)])
    comparison = compared(
        objective, logits=form(LOGITS), test=Outputs(TEST_Y, logits=form(TEST.logits)), refer=0.1
    )
    comparison.rule().save("rule.json")
    classes, probabilities, referred = Rule.load("rule.json")(form(TEST.logits))
    assert float(referred.float().mean()) == pytest.approx(0.1, abs=0.04)
    expected = metrics.multilabel_confusion_matrix(TEST_Y[~referred], classes[~referred])
    assert comparison.test[comparison.best].confusion.tolist() == expected.tolist()
    assert comparison.floors_met[comparison.best]
    truth = (3 * TEST_X[:, :4] - 4.5 + torch.tensor([0.4, 0.2, 0.08, 0.1]).logit()).sigmoid()
    assert (probabilities - truth).abs().mean() < 0.02
    assert f"refers {float(referred.float().mean()):.1%}" in str(comparison)
    assert str(pickle.loads(pickle.dumps(comparison))) == str(comparison)


def test_the_page_has_a_row_for_each_label_and_no_confusion_matrix():
    comparison = compared(
        o.Constrained("macro_f1", [o.RecallAtLeast(0.8)]), test=None, groups=torch.arange(600) % 2
    )
    for suffix in ("html", "csv"):
        comparison.save(f"tags.{suffix}")
    page = Path("tags.html").read_text("utf-8")
    assert page.partition('id="labels"')[2].partition("</section>")[0].count('scope="row"') == 4
    assert "600 samples with 4 labels" in page
    assert "onfusion matrix" not in page
    assert pd.read_csv("tags.csv").validation_macro_f1[0] == pytest.approx(
        ORACLES["macro_f1"][1](Y, LOGITS > 0)
    )
