"""An ``Audit`` as text, as a page, and as a table of suspect labels."""

import textwrap
from collections.abc import Mapping, Sequence

from lightning_fax._audit.findings import Copy, Part, Slice, SuspectLabel
from lightning_fax._audit.result import Audit
from lightning_fax._render import findings, shift
from lightning_fax._render.charts import Dot
from lightning_fax._render.table import Entry, Table
from lightning_fax._render.templating import fill
from lightning_fax._util.text import plain

_RELIANCE = (
    "Reliance is not proof of a fault. The object itself pulls too, and so does a word or a "
    "column that is the real cause. Decide from the examples whether a part should matter."
)
_NOTHING = "Nothing to report from the checks that were made."
_PRINTED_PARTS = 8
_MOST_ROWS = 30  # of the suspect labels, and of the copies, on the page


def text(audit: Audit, labels_file: str | None = None) -> str:
    """Return the findings, the strongest parts and the notes.

    Args:
        audit: What the audit found.
        labels_file: The table that the command wrote. With it, the next steps are those for a config.
    """
    blocks = [f"Audit of {_samples_read(audit)}."]
    new, differences = shift.finding(audit)
    if new:
        blocks.append(_bullets(_wrapped(f"{new.headline} {new.detail}"), differences))
        blocks += [_wrapped(f"Next: {new.next_step}"), str(new.code)]
    else:
        blocks.append(_wrapped(shift.NOT_CHECKED))
    if audit.scores:
        blocks.append(shift.score_table(audit).text())
    found = findings.findings(audit, labels_file)
    for rank, finding in enumerate(found, 1):
        what = _wrapped(f"{finding.headline} {finding.detail}", f"{rank}. ")
        step = _wrapped(f"Next: {finding.next_step}", "   ")
        blocks.append(f"{what}\n{step}")
        if finding.code:
            blocks.append(finding.code.rstrip())
    if not found:
        blocks.append(_bullets(f"{_nothing(audit)}\nWhat was tried:", audit.tried))
    if audit.parts:
        blocks.append(_part_table(audit.parts[:_PRINTED_PARTS], audit.class_names).text())
        blocks.append(_wrapped(_RELIANCE))
    if audit.notes:
        blocks.append(_bullets("Notes:", audit.notes))
    return "\n\n".join(blocks)


def html(
    audit: Audit,
    title: str = "Audit",
    facts: Mapping[str, str] | None = None,
    warnings: Sequence[str] = (),
    labels_file: str | None = None,
) -> str:
    """Return a self-contained page, which has the findings and then the full lists.

    Args:
        audit: What the audit found.
        title: The heading.
        facts: Where it all came from, such as the checkpoint.
        warnings: What the reader must not miss. Each is shown once.
        labels_file: As in ``text``.
    """
    names = audit.class_names
    leading = len(findings.leading_parts(audit))
    return fill(
        "audit.html",
        title=title,
        facts={"Checked": _samples_read(audit), **(facts or {})},
        warnings=warnings,
        audit=audit,
        has_leading_parts=leading > 0,
        reliance=_RELIANCE,
        nothing=_nothing(audit),
        score_table=shift.score_table(audit),
        new_data=shift.finding(audit),
        not_checked=shift.NOT_CHECKED,
        findings=findings.findings(audit, labels_file),
        part_table=_part_table(audit.parts, names),
        slice_table=_slice_table(audit.slices, names),
        label_table=_label_table(audit.suspect_labels, names),
        copy_table=_copy_table(audit.copies),
        more_parts=[(part.name, findings.swap_gallery(part)) for part in audit.parts[leading:]],
        more_labels=findings.label_gallery(audit.suspect_labels[findings.FIRST_LABELS :], names),
        more_copies=findings.copy_gallery(audit.copies[findings.FIRST_COPIES :]),
    )


