"""The few results of an audit that matter, each with its examples and a next step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import yaml

from lightning_fax._audit.findings import (
    Copy,
    Example,
    Part,
    Slice,
    SuspectLabel,
    composed_config,
    focus_config,
)
from lightning_fax._audit.result import Audit

_MOST_PARTS = 3
_MOST_SLICES = 3
FIRST_LABELS = 6  # a finding shows so many examples, and the section below it has the rest
FIRST_COPIES = 3


@dataclass(frozen=True)
class Figure:
    """An example on the page, with the two lines below it."""

    example: Example
    heading: str | None
    caption: str


Gallery = list[list[Figure]]  # the figures of an inner list belong together


@dataclass(frozen=True)
class Finding:
    """One result in sentences. ``code`` carries out the next step."""

    headline: str
    detail: str
    next_step: str
    gallery: Gallery
    code: str | None = None


def findings(audit: Audit, labels_file: str | None) -> list[Finding]:
    """Return the findings, beginning with one for each of ``leading_parts``.

    Args:
        audit: What the audit found.
        labels_file: The table that the command wrote. With it, the next steps are those for a config.
    """
    found = [
        _reliance(audit, rank, for_config=labels_file is not None)
        for rank in range(len(leading_parts(audit)))
    ]
    if telling := [part for part in audit.parts if part.predicts is not None and not part.suspect]:
        found.append(_confounding(audit, telling))
    found += [_failure(audit, subset) for subset in audit.slices[:_MOST_SLICES]]
    if audit.suspect_labels:
        found.append(_wrong_labels(audit, labels_file))
    if audit.copies:
        found.append(_copies(audit))
    return found


def leading_parts(audit: Audit) -> list[Part]:
    """Return the parts that get a finding of their own. They are the first of ``audit.parts``."""
    return [part for part in audit.parts[:_MOST_PARTS] if part.suspect]


def place(split: str, index: int, file: str | None) -> str:
    """Return where to find a sample: by its file and that file's folder, or else by its index."""
    sample = PurePath(*PurePath(file).parts[-2:]).as_posix() if file else f"sample {index}"
    return f"{split}: {sample}"


def swap_gallery(part: Part) -> Gallery:
    """Return triples of a sample, a donor, and that sample with the donor's part."""
    roles = ("Sample", "Donor", "With the donor's part")
    return [
        [
            Figure(example, role, f"predicted {example.caption}")
            for example, role in zip(triple, roles, strict=True)
        ]
        for triple in part.examples
    ]


def label_gallery(suspects: Sequence[SuspectLabel], names: Sequence[str]) -> Gallery:
    """Return those of the suspect samples that have an example."""
    gallery = []
    for suspect in suspects:
        if suspect.example:
            heading = place(suspect.split, suspect.index, suspect.file)
            caption = f"labelled {names[suspect.given]}, but looks like {names[suspect.suggested]}"
            gallery.append([Figure(suspect.example, heading, caption)])
    return gallery


def copy_gallery(copies: Sequence[Copy]) -> Gallery:
    """Return those of the pairs of copies that have both examples."""
    return [
        [
            Figure(example, heading, f"labelled {example.caption}")
            for example, heading in zip(copy.examples, copy_places(copy), strict=True)
        ]
        for copy in copies
        if len(copy.examples) == 2
    ]


def copy_places(copy: Copy) -> tuple[str, str]:
    """Return where to find a held-out sample, and where to find its copy."""
    return (
        place(copy.split, copy.index, copy.file),
        place(copy.other_split, copy.other_index, copy.other_file),
    )


def _reliance(audit: Audit, rank: int, for_config: bool) -> Finding:
    part = audit.parts[rank]
    donor = "another class" if part.label is None else f'"{audit.class_names[part.label]}"'
    # Rounding first makes these agree with the two decimals in the table of parts.
    pull, low, high = (f"{round(value, 2):.0%}" for value in (part.pull, *part.interval))
    detail = (
        f"When a sample is given only this part of a sample from {donor}, the prediction follows "
        f"the part in {pull} of cases (95% interval: {low} to {high}). The effect of the swap "
        "itself is already subtracted."
    )
    if part.predicts is not None:
        detail += f" This part alone also {_predicts(audit, part)}."

    # A config can have only one `fax` section, so the last finding has one for all the suspects.
    last = len(leading_parts(audit))
    step = f"Decide from the examples whether it should matter. If not, see finding {last}."
    code = None
    if rank + 1 == last:
        step, code = _retraining(audit, for_config)
    return Finding(f"The model relies on {part.name}.", detail, step, swap_gallery(part), code)


