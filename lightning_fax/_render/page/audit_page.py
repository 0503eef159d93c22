"""The page of an audit: the few findings that matter, each with examples and a next step, and then the full lists."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from lightning_fax._render import audit_text
from lightning_fax._render.audit_text import Finding, Stored
from lightning_fax._render.page import charts
from lightning_fax._render.page.document import frame
from lightning_fax._render.page.markup import Markup, aside, element, lead, name, row, table

Parts = Iterator[Markup]

_ROWS = 30
_UP_FRONT = {"suspect_labels": 6, "copies": 3}  # how many of them a finding shows


def render(
    audit: Stored,
    title: str = "Audit",
    facts: Mapping[str, str] | None = None,
    warnings: Sequence[str] = (),
    labels_file: str | None = None,
) -> str:
    """Return the page. ``labels_file`` is the table that the command wrote, and makes the next steps a config's."""
    found = list(audit_text.findings(audit, labels_file))
    sections = {
        "Parts": _parts(audit, sum(finding.section == "parts" for finding in found)),
        "Slices": _slices(audit),
        "Suspect labels": _labels(audit),
        "Near copies": _copies(audit),
        "What was tried": _tried(audit),
    }
    filled = {heading: parts for heading, section in sections.items() if (parts := list(section))}
    anchors = {heading: heading.split()[-1].lower() for heading in filled}
    body = [
        (element("p", warning, class_="warning") for warning in warnings),
        element(
            "nav",
            (element("a", heading, href=f"#{anchor}") for heading, anchor in anchors.items()),
        ),
        element("section", element("h2", "Findings"), _findings(audit, found), id="findings"),
        (
            element("section", element("h2", heading), parts, id=anchors[heading])
            for heading, parts in filled.items()
        ),
    ]
    return frame(
        title,
        {"Checked": audit_text.samples_read(audit), **(facts or {})},
        body,
        styles=("audit.css",),
    )


def _findings(audit: Stored, found: Sequence[Finding]) -> Parts:
    if not found:
        yield element("p", audit_text.NOTHING, class_="finding")
        yield lead(
            "That does not prove that the model has no shortcut. The end of this page lists what was tried."
        )
    if len(found) > 1:
        links = (
            element("a", name(one.headline, 300), href=f"#finding-{k}")
            for k, one in enumerate(found, 1)
        )
        yield element("ol", (element("li", link) for link in links))
    for number, finding in enumerate(found, 1):
        section = audit[finding.section]
        if finding.section == "parts":
            examples = _swaps(section[finding.rank])
        elif finding.section == "slices":
            examples = _gallery([*map(_figure, section[finding.rank]["examples"])])
        else:
            shown = section[: _UP_FRONT[finding.section]]
            examples = (
                _label_examples(shown, audit)
                if finding.section == "suspect_labels"
                else _copy_examples(shown)
            )
        yield element(
            "article",
            element("h3", f"{number}. ", name(finding.headline, 300)),
            element("p", finding.detail),
            examples,
            lead(audit_text.RELIANCE)
            if finding.section == "parts" and finding.rank == 0
            else None,
            element("p", element("b", "Next: "), _with_code(finding.next_step)),
            finding.code
            and element("pre", ([line, Markup("\n")] for line in finding.code.splitlines())),
            class_="finding",
            id=f"finding-{number}",
        )


def _parts(audit: Stored, already_shown: int) -> Parts:
    def line(part: Stored) -> Markup:
        verdict = audit_text.verdict(part)
        towards = (
            None
            if part["label"] is None
            else aside(" towards ", name(audit["class_names"][part["label"]]))
        )
        ends = [max(end, 0) for end in part["interval"]]
        return row(
            [
                name(part["name"], 120),
                towards,
                " ",
                verdict and element("span", verdict, class_=f"state {'bad' * part['suspect']}"),
                part["explained_by"]
                and element("div", aside("by ", name(part["explained_by"], 200))),
            ],
            f"{part['pull']:z.2f}",
            aside(audit_text.interval(part)),
            charts.interval(max(part["pull"], 0), ends),
        )

    if not (parts := audit["parts"]):
        return
    yield lead(
        "A sample is given one part of a donor that the model puts in another class. The part's pull is how often the "
        "prediction then follows the donor, less how often it does so with a donor of the sample's own class. A part "
        "is suspect if it pulls harder than one of its size and kind normally does. ",
        audit_text.RELIANCE * (not already_shown),
    )
    yield table(["Part", "Pull", "95% interval", charts.axis()], map(line, parts))
    for part in (part for part in parts[already_shown:] if part["examples"]):
        yield element(
            "details", element("summary", "Examples for ", name(part["name"], 120)), _swaps(part)
        )


