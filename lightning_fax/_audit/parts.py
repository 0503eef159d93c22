"""Measuring the candidate parts, and deciding which of them are suspect."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from lightning_fax._audit.findings import Example, Part, focus_config
from lightning_fax._audit.inputs import Candidate, Inputs
from lightning_fax._audit.swaps import OutOfRows, Pull, Swaps
from lightning_fax._data import rows
from lightning_fax._util.text import plain
from lightning_fax.focus import Swapped
from lightning_fax.focus._combined import without_swapping

MAX_OWN_PARTS = 50
_PAIRS, _PAIRS_OF_ALL_OWN_PARTS, _PAIRS_OF_ONE_CLASS, _PAIRS_TO_EXPLAIN = 400, 2000, 200, 150
_LEAST_AGREEMENT = 0.9
_USUAL_PULL_OF_OWN = 0.25
_UNEXPLAINED_SHARE = (
    0.5  # of its pull, which a part must keep beside the narrower suspects to stay a suspect
)
_ILLUSTRATED, _EXAMPLES = 5, 4


@dataclass
class _Measured:
    candidate: Candidate
    inputs: Inputs
    pull: Pull
    explained_by: str | None = None

    @property
    def suspect(self) -> bool:
        return self.explained_by is None and self.pull.interval[0] > self.candidate.usual_pull


def find_parts(
    swaps: Swaps,
    inputs: Sequence[Inputs],
    own: Mapping[str, Any],
    names: Sequence[str] | None,
    notes: list[str],
) -> list[Part]:
    """Return the measured parts: first the suspects, then the others, each with the strongest first.

    ``names`` are the classes' names for the examples' captions. With None, there are no examples.
    """
    measured: list[_Measured] = []
    try:
        if swaps.agreement() < _LEAST_AGREEMENT:
            notes.append(
                "No parts were tried, because a sample's prediction changes from one batch to another."
            )
            return []
        measured.extend(_own_parts(swaps, inputs[0], own, notes))
        for field in inputs:
            for candidate in field.candidates(swaps, notes):
                if any(
                    one.suspect and one.candidate.config == candidate.config for one in measured
                ):
                    continue
                # These pairs are not those of the search, whose luck would make the pull of its winner too high.
                pairs = swaps.pairs(
                    _PAIRS if candidate.donors is None else _PAIRS_OF_ONE_CLASS,
                    "pull",
                    candidate.donors,
                )
                measured.append(_Measured(candidate, field, swaps.pull(candidate.focus, pairs)))
    except OutOfRows:
        notes.append(
            f"The search for parts stopped at its limit of {swaps.max_rows:,} rows. Raise `max_rows` (`--max_rows` in "
            "the command) for more."
        )
    except (
        IndexError,
        RuntimeError,
    ) as error:  # a model may need fields to agree that a swap has changed
        notes.append(
            f"The search for parts stopped, as a batch of altered samples raised {plain(repr(error), 300)}."
        )
    measured.sort(key=lambda one: (not one.suspect, -one.pull.value * one.candidate.preference))
    with suppress(OutOfRows):  # the remaining suspects stay suspect
        _explain(swaps, [one for one in measured if one.suspect])
    others = sorted((one for one in measured if not one.suspect), key=lambda one: -one.pull.value)
    ranked = [one for one in measured if one.suspect] + others
    return [
        _part(
            swaps,
            one,
            _examples(swaps, one, names) if names and (one.suspect or rank < _ILLUSTRATED) else (),
        )
        for rank, one in enumerate(ranked)
    ]


def _own_parts(
    swaps: Swaps, inputs: Inputs, own: Mapping[str, Any], notes: list[str]
) -> Iterator[_Measured]:
    for name, focus in own.items():
        candidate = Candidate(name, None, _USUAL_PULL_OF_OWN, preference=1.5)
        candidate.focus = without_swapping(focus)
        pairs = swaps.pairs(min(_PAIRS, _PAIRS_OF_ALL_OWN_PARTS // len(own)), "pull")
        first, second = (
            swaps.altered(candidate.focus, pairs.samples[:64], other[:64]) for other in pairs[1:]
        )
        if all(map(torch.equal, rows.tensors_in(first), rows.tensors_in(second))):
            notes.append(
                f"Your part {name!r} was not measured, because its focus takes nothing from the donor. It must remove "
                "something that differs between samples, and must not draw random numbers."
            )
        else:
            yield _Measured(candidate, inputs, swaps.pull(candidate.focus, pairs))


def _explain(swaps: Swaps, suspects: Sequence[_Measured]) -> None:
    """A coloured patch also pulls as colour and as texture. Measure each suspect again, with the earlier ones kept."""
    standing = list(suspects[:1])
    for one in suspects[1:]:
        pairs = swaps.pairs(_PAIRS_TO_EXPLAIN, "explain", one.candidate.donors)
        rest = swaps.pull(
            one.candidate.focus, pairs, [earlier.candidate.focus for earlier in standing]
        ).value
        if rest > max(_UNEXPLAINED_SHARE * one.pull.value, one.candidate.usual_pull):
            standing.append(one)
        else:
            one.explained_by = " and ".join(earlier.candidate.name for earlier in standing)


def _examples(
    swaps: Swaps, one: _Measured, names: Sequence[str]
) -> tuple[tuple[Example, ...], ...]:
    """Return pairs in which the prediction followed the donor, and did not move with the control."""
    pairs, found = one.pull.pairs, []
    for pair in (one.pull.followed & ~one.pull.followed_control).nonzero()[:_EXAMPLES]:
        sample, donor = pairs.samples[pair], pairs.donors[pair]
        batches = (
            swaps.rows_of(sample),
            swaps.rows_of(donor),
            swaps.altered(one.candidate.focus, sample, donor),
        )
        classes = [names[int(swaps.predicted[row])] for row in (sample, donor, donor)]
        found.append(
            tuple(
                one.inputs.example(*shown, one.candidate)
                for shown in zip(batches, classes, strict=True)
            )
        )
    return tuple(found)


def _part(swaps: Swaps, one: _Measured, examples: tuple[tuple[Example, ...], ...]) -> Part:
    candidate, pull = one.candidate, one.pull
    label = None if candidate.donors is None else int(swaps.predicted[pull.pairs.donors[0]])
    config = candidate.config and focus_config("Swapped", focus=candidate.config)
    part = Part(
        candidate.name,
        pull.value,
        pull.interval,
        one.suspect,
        label,
        one.explained_by,
        examples,
        config,
    )
    vars(part)["focus"] = Swapped(
        candidate.focus
    )  # fills the cached property, which a user's own part needs
    return part
