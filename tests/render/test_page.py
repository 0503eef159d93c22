import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lightning_fax import Audit, Comparison, Report, evaluate_logits
from lightning_fax._compare.ranking import build_comparison
from lightning_fax._compare.trials import Trial
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass
from lightning_fax._render.page import Mistake, Page, html
from lightning_fax.objectives import Constrained, RecallAtLeast
from lightning_fax.objectives._binding import bind
from tests.render.reading import Read
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:Few samples")

START = torch.tensor([[[9, 1, 0], [5, 5, 0], [0, 0, 0]], [[10, 0, 0], [9, 1, 0], [0, 0, 0]]])
BEST = torch.tensor([[[8, 2, 0], [1, 9, 0], [0, 0, 0]], [[9, 1, 0], [4, 6, 0], [0, 0, 0]]])
LABELS = torch.arange(200) % 2
RELEASE_3 = ROOT / "tests/stored/release-3"


def scored(counts, objective="mean_recall", **options):
    """Return the scores of rows that have these K by K or G by K by K counts."""
    counts = torch.as_tensor(counts)
    *groups, labels, predicted = counts.nonzero().repeat_interleave(counts[counts > 0], 0).T
    logits = 9 * torch.eye(counts.shape[-1])[predicted]
    return evaluate_logits(
        logits, labels, objective, groups=groups[0] if groups else None, **options
    )


def tuned(names=("ant", "bee", "cat"), groups=("north", "south")):
    objective = Constrained("accuracy", [RecallAtLeast(0.8, classes=1)])
    start = scored(START, objective, class_names=names, group_names=groups)
    best = scored(BEST, objective, class_names=names, group_names=groups)
    return Report(start, best, 1, (0.625, 0.8), (0.5, 0.05))


def saved(*names):
    tuned(*names).save("page.html")
    return Read("page.html")


def written(page):
    Path("page.html").write_text(html(page), "utf-8")
    return Read("page.html")


def compared(objective, trials, names=None):
    targets = Targets(OneClass(2, names), LABELS)
    return build_comparison(bind(objective, targets), trials, targets)


def stored(name):
    return json.loads((RELEASE_3 / name).read_text("utf-8"))


def test_the_page_holds_the_numbers_worked_by_hand():
    page = saved()
    assert list(page.column("classes", "Recall").items()) == [
        ("bee", "0.750"),
        ("ant", "0.850"),
        ("cat", "-"),
    ]
    assert page.column("classes", "Recall before")["bee"] == "0.300"
    assert page.column("classes", "95% interval")["bee"] == "0.531 to 0.888"  # Wilson, 15 of 20
    assert page.column("classes", "Precision")["bee"] == "0.833"
    assert page.column("groups", "Accuracy") == {"south": "0.750", "north": "0.850"}
    assert ["bee in south", "0.100", "0.600", "0.313 to 0.832", "", "10 (too few)"] in page.rows[
        "groups"
    ]
    *shown, _bound = page.rows["floors"][1]
    assert shown == ["recall of bee", "missed", "at least 0.8", "0.300", "0.750"]
    assert page.rows["confusion"][1:3] == [
        ["bee taken for ant", "5", "25%"],
        ["ant taken for bee", "3", "15%"],
    ]
    assert "No round met" in page.text[""] and "optimistic" in page.text[""]


def test_names_stay_text_and_nothing_is_loaded():
    harmless = saved()
    names = ("<script>alert(1)</script>", '"><img src=x>', "a &amp; b\u202e\udc80")
    page = saved(names, ("</svg></table>", "<!--"))
    assert [tag for tag, _ in page.elements] == [tag for tag, _ in harmless.elements]
    assert set(page.column("classes", "Recall")) == {*names[:2], r"a &amp; b\u202e\udc80"}
    links = [
        value
        for _, found in page.elements
        for key, value in found.items()
        if key in ("src", "href")
    ]
    assert all(link.startswith("#") for link in links)
    assert not any(
        way in Path("page.html").read_text("utf-8") for way in ("url(", "@import", "<script")
    )


@pytest.mark.parametrize(("size", "rows", "drawn"), [(100, 100, 101), (500, 200, 3)])
def test_many_classes_start_with_the_worst(size, rows, drawn):
    counts = 60 * torch.eye(size, dtype=torch.long)
    counts[77, 3] = 40
    scores = scored(counts)
    Report(scores, scores, 0, (scores.value,), (0.0,)).save("page.html")
    page = Read("page.html")
    assert (len(page.rows["classes"]) - 1, page.rows["classes"][1][0]) == (rows, "class 77")
    assert sum(tag == "td" and "title" in found for tag, found in page.elements) == drawn


