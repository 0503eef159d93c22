"""The page's sections. Each yields its parts, or nothing."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lightning_fax._render.page import charts
from lightning_fax._render.page.content import Mistake, Page, Stored
from lightning_fax._render.page.markup import (
    Markup,
    aside,
    element,
    lead,
    name,
    number,
    row,
    span,
    table,
)
from lightning_fax._render.summary import described
from lightning_fax._util import rates
from lightning_fax.objectives._base import NO_SAMPLES

Parts = Iterator[Markup]

_ROWS, _LABEL_ROWS = 200, 2000
_CELLS = 60
_MATRIX = 120
_CONFUSIONS = 10
_VERDICTS = ["missed", "not confirmed", "holds"]
_LABEL_MEANS = {"macro_f1": "Macro F1", "micro_f1": "Micro F1"}
_VIEWS = {
    "full": "the inputs as they are",
    "focused": "with what the focus removes taken out",
    "swapped": "with that part taken from another sample",
}


def headline(page: Page) -> Parts:
    def tile(
        label: Any, value: float | None, ends: Sequence[float] | None, before: float | None
    ) -> Markup:
        return element(
            "div",
            element("div", label, class_="label"),
            element("div", number(value), class_="figure"),
            ends and aside(f"95%: {ends[0]:.3f} to {ends[1]:.3f}"),
            None if before is None else aside(f"before: {number(before)}"),
        )

    scores, before, worst = page.scores, page.before, _by_recall(page.scores)[0]
    tiles = [
        tile(
            ["Objective: ", name(scores["objective"])],
            scores["value"],
            page.interval,
            before["value"] if before else None,
        )
    ]
    if page.multilabel:
        means = {
            key: title
            for key, title in _LABEL_MEANS.items()
            if title.lower() != scores["objective"].lower()
        }
        tiles += [
            tile(title, scores[key], None, before[key] if before else None)
            for key, title in means.items()
        ]
    elif scores["objective"] != "accuracy":
        tiles.append(
            tile("Accuracy", *_accuracy(scores), _accuracy(before)[0] if before else None)
        )
    if scores["objective"] != "mean recall":
        tiles.append(
            tile(
                "Mean recall", _mean_recall(scores), None, _mean_recall(before) if before else None
            )
        )
    lowest = (
        scores["recall"][worst],
        scores["interval"][worst],
        before["recall"][worst] if before else None,
    )
    tiles.append(tile(["Lowest recall: ", name(page.names[worst], 40)], *lowest))
    if page.summary:
        yield element("p", page.summary, class_="summary")
    yield element("div", tiles, class_="tiles")
    yield from (element("p", warning, class_="warning") for warning in page.warnings)
    yield from map(lead, page.notes)


def floors(page: Page) -> Parts:
    if not (checks := page.scores["constraints"]):
        return
    checks = sorted(
        checks,
        key=lambda check: (
            _VERDICTS.index(check["verdict"]),
            abs(check["value"] - check["floor"]),
        ),
    )
    promised = page.remedies.stored.get("requirements") if page.remedies else None
    before = (
        {check["subject"]: check["observed"] for check in page.before["constraints"]}
        if page.before
        else {}
    )
    yield lead(
        f"On the {page.data}. A requirement holds, is not confirmed (met, but within the noise) or is missed.",
        " Test data is judged by its own value." if page.data.startswith("test") else "",
        _cut(len(checks), _CELLS, "tightest"),
    )
    rows = (
        row(
            name(check["subject"], 120),
            f"at {'most' if check['at_most'] else 'least'} {check['floor']:.4g}",
            *([aside(number(before.get(check["subject"])))] if before else []),
            "unknown" if check["name"].endswith(NO_SAMPLES) else f"{check['observed']:.4f}",
            check["interval"] and span(check["interval"]),
            [
                _state(check["verdict"]),
                check["rows_needed"] and aside(f" needs about {check['rows_needed']:,} rows"),
            ],
            *([_state(promised.get(check["subject"], ""))] if promised else []),
        )
        for check in checks[:_CELLS]
    )
    header = ["Rate", "Required", *(["Before"] if before else []), "Value", "Interval", "Verdict"]
    yield table(
        [*header, "As tuned on validation data"] if promised else header,
        rows,
        None if promised else "narrow",
    )


def remedies(page: Page) -> Parts:
    if (given := page.remedies) is None:
        return
    stored = given.stored
    ends = [end for pair in stored["intervals"].values() for end in pair]
    scale = (min(ends), max(ends))
    view = f", in its {stored['view']} view" if stored["view"] else ""
    unused = " Test scores had no part in the choice." if stored["test"] else ""
    yield lead(
        f"Each method is scored on validation data that it did not learn from{view}.", unused
    )
    rows = (
        row(
            [
                name(method),
                " ",
                _state(verdict),
                element("div", described(method, page.multilabel), class_="aside"),
            ],
            value,
            aside(interval),
            charts.interval(
                stored["validation"][method]["value"], stored["intervals"][method], scale=scale
            ),
            *map(_state, rest),
            kind="chosen" if method == stored["best"] else None,
        )
        for method, (_, value, interval, *rest, verdict) in zip(
            stored["validation"], given.rows, strict=True
        )
    )
    header = [title[0].upper() + title[1:] for title in given.header[:-1]]
    yield table([*header[:3], charts.axis(scale), *header[3:]], rows, "remedies")
    yield from map(lead, given.remarks)


def rounds(page: Page) -> Parts:
    if (report := page.rounds) is None:
        return
    broken = [violation > 0 for violation in report["violations"]]
    yield lead(
        "The objective after each round. Round 0 is the model before fine-tuning.",
        " A ring marks a round that misses a requirement." * any(broken),
        " The result is the marked round plus an offset for each class." * bool(report["offsets"]),
    )
    yield charts.curve(report["values"], broken, report["best_round"])


def classes(page: Page) -> Parts:
    return iter(()) if page.multilabel else _rates(page, "class")


def labels(page: Page) -> Parts:
    return _rates(page, "label") if page.multilabel else iter(())


def _rates(page: Page, kind: str) -> Parts:
    scores, before, names = page.scores, page.before, page.names
    most = _LABEL_ROWS if page.multilabel else _ROWS

    def line(k: int) -> Markup:
        recall, precision = scores["recall"][k], scores["precision"][k]
        return row(
            name(names[k]),
            f"{scores['support'][k]:,}",
            *([aside(number(before["recall"][k]))] if before else []),
            number(recall),
            None if recall is None else span(scores["interval"][k]),
            charts.interval(
                recall, scores["interval"][k], before["recall"][k] if before else None
            ),
            number(precision),
            None if precision is None else span(scores["precision_interval"][k]),
            *([number(scores["f1"][k])] if page.multilabel else []),
        )

    yield lead(
        f"Lowest recall first. Recall is the share of a {kind} that the model finds, and precision is the share of "
        f"its predictions of that {kind} that are right. Intervals are 95% Wilson intervals.",
        " A ring marks the recall before." * bool(before),
        _cut(len(names), most, "lowest"),
    )
    recall = [*(["Before"] if before else []), "Recall", "Interval", charts.axis()]
    header = [kind.title(), "Samples", *recall, "Precision", "Interval", *["F1"] * page.multilabel]
    yield table(header, map(line, _by_recall(scores)[:most]))
    if page.thin:
        yield element("p", page.thin, class_="warning")


def groups(page: Page) -> Parts:
    if not (each := page.scores["groups"]):
        return
    lowest = sorted(each.items(), key=lambda item: (item[1]["value"] is None, item[1]["value"]))
    yield lead("The same scores within each group.", _cut(len(each), _CELLS, "lowest"))
    yield _summaries(
        "Group", [(name(group), scores) for group, scores in lowest[:_CELLS]], page.names
    )

    cells, before = page.scores["cells"], {}
    if page.before:
        before = {(cell["group"], cell["label"]): cell["recall"] for cell in page.before["cells"]}
    order = (lambda cell: cell["label"]) if len(cells) <= _CELLS else (lambda cell: cell["recall"])
    rows = (
        row(
            [name(page.names[cell["label"]]), aside(" in "), name(cell["group"])],
            [aside("too few ") if cell["thin"] else None, f"{cell['support']:,}"],
            *([aside(number(before.get((cell["group"], cell["label"]))))] if before else []),
            number(cell["recall"]),
            span(cell["interval"]),
            charts.interval(
                cell["recall"], cell["interval"], before.get((cell["group"], cell["label"]))
            ),
        )
        for cell in sorted(cells, key=order)[:_CELLS]
    )
    kind = "label" if page.multilabel else "class"
    yield element("h3", f"Each {kind} within each group")
    yield lead(
        "Where two intervals overlap widely, the data cannot tell them apart.",
        _cut(len(cells), _CELLS, "lowest"),
    )
    yield table(
        [
            f"{kind.title()} and group",
            "Samples",
            *(["Before"] if before else []),
            "Recall",
            "Interval",
            charts.axis(),
        ],
        rows,
    )


def confusion(page: Page) -> Parts:
    if page.multilabel:
        return
    counts, support, names = page.scores["confusion"], page.scores["support"], page.names
    wrong = (
        (n, i, j) for i, line in enumerate(counts) for j, n in enumerate(line) if n and i != j
    )
    commonest, shown = heapq.nlargest(_MATRIX // 4, wrong), list(range(len(names)))
    which = ""
    if len(names) > _MATRIX:
        shown = sorted({k for _, *pair in commonest for k in pair}) or shown[:_MATRIX]
        which = f" These are the {len(shown)} most confused of {len(names):,} classes."
    legend = lead(
        "Each row is a true class. Blue is right and orange is wrong, darker for more of the row.",
        which,
    )
    rows = [
        row(
            [name(names[i], 40), aside(" taken for "), name(names[j], 40)],
            f"{n:,}",
            f"{n / support[i]:.0%}",
        )
        for n, i, j in commonest[: max(_CONFUSIONS, min(len(names) // 4, 2 * _CONFUSIONS))]
    ]
    listed = (
        table(["Commonest mistakes", "Samples", "Of the class"], rows)
        if rows and len(names) > 2
        else None
    )
    yield legend
    yield element("div", charts.matrix(counts, names, shown), listed, class_="beside")


def mistakes(page: Page) -> Parts:
    if not page.mistakes:
        return
    names = page.names
    kind = "label" if page.multilabel else "class"
    yield lead(
        f"The mistakes that the model was surest of, taken from each {kind} in turn. Some may be wrong labels."
    )

    def predicted(one: Mistake, width: int) -> Any:
        if page.multilabel:
            return "wrongly given" if one.predicted else "missed"
        return name(names[one.predicted], width)

    if not all(mistake.picture for mistake in page.mistakes):
        rows = (
            row(
                name(one.source, 120),
                name(names[one.label]),
                predicted(one, 80),
                f"{one.confidence:.0%}",
            )
            for one in page.mistakes
        )
        yield table(
            [
                "Sample",
                *(["Label", "Mistake"] if page.multilabel else ["True", "Predicted"]),
                "Confidence",
            ],
            rows,
        )
        return
    taken_for = None if page.multilabel else aside("taken for ")
    figures = (
        element(
            "figure",
            element("img", src=one.picture, alt="A misclassified sample"),
            element(
                "figcaption",
                element("b", name(names[one.label], 40)),
                element("div", taken_for, predicted(one, 40), aside(f" ({one.confidence:.0%})")),
                aside(name(one.source, 44)),
            ),
        )
        for one in page.mistakes
    )
    yield element("div", figures, class_="gallery")


def views(page: Page) -> Parts:
    if not page.views:
        return
    yield lead(
        f"On the {page.views_data}. "
        "A model that does worse without the part that the focus removes leans on that part. If the part is a "
        "shortcut that will not hold in use, go by the swapped view."
    )
    labelled = [
        ([view, element("div", _VIEWS.get(view), class_="aside")], found)
        for view, found in page.views.items()
    ]
    yield _summaries("View", labelled, page.names)
    for view, pictures in page.examples.items():
        images = (
            element("img", src=picture, alt=f"A sample in the {view} view") for picture in pictures
        )
        yield element("div", element("span", view), images, class_="strip")


def samples(scores: Stored) -> str:
    """Return the number of samples. Where some of several labels are unknown, the counts give only a lower bound."""
    if not scores.get("multilabel"):
        return f"{sum(scores['support']):,}"
    known = {sum(map(sum, counts)) for counts in scores["confusion"]}
    return f"{'at least ' * (len(known) > 1)}{max(known):,}"


def _summaries(kind: str, entries: Sequence[tuple[Any, Stored]], names: Sequence[str]) -> Markup:
    def line(label: Any, scores: Stored) -> Markup:
        if multilabel:
            figures: list[Any] = [number(scores[key]) for key in _LABEL_MEANS]
        else:
            accuracy, ends = _accuracy(scores)
            figures = [number(accuracy), span(ends), charts.interval(accuracy, ends)]
        worst = _by_recall(scores)[0]
        lowest = [name(names[worst], 32), " ", aside(f"({number(scores['recall'][worst])})")]
        return row(label, samples(scores), number(scores["value"]), *figures, lowest)

    multilabel = entries[0][1].get("multilabel")
    titles = _LABEL_MEANS.values() if multilabel else ["Accuracy", "Interval", charts.axis()]
    header = [kind, "Samples", "Objective", *titles, "Lowest recall"]
    return table(header, (line(*entry) for entry in entries), "summaries")


def _state(text: str) -> Markup | str:
    tones = {
        "best": "good",
        "tied": "",
        "holds": "good",
        "not confirmed": "doubt",
        "missed": "bad",
    }
    return element("span", text, class_=f"state {tones[text]}") if text in tones else text


def _cut(total: int, most: int, which: str) -> str:
    return f" These are the {most} {which} of {total:,}." if total > most else ""


def _by_recall(scores: Stored) -> list[int]:
    return sorted(
        range(len(scores["recall"])),
        key=lambda k: 2 if scores["recall"][k] is None else scores["recall"][k],
    )


def _accuracy(scores: Stored) -> tuple[float, list[float]]:
    total = sum(scores["support"])
    share = sum(line[k] for k, line in enumerate(scores["confusion"])) / total
    return share, rates.wilson(torch.tensor(share), torch.tensor(float(total)), 0.95).tolist()


def _mean_recall(scores: Stored) -> float:
    recalls = [recall for recall in scores["recall"] if recall is not None]
    return sum(recalls) / max(len(recalls), 1)
