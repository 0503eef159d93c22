"""Intervals, ties and the estimate. `benchmarks/coverage.py` runs the same questions on more draws and cases."""

import numpy as np
import pytest
import torch
from scipy import stats

from lightning_fax import Outputs
from lightning_fax import objectives as o
from lightning_fax._compare.offsets import search_offsets
from lightning_fax._scoring.estimates import estimate, interval_of
from lightning_fax._scoring.score import score
from lightning_fax.objectives._binding import bind
from tests import test_objectives
from tests.scoring.counted import targets

LABELS = torch.arange(200) % 2
WRONG = (torch.arange(200) < 40).long()
COPIES = torch.arange(200).repeat(5)  # five copies of each row


def interval(objective, labels, predicted, units=None):
    return interval_of(bind(objective), targets(labels, units=units), predicted)


def score_rows(objective, labels, predicted, units=None, test=False):
    return score(bind(objective), targets(labels, units=units), predicted, test=test)


def width(ends):
    return float(ends[1] - ends[0])


@pytest.mark.parametrize(
    "case", ["min_head_tail_recall", "specificity", "costs", "at a prior", "hmean_recall_coverage"]
)
def test_an_objective_varies_as_it_does_over_new_data_sets(case):
    counts, objective = 10 * test_objectives.COUNTS, test_objectives.bound(case)
    joint = counts.double() / counts.sum()
    labels, predicted = torch.tensor(np.indices((4, 4)).reshape(2, -1).repeat(counts.flatten(), 1))
    new = np.random.default_rng(0).multinomial(len(labels), joint.flatten(), 300) / len(labels)
    spread = torch.stack([objective(matrix) for matrix in torch.tensor(new).view(-1, 4, 4)]).std()
    assert width(interval(objective, labels, predicted)) == pytest.approx(
        3.92 * float(spread), rel=0.2
    )


@pytest.mark.parametrize(
    "objective", ["min_recall", lambda joint: (joint.diagonal() / joint.sum(1)).min()]
)
def test_the_interval_of_a_minimum_holds_the_recall_of_equal_classes(objective):
    labels, covered = torch.arange(500) % 10, 0
    for _ in range(30):
        low, high = interval(objective, labels, (labels + (torch.rand(500) > 0.7)) % 10)
        covered += low <= 0.7 <= high
    assert covered >= 24


@pytest.mark.parametrize("objective", [o.Accuracy(), o.MinRecall()])
def test_copies_of_a_row_add_nothing_if_they_are_kept_together(objective):
    labels, predicted = LABELS[COPIES], (LABELS ^ WRONG)[COPIES]
    once = width(interval(objective, LABELS, LABELS ^ WRONG))
    assert width(interval(objective, labels, predicted, units=COPIES)) == pytest.approx(
        once, rel=0.15
    )
    assert width(interval(objective, labels, predicted)) == pytest.approx(once / 5**0.5, rel=0.15)


@pytest.mark.parametrize("kind", ["patients", "seeds"])
def test_copies_and_seeds_are_not_samples(kind):
    floors = [
        o.RecallAtLeast(0.75, confidence=0.9),
        o.PrecisionAtLeast(0.7),
        o.CoverageAtLeast(0.3),
        o.AtLeast("macro_f1", 0.7),
    ]
    objective, predicted = o.Constrained("accuracy", floors), LABELS ^ WRONG
    once = score_rows(objective, LABELS, predicted)
    if kind == "patients":
        copied = score_rows(objective, LABELS[COPIES], predicted[COPIES], units=COPIES)
    else:
        copied = score_rows(objective, LABELS, predicted.expand(5, -1))
    assert copied.interval[0].tolist() == pytest.approx(
        stats.binomtest(80, 100).proportion_ci(method="wilson")
    )
    assert torch.allclose(copied.precision_interval, once.precision_interval)
    assert [check.bound for check in copied.constraints] == pytest.approx(
        [check.bound for check in once.constraints]
    )
    assert type(copied).from_dict(copied.to_dict()).interval.equal(copied.interval)


