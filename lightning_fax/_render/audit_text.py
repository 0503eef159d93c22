"""An audit in sentences, for the console and for the page. Every function takes what ``Audit.to_dict`` returns."""

import csv
import io
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from lightning_fax._util.files import csv_text
from lightning_fax._util.text import plain, table

Stored = Mapping[str, Any]

RELIANCE = (
    "Reliance is not proof of a fault. The object itself pulls too, and so does a word or a column that is the real "
    "cause. Decide from the examples whether a part should matter."
)
NOTHING = "Nothing to report: no part is suspect, no slice fails unusually often, and no label or copy stands out."
_MOST_PARTS, _MOST_SLICES, _LISTED_PARTS = 3, 3, 8


class Finding(NamedTuple):
    """One of the few results that matter. It is about ``audit[section][rank]``, or about the whole section."""

    section: str
    rank: int
    headline: str
    detail: str
    next_step: str
    code: str | None = None


def findings(audit: Stored, labels_file: str | None = None) -> Iterator[Finding]:
    """``labels_file`` is the table that the command wrote. With it, the next steps are those for a config."""
    names, parts = (
        audit["class_names"],
        [part for part in audit["parts"][:_MOST_PARTS] if part["suspect"]],
    )
    for rank, part in enumerate(parts):
        donor = "another class" if part["label"] is None else f'"{names[part["label"]]}"'
        pull, low, high = (f"{round(value, 2):.0%}" for value in (part["pull"], *part["interval"]))
        yield Finding(
            "parts",
            rank,
            f"The model relies on {part['name']}.",
            f"When a sample is given only this part of a sample from {donor}, the prediction follows the part in "
            f"{pull} of cases (95% interval: {low} to {high}). The effect of the swap itself is already subtracted.",
            *_training_step(part, rank, audit["batch_keys"], for_config=labels_file is not None),
        )
    for rank, one in enumerate(audit["slices"][:_MOST_SLICES]):
        step = "Look at the mistakes for a common cause. Collect more such samples, or mark them as a group and"
        step = "To raise the weakest group," if one["is_group"] else step
        yield Finding(
            "slices",
            rank,
            f'The model misses "{names[one["label"]]}" more often in this slice: {one["name"]}.',
            f"It gets {one['error_rate']:.0%} of these {one['size']:,} validation samples wrong, against "
            f"{one['error_rate_elsewhere']:.0%} of the rest of the class.",
            f"{step} run `compare` with the objective `worst_group`.",
        )
    if suspects := audit["suspect_labels"]:
        where = labels_file or 'The table that `found.save("labels.csv")` writes'
        yield Finding(
            "suspect_labels",
            0,
            f"The label is probably wrong for {_counted(len(suspects), 'sample')}.",
            f"{_by_split(suspects, audit)}. Labels that the model memorised in training may be missed."
            + " A model with a shortcut also doubts the right labels of samples that go against it."
            * bool(parts),
            f"Check them from the top, and correct the wrong ones. {where} lists them all.",
        )
    if copies := audit["copies"]:
        clashes = sum(not copy["same_label"] for copy in copies)
        yield Finding(
            "copies",
            0,
            f"Another split holds a near copy of {_counted(len(copies), 'held-out sample')}.",
            f"{_by_split(copies, audit)}."
            + f" The labels differ in {clashes:,} of these pairs." * bool(clashes),
            "Scores on them are too good, unless such repeats will also occur in use. Remove them from the held-out "
            "data, or split by their common source, such as the patient.",
        )


def summary(audit: Stored, labels_file: str | None = None) -> str:
    def wrapped(text: str, first: str = "", rest: str = "") -> str:
        return textwrap.fill(
            plain(text, 2000),
            110,
            initial_indent=first,
            subsequent_indent=rest,
            break_on_hyphens=False,
        )

    blocks, found = [f"Audit of {samples_read(audit)}."], list(findings(audit, labels_file))
    for number, finding in enumerate(found, 1):
        lines = [wrapped(f"{finding.headline} {finding.detail}", f"{number}. ", "   ")]
        lines.append(wrapped(f"Next: {finding.next_step}", "   ", "   "))
        blocks.append("\n".join(lines) + (f"\n\n{finding.code.rstrip()}" if finding.code else ""))
    if not found:
        blocks.append(
            "\n".join(
                [NOTHING, "What was tried:", *(wrapped(one, "- ", "  ") for one in audit["tried"])]
            )
        )
    if parts := audit["parts"][:_LISTED_PARTS]:
        rows = [
            [part["name"], f"{part['pull']:z.2f}", interval(part), verdict(part)] for part in parts
        ]
        blocks += [table(["Part", "Pull", "95% interval", ""], rows), wrapped(RELIANCE)]
    if audit["notes"]:
        blocks.append(
            "\n".join(["Notes:", *(wrapped(note, "- ", "  ") for note in audit["notes"])])
        )
    return "\n\n".join(blocks)


def labels_csv(audit: Stored) -> str:
    """Return the suspect labels as a table. It starts with a byte order mark, by which spreadsheets know UTF-8."""
    names, text = [csv_text(name) for name in audit["class_names"]], io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        [
            "split",
            "index",
            "file",
            "given",
            "suggested",
            "given_probability",
            "suggested_probability",
        ]
    )
    for one in audit["suspect_labels"]:
        probabilities = (f"{one[f'{which}_probability']:.4f}" for which in ("given", "suggested"))
        place = one["split"], one["index"], csv_text(one["file"] or "")
        writer.writerow([*place, names[one["given"]], names[one["suggested"]], *probabilities])
    return f"\ufeff{text.getvalue()}"


def samples_read(audit: Stored) -> str:
    sizes = ", ".join(f"{size:,} {split}" for split, size in audit["samples"].items())
    return f"{sum(audit['samples'].values()):,} samples ({sizes})"


def interval(part: Stored) -> str:
    return "{:z.2f} to {:z.2f}".format(*part["interval"])


def verdict(part: Stored) -> str:
    return "suspect" if part["suspect"] else "explained" if part["explained_by"] else ""


def _training_step(
    part: Stored, rank: int, keys: Stored, for_config: bool
) -> tuple[str, str | None]:
    step = "If it should not matter, train again with this part swapped between samples"
    if not for_config:
        arguments = "".join(f", {name}={key!r}" for name, key in keys.items())
        return (
            f"{step}. Here `found` is this audit:",
            f"data = FaXDataModule(data, focus=found.parts[{rank}].focus{arguments})\n"
            "Trainer(callbacks=[AlphaScheduler(schedules.Constant(0))]).fit(new_model, data)",
        )
    if part["config"] is None:
        return f"{step}: put its focus inside `Swapped`, in your config's `fax` section.", None
    section = {
        "focus": part["config"],
        "schedule": {"class_path": "Constant", "init_args": {"value": 0}},
    }
    written = yaml.safe_dump(
        {"fax": {**section, **keys}}, sort_keys=False, default_flow_style=None
    )
    return f"{step}. Add this to your config, and run `lightning-fax fit`:", written


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _by_split(found: list[Stored], audit: Stored) -> str:
    counts = Counter(one["split"] for one in found)
    shares = (
        f"{counts[split]:,} of {size:,} in the {split} split"
        for split, size in audit["samples"].items()
        if counts[split]
    )
    return f"That is {' and '.join(shares)}"
