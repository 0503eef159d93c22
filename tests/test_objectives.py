"""One contract for every objective."""

import dataclasses

import jsonargparse
import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

from lightning_fax import evaluate_logits
from lightning_fax import objectives as o
from lightning_fax.functional import gain_matrix
from lightning_fax.objectives._constrained import NAMED, as_objective
from tests.oracle import gains_by_autograd, problem
from tests.scoring import test_groups
from tests.scoring.counted import score

COUNTS = torch.tensor([[50, 4, 3, 3], [9, 28, 2, 1], [6, 3, 10, 1], [5, 2, 2, 1]])
TRUE, PREDICTED = (np.repeat(index.flatten(), COUNTS.flatten()) for index in np.indices((4, 4)))
RECALL = metrics.recall_score(TRUE, PREDICTED, average=None)
PRECISION = metrics.precision_score(TRUE, PREDICTED, average=None)
COVERAGE, PRIOR = np.bincount(PREDICTED) / len(TRUE), np.bincount(TRUE) / len(TRUE)
ACCURACY, COSTS = (
    metrics.accuracy_score(TRUE, PREDICTED),
    np.arange(16.0).reshape(4, 4) * (1 - np.eye(4)),
)
NAMES, TRAIN_COUNTS = (
    ["ant", "bee", "Crème", "dog"],
    [100, 50, 2, 20],
)  # so the tail is class 2, and not the last
HEAD = [0, 1, 3]
UNCOVERED = np.maximum(0.95 * PRIOR - COVERAGE, 0).sum()
GROUPS_UNCOVERED = sum(max((0.95 * PRIOR - COVERAGE)[group].mean(), 0) for group in (HEAD, [2]))
EXACT_LOW = stats.binomtest(28, 40, alternative="greater").proportion_ci(0.9).low
DEPLOYED = np.array([0.1, 0.6, 0.25, 0.05])
RARE_BEES = np.where(TRUE == 1, 0.01 / PRIOR[1], 0.99 / (1 - PRIOR[1]))
UNDER = "{class_path: Constrained, init_args: {maximize: accuracy, subject_to: [%s]}}"
CATS = "{class_path: Recall, init_args: {classes: cat}}"


def under(*floors):
    return o.Constrained("accuracy", floors)


CASES = {  # the objective, its value and its violation
    "mean_recall": ("mean_recall", metrics.balanced_accuracy_score(TRUE, PREDICTED), 0),
    "min_recall": ("min_recall", 0.1, 0),
    "hmean_recall": ("hmean_recall", stats.hmean(RECALL), 0),
    "gmean_recall": ("gmean_recall", stats.gmean(RECALL), 0),
    "min_head_tail_recall": ("min_head_tail_recall", min(RECALL[HEAD].mean(), RECALL[2]), 0),
    "min_coverage": ("min_coverage", COVERAGE.min(), 0),
    "mean_recall_coverage": ("mean_recall_coverage", RECALL.mean(), UNCOVERED),
    "hmean_recall_coverage": ("hmean_recall_coverage", stats.hmean(RECALL), UNCOVERED),
    "mean_recall_head_tail_coverage": (
        "mean_recall_head_tail_coverage",
        RECALL.mean(),
        GROUPS_UNCOVERED,
    ),
    "hmean_recall_head_tail_coverage": (
        "hmean_recall_head_tail_coverage",
        stats.hmean(RECALL),
        GROUPS_UNCOVERED,
    ),
    "accuracy": ("accuracy", ACCURACY, 0),
    "macro_f1": ("Macro-F1", metrics.f1_score(TRUE, PREDICTED, average="macro"), 0),
    "micro_f1": ("micro_f1", metrics.f1_score(TRUE, PREDICTED, average="micro"), 0),
    "f2": (o.MacroFBeta(2), metrics.fbeta_score(TRUE, PREDICTED, beta=2, average="macro"), 0),
    "own tail": (o.MinHeadTailRecall(tail=["dog", 2]), 0.3, 0),
    "costs": (o.CostMatrix(COSTS.tolist()), -COSTS[TRUE, PREDICTED].mean(), 0),
    "recall floor": (under(o.RecallAtLeast(0.6, confidence=None)), ACCURACY, 0.1 + 0.5),
    "floor by name": (
        under(o.RecallAtLeast(0.6, classes="CRE\u0300ME", confidence=None)),
        ACCURACY,
        0.1,
    ),
    "floor just met": (under(o.RecallAtLeast(0.7, classes=[1], confidence=None)), ACCURACY, 0),
    "floor with confidence": (
        under(o.RecallAtLeast(0.7, classes=1, confidence=0.9)),
        ACCURACY,
        0.7 - EXACT_LOW,
    ),
    "precision floor": (
        under(o.PrecisionAtLeast(0.7, confidence=None)),
        ACCURACY,
        np.maximum(0.7 - PRECISION, 0).sum(),
    ),
    "recall": (
        o.Recall(["bee", 3]),
        metrics.recall_score(TRUE, PREDICTED, labels=[1, 3], average="macro"),
        0,
    ),
    "precision": (o.Precision(), metrics.precision_score(TRUE, PREDICTED, average="macro"), 0),
    "specificity": (o.Specificity("bee"), metrics.recall_score(TRUE != 1, PREDICTED != 1), 0),
    "f of one class": (
        o.FBeta(0.5, 2),
        metrics.fbeta_score(TRUE == 2, PREDICTED == 2, beta=0.5),
        0,
    ),
    "at least": (
        under(
            o.AtLeast(o.Precision(1), 0.8, confidence=None),
            o.AtLeast("accuracy", 0.5, confidence=None),
        ),
        ACCURACY,
        0.8 - PRECISION[1],
    ),
    "at most": (
        under(o.AtMost(lambda c: c[:, 0].sum(), 0.5, confidence=None)),
        ACCURACY,
        COVERAGE[0] - 0.5,
    ),
    "at a prior": (
        o.AtPrior("macro_f1", DEPLOYED * 1000),
        metrics.f1_score(TRUE, PREDICTED, average="macro", sample_weight=(DEPLOYED / PRIOR)[TRUE]),
        0,
    ),
    "floors at a partial prior": (
        o.AtPrior(under(o.PrecisionAtLeast(0.9, classes=1, confidence=None)), {"bee": 0.01}),
        metrics.accuracy_score(TRUE, PREDICTED, sample_weight=RARE_BEES),
        0.9 - metrics.precision_score(TRUE == 1, PREDICTED == 1, sample_weight=RARE_BEES),
    ),
    "a prior adds no samples": (
        o.AtPrior(under(o.RecallAtLeast(0.7, classes=1, confidence=0.9)), DEPLOYED),
        RECALL @ DEPLOYED,
        0.7 - EXACT_LOW,
    ),
    "coverage floor": (
        under(o.CoverageAtLeast(0.2, classes=[0, 3], confidence=None)),
        ACCURACY,
        0.2 - COVERAGE[3],
    ),
}
every = pytest.mark.parametrize("case", CASES)


