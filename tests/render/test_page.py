import base64
import io
import json
from pathlib import Path

import pytest
import torch
from PIL import Image

from lightning_fax import Report
from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.ranking import Trial, build_comparison
from lightning_fax._render.page.pictures import images_in, thumbnail
from lightning_fax._scoring.scores import score
from lightning_fax.objectives import Constrained, MeanRecall, RecallAtLeast
from tests.render.reading import Read
from tests.support import ROOT

START = torch.tensor([[[9, 1, 0], [5, 5, 0], [0, 0, 0]], [[10, 0, 0], [9, 1, 0], [0, 0, 0]]])
BEST = torch.tensor([[[8, 2, 0], [1, 9, 0], [0, 0, 0]], [[9, 1, 0], [4, 6, 0], [0, 0, 0]]])


def saved(names=("ant", "bee", "cat"), groups=("north", "south")):
    objective = Constrained("accuracy", [RecallAtLeast(0.8, classes=1)]).bind(
        None, names, group_names=groups
    )
    Report(score(objective, START), score(objective, BEST), 1, (0.625, 0.8), (0.5, 0.05)).save(
        "page.html"
    )
    return Read("page.html")


def test_the_page_holds_the_numbers_worked_by_hand():
    page = saved()
    assert list(page.column("classes", "Recall").items()) == [
        ("bee", "0.750"),
        ("ant", "0.850"),
        ("cat", "\u2013"),
    ]
    assert page.column("classes", "Before")["bee"] == "0.300"
    assert page.column("classes", "Interval")["bee"] == "0.53 to 0.89"  # Wilson's, for 15 of 20
    assert page.column("classes", "Precision")["bee"] == "0.833"
    assert page.column("groups", "Accuracy") == {"south": "0.750", "north": "0.850"}
    assert ["bee in south", "too few 10", "0.100", "0.600", "0.31 to 0.83", ""] in page.rows[
        "groups"
    ]
    assert page.rows["floors"][1] == [
        "recall of bee",
        "at least 0.8",
        "0.300",
        "0.7500",
        "0.53 to 0.89",
        "missed",
    ]
    assert page.rows["confusion"][1:] == [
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
    scores = score(MeanRecall(), counts)
    Report(scores, scores, 0, (scores.value,), (0.0,)).save("page.html")
    page = Read("page.html")
    assert (len(page.rows["classes"]) - 1, page.rows["classes"][1][0]) == (rows, "class 77")
    assert sum(tag == "rect" and "fill" in found for tag, found in page.elements) == drawn


def test_a_comparison_shows_its_remedies_and_the_best_on_test_data():
    labels, objective = torch.arange(200) % 2, MeanRecall().bind(None, ["ant", "bee"])
    trials = {
        "as_is": Trial(
            torch.zeros_like(labels), 1, test=score(objective, torch.tensor([[10, 0], [10, 0]]))
        ),
        "<b>": Trial(labels, 2, test=score(objective, torch.tensor([[9, 1], [3, 7]]))),
    }
    comparison = build_comparison(objective, trials, labels, 2)
    comparison.save("page.html")
    page = Read("page.html")
    assert list(page.column("remedies", "Objective").values()) == ["0.500", "1.000"]
    assert page.column("remedies", "Test")["<b> best"] == "0.800"
    assert page.column("classes", "Recall") == {"bee": "0.700", "ant": "0.900"}
    Comparison.from_dict(comparison.to_dict()).save("again.HTML")
    assert Path("again.HTML").read_bytes() == Path("page.html").read_bytes()


def test_a_floor_that_holds_on_validation_data_alone_is_warned_of():
    labels, objective = (
        torch.arange(200) % 2,
        Constrained("accuracy", [RecallAtLeast(0.9, classes=1)]),
    )
    trial = Trial(labels, 1, test=score(objective, torch.tensor([[9, 1], [3, 7]])))
    build_comparison(objective, {"as_is": trial}, labels, 2).save("page.html")
    assert "a requirement is missed on the test data" in Read("page.html").text[""]
    assert "On the test data, recall of class 1 is 0.700" in Read("page.html").text["remedies"]


def test_a_report_of_the_first_release_is_saved():
    report = Report.from_dict(json.loads((ROOT / "tests/stored/report-1.json").read_text()))
    report.save("page.html")
    assert f"{report.best.value:.3f}" in Read("page.html").text[""]
    report.save("report.json")
    assert Report.from_dict(json.loads(Path("report.json").read_text())) == report
    with pytest.raises(ValueError, match=r"\.html or \.json"):
        report.save("page.pdf")


@pytest.mark.parametrize(
    "form",
    [lambda x: x, lambda x: (255 * x).byte(), lambda x: 4 * x - 2, lambda x: x.movedim(1, 3)],
)
def test_a_thumbnail_shows_the_image(form):
    red_top = torch.zeros(1, 3, 8, 6)
    red_top[0, 0, :4] = 1
    picture = Image.open(
        io.BytesIO(base64.b64decode(thumbnail(images_in(form(red_top))[0]).partition(",")[2]))
    )
    assert (picture.size, picture.getpixel((5, 0)), picture.getpixel((0, 7))) == (
        (6, 8),
        (255, 0, 0),
        (0, 0, 0),
    )
