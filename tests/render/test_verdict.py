from dataclasses import replace

import pytest
import torch
from scipy import stats

from lightning_fax import evaluate_logits
from lightning_fax._compare.ranking import build_comparison
from lightning_fax._compare.trials import Trial
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass
from lightning_fax._render import summary
from lightning_fax._render.table import number
from lightning_fax._scoring.score import score
from lightning_fax._util.text import plain, short_names
from lightning_fax.objectives import Constrained, Recall, RecallAtLeast
from lightning_fax.objectives._binding import bind
from tests.render.reading import Read

pytestmark = pytest.mark.filterwarnings("ignore:Few samples")

ROWS = torch.arange(400)
TARGETS = Targets(OneClass(2, ("nevus", "melanoma")), ROWS // 200)
FLOORED = Constrained("accuracy", [RecallAtLeast(0.8, classes=1, confidence=0.95)])


def predicted(hits, false_alarms=0):
    """Return predictions that find ``hits`` of the 200 melanomas."""
    return ((400 - hits <= ROWS) | (false_alarms > ROWS)).long()


def compared(objective=FLOORED, test_hits=None, **predictions):
    bound = bind(objective, TARGETS)
    test = test_hits and score(bound, TARGETS, predicted(test_hits), test=True)
    trials = {name: Trial(found, 0.0, test) for name, found in predictions.items()}
    return build_comparison(bound, trials, TARGETS)


def words(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize(
    ("hits", "test_hits", "verdict", "style", "said"),
    [
        (190, 161, "holds", "holds", "at least 0.8 on data like your validation data, with 95%"),
        (190, 159, "holds", "missed", "The test data misses it, with 0.795."),
        (165, 190, "not confirmed", "not-confirmed", "Confirming it would take about"),
        (159, 190, "missed", "missed", "must be at least 0.8, and is 0.795 on the validation"),
    ],
)
def test_the_text_the_page_and_the_files_give_one_verdict(hits, test_hits, verdict, style, said):
    comparison = compared(test_hits=test_hits, as_is=predicted(hits))
    assert comparison.verdicts == {"as_is": verdict}
    assert summary.verdict(comparison).passes == (style == "holds")
    assert verdict in str(comparison).splitlines()[0]
    assert ("not confirmed" in words(comparison)) == (verdict == "not confirmed")

    comparison.save("page.html")
    page = Read("page.html")
    first_in_body = page.elements[page.elements.index(("body", {})) + 1]
    assert first_in_body == ("div", {"class": f"verdict {style}"})
    assert page.column("floors", "Verdict") == {"recall of melanoma": verdict}
    assert list(page.column("remedies", "Requirements").values()) == [verdict]
    for text in map(words, (comparison, page.text[""], comparison._repr_html_())):
        assert said in text
        assert "No data from another source was checked." in text
        assert "ship" not in text.lower()


def test_the_verdict_says_which_cases_and_which_view_it_is_about():
    figures = {"referred": {"validation": 0.1}, "passed_over": {}}
    comparison = compared(as_is=predicted(190))
    details = replace(comparison.details, figures=figures)
    opening = str(replace(comparison, refer=0.1, view="swapped", details=details)).split("\n\n")[0]
    assert "not referred to a person" in opening and "in its swapped view" in opening


def test_test_data_meets_a_level_and_confirms_none():
    scores = compared(test_hits=161, as_is=predicted(165)).test["as_is"]
    assert words(scores).startswith("The requirement is met on")
    assert "holds" not in words(scores)


def test_it_says_why_the_highest_score_did_not_win():
    text = words(compared(as_is=predicted(150), close=predicted(165), safe=predicted(190, 60)))
    assert "The best method is safe" in text
    assert "as_is (0.875) scored higher, but missed a requirement." in text
    assert "close (0.912) scored higher, but left a requirement not confirmed." in text


def test_rounding_does_not_lift_a_miss_to_its_level():
    labels = torch.ones(5000, dtype=torch.long)
    logits = torch.arange(5000.0) - 1000.5
    assert "is 0.7998 on the scored data: missed" in words(
        evaluate_logits(logits, labels, FLOORED)
    )


def test_a_tie_is_rounded_alike_however_it_was_computed():
    assert number(0.8835 - 1e-15) == number(0.8835 + 1e-15)


def test_a_recall_that_is_the_objective_has_one_interval():
    comparison = compared(Recall("melanoma"), as_is=predicted(150))
    comparison.save("page.html")
    page = Read("page.html")
    interval = "{:.3f} to {:.3f}".format(*comparison.intervals["as_is"])
    assert page.column("classes", "95% interval")["melanoma"] == interval
    assert page.text[""].count("0.750") == 2  # in its tile, and as the estimate


def test_the_interval_of_accuracy_counts_patients_whose_errors_span_classes():
    """Each of 40 patients has a row of each of 10 classes, and 8 patients are wrong throughout."""
    patients, labels = ROWS // 10, ROWS % 10
    logits = 9 * torch.eye(10)[(labels + (patients < 8)) % 10]
    sites = patients % 2
    scores = evaluate_logits(logits, labels, "accuracy", keep_together=patients, groups=sites)
    for found, size in ((scores, 40), (scores.groups["0"], 20)):
        expected = stats.binomtest(size * 4 // 5, size).proportion_ci(method="wilson")
        assert found.details.accuracy_interval == pytest.approx(expected, abs=1e-6)
    assert "0.800 {:.3f} to {:.3f} 200".format(*expected) in words(scores)


def test_long_names_keep_where_they_differ():
    names = [f"Pigmented lesion of the skin, {side} upper arm, after excision" for side in "AB"]
    assert short_names(names, 24) == [f"Pigmen...{side} upper arm,..." for side in "AB"]
    assert plain("柴犬\u3000成犬", 20) == "柴犬\u3000成犬"