def bound(case, counts=COUNTS):
    return as_objective(CASES[case][0]).bind(TRAIN_COUNTS, NAMES, sample_size=int(counts.sum()))


def test_every_name_is_under_contract():
    assert NAMED.keys() <= CASES.keys() | test_groups.CASES.keys()


@every
def test_value_and_violation(case):
    joint = COUNTS.double() / COUNTS.sum()
    assert [float(bound(case)(joint)), float(bound(case).violation(joint))] == pytest.approx(
        CASES[case][1:], abs=1e-9
    )


@every
def test_gains_agree_with_autograd(case):
    tensors = problem(4)[1:]
    expected = gains_by_autograd(bound(case).surrogate, COUNTS, *tensors)
    assert expected.abs().max() > 1e-4
    assert torch.allclose(gain_matrix(bound(case), COUNTS, *tensors), expected, atol=1e-8)


@every
@pytest.mark.parametrize(
    "empty", [(2, slice(None)), (slice(None), 2), (2, 2)], ids=["row", "column", "zero recall"]
)
def test_an_empty_row_or_column_gives_no_nan(case, empty):
    counts = COUNTS.clone()
    counts[empty] = 0
    objective, joint = bound(case, counts), counts.double() / counts.sum()
    assert objective(joint).isfinite()
    assert objective.violation(joint).isfinite()
    assert gain_matrix(objective, counts, *problem(4)[1:], smoothing=0.5).isfinite().all()


def test_a_broken_floor_pulls_its_class_up():
    eye = torch.eye(4)
    assert gain_matrix(bound("floor by name"), COUNTS, eye, eye).sum(1).argmax() == 2


def test_a_subclass_of_a_built_in_objective_keeps_its_own_value():
    class Doubled(o.MeanRecall):
        def __call__(self, confusion):
            return 2 * super().__call__(confusion)

    tensors, floored = problem(4)[1:], o.Constrained(Doubled(), [o.RecallAtLeast(0)])
    assert torch.allclose(
        gain_matrix(floored, COUNTS, *tensors), 2 * gain_matrix("mean_recall", COUNTS, *tensors)
    )