def test_a_comparison_shows_its_remedies_and_the_best_on_test_data():
    names = ("ant", "bee")
    trials = {
        "as_is": Trial(
            torch.zeros_like(LABELS), 1, test=scored([[10, 0], [10, 0]], class_names=names)
        ),
        "<b>": Trial(LABELS, 2, test=scored([[9, 1], [3, 7]], class_names=names)),
    }
    comparison = compared("mean_recall", trials, names)
    comparison.save("page.html")
    page = Read("page.html")
    assert list(page.column("remedies", "Objective").values()) == ["0.500", "1.000"]
    assert page.column("remedies", "Test")["<b>"] == "0.800"
    assert page.column("remedies", "")["<b>"] == "best"
    assert page.column("classes", "Recall") == {"bee": "0.700", "ant": "0.900"}
    Comparison.from_dict(comparison.to_dict()).save("again.HTML")
    assert Path("again.HTML").read_bytes() == Path("page.html").read_bytes()


def test_a_floor_that_holds_on_validation_data_alone_is_warned_of():
    objective = Constrained("accuracy", [RecallAtLeast(0.9, classes=1)])
    trial = Trial(LABELS, 1, test=scored([[9, 1], [3, 7]], objective))
    compared(objective, {"as_is": trial}).save("page.html")
    page = Read("page.html")
    assert "holds on the validation data. The test data misses it." in page.text[""]
    assert page.column("floors", "Test") == {"recall of class 1": "missed: 0.700"}


def test_a_report_of_the_first_release_is_saved():
    report = Report.from_dict(json.loads((ROOT / "tests/stored/report-1.json").read_text()))
    report.save("page.html")
    assert f"{report.best.value:.3f}" in Read("page.html").text[""]
    report.save("report.json")
    assert Report.from_dict(json.loads(Path("report.json").read_text())) == report
    with pytest.raises(ValueError, match=r"\.html or \.json"):
        report.save("page.pdf")


def test_the_console_prints_the_tables_of_the_page():
    printed = [line.lower().split() for line in str(tuned()).splitlines()]
    page = saved()
    for section in ("classes", "groups", "floors"):
        for row in page.rows[section]:
            # Only the page has the axis of the drawings, and remarks.
            text = " ".join(entry for entry in row if entry != "00.51").removesuffix("(too few)")
            assert text.lower().split() in printed


def test_the_objective_gets_one_tile_and_a_warning_is_shown_once():
    page = written(Page("Title", scored(BEST[0], "accuracy"), "test data", warnings=["Mind."] * 2))
    assert page.text[""].lower().count("accuracy") == page.text[""].count("Mind.") == 1


@pytest.mark.parametrize("picture", [None, "data:image/png;base64," + "A" * 5000])
def test_mistakes_keep_their_sources_as_text_and_their_pictures_whole(picture):
    mistakes = [Mistake(0, 1, 0.9, '<i>"\x1b', picture)]
    page = written(Page("<i>", scored(BEST[0]), "<i>", facts={"<i>": "<i>"}, mistakes=mistakes))
    assert "i" not in dict(page.elements)
    assert '<i>"\\x1b' in page.text["mistakes"]
    assert page.pictures == ([picture] if picture else [])


@pytest.mark.parametrize("file", ["audit-images.json", "audit-table.json", "audit-text.json"])
def test_the_names_of_an_audit_stay_text(file):
    audit = Audit.from_dict(stored(file))
    audit.save("harmless.html")
    marked_up = replace(
        audit,
        class_names=[f'"><i>{name}' for name in audit.class_names],
        parts=[replace(part, name=f"<i>{part.name}") for part in audit.parts],
    )
    marked_up.save("page.html")
    assert Read("page.html").elements == Read("harmless.html").elements


def test_a_stored_comparison_shows_no_curve_of_other_levels():
    state = stored("comparison-groups.json")
    assert state["details"]["requirement_curve"]
    Comparison.from_dict(state).save("page.html")
    assert {"floors", "probabilities", "referral"} <= Read("page.html").text.keys()
    assert "Other levels" not in Path("page.html").read_text("utf-8")
