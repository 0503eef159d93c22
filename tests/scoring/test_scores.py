import dataclasses
import json
import pickle
from itertools import pairwise

import pytest
import torch
from scipy import stats
from sklearn import metrics

from lightning_fax import ObjectiveMetric, Report, Scores, objectives
from lightning_fax._selmix.rounds import rank_score
from tests.scoring.counted import score
from tests.support import Data, Net, confusion_of, trainer

COUNTS = torch.tensor([[55, 5, 0], [3, 7, 0], [0, 0, 0]])
FLOORED = objectives.Constrained("accuracy", [objectives.RecallAtLeast(0.8)]).bind(
    class_names=["a", "b\n\x1b[2J", "c"]
)


def test_rates_and_intervals():
    scores = score(FLOORED, COUNTS)
    assert scores.support.tolist() == [60, 10, 0]
    assert scores.recall.tolist() == pytest.approx([55 / 60, 0.7, float("nan")], nan_ok=True)
    assert scores.precision[:2].tolist() == pytest.approx([55 / 58, 7 / 12])
    assert scores.interval[1].tolist() == pytest.approx(
        stats.binomtest(7, 10).proportion_ci(method="wilson")
    )
    assert scores.precision_interval[1].tolist() == pytest.approx(
        stats.binomtest(7, 12).proportion_ci(method="wilson")
    )
    assert scores.interval[2].tolist() == pytest.approx([0, 1])
    with pytest.raises(dataclasses.FrozenInstanceError):
        scores.value = 1


def test_the_table_shows_floors_and_thin_support_and_names_stay_text():
    text = str(score(FLOORED, COUNTS))
    assert r"recall of b\n\x1b[2J   missed  at least 0.8  0.700" in text
    assert "Few samples, under 50, for 2 of 3 classes" in text
    assert "\x1b" not in text


def test_a_thousand_classes_stay_readable():
    counts = torch.eye(1000, dtype=torch.long) * 60
    counts[777, 0] = 60
    lines = str(
        score(FLOORED.bind(class_names=[f"{k} {'long ' * 40}" for k in range(1000)]), counts)
    ).splitlines()
    assert len(lines) < 65
    assert max(map(len, lines)) <= 120
    assert next(below for line, below in pairwise(lines) if line.startswith("---")).startswith(
        "777 long"
    )


def test_a_report_survives_json():
    scores = score(FLOORED, COUNTS)
    report = Report(scores, scores, 0, (scores.value,), (scores.violation,))
    stored = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert Report.from_dict(stored) == report
    assert "chosen on this validation data" in str(report)
    with pytest.raises(ValueError, match="format version 99"):
        Scores.from_dict({**stored["best"], "format_version": 99})


@pytest.mark.parametrize(
    ("name", "verdict"),
    [("recall of a", "not confirmed"), ("recall of a (low end, 95%)", "holds")],
)
def test_a_check_of_an_earlier_format_gets_the_verdict_that_it_supports(name, verdict):
    stored = {
        key: score(FLOORED, COUNTS).to_dict()[key]
        for key in ("objective", "value", "confusion", "class_names")
    }
    stored |= {
        "format_version": 1,
        "violation": 0,
        "constraints": [{"name": name, "value": 0.82, "floor": 0.8}],
    }
    (check,) = Scores.from_dict(stored).constraints
    assert (check.subject, check.observed, check.bound, check.verdict) == (
        name,
        0.82,
        None,
        verdict,
    )


def test_the_logged_score_follows_the_order_of_rounds():
    ordered = [(0.9, 0.5), (0.99, 0.01), (-1e6, 0), (-2, 0), (0.1, 0), (0.2, 0)]
    ranks = [rank_score(value, violation) for value, violation in ordered]
    assert ranks == sorted(set(ranks))


def test_the_metric_logs_from_a_module():
    class Logging(Net):
        def __init__(self):
            super().__init__()
            self.worst = ObjectiveMetric("min_recall", 3)

        def validation_step(self, batch, batch_idx):
            self.worst.update(self(batch[0]), batch[1])
            self.log("worst", self.worst)

    counts = confusion_of(Net(), Data().val_set)
    (logged,) = trainer().validate(Logging(), Data(), verbose=False)
    assert logged["worst"] == pytest.approx((counts.diagonal() / counts.sum(1)).min())


def test_the_metric_takes_a_single_logit():
    logits, labels = torch.randn(50), torch.randint(2, (50,))
    value = ObjectiveMetric("macro_f1", 2)(logits, labels.float())
    assert value == pytest.approx(metrics.f1_score(labels, logits > 0, average="macro"))


def test_the_metric_leaves_out_negative_labels_unless_they_are_a_class():
    metric = ObjectiveMetric("accuracy", 2, group_names=["a", "b"])
    metric.update(torch.tensor([0, 1, 0, 1]), torch.tensor([0, -1, -100, 0]), list("abab"))
    assert metric.scores().counts.tolist() == [[[1, 0], [0, 0]], [[0, 1], [0, 0]]]
    with pytest.raises(ValueError, match="-1 seems to be a class"):
        ObjectiveMetric("accuracy", 2)(torch.tensor([0, 1]), torch.tensor([-1, 1]))


def test_results_pickle_as_their_versioned_dicts():
    scores = score(FLOORED, COUNTS)
    report = Report(scores, scores, 0, (scores.value,), (scores.violation,))
    pickled = pickle.dumps(report)
    assert pickle.loads(pickled) == report
    assert b"format_version" in pickled
    assert b"FloorCheck" not in pickled


def test_a_class_that_was_never_found_is_not_given_up():
    never = score(objectives.Accuracy(), torch.tensor([[60, 0], [60, 0]]))
    assert "falls from" not in str(Report(never, never, 0, (0.5,), (0.0,)))