@pytest.mark.parametrize(
    ("size", "given", "sharpness"), [(2, None, 20), (100, None, 10), (2, 50, 50), (100, 50, 50)]
)
def test_sharpness_follows_the_number_of_classes_unless_it_is_given(size, given, sharpness):
    counts = problem(size)[0].double()
    recall, coverage = counts.diagonal() / counts.sum(1), counts.sum(0) / counts.sum()
    for kind, values, s in (
        (o.MinRecall, recall, sharpness),
        (o.MinCoverage, coverage, sharpness * size),
    ):
        assert kind(sharpness=given).surrogate(counts / counts.sum()) == pytest.approx(
            -(-s * values).exp().sum().log() / s
        )


def test_a_bound_takes_the_value_of_an_objective_and_the_gradient_of_its_surrogate():
    class InNumPy(o.Objective):
        def __call__(self, confusion):
            return confusion.numpy().trace()

        def surrogate(self, confusion):
            return confusion.trace() + 1

    ours, plain = (
        o.Constrained("mean_recall", [o.AtLeast(inner, 0.9)]) for inner in (InNumPy(), "accuracy")
    )
    assert torch.allclose(
        *(gain_matrix(objective, COUNTS, *problem(4)[1:]) for objective in (ours, plain))
    )


def test_binding_returns_a_copy():
    objective = o.MinHeadTailRecall()
    objective.bind(TRAIN_COUNTS)
    with pytest.raises(ValueError, match="train_counts="):
        objective(COUNTS / COUNTS.sum())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: under(o.RecallAtLeast(90)), r"`floor` must be in \[0, 1\]"),
        (
            lambda: under(o.RecallAtLeast(0.9, classes="dgo")),
            r"Unknown class name 'dgo'. The nearest names are \['dog'",
        ),
        (lambda: under(o.RecallAtLeast(0.9, classes=4)), "no class 4"),
        (lambda: under(o.RecallAtLeast(0.9, classes=[])), "one or more class"),
        (lambda: under(o.RecallAtLeast(0.9, confidence=1)), "strictly between"),
        (lambda: under("min_recall"), "one or more requirements"),
        (lambda: o.CostMatrix([[0, 1], [1, 0]]), "2 by 2, but the model has 4"),
        (lambda: under(o.AtLeast("mean_recall_coverage", 0.5)), "constraints of its own"),
        (lambda: under(o.AtMost("accuracy", "0.5")), "`ceiling` must be a finite number"),
        (lambda: o.AtPrior("accuracy", [0.5, 0.5]), "2 entries for 4 classes"),
        (lambda: o.AtPrior("accuracy", 0.01), "a frequency for each class"),
        (lambda: o.AtPrior("accuracy", {"ant": 0.7, "bee": 0.7}), "more than 1"),
        (lambda: o.CostMatrix([[0, 1], [1]]), "square table"),
        (lambda: as_objective(o.RecallAtLeast(0.9)), "goes inside `Constrained"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(ValueError, match=message):
        build().bind(TRAIN_COUNTS, NAMES).surrogate(COUNTS / COUNTS.sum())


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ("recall", "{class_path: Recall, init_args: {classes: [bee, 3]}}"),
        ("precision", "{class_path: Precision}"),
        ("specificity", "{class_path: Specificity, init_args: {classes: bee}}"),
        ("f of one class", "{class_path: FBeta, init_args: {beta: 0.5, classes: 2}}"),
        (
            "at a prior",
            "{class_path: AtPrior, init_args: {objective: macro_f1, prior: [10, 60, 25, 5]}}",
        ),
        ("worst_group", "{class_path: WorstGroup}"),
        (
            "each",
            UNDER
            % "{class_path: RecallAtLeast, init_args: {floor: 0.7, groups: each, confidence: null}}",
        ),
        (
            "at least",
            UNDER
            % "{class_path: AtLeast, init_args: {objective: accuracy, floor: 0.81, groups: each, confidence: null}}",
        ),
        (
            "gap",
            UNDER
            % f"{{class_path: GapAtMost, init_args: {{objective: {CATS}, ceiling: 0.1, confidence: null}}}}",
        ),
        (
            "at most",
            UNDER
            % f"{{class_path: AtMost, init_args: {{objective: {CATS}, ceiling: 0.7, confidence: null}}}}",
        ),
    ],
)
def test_from_yaml(case, text):
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--objective", type=o.Objective)
    objective = parser.instantiate(parser.parse_string(f"objective: {text}")).objective
    if case in test_groups.CASES:
        scores, expected = (
            score(test_groups.bound(objective), test_groups.COUNTS),
            test_groups.CASES[case],
        )
    else:
        scores, expected = score(objective.bind(None, NAMES), COUNTS), CASES[case]
    assert [scores.value, scores.violation] == pytest.approx(expected[1:])


def checks(*constraints, counts=COUNTS):
    return score(under(*constraints), counts).constraints