def labels_csv(audit: Audit) -> str:
    """Return all the suspect labels as CSV."""
    header = [
        "split",
        "index",
        "file",
        "given",
        "suggested",
        "given_probability",
        "suggested_probability",
    ]
    rows = [
        [
            suspect.split,
            suspect.index,
            suspect.file,
            audit.class_names[suspect.given],
            audit.class_names[suspect.suggested],
            round(suspect.given_probability, 4),
            round(suspect.suggested_probability, 4),
        ]
        for suspect in audit.suspect_labels
    ]
    return Table(header, rows).csv()


def _nothing(audit: Audit) -> str:
    differs = audit.shift and audit.shift.differs
    return _NOTHING.replace("Nothing", "Nothing else", 1) if differs else _NOTHING


def _part_table(parts: Sequence[Part], names: Sequence[str]) -> Table:
    rows = []
    for part in parts:
        remarks = []
        verdict = Entry("")
        if part.label is not None:
            remarks.append(f"towards {names[part.label]}")
        if part.predicts is not None:
            verdict = Entry("predicts the label", "state")
        if part.explained_by:
            remarks.append(f"explained by {part.explained_by}")
            verdict = Entry("explained", "state")
        if part.suspect:
            verdict = Entry("suspect", "state bad")
        low, high = part.interval
        dot = Dot(max(part.pull, 0), (max(low, 0), max(high, 0)))  # the axis starts at 0
        rows.append(
            [
                Entry(part.name, remark=", ".join(remarks)),
                f"{part.pull:z.2f}",
                Entry(f"{low:z.2f} to {high:z.2f}", "aside", dot=dot),
                "" if part.auc is None else f"{part.auc:.2f}",
                verdict,
            ]
        )
    return Table(["Part", "Pull", "95% interval", "AUC alone", ""], rows)


def _slice_table(slices: Sequence[Slice], names: Sequence[str]) -> Table:
    rows = [
        [
            subset.name,
            names[subset.label],
            f"{subset.size:,}",
            f"{subset.error_rate:.0%}",
            f"{subset.error_rate_elsewhere:.0%}",
        ]
        for subset in slices
    ]
    return Table(["Slice", "Class", "Samples", "Error rate", "In the rest of the class"], rows)


def _label_table(suspects: Sequence[SuspectLabel], names: Sequence[str]) -> Table:
    rows = [
        [
            findings.place(suspect.split, suspect.index, suspect.file),
            Entry(names[suspect.given], remark=f"{suspect.given_probability:.1%}"),
            Entry(names[suspect.suggested], remark=f"{suspect.suggested_probability:.1%}"),
        ]
        for suspect in suspects[:_MOST_ROWS]
    ]
    return Table(["Sample", "Labelled as", "Suggested"], rows, _first_of(len(suspects)))


def _copy_table(copies: Sequence[Copy]) -> Table:
    rows = [
        [
            *findings.copy_places(copy),
            f"{copy.similarity:.3f}",
            "same" if copy.same_label else "different",
        ]
        for copy in copies[:_MOST_ROWS]
    ]
    return Table(["Sample", "Its copy", "Similarity", "Labels"], rows, _first_of(len(copies)))


def _first_of(total: int) -> list[str]:
    return [f"These are the first {_MOST_ROWS} of {total:,}."] if total > _MOST_ROWS else []


def _samples_read(audit: Audit) -> str:
    sizes = ", ".join(f"{size:,} {split}" for split, size in audit.samples.items())
    return f"{sum(audit.samples.values()):,} samples ({sizes})"


def _wrapped(paragraph: str, prefix: str = "") -> str:
    """Wrap a paragraph for the console. Its later lines are indented by the width of ``prefix``."""
    return textwrap.fill(
        plain(paragraph, 2000),
        110,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_on_hyphens=False,
    )


def _bullets(heading: str, sentences: Sequence[str]) -> str:
    return "\n".join([heading, *(_wrapped(sentence, "- ") for sentence in sentences)])
