import csv
import json
import math
import pickle

import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

from lightning_fax import Comparison, objectives
from lightning_fax._compare.ranking import build_comparison
from lightning_fax._compare.trials import Trial
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass
from lightning_fax._scoring.score import score, score_table
from lightning_fax.objectives._binding import bind

LABELS = torch.arange(1000) % 2
ROWS = torch.arange(1000)


def wrong_at(rows):
    return LABELS ^ rows.long()


def comparison(objective=None, names=("a", "b"), **predictions):
    trials = {
        name: found if isinstance(found, Trial) else Trial(found, 1.0)
        for name, found in predictions.items()
    }
    return ranked(objective, trials, Targets(OneClass(2, names), LABELS))


def ranked(objective, trials, targets):
    return build_comparison(bind(objective, targets), trials, targets)


def scores_of(objective, counts):
    return score_table(bind(objective), OneClass(2), torch.tensor(counts))


def test_scores_and_intervals_match_the_textbook():
    found = comparison(plain=wrong_at(ROWS < 200))
    assert found.validation["plain"].value == pytest.approx(
        balanced_accuracy_score(LABELS, wrong_at(ROWS < 200))
    )
    radius = 1.96 * math.sqrt(0.8 * 0.2 / 1000)
    assert found.intervals["plain"] == pytest.approx((0.8 - radius, 0.8 + radius), abs=0.005)


def test_the_bootstrap_is_paired():
    """Both trail by 15 samples. One errs wherever the best does, and the other elsewhere."""
    found = comparison(
        nested=wrong_at(ROWS < 215), apart=wrong_at(ROWS >= 785), ours=wrong_at(ROWS < 200)
    )
    assert (found.best, found.tied) == ("ours", ("apart",))
    assert "cannot tell apart from ours" in str(found)
    assert "it raises mean recall from 0.785 to 0.800" in str(found)


def test_of_equal_values_the_most_accurate_is_best_and_then_the_first():
    both, one, worse = (
        wrong_at(ROWS < 200),
        *(wrong_at((n > ROWS) & (LABELS == 0)) for n in (200, 202)),
    )
    assert comparison(objectives.MinRecall(), both=both, one=one, again=one).best == "one"
    assert comparison(objectives.MinRecall(), worse=worse, both=both).best == "both"


def test_seeds_that_disagree_widen_the_interval():
    alike, unlike = (
        torch.stack([wrong_at(n > ROWS) for n in sizes]) for sizes in ((200, 200), (0, 400))
    )
    found = comparison(alike=alike, unlike=unlike)
    assert (
        found.validation["alike"].value == found.validation["unlike"].value == pytest.approx(0.8)
    )
    assert found.intervals["unlike"][0] < 0.7 < found.intervals["alike"][0]


def test_the_verdict_ranks_before_the_value_and_test_data_has_no_say():
    objective = objectives.Constrained("accuracy", [objectives.RecallAtLeast(0.9, classes=1)])
    good, bad = (scores_of(objective, [[5, 5], [10 - hits, hits]]) for hits in (9, 8))
    found = comparison(
        objective,
        missed=Trial(wrong_at((ROWS < 110) & (LABELS == 1)), 0, test=good),
        unconfirmed=Trial(wrong_at(ROWS < 90), 0, test=good),
        confirmed=Trial(wrong_at((ROWS < 600) & (LABELS == 0)), 0, test=bad),
    )
    assert found.best == "confirmed"
    assert found.floors_met == {"missed": False, "unconfirmed": False, "confirmed": True}
    reasons = found.details.figure("passed_over")
    assert reasons == {"missed": "requirements", "unconfirmed": "requirements"}
    # Coming nearer to a margin that is not reached is worth nothing.
    nearer = wrong_at((ROWS < 88) | ((ROWS < 600) & (LABELS == 0)))
    assert comparison(objective, nearer=nearer, higher=wrong_at(ROWS < 96)).best == "higher"
    nearest = comparison(
        objective, far=wrong_at((ROWS < 300) & (LABELS == 1)), near=wrong_at(ROWS < 200)
    )
    assert nearest.best == "near"
    assert str(nearest).startswith("The requirement is missed on the validation data.")


