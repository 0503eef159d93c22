"""Objectives, gains and reports over the cells of several groups."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import (
    ObjectiveMetric,
    Report,
    Scores,
    compare,
    evaluate,
    evaluate_logits,
    plots,
)
from lightning_fax import objectives as o
from lightning_fax._data.tally import Tally
from lightning_fax.functional import gain_matrix
from lightning_fax.objectives._binding import bind
from lightning_fax.objectives._constrained import as_objective
from tests.oracle import gains_by_autograd, problem
from tests.scoring.counted import score
from tests.support import trainer

COUNTS = torch.tensor(  # the south has no cats, and the west has no samples
    [
        [[50, 6, 4], [3, 12, 5], [2, 2, 6]],
        [[30, 9, 1], [8, 60, 2], [0, 0, 0]],
        [[0, 0, 0], [0, 0, 0], [0, 0, 0]],
        [[9, 1, 0], [4, 5, 1], [1, 1, 18]],
    ]
)
CLASSES, GROUPS = ["ant", "bee", "cat"], ["north", "south", "west", "east"]
GROUP, TRUE, PREDICTED = (
    np.repeat(index.flatten(), COUNTS.flatten()) for index in np.indices(COUNTS.shape)
)
ACCURACY = metrics.accuracy_score(TRUE, PREDICTED)


def within(metric, groups=(0, 1, 3), **options):
    return np.array([metric(TRUE[g == GROUP], PREDICTED[g == GROUP], **options) for g in groups])


def under(*floors):
    return o.Constrained("accuracy", floors)


def short(floor, values):
    return np.maximum(floor - values, 0).sum()


class FirstLessLast(o.Objective):
    needs_groups = True

    def __call__(self, confusion):
        return confusion[0].trace() - confusion[3].trace()


CATS = within(metrics.recall_score, (0, 3), labels=[2], average="macro")
BEES = within(metrics.precision_score, labels=[1], average="macro")
CHOSEN = within(lambda true, predicted: (predicted == 0).mean())
CASES = {  # the objective, its value and its violation
    "worst_group": ("worst_group", 0.5, 0),
    "no groups": (lambda c: c.trace(), ACCURACY, 0),
    "own": (FirstLessLast(), (68 - 32) / len(TRUE), 0),
    "each": (
        under(o.RecallAtLeast(0.7, groups="each", confidence=None)),
        ACCURACY,
        0.1 + 0.1 + 0.2,
    ),
    "one class in each": (
        under(o.RecallAtLeast(0.95, classes="cat", groups="Each", confidence=None)),
        ACCURACY,
        short(0.95, CATS),
    ),
    "some": (
        under(o.PrecisionAtLeast(0.8, classes=1, groups=["North", 3], confidence=None)),
        ACCURACY,
        short(0.8, BEES[[0, 2]]),
    ),
    "a named empty cell": (
        under(o.RecallAtLeast(0.1, classes="cat", groups="south", confidence=None)),
        ACCURACY,
        0.1,
    ),
    "coverage": (
        under(o.CoverageAtLeast(0.5, classes=0, groups="each", confidence=None)),
        ACCURACY,
        short(0.5, CHOSEN),
    ),
    "confidence": (
        under(o.RecallAtLeast(0.5, classes="bee", groups="east", confidence=0.9)),
        ACCURACY,
        0.5 - stats.binomtest(5, 10, alternative="greater").proportion_ci(0.9).low,
    ),
    "at least": (
        under(o.AtLeast("accuracy", 0.81, groups="each", confidence=None)),
        ACCURACY,
        short(0.81, within(metrics.accuracy_score)),
    ),
    "gap": (
        under(o.GapAtMost(o.Recall("cat"), 0.1, confidence=None)),
        ACCURACY,
        np.ptp(CATS) - 0.1,
    ),
    "at most": (under(o.AtMost(o.Recall("cat"), 0.7, confidence=None)), ACCURACY, 24 / 30 - 0.7),
    "parity": (
        under(o.GapAtMost(lambda c: c[:, 0].sum(), 0.1, confidence=None)),
        ACCURACY,
        np.ptp(CHOSEN) - 0.1,
    ),
    "floors on all": (
        o.Constrained("worst_group", [o.RecallAtLeast(0.9, classes=2, confidence=None)]),
        0.5,
        0.9 - 24 / 30,
    ),
}
every = pytest.mark.parametrize("case", CASES)


def bound(objective):
    return as_objective(objective).bind(None, CLASSES, group_names=GROUPS, sample_size=len(TRUE))


def tensors():
    return problem(12)[1], *problem(3)[2:]


@every
def test_value_and_violation(case):
    scores = score(bound(CASES[case][0]), COUNTS)
    assert [scores.value, scores.violation] == pytest.approx(CASES[case][1:], abs=1e-9)
    assert scores.violation == pytest.approx(
        sum(-check.slack for check in scores.constraints if not check.met)
    )
    assert Scores.from_dict(json.loads(json.dumps(scores.to_dict(), allow_nan=False))) == scores


@every
def test_gains_over_cells_agree_with_autograd(case):
    objective = bound(CASES[case][0])
    surrogate = (
        objective.surrogate
        if objective.needs_groups
        else lambda joint: objective.surrogate(joint.sum(0))
    )
    expected = gains_by_autograd(surrogate, COUNTS, *tensors())
    assert expected.abs().max() > 1e-4
    assert torch.allclose(gain_matrix(objective, COUNTS, *tensors()), expected, atol=1e-8)


def test_one_group_has_the_gain_of_no_groups():
    counts, *rest = problem(4)
    with_one = gain_matrix("worst_group", counts[None], *rest, smoothing=0.5)
    assert torch.equal(with_one, gain_matrix("min_recall", counts, *rest, smoothing=0.5))


def test_centring_is_the_gain_of_the_same_classifier_on_centred_features():
    prototypes, weight, bias = tensors()
    mean = prototypes[COUNTS.sum(2).flatten() > 0].mean(0)
    expected = gains_by_autograd(
        o.WorstGroup().surrogate, COUNTS, prototypes - mean, weight, bias + weight @ mean
    )
    assert torch.allclose(
        gain_matrix("worst_group", COUNTS, prototypes, weight, bias, center=True), expected
    )


def test_scores_by_group_name_thin_cells_and_leave_out_empty_ones():
    scores = score(bound(o.Recall("cat")), COUNTS)
    assert torch.equal(scores.confusion, COUNTS.sum(0))
    values = {name: group.value for name, group in scores.groups.items()}
    assert values == pytest.approx({"north": 0.6, "south": np.nan, "east": 0.9}, nan_ok=True)
    cells = {(cell["name"], cell["group"]): cell for cell in scores.to_dict()["cells"]}
    assert len(cells) == 8
    assert cells["bee", "east"]["interval"] == pytest.approx(
        stats.binomtest(5, 10).proportion_ci(method="wilson")
    )
    lines = [" ".join(line.split()) for line in str(scores).splitlines()]
    assert "bee in east 0.500 0.237 to 0.763 10" in lines
    assert "for 6 of 8 classes within groups: cat in north (10); ant in east (10)" in lines[-1]
    assert not any("west" in line.split() or "cat in south" in line for line in lines)


def test_a_report_says_how_near_it_came_and_what_it_gave_up():
    objective, after = bound(under(o.GapAtMost(o.Recall("bee"), 0.1))), COUNTS.clone()
    after[3, 2] = torch.tensor([19, 0, 1])
    start, best = score(objective, COUNTS), score(objective, after)
    report = Report(
        start, best, 0, (0.7,), (0.2,), offsets=(0, 1.5, -1), notes=("A note.",), view="swapped"
    )
    assert Report.from_dict(json.loads(json.dumps(report.to_dict(), allow_nan=False))) == report
    for text in (
        "with offsets), on the swapped view",
        "gap in recall of bee is 0.357, against at most 0.100: missed",
        "On validation data, recall of cat in east falls from 90% to 5%",
        "A note.",
    ):
        assert text in str(report)
    after[0, 2] = torch.tensor([10, 0, 0])
    assert "recall of cat falls from 80% to 3%" in str(
        Report(start, score(objective, after), 0, (0,), (0,))
    )
    assert "falls from" not in str(Report(start, start, 0, (0,), (0,)))


@pytest.mark.parametrize(
    ("names", "groups"),
    [
        (GROUPS, torch.tensor(GROUP)),
        (GROUPS, np.array(GROUPS)[GROUP]),
        ([3, 2, 1, 0], torch.tensor(3 - GROUP)),
    ],
    ids=["indices", "strings", "numbers"],
)
def test_the_metric_counts_by_group(names, groups):
    metric = ObjectiveMetric("worst_group", 3, group_names=names)
    for rows in (slice(100), slice(100, None)):
        metric.update(torch.tensor(PREDICTED[rows]), torch.tensor(TRUE[rows]), groups[rows])
    assert metric.compute() == 0.5
    assert torch.equal(metric.scores().counts, COUNTS)


def test_saved_logits_are_scored_with_no_model():
    logits, sites = np.eye(3)[PREDICTED], [GROUPS[g] for g in GROUP]
    scores = evaluate_logits(
        logits, np.array(CLASSES)[TRUE], "accuracy", groups=sites, class_names=CLASSES
    )
    assert [scores.groups[GROUPS[g]].value for g in (0, 1, 3)] == pytest.approx(
        within(metrics.accuracy_score)
    )
    single = evaluate_logits(
        torch.tensor(PREDICTED - 0.5), (TRUE > 0).tolist(), o.FBeta(classes=1)
    )
    assert single.value == pytest.approx(metrics.f1_score(TRUE > 0, PREDICTED > 0))


def test_the_plot_shows_each_cell_before_and_after():
    start, best = (score(bound("worst_group"), counts) for counts in (COUNTS, COUNTS.flip(2)))
    axes = plots.cells(Report(start, best, 1, (0, 0), (0, 0))).axes[0]
    row = [label.get_text() for label in axes.get_yticklabels()].index("cat in east")
    assert [line.get_xdata()[row] for line in axes.lines[:2]] == pytest.approx([0.9, 0.05])
    assert len(axes.get_yticks()) == 8


def test_a_number_means_the_group_of_that_number():
    objective = under(o.RecallAtLeast(1, classes=0, groups=1, confidence=None)).bind(
        group_names=[1, 2, 5, 7]
    )
    assert [(c.name, c.value) for c in score(objective, COUNTS).constraints] == [
        ("recall of class 0 in 1", 50 / 60)
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: score(o.WorstGroup(), COUNTS[0]), "the data has none.*group_key"),
        (
            lambda: gain_matrix(under(o.GapAtMost("accuracy", 0.1)), *problem(3)),
            "the data has none",
        ),
        (
            lambda: score(bound(under(o.RecallAtLeast(0.5, groups="nord"))), COUNTS),
            r"nearest names are \['north'",
        ),
        (lambda: score(o.Accuracy().bind(group_names="aabb"), COUNTS), "a name of its own"),
        (lambda: ObjectiveMetric("worst_group", 3), "the data has none"),
        (
            lambda: ObjectiveMetric("accuracy", 2, group_names="ab")(torch.ones(1), torch.ones(1)),
            "`groups` in each",
        ),
        (
            lambda: evaluate_logits(
                [2.0] * 4, [1] * 4, groups=[0, 0, 1, 5], group_names=["a", "b"]
            ),
            "one sample is of group 5",
        ),
        (
            lambda: ObjectiveMetric("accuracy", 2, group_names="ab")(
                torch.ones(1), torch.ones(1), ["c"]
            ),
            "Unknown groups: 'c'",
        ),
        (lambda: evaluate_logits([2.0] * 4, [1] * 4, groups=["a", "a", None, 0.5]), "one is 0.5"),
        (lambda: evaluate_logits([2.0] * 40, [1] * 40, groups=range(40)), "look like ids"),
        (lambda: evaluate_logits([2.0] * 4, [1] * 3), "each of the 3 labels"),
        (lambda: evaluate_logits([2.0], ["cat"]), "`class_names`"),
        (lambda: plots.cells(score(o.Accuracy(), COUNTS[0])), "no groups"),
        (lambda: o.GapAtMost("accuracy", 0.1, groups="north"), "two groups or more"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_gap_on_a_class_without_samples_is_not_met():
    counts = torch.tensor([[[9, 1], [0, 0]], [[8, 2], [0, 0]]])
    assert under(o.GapAtMost(o.Recall(1), 0.1)).violation(counts / 20) > 0
    assert under(o.GapAtMost(o.Recall(0), 0.2)).violation(counts / 20) == 0


def test_the_bound_on_a_gap_is_newcombes():
    counts = torch.tensor([[[90, 10], [140, 560]], [[90, 10], [60, 140]]])
    (check,) = score(under(o.GapAtMost(o.Recall(1), 0.15, confidence=0.95)), counts).constraints
    first, second = (
        stats.binomtest(*rate).proportion_ci(method="wilson") for rate in ((560, 700), (140, 200))
    )
    ends = [
        0.1 - np.hypot(0.8 - first.low, second.high - 0.7),
        0.1 + np.hypot(first.high - 0.8, 0.7 - second.low),
    ]
    assert (check.interval, check.verdict) == (pytest.approx(ends, abs=0.003), "not confirmed")


TAGS = ["young", "rural", "unused"]
FLAGS = np.stack([np.arange(len(TRUE)) % 2 == 0, GROUP == 0, GROUP == 9], 1)
LISTS = [[tag for tag, flag in zip(TAGS, row, strict=True) if flag] for row in FLAGS]


def overlapping(objective, groups=FLAGS, **options):
    return evaluate_logits(
        np.eye(3)[PREDICTED], TRUE, objective, groups=groups, overlapping_groups=True, **options
    )


@pytest.mark.parametrize(
    ("groups", "names"),
    [
        (FLAGS, TAGS),
        (torch.tensor(FLAGS).float(), TAGS),
        (pd.DataFrame(FLAGS.astype(int), columns=TAGS), None),
        (LISTS, None),
        (pd.Series([set(tags) or None for tags in LISTS]), None),
        ([row.nonzero()[0].tolist() for row in FLAGS], TAGS),
    ],
    ids=["array", "tensor", "table", "lists", "sets", "indices"],
)
def test_overlapping_groups_each_count_all_their_rows(groups, names):
    scores = overlapping(
        o.Constrained("worst_group", [o.GapAtMost("accuracy", 0, confidence=None)]),
        groups,
        group_names=names,
    )
    matrices = [metrics.confusion_matrix(TRUE[rows], PREDICTED[rows]) for rows in FLAGS.T[:2]]
    assert {name: group.confusion.tolist() for name, group in scores.groups.items()} == {
        tag: matrix.tolist() for tag, matrix in zip(TAGS, matrices, strict=False)
    }
    assert torch.equal(scores.confusion, COUNTS.sum(0))
    assert scores.value == pytest.approx(
        min((matrix.diagonal() / matrix.sum(1)).min() for matrix in matrices)
    )
    assert scores.violation == pytest.approx(
        np.ptp([matrix.trace() / matrix.sum() for matrix in matrices])
    )
    assert Scores.from_dict(json.loads(json.dumps(scores.to_dict(), allow_nan=False))) == scores


def test_a_subclass_of_a_built_in_objective_scores_each_overlapping_group():
    class Doubled(o.WorstGroup):
        def __call__(self, confusion):
            return 2 * super().__call__(confusion)

    doubled, plain = overlapping(Doubled()), overlapping("worst_group")
    assert doubled.value == pytest.approx(2 * plain.value)
    assert doubled.groups["1"].value == pytest.approx(2 * plain.groups["1"].value)


def test_floors_gains_and_a_users_objective_see_the_overlapping_groups():
    class First(o.Objective):
        needs_groups = True

        def __call__(self, confusion):
            return confusion[0].trace()

    objective = o.Constrained(
        First(), [o.RecallAtLeast(0.9, classes=0, groups=1, confidence=0.95)]
    )
    scores = overlapping(objective, group_names=TAGS, keep_together=np.arange(len(TRUE)))
    assert scores.value == pytest.approx(((TRUE == PREDICTED) & FLAGS[:, 0]).mean())
    low = stats.binomtest(50, 60, alternative="greater").proportion_ci().low
    assert [(c.subject, c.bound) for c in scores.constraints] == [
        ("recall of class 0 in rural", pytest.approx(low))
    ]
    worst = bind("worst_group").with_facts(groups=scores.details.groups)
    counts = scores.details.counts
    given = problem(3 * len(counts))[1], *problem(3)[2:]
    assert torch.allclose(
        gain_matrix(worst, counts, *given),
        gains_by_autograd(lambda joint: worst.surrogate(Tally.of(joint)), counts, *given),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: overlapping("accuracy", [";".join(tags) for tags in LISTS]), "Split a text"),
        (lambda: overlapping("accuracy", FLAGS * 0.7), "only flags"),
        (lambda: overlapping("accuracy", FLAGS * 0), "no sample is in any group"),
        (lambda: overlapping("accuracy", group_names=TAGS[:2]), "2 names for 3 columns"),
        (
            lambda: evaluate_logits(np.eye(3)[PREDICTED], TRUE, groups=LISTS),
            "overlapping_groups=True",
        ),
    ],
)
def test_mistakes_with_overlapping_groups(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("form", ["names", "lists", "frame"])
def test_flags_with_a_name_for_each_column_are_that_many_groups(form):
    given = {
        "names": {"groups": FLAGS, "group_names": TAGS},
        "lists": {"groups": FLAGS.astype(int).tolist(), "group_names": TAGS},
        "frame": {"groups": pd.DataFrame(FLAGS, columns=TAGS)},
    }
    scores = evaluate_logits(np.eye(3)[PREDICTED], TRUE, "accuracy", **given[form])
    expected = [metrics.accuracy_score(TRUE[rows], PREDICTED[rows]) for rows in FLAGS.T[:2]]
    assert {name: group.value for name, group in scores.groups.items()} == pytest.approx(
        dict(zip(TAGS, expected, strict=False))
    )


def test_two_attributes_in_a_data_frame_are_crossed():
    groups = pd.DataFrame(FLAGS[:, :2].astype(int), columns=["sex", "smokes"])
    scores = evaluate_logits(np.eye(3)[PREDICTED], TRUE, groups=groups)
    assert list(scores.groups) == ["0 / 0", "0 / 1", "1 / 0", "1 / 1"]


@pytest.mark.parametrize("entry", ["evaluate_logits", "evaluate", "compare"])
def test_overlapping_groups_may_give_each_row_a_combination_of_its_own(entry):
    labels, flags = torch.arange(400) % 2, torch.rand(400, 40) < 0.3
    logits = torch.randn(400, 2) + torch.eye(2)[labels]
    names = [f"g{number}" for number in range(40)]
    loader = DataLoader(TensorDataset(logits, labels, flags), 50)
    if entry == "evaluate_logits":
        scores = evaluate_logits(logits, labels, "worst_group", groups=flags, group_names=names)
    elif entry == "evaluate":
        options = {"group_key": 2, "group_names": names, "trainer": trainer()}
        scores = evaluate(nn.Identity(), loader, "worst_group", **options)
    else:
        options = {"groups": pd.DataFrame(flags.numpy(), columns=names), "trainer": trainer()}
        found = compare(nn.Identity(), loader, "worst_group", methods="offsets", **options)
        scores = found.validation["as_is"]
    assert list(scores.groups) == names
    predicted = logits.argmax(1)
    recalls = [metrics.recall_score(labels[at], predicted[at], average=None) for at in flags.T]
    assert scores.value == pytest.approx(np.min(recalls))


def test_lists_of_ids_are_no_overlapping_groups():
    with pytest.raises(ValueError, match="look like ids"):
        overlapping("accuracy", [[f"post {row}"] for row in range(len(TRUE))])
