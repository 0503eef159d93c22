"""The page's sections on the decision rule: what a requirement costs, its probabilities, and referral."""

from collections.abc import Iterator
from typing import Any

from lightning_fax._render.page import charts
from lightning_fax._render.page.content import Page
from lightning_fax._render.page.markup import Markup, element, lead, name, number, row, table

_CURVES = {
    "rule": "the rule's probabilities",
    "uncalibrated": "softmax of the pick",
    "as_is": "softmax before",
}


def levels(page: Page) -> Iterator[Markup]:
    if not (found := _detail(page, "requirement_curve")) or len(found["points"]) < 2:
        return
    objective = page.scores["objective"]
    yield lead(
        "What other levels of this requirement would give, on the validation data, if the best method's thresholds "
        "were tuned for them. These values are a little optimistic, so go by their differences. The dashed line is the "
        "level that you asked for."
    )
    chart = charts.lines(
        {objective: found["points"]}, f"required {found['subject']}", objective, found["floor"]
    )
    rows = (row(f"{level:.3g}", number(value)) for level, value in found["points"])
    yield element("div", chart, table(["Required level", name(objective)], rows), class_="beside")


def probabilities(page: Page) -> Iterator[Markup]:
    if not (found := _detail(page, "calibration")):
        return
    subject = [" of ", name(page.names[1])] if len(page.names) == 2 else " of the likeliest class"
    caveat, function = "The decided class need not be the likeliest", "softmax"
    if page.multilabel:
        subject, caveat, function = (
            " of each label",
            "A label may be given at a probability below 0.5",
            "sigmoid",
        )
    yield lead(
        f"On the {found['split']} data, the probability",
        subject,
        f" against how often it comes true. Points on the diagonal are calibrated. {caveat}, because the objective "
        "sets what each mistake costs.",
    )
    shown = {
        key: title.replace("softmax", function)
        for key, title in _CURVES.items()
        if key in found["bins"]
    }
    series = {
        title: [point[:2] for point in found["bins"][key] if point[2] >= 5]
        for key, title in shown.items()
    }
    rows = (row(title.capitalize(), number(found["errors"][key])) for key, title in shown.items())
    chart = charts.lines(series, "stated probability", "observed frequency", diagonal=True)
    yield element(
        "div", chart, table(["Probabilities", "Calibration error"], rows), class_="beside"
    )


def referral(page: Page) -> Iterator[Markup]:
    if page.remedies is None or len(points := _detail(page, "referral_curve") or ()) < 2:
        return
    objective, asked = page.scores["objective"], page.remedies.stored["refer"]
    yield lead(
        "The objective on the validation cases that are kept, if those nearest the decision boundary go to a person. "
        "The thresholds stay as they are.",
        " The dashed line is the share that you asked for."
        if asked
        else " Nothing is referred now.",
    )
    chart = charts.lines(
        {objective: points}, "share of the cases referred", objective, asked or None
    )
    rows = (row(f"{share:.0%}", number(value)) for share, value in points)
    yield element("div", chart, table(["Referred", name(objective)], rows), class_="beside")


def _detail(page: Page, key: str) -> Any:
    return page.remedies and page.remedies.stored["details"].get(key)