def _retraining(audit: Audit, for_config: bool) -> tuple[str, str | None]:
    """Return the step that removes all the suspect parts, and its code."""
    suspects = [part for part in audit.parts if part.suspect]
    step = "If it should not matter, train again with this part swapped between samples."
    if len(suspects) > 1:
        step = (
            "Train again with the suspect parts swapped between samples: "
            f"{'; '.join(part.name for part in suspects)}. Leave out any that should matter."
        )
    # With less to go by, a model retreats to the common classes.
    step += " That can cost a rare class most of its recall, so let `compare` tune the new model."

    if not for_config:
        keys = "".join(f", {name}={key!r}" for name, key in audit.batch_keys.items())
        code = (
            f"swapping = AlphaScheduler(schedules.Constant(0), focus=found.focus{keys})\n"
            "Trainer(callbacks=[swapping]).fit(new_model, data)\n"
            f"compare(new_model, data{keys}).apply(new_model)"
        )
        return f"{step} Here `found` is this audit:", code

    step += " Run `lightning-fax fit` and then `lightning-fax compare --save`, with"
    configs = [part.config["init_args"]["focus"] for part in suspects if part.config]
    own = " and ".join(part.name for part in suspects if not part.config)
    if not configs:
        return f"{step} your focus inside `Swapped` in your config's `fax` section.", None
    step += " this as your config's `fax` section"
    if own:
        step += f". First add your focus for {own} to it, with `Compose`"
    section = {
        "focus": focus_config("Swapped", focus=composed_config(configs)),
        "schedule": {"class_path": "Constant", "init_args": {"value": 0}},
        **audit.batch_keys,
    }
    return f"{step}:", yaml.safe_dump({"fax": section}, sort_keys=False, default_flow_style=None)


def _confounding(audit: Audit, parts: Sequence[Part]) -> Finding:
    first, *others = sorted(parts, key=lambda part: -(part.auc or 0))
    detail = (
        f"It {_predicts(audit, first)}, although its pull on the model is not unusual "
        f"({first.pull:z.2f}). Unless it is a real sign of the class, the classes were collected "
        "in different ways, and the model may have learned other traces of that."
    )
    if others:
        detail += f" These parts predict it too: {'; '.join(part.name for part in others)}."
    return Finding(
        f"The label can be predicted from {first.name} alone.",
        detail,
        "Find out whether the classes differ in their source, such as a site, a device or a time. "
        "If so, the held-out scores may be too good: score the model on data in which all "
        "classes have the same source.",
        [],
    )


def _predicts(audit: Audit, part: Part) -> str:
    label = audit.class_names[part.predicts or 0]
    return f'tells "{label}" from the other samples with an AUC of {part.auc:.2f}'


def _failure(audit: Audit, subset: Slice) -> Finding:
    if subset.is_group:
        step = "To raise the weakest group,"
    else:
        step = (
            "Look at the mistakes for a common cause. Collect more such samples, or mark them as "
            "a group and"
        )
    return Finding(
        f'The model misses "{audit.class_names[subset.label]}" more often in this slice: '
        f"{subset.name}.",
        f"It gets {subset.error_rate:.0%} of these {subset.size:,} validation samples wrong, "
        f"against {subset.error_rate_elsewhere:.0%} of the rest of the class.",
        f"{step} run `compare` with the objective `worst_group`.",
        [[Figure(example, None, example.caption)] for example in subset.examples],
    )


def _wrong_labels(audit: Audit, labels_file: str | None) -> Finding:
    suspects = audit.suspect_labels
    detail = (
        f"{_by_split(suspects, audit)} Labels that the model memorised in training may be missed."
    )
    if leading_parts(audit):
        detail += (
            " A model with a shortcut also doubts the right labels of samples that go against it."
        )
    table = labels_file or 'The table that `found.save("suspect-labels.csv")` writes'
    return Finding(
        f"The label is probably wrong for {_counted(len(suspects), 'sample')}.",
        detail,
        f"Check them from the top, and correct the wrong ones. {table} lists them all.",
        label_gallery(suspects[:FIRST_LABELS], audit.class_names),
    )


def _copies(audit: Audit) -> Finding:
    detail = _by_split(audit.copies, audit)
    clashes = sum(not copy.same_label for copy in audit.copies)
    if clashes:
        detail += f" The labels differ in {clashes:,} of these pairs."
    return Finding(
        f"Another split holds a near copy of {_counted(len(audit.copies), 'held-out sample')}.",
        detail,
        "Scores on them are too good, unless such repeats will also occur in use. Remove them "
        "from the held-out data, or split by their common source, such as the patient.",
        copy_gallery(audit.copies[:FIRST_COPIES]),
    )


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _by_split(samples: Sequence[SuspectLabel | Copy], audit: Audit) -> str:
    counts = Counter(sample.split for sample in samples)
    shares = [
        f"{counts[split]:,} of {size:,} in the {split} split"
        for split, size in audit.samples.items()
        if counts[split]
    ]
    return f"That is {' and '.join(shares)}."
