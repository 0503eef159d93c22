"""The page on one classifier. It is a single HTML file that has no script and loads nothing.

This module chooses what the page shows. ``templates/page.html`` holds its sections and their prose.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_fax._compare.comparison import Comparison
from lightning_fax._render import method_tables, score_tables, summary
from lightning_fax._render.charts import Lines, Matrix, Scale, Square
from lightning_fax._render.score_tables import Room, class_names
from lightning_fax._render.table import Entry, Table, number
from lightning_fax._render.templating import fill
from lightning_fax._render.verdict import NOTHING_REQUIRED, Verdict
from lightning_fax._render.views import DESCRIPTIONS
from lightning_fax._scoring.cautions import thin_support
from lightning_fax._scoring.report import Report
from lightning_fax._scoring.scores import Scores
from lightning_fax._util.text import plain, short_names

_CLASSES = Room(rows=200, width=200, lowest_first=True)
_LABELS = Room(rows=2000, width=200, lowest_first=True)
_GROUPS = Room(rows=60, width=200, lowest_first=True)
_OTHERS = Room(rows=60, width=200)
_LARGEST_MATRIX = 120  # with more classes, the matrix shows those of the commonest mistakes
_FEWEST_IN_BIN = 5  # samples; a smaller bin of the calibration chart is mostly noise


@dataclass(frozen=True)
class Mistake:
    """A wrong prediction. ``source`` tells the reader where to find the sample, and ``picture`` is a data URL.

    With several labels a sample, ``label`` is the one that is wrong, and ``predicted`` says whether it was given.
    """

    label: int
    predicted: int
    confidence: float
    source: str
    picture: str | None = None


@dataclass(frozen=True)
class Page:
    """What a page shows. A section with nothing to show is left out.

    Attributes:
        title: The heading.
        scores: The scores of the classifier that the page is about.
        data: What they were measured on, such as "test data".
        verdict: What the page opens with.
        split: The name of that split, for the warning that it has few samples.
        summary: The paragraph below the heading.
        before: The scores to set them against, on the same data.
        interval: The 95% interval of the objective.
        facts: Where it all came from, such as the checkpoint.
        warnings: What the reader must not miss. Each is shown once.
        notes: What else to know.
        report: The fine-tuning run that gave the classifier.
        comparison: The comparison that chose it.
        mistakes: Its worst mistakes.
        views: Its scores on each view of a focus.
        views_data: What those were measured on.
        examples: The same few samples in each view, as data URLs.
    """

    title: str
    scores: Scores
    data: str
    verdict: Verdict = NOTHING_REQUIRED
    split: str | None = None
    summary: str | None = None
    before: Scores | None = None
    interval: Sequence[float] | None = None
    facts: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    report: Report | None = None
    comparison: Comparison | None = None
    mistakes: Sequence[Mistake] = ()
    views: Mapping[str, Scores] = field(default_factory=dict)
    views_data: str = "validation data"
    examples: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Tile:
    """One large figure at the top of the page."""

    title: str
    figure: str
    interval: Sequence[float] | None = None
    before: str | None = None


def html(page: Page) -> str:
    """Return the whole page."""
    scores = page.scores
    task = scores.details.task
    room = task.choose(one_class=_CLASSES, tags=_LABELS)
    kinds = task.choose(one_class="in {:,} classes", tags="with {:,} labels")
    scored_on = (
        f"{page.data}, {score_tables.sample_count(scores)} samples "
        f"{kinds.format(len(scores.confusion))}"
    )
    if scores.details.runs > 1:
        scored_on += f". Each figure is pooled over {scores.details.runs} seeds"
    return fill(
        "page.html",
        page=page,
        task=task,
        names=short_names(class_names(scores), _CLASSES.width),
        title=page.title,
        facts={"Scored on": scored_on, **page.facts},
        warnings=page.warnings,
        tiles=_tiles(page),
        thin=thin_support(scores, page.split),
        # These hold the values of one section each, or None where it has nothing to show.
        floors=_requirements(page),
        remedies=_remedies(page.comparison),
        rounds=_rounds(page.report),
        views=_views(page),
        classes=score_tables.class_table(scores, page.before, room, page.interval),
        groups=_groups(page),
        probabilities=_probabilities(page),
        referral=_referral(page),
        confusion=task.choose(one_class=_confusion, tags=lambda scores: None)(scores),
        mistakes=_mistakes(page),
    )


def _tiles(page: Page) -> list[_Tile]:
    scores = page.scores
    worst = score_tables.worst_class(scores)
    tiles = _tiles_of(scores, page.interval, worst)
    if page.before:
        earlier = _tiles_of(page.before, None, worst)
        tiles = [replace(new, before=old.figure) for new, old in zip(tiles, earlier, strict=True)]
    # A figure that is also the objective gets no second tile, which would have another interval.
    if scores.objective in ("min recall", f"recall of {class_names(scores)[worst]}"):
        tiles.pop()
    return [tile for tile in tiles if tile.title != scores.objective]


def _tiles_of(scores: Scores, interval: Sequence[float] | None, worst: int) -> list[_Tile]:
    tiles = [_Tile(f"objective: {plain(scores.objective, 200)}", number(scores.value), interval)]
    # Accuracy has an interval, and the means of F1 that stand in its place have none.
    ends = None if scores.details.label_means else scores.details.accuracy_interval
    for title, value in score_tables.overall(scores).items():
        tiles.append(_Tile(title, number(value), ends))
    tiles.append(_Tile("mean recall", number(scores.details.mean_recall)))
    title = f"lowest recall: {short_names(class_names(scores), 100)[worst]}"
    tiles.append(
        _Tile(title, number(scores.recall[worst].item()), scores.interval[worst].tolist())
    )
    return tiles


def _requirements(page: Page) -> dict[str, Any] | None:
    """Return the table of the verdicts. Those of a comparison are on its validation data."""
    scores, before, test, data = page.scores, page.before, None, page.data
    comparison = page.comparison
    if comparison is not None:
        scores = comparison.validation[comparison.best]
        before = before and comparison.validation[summary.reference_method(comparison)]
        test = comparison.test.get(comparison.best)
        data = data if test is None else "validation data, except under Test"
    if not scores.constraints:
        return None
    room = scores.details.task.choose(one_class=_CLASSES, tags=_LABELS)
    return {"table": score_tables.requirement_table(scores, before, room, test), "data": data}


def _remedies(comparison: Comparison | None) -> dict[str, Any] | None:
    if comparison is None:
        return None
    return {"table": method_tables.short_table(comparison), "remarks": summary.remarks(comparison)}


def _rounds(report: Report | None) -> dict[str, Any] | None:
    if report is None:
        return None
    return {"x": Scale(0, len(report.values) - 1), "y": Scale.around(report.values)}


def _views(page: Page) -> Table | None:
    if not page.views:
        return None
    names = [Entry(view, remark=DESCRIPTIONS.get(view)) for view in page.views]
    # The table of remedies has an interval already.
    overview = score_tables.overview_columns(list(page.views.values()), not page.comparison)
    return Table.of_columns([("inputs", names), *overview])


def _groups(page: Page) -> dict[str, Any] | None:
    if not page.scores.group_names:
        return None
    return {
        "table": score_tables.group_table(page.scores, page.before, _GROUPS),
        "cells": score_tables.cell_table(page.scores, page.before, _OTHERS),
    }


def _probabilities(page: Page) -> dict[str, Any] | None:
    calibration = page.comparison.details.figure("calibration") if page.comparison else None
    if not calibration:
        return None
    function = summary.probability_function(page.scores)
    titles = {
        "rule": "the rule's probabilities",
        "uncalibrated": f"{function} of the best method",
        "as_is": f"{function} before",
    }
    curves = {}
    rows = []
    for key, title in titles.items():
        if key in calibration["bins"]:
            bins = calibration["bins"][key]
            curves[title] = [(x, y) for x, y, size in bins if size >= _FEWEST_IN_BIN]
            rows.append([title.capitalize(), number(calibration["errors"][key])])
    return {
        "split": calibration["split"],
        "chart": Lines(curves),
        "table": Table(["probabilities", "calibration error"], rows),
    }


def _referral(page: Page) -> dict[str, Any] | None:
    if page.comparison is None:
        return None
    points = page.comparison.details.figure("referral_curve") or ()
    refer = page.comparison.refer
    if len(points) < 2:
        return None
    # These points move the final thresholds over all rows, where the table of remedies is
    # cross-fitted. Only their differences are shown, so that the method has one validation value.
    now = min(points, key=lambda point: abs(point[0] - refer))[1]
    changes = [(share, value - now) for share, value in points]
    title = f"change in {page.scores.objective}"
    rows = [[f"{100 * share:g}%", f"{change:+z.3f}"] for share, change in changes]
    return {
        "title": title,
        "chart": Lines.around(title, changes, marked=refer or None),
        "table": Table(["referred", title], rows),
    }


def _confusion(scores: Scores) -> dict[str, Any]:
    names = class_names(scores)
    runs = scores.details.runs
    wrong = scores.confusion.clone().fill_diagonal_(0)
    counted = zip(wrong[wrong > 0].tolist(), wrong.nonzero().tolist(), strict=True)
    commonest = heapq.nlargest(_LARGEST_MATRIX // 4, counted)

    shown = list(range(len(names)))
    if len(names) > _LARGEST_MATRIX:
        confused = sorted({k for _, pair in commonest for k in pair})
        shown = confused or shown[:_LARGEST_MATRIX]

    short = short_names(names, _CLASSES.width)
    rows = []
    for count, (true, predicted) in commonest[: max(10, min(len(names) // 4, 20))]:
        square = Square(count / runs, int(scores.support[true]))
        mistake = f"{short[true]} taken for {short[predicted]}"
        rows.append([mistake, square.text, f"{square.count / square.total:.0%}"])
    return {
        "matrix": Matrix.of(scores.confusion, runs, names, shown),
        "table": Table(["commonest mistakes", "samples", "of the class"], rows),
    }


def _mistakes(page: Page) -> dict[str, Any] | None:
    if not page.mistakes:
        return None
    names = short_names(class_names(page.scores), 60)
    # What each value of `predicted` is called, and the titles of the two middle columns.
    outcomes, titles = page.scores.details.task.choose(
        one_class=(names, ["true", "predicted"]),
        tags=(["missed", "wrongly given"], ["label", "mistake"]),
    )
    rows = [
        [
            mistake.source,
            names[mistake.label],
            outcomes[mistake.predicted],
            f"{mistake.confidence:.0%}",
        ]
        for mistake in page.mistakes
    ]
    return {
        "has_pictures": all(mistake.picture for mistake in page.mistakes),
        "outcomes": outcomes,
        "table": Table(["sample", *titles, "confidence"], rows),
    }