def _slices(audit: Stored) -> Parts:
    if not audit["slices"]:
        return
    yield lead(
        "Subsets of a class in the validation data that fail more often than chance explains, with the largest effect "
        "first. At most one in twenty of them is expected to be chance."
    )
    rows = (
        row(
            name(one["name"], 120),
            name(audit["class_names"][one["label"]], 40),
            f"{one['size']:,}",
            f"{one['error_rate']:.0%}",
            f"{one['error_rate_elsewhere']:.0%}",
        )
        for one in audit["slices"]
    )
    yield table(["Slice", "Class", "Samples", "Error rate", "In the rest of the class"], rows)


def _labels(audit: Stored) -> Parts:
    if not (suspects := audit["suspect_labels"]):
        return
    yield lead(
        "Each sample is judged by a last layer that was fitted to the model's features without it. The likeliest "
        "mistakes come first.",
        _cut(len(suspects)),
    )
    rows = (
        row(
            name(_place(one), 100),
            *(
                [
                    name(audit["class_names"][one[which]], 40),
                    aside(f" {one[f'{which}_probability']:.1%}"),
                ]
                for which in ("given", "suggested")
            ),
        )
        for one in suspects[:_ROWS]
    )
    yield table(["Sample", "Labelled as", "Suggested"], rows)
    if more := _label_examples(suspects[_UP_FRONT["suspect_labels"] :], audit):
        yield element("details", element("summary", "More examples"), more)


def _copies(audit: Stored) -> Parts:
    if not (copies := audit["copies"]):
        return
    yield lead(
        "Held-out samples that are nearly the same as one in another split, closest first.",
        _cut(len(copies)),
    )
    rows = (
        row(
            name(_place(one), 100),
            name(_place(one, "other_"), 60),
            f"{one['similarity']:.3f}",
            "same" if one["same_label"] else "different",
        )
        for one in copies[:_ROWS]
    )
    yield table(["Sample", "Its copy", "Similarity", "Labels"], rows)
    if more := _copy_examples(copies[_UP_FRONT["copies"] :]):
        yield element("details", element("summary", "More examples"), more)


def _tried(audit: Stored) -> Parts:
    yield element("ul", (element("li", sentence) for sentence in audit["tried"]))
    if audit["notes"]:
        yield element("h3", "Notes")
        yield element("ul", (element("li", _with_code(note)) for note in audit["notes"]))


def _swaps(part: Stored) -> Markup | None:
    roles = ("Sample", "Donor", "With the donor's part")
    return _gallery(
        [
            [
                _figure(example, role, "predicted ")
                for example, role in zip(triple, roles, strict=True)
            ]
            for triple in part["examples"]
        ]
    )


def _label_examples(suspects: Sequence[Stored], audit: Stored) -> Markup | None:
    def figure(one: Stored) -> Markup:
        given, suggested = (audit["class_names"][one[which]] for which in ("given", "suggested"))
        return _figure(
            {**one["example"], "caption": f"{given}, but looks like {suggested}"},
            _place(one),
            "labelled ",
        )

    return _gallery([figure(one) for one in suspects if one["example"]])


def _copy_examples(copies: Sequence[Stored]) -> Markup | None:
    return _gallery(
        [
            [_figure(example, _place(one, side), "labelled ") for example, side in pair]
            for one in copies
            if len(pair := list(zip(one["examples"], ("", "other_"), strict=False))) == 2
        ]
    )


def _gallery(items: Sequence[Any]) -> Markup | None:
    """Each item is a figure, or a list of figures that belong together."""
    return (
        element("div", (element("div", item) for item in items), class_="examples")
        if items
        else None
    )


def _figure(example: Stored, heading: str | None = None, verb: str = "") -> Markup:
    if example["picture"]:
        shown = element("img", src=example["picture"], alt=heading or "A sample")
    else:
        lines = (
            element("div", _highlighted(line, example["marked"]))
            for line in (example["text"] or "").split("\n")
        )
        shown = element("blockquote", lines, dir="auto")
    caption = element(
        "figcaption",
        heading and element("div", aside(name(heading, 60))),
        verb,
        name(example["caption"]),
    )
    return element("figure", shown, caption)


def _highlighted(text: str, words: Sequence[str]) -> list[Any]:
    if not words:
        return [text]
    pieces = re.split(
        rf"(?<!\w)({'|'.join(map(re.escape, words))})(?!\w)", text, flags=re.IGNORECASE
    )
    return [element("mark", piece) if number % 2 else piece for number, piece in enumerate(pieces)]


def _with_code(sentence: str) -> list[Any]:
    return [
        element("code", piece) if number % 2 else piece
        for number, piece in enumerate(sentence.split("`"))
    ]


def _place(one: Stored, side: str = "") -> str:
    file = one[f"{side}file"]
    sample = (
        PurePath(*PurePath(file).parts[-2:]).as_posix()
        if file
        else f"sample {one[f'{side}index']}"
    )
    return f"{one[f'{side}split']}: {sample}"


def _cut(total: int) -> str:
    return f" These are the first {_ROWS} of {total:,}." if total > _ROWS else ""
