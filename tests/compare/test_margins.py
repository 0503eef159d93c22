"""What a requirement's default confidence promises, and what it costs."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import TensorDataset

from lightning_fax import Outputs, compare_outputs, fine_tune_head
from lightning_fax import objectives as o
from lightning_fax._util.rates import exact_lower_bound
from tests.support import Data, Net, blobs, tune

FINDS_NINE_IN_TEN = o.Constrained(o.Specificity(1), [o.RecallAtLeast(0.9, classes=1)])


def screening(positives, negatives=400, seed=0):
    labels = np.repeat([1, 0], [positives, negatives])
    return labels, np.random.default_rng(seed).normal(size=len(labels)) + 2 * labels - 2


def assert_cuts_at(hits, flagged, labels, logits):
    """The rule must find this many positives, with no more false alarms than those take."""
    threshold = np.sort(logits[labels == 1])[-int(hits)]
    assert flagged[logits >= threshold].all()
    assert not flagged[(logits < threshold) & (labels == 0)].any()


def tuned(objective, labels, logits):
    return compare_outputs(Outputs(labels, logits=logits), objective, methods="offsets")


def test_the_bound_is_clopper_and_pearsons():
    hits = torch.tensor([0, 1, 17, 17, 40], dtype=torch.float64)
    expected = [
        stats.binomtest(int(k), 40, alternative="greater").proportion_ci(0.99).low for k in hits
    ]
    found = exact_lower_bound(hits / 40, torch.tensor(40.0), 0.01)
    assert found.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("positives", [50, 200])
def test_the_rule_finds_as_few_positives_as_the_binomial_test_allows(positives):
    labels, logits = screening(positives)
    found = tuned(FINDS_NINE_IN_TEN, labels, logits)
    flagged = found.rule()(logits).classes.numpy()
    # Offsets have 4 of the 5 points of error, and the rest is for new heads.
    fewest = stats.binom.isf(0.04, positives, 0.9) + 1
    assert found.verdicts["offsets"] == "holds"
    assert_cuts_at(fewest, flagged, labels, logits)

    # The scores, the verdict and the estimate all describe that very rule.
    scores = found.validation["offsets"]
    assert scores.constraints[0].observed == pytest.approx(flagged[labels == 1].mean())
    assert float(scores.recall[1]) == pytest.approx(flagged[labels == 1].mean())
    assert found.estimate == pytest.approx(1 - flagged[labels == 0].mean(), abs=0.005)


def test_with_too_few_rows_the_level_itself_is_met():
    labels, logits = screening(20)
    found = tuned(FINDS_NINE_IN_TEN, labels, logits)
    assert_cuts_at(18, found.rule()(logits).classes.numpy(), labels, logits)
    (check,) = found.validation["offsets"].constraints
    assert (found.best, check.verdict) == ("offsets", "not confirmed")
    assert check.rows_needed == pytest.approx(420 * 31 / 20, rel=0.05)  # 0.9 ** 31 < 0.04


def test_margins_that_cannot_be_reached_together_cost_nothing():
    labels, logits = screening(100, 100)
    rules = []
    for options in ({}, {"confidence": None}):
        found = tuned(
            o.Constrained(o.Recall(1), [o.RecallAtLeast(0.8, **options)]), labels, logits
        )
        assert found.verdicts["offsets"] == "not confirmed"
        rules.append(found.rule()(logits).classes)
    assert torch.equal(*rules)


@pytest.mark.parametrize("seed", range(3))
def test_with_more_classes_a_verdict_is_true_of_the_rule_on_its_own_rows(seed):
    inputs, labels = blobs([200, 100, 60], seed).tensors
    logits = inputs[:, :3] + torch.tensor([2.0, 0, -1])
    objective = o.Constrained("mean_recall", [o.RecallAtLeast(0.85, classes=2)])
    found = tuned(objective, labels, logits)
    hits = int((found.rule()(logits).classes[labels == 2] == 2).sum())
    assert found.verdicts["offsets"] == "holds"
    assert stats.binomtest(hits, 60, 0.85, alternative="greater").pvalue < 0.05


@pytest.mark.slow
def test_many_offsets_cannot_confirm_an_accuracy_by_fitting_its_rows():
    """The logits are the best there are, so no offsets gain on new data. On these rows, some do."""
    labels = torch.arange(240) % 12
    noise = torch.randn(240, 12, generator=torch.Generator().manual_seed(0))
    logits = noise + 1.5 * torch.eye(12)[labels]
    level = float((logits.argmax(1) == labels).double().mean()) - 0.03
    found = tuned(o.Constrained("accuracy", [o.AtLeast("accuracy", level)]), labels, logits)
    assert "holds" not in found.verdicts.values()


@pytest.mark.slow
def test_floors_that_are_hard_to_meet_do_not_inflate_the_validation_score():
    """Only a search over all 40 offsets meets these floors, and it gains 8 points on its own rows."""
    torch.manual_seed(16)
    means = 1.5 * torch.randn(40, 8)

    def rows(each):
        labels = torch.arange(40).repeat(each)
        samples = means[labels] + torch.randn(len(labels), 8)
        return Outputs(labels, logits=-(torch.cdist(samples, means) ** 2) / 2)

    floors = o.RecallAtLeast(0.9, classes=[0, 1, 2, 3, 4], confidence=None)
    objective = o.Constrained("accuracy", [floors])
    found = compare_outputs(rows(12), objective, test=rows(200), methods="offsets")
    assert found.validation["offsets"].value < found.test["offsets"].value + 0.03


@pytest.mark.parametrize("callback", [True, False], ids=["callback", "fine_tune_head"])
def test_selmix_counts_the_rows_of_a_patient_once(callback):
    rows = TensorDataset(*(part.repeat_interleave(5, 0) for part in blobs([60, 80], 1).tensors))
    rows.keep_together = torch.arange(700) // 5
    data = Data(blobs([150, 12]), rows)
    objective = o.Constrained("accuracy", [o.RecallAtLeast(0.85, classes=1)])
    model = Net(2)
    if callback:
        report = tune(model, data, objective=objective, offsets=True).report
    else:
        report = fine_tune_head(model, data, objective, steps=20, verbose=False)
    inputs, labels = (part[::5] for part in rows.tensors)
    patients_found = int((model.eval()(inputs).argmax(1)[labels == 1] == 1).sum())
    assert report.best.constraints[0].verdict == "holds"
    assert stats.binomtest(patients_found, 80, 0.85, alternative="greater").pvalue < 0.05
    low, high = report.best.interval[1].tolist()
    assert high - low > 0.07  # that of 400 independent rows is under 0.04