def test_rows_of_a_patient_that_are_not_alike_count_nearly_in_full():
    labels = torch.arange(5000) // 2500
    predicted = labels ^ (torch.rand(5000) < 0.3)
    alone, together = (
        score_rows(o.Accuracy(), labels, predicted, units=u)
        for u in (None, torch.arange(5000) // 5)
    )
    assert width(together.interval[0]) == pytest.approx(width(alone.interval[0]), rel=0.1)


def test_equal_methods_are_tied_and_picking_one_does_not_flatter():
    results = []
    for _ in range(40):
        methods = {str(number): LABELS ^ (torch.rand(200) < 0.2) for number in range(6)}
        best = max(methods, key=lambda name: (methods[name] == LABELS).sum())
        found = estimate(
            bind("accuracy"), targets(LABELS), methods, best=best, eligible=list(methods)
        )
        results.append(
            [len(found.tied) == 5, found.estimate, (methods[best] == LABELS).double().mean()]
        )
    all_tied, estimated, observed = torch.tensor(results).mean(0).tolist()
    assert all_tied >= 0.85
    assert estimated == pytest.approx(0.8, abs=0.01)
    assert observed > 0.825


def test_a_clear_winner_keeps_its_value_and_the_ineligible_have_no_say():
    methods = {"poor": 0 * LABELS, "good": LABELS ^ WRONG, "barred": LABELS}
    found = estimate(
        bind("accuracy"), targets(LABELS), methods, best="good", eligible=["poor", "good"]
    )
    assert (found.tied, found.estimate, len(found.intervals)) == ((), pytest.approx(0.8), 3)


def test_referred_rows_do_not_count():
    kept, objective = (
        torch.arange(200) >= 20,
        o.Constrained("min_recall", [o.RecallAtLeast(0.9, confidence=0.95)]),
    )
    predicted = (LABELS ^ WRONG).where(kept, -1)
    assert score_rows(objective, LABELS, predicted) == score_rows(
        objective, LABELS[kept], predicted[kept]
    )
    expected = interval(objective, LABELS[kept], predicted[kept])
    assert interval(objective, LABELS, predicted) == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize(
    "constraint",
    [
        o.RecallAtLeast(0.7, classes=1, groups="each", confidence=0.95),
        o.PrecisionAtLeast(0.85, classes=1, confidence=0.95),
        o.AtLeast(o.Specificity(1), 0.9, confidence=0.95),
        o.AtMost(lambda joint: joint[:, 1].sum(), 0.4, confidence=0.95),
        o.GapAtMost(o.Recall(1), 0.1, confidence=0.95),
    ],
)
def test_what_the_search_lands_on_holds(constraint):
    units = torch.arange(3000) // 3
    labels, groups = units % 2, units // 2 % 2
    logits = torch.stack(
        [torch.zeros(3000), 2 * labels - 1 - groups * labels / 2 + torch.randn(3000)], 1
    )
    rows = targets(labels, groups, units)
    objective = bind(o.Constrained("accuracy", [constraint]))
    tuned = bind(objective, rows, picked=True)
    assert score(tuned, rows, logits.argmax(1)).violation > 0
    predicted = (logits + search_offsets(tuned, Outputs.of(rows, logits))).argmax(1)
    for judge in (tuned, objective):
        assert {check.verdict for check in score(judge, rows, predicted).constraints} == {"holds"}
    assert min(check.slack for check in score(tuned, rows, predicted).constraints) < 0.03


def test_tuning_divides_the_chance_of_an_error_among_the_bounds_and_test_data_has_no_margin():
    objective = bind(
        o.Constrained("accuracy", [o.RecallAtLeast(0.78, confidence=0.9)]),
        targets(LABELS),
        picked=True,
    )
    tuned, test = (
        score_rows(objective, LABELS, LABELS ^ WRONG, test=test) for test in (False, True)
    )
    low = stats.binomtest(80, 100, alternative="greater").proportion_ci(1 - 0.8 * 0.1 / 2).low
    assert [(check.bound, check.verdict) for check in tuned.constraints] == [
        (pytest.approx(low), "not confirmed")
    ] * 2
    assert (test.violation, test.constraints[0].value, test.constraints[0].verdict) == (
        0,
        pytest.approx(0.8),
        "holds",
    )