@pytest.mark.parametrize("confidence", [None, 0.9])
@pytest.mark.parametrize(
    ("floor", "verdict"), [(0.5, "holds"), (0.65, "not confirmed"), (0.71, "missed")]
)
def test_the_three_verdicts(floor, verdict, confidence):
    (check,) = checks(o.RecallAtLeast(floor, classes=1, confidence=confidence))
    low = stats.binomtest(28, 40, alternative="greater").proportion_ci(confidence or 0.95).low
    assert (check.subject, check.verdict) == ("recall of class 1", verdict)
    assert [check.observed, check.bound, check.value] == pytest.approx(
        [0.7, low, low if confidence else 0.7]
    )
    assert check.met == (verdict == "holds" if confidence else verdict != "missed")


@pytest.mark.parametrize(
    "constraint",
    [o.RecallAtLeast(0.65, classes=1), o.AtLeast("macro_f1", 0.5), o.AtMost(o.Recall(2), 0.6)],
)
def test_the_rows_needed_are_just_enough(constraint):
    times = checks(constraint)[0].rows_needed / int(COUNTS.sum())
    fewer, enough = (
        checks(constraint, counts=COUNTS * n)[0] for n in (int(0.85 * times), int(times) + 1)
    )
    assert (fewer.verdict, enough.verdict, enough.rows_needed) == ("not confirmed", "holds", None)


@pytest.mark.parametrize(
    "case", ["macro_f1", "specificity", "costs", "at a prior", "gmean_recall"]
)
def test_a_bound_on_any_objective_matches_its_spread_over_new_data_sets(case):
    objective, counts = bound(case), 10 * COUNTS
    new = np.random.default_rng(0).multinomial(
        counts.sum(), counts.double().flatten() / counts.sum(), 400
    )
    spread = torch.stack(
        [objective(matrix / matrix.sum()) for matrix in torch.tensor(new).double().view(-1, 4, 4)]
    ).std()
    low, high = (
        score(under(o.AtLeast(objective, 0, confidence=0.95)).bind(None, NAMES), counts)
        .constraints[0]
        .interval
    )
    assert high - low == pytest.approx(3.92 * float(spread), rel=0.12)


def test_a_bound_on_a_minimum_heeds_a_thin_class_that_looks_good():
    (check,) = checks(
        o.AtLeast("min_recall", 0.7, confidence=0.9), counts=torch.tensor([[800, 200], [0, 4]])
    )
    assert check.bound == pytest.approx(stats.binomtest(4, 4).proportion_ci(0.95, "wilson").low)


def test_a_level_that_the_rows_cannot_confirm_needs_no_margin_and_says_how_many_could():
    """All of 29 are the fewest hits that confirm a recall of 0.9, since 0.9 ** 29 is just under 0.05."""
    scores = score(under(o.RecallAtLeast(0.9, classes=1)), torch.tensor([[80, 0], [2, 18]]))
    (check,) = scores.constraints
    assert (scores.violation, check.met, check.verdict) == (0, False, "not confirmed")
    assert check.rows_needed == 150  # 29 in 100 * 29 / 20 rows, rounded up


def test_a_function_with_no_gradient_has_no_bound():
    def in_numpy(confusion):
        return confusion.numpy().trace()

    assert [(check.bound, check.verdict) for check in checks(o.AtLeast(in_numpy, 0.1))] == [
        (None, "not confirmed")
    ]


def test_a_users_bind_and_violation_count_inside_other_objectives():
    class RarestAboveHalf(o.Accuracy):
        def bind(self, train_counts=None, class_names=None, *, sample_size=None):
            told = super().bind(train_counts, class_names, sample_size=sample_size)
            told.rarest = int(np.argmin(train_counts))
            return told

        def violation(self, confusion):
            row = confusion[self.rarest]
            return (0.6 - row[self.rarest] / row.sum()).clamp_min(0)

    objective = o.Constrained(
        RarestAboveHalf(), [o.RecallAtLeast(0.8, classes=1, confidence=None)]
    )
    scores = evaluate_logits(np.eye(4)[PREDICTED], TRUE, objective, train_counts=TRAIN_COUNTS)
    assert [scores.value, scores.violation] == pytest.approx([ACCURACY, 0.1 + 0.1])


def test_a_users_objective_may_have_slots():
    @dataclasses.dataclass(slots=True)
    class Scaled(o.Objective):
        factor: float

        def __call__(self, confusion):
            return self.factor * confusion.trace()

    assert score(Scaled(2).bind(None, NAMES), COUNTS).value == pytest.approx(2 * ACCURACY)


def test_a_fault_in_a_users_function_is_not_taken_for_a_missing_gradient():
    with pytest.raises(RuntimeError, match="size"):
        gain_matrix(lambda confusion: (confusion @ torch.ones(7).double()).sum(), *problem(4))