def test_files_hold_it_all_and_names_stay_text(tmp_path):
    found = comparison(
        names=("=1+1", "<b>é"), **{"@x": wrong_at(ROWS == 1), "<i>": wrong_at(ROWS == 0)}
    )
    found.save(tmp_path / "c.json")
    assert Comparison.from_dict(json.loads((tmp_path / "c.json").read_text())) == found
    found.save(tmp_path / "c.CSV")
    with open(tmp_path / "c.CSV", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["method"], row["worst_class"]) for row in rows] == [
        ("'@x", "<b>é"),
        ("<i>", "'=1+1"),
    ]
    assert float(rows[0]["validation_accuracy"]) == 0.999
    assert "<i>" not in found._repr_html_()
    assert ">&lt;i&gt;</th>" in found._repr_html_()
    with pytest.raises(ValueError, match=r"\.json or \.csv"):
        found.save(tmp_path / "c.xlsx")
    with pytest.raises(ValueError, match="no weights"):
        pickle.loads(pickle.dumps(found)).apply(torch.nn.Identity())


def test_a_class_that_is_always_found_still_has_an_interval():
    labels = (torch.arange(10) == 0).long()
    found = ranked("mean_recall", {"perfect": Trial(labels, 0)}, Targets(OneClass(2), labels))
    assert found.intervals["perfect"][0] < 0.8


@pytest.mark.parametrize(
    ("unseen", "test", "verdict", "advice"),
    [
        (990, 905, "holds", "The requirement holds"),
        (990, 899, "holds", "The test data misses it"),
        (905, 990, "not confirmed", "not confirmed"),
        (890, 990, "missed", "is missed"),
    ],
)
def test_the_verdict_and_the_advice_follow_the_hits_in_1000(unseen, test, verdict, advice):
    targets = Targets(OneClass(2), torch.arange(2000) // 1000)
    objective = objectives.Constrained("accuracy", [objectives.RecallAtLeast(0.9, classes=1)])

    def predicted(hits):
        return (torch.arange(2000) >= 2000 - hits).long()

    on_test = score(bind(objective), targets, predicted(test), test=True)
    trial = Trial(predicted(unseen), 0, on_test)
    found = ranked(objective, {"offsets": trial}, targets)
    assert (found.verdicts, found.floors_met) == (
        {"offsets": verdict},
        {"offsets": verdict == "holds"},
    )
    assert advice in str(found).splitlines()[0]


@pytest.mark.parametrize(("extra", "best"), [(5, "keeping"), (60, "wiping")])
def test_only_a_lead_beyond_the_noise_may_cost_a_class(extra, best):
    """Both meet the floor on class 2. One finds 20 of the 40 samples of class 1, and the other none."""
    labels = torch.arange(3).repeat_interleave(torch.tensor([860, 40, 100]))

    def trial(*hits):
        found = [torch.arange(size) < n for size, n in zip((860, 40, 100), hits, strict=True)]
        return Trial(labels.where(torch.cat(found), (labels + 1) % 3), 0)

    trials = {
        "as_is": trial(850, 30, 20),
        "keeping": trial(600, 20, 95),
        "wiping": trial(620 + extra, 0, 95),
    }
    objective = objectives.Constrained("accuracy", [objectives.RecallAtLeast(0.9, classes=2)])
    assert ranked(objective, trials, Targets(OneClass(3), labels)).best == best


def test_stored_figures_that_are_not_computed_any_more_are_saved_again():
    stored = comparison(plain=wrong_at(ROWS < 200)).to_dict()
    stored["details"]["confidence"] = {"reachable": True, "loss": 0.25}
    opened = pickle.loads(pickle.dumps(Comparison.from_dict(stored)))
    assert opened.to_dict() == stored
