"""Measuring the candidate parts, and deciding which of them are suspect."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from lightning_fax._audit.confounding import PoolLabels, Prediction
from lightning_fax._audit.findings import Example, Part, config_of, focus_config
from lightning_fax._audit.inputs import Candidate, Inputs
from lightning_fax._audit.reading import AuditData
from lightning_fax._audit.regions import SMALL_SHARE
from lightning_fax._audit.swaps import OutOfRows, Pull, Swaps
from lightning_fax._data import rows
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import plain
from lightning_fax.focus import Compose, Swapped
from lightning_fax.focus._combined import without_swapping

_MOST_OWN_PARTS = 50
_FEWEST_IN_POOL = 16
_LEAST_AGREEMENT = 0.9
_PAIRS = 400
_PAIRS_OF_ONE_CLASS = 200
_PAIRS_OF_ALL_OWN_PARTS = 2000
_PAIRS_TO_EXPLAIN = 150
_LEVEL_OF_TAG = 0.05
_ILLUSTRATED = 5  # the first parts have examples, even if they are not suspect
_EXAMPLES = 4


@dataclass(eq=False)
class _Measured:
    candidate: Candidate
    field: Inputs
    pull: Pull
    explained_by: str | None = None

    def __post_init__(self) -> None:
        self.level = self.candidate.usual_pull  # the pull above which the part is suspect

    @property
    def suspect(self) -> bool:
        return self.explained_by is None and self.pull.interval[0] > self.level


def own_parts(parts: Any) -> list[Candidate]:
    """Return the candidates for the user's argument ``parts``."""
    if parts is None:
        return []
    if not isinstance(parts, Mapping):
        raise UsageError(
            "`parts` must be a dict from a name to a focus, such as "
            '{"the logo": focus.Hide(region=...)}.'
        )
    if len(parts) > _MOST_OWN_PARTS:
        raise UsageError(
            f"`parts` has {len(parts)} entries, and the limit is {_MOST_OWN_PARTS}. Join some "
            "with `focus.Compose`."
        )
    # `Swapped` refuses a focus that has nothing to swap.
    hiding = {str(name): without_swapping(Swapped(focus)) for name, focus in parts.items()}
    return [
        Candidate(name, config_of(focus), 0.25, preference=1.5, own_focus=focus)
        for name, focus in hiding.items()
    ]


def check_parts(
    data: AuditData, own: Sequence[Candidate], max_rows: int
) -> tuple[list[Part], int]:
    """Return the measured parts, and the number of altered samples that the model was run on.

    The suspects come first and then the others, each with the strongest first.
    """
    data.notes += [field.why_no_parts for field in data.inputs if field.why_no_parts]
    kinds = list(dict.fromkeys(field.tried for field in data.inputs if field.tried))
    if own:
        kinds.append("your own parts")
    if not kinds:
        return [], 0

    by_split, share = data.pool()
    pool = replace(by_split, strata=by_split.strata // 2)
    if len(pool) < _FEWEST_IN_POOL:
        data.notes.append(
            f"No parts were tried, because only {len(pool)} samples have the same shape."
        )
        return [], 0
    if len(pool.strata.unique()) < 2:
        data.notes.append(
            "No parts were tried, because the model predicts the same class for every sample."
        )
        return [], 0
    if share < 1:
        data.notes.append(
            f"The samples differ in shape. Parts were tried on the commonest one ({share:.0%})."
        )

    labels = PoolLabels(data, by_split)
    with data.runner.progress((), "Trying parts", max_rows) as bar:
        swaps = Swaps(
            data.runner,
            pool,
            data.batch_size,
            max_rows,
            bar.update,
            labels.is_validation,
            labels.classes,
        )
        measured = _measure_all(data, swaps, own)
        _lower_level_of_tags(labels, swaps, measured)
        measured = _ranked(swaps, measured)
    data.tried.append(f"Parts: {'; '.join(kinds)}. That took {swaps.rows_used:,} altered samples.")

    predictions = _predictions(labels, swaps, measured)
    parts = []
    for rank, one in enumerate(measured):
        is_shown = data.has_examples and (one.suspect or rank < _ILLUSTRATED)
        examples = _examples(swaps, one, data.classes.names) if is_shown else ()
        parts.append(_as_finding(swaps, one, tuple(examples), predictions[one]))
    return parts, swaps.rows_used


def _measure_all(data: AuditData, swaps: Swaps, own: Sequence[Candidate]) -> list[_Measured]:
    """Measure the user's parts and then each field's, until the rows run out or the model fails."""
    measured: list[_Measured] = []
    try:
        if swaps.agreement() < _LEAST_AGREEMENT:
            data.notes.append(
                "No parts were tried, because a sample's prediction changes from one batch to "
                "another."
            )
            return []
        measured.extend(_measure_own(data, swaps, own))
        for field in data.inputs:
            if not field.tried:
                continue
            for candidate in field.candidates(swaps, data.notes):
                # Two searches may end at the same box.
                if candidate.config in [one.candidate.config for one in measured if one.suspect]:
                    continue
                # Fresh pairs, since the luck of a search makes the pull of its winner too high.
                number = _PAIRS if candidate.donors is None else _PAIRS_OF_ONE_CLASS
                pairs = swaps.pairs(number, "pull", candidate.donors, candidate.among)
                measured.append(_Measured(candidate, field, swaps.pull(candidate.focus, pairs)))
    except OutOfRows:
        data.notes.append(
            f"The search for parts stopped at its limit of {swaps.max_rows:,} rows. Raise "
            "`max_rows` (`--max_rows` in the command) for more."
        )
    except (IndexError, RuntimeError) as error:
        # A model may need fields to agree that a swap has changed.
        data.notes.append(
            "The search for parts stopped, as a batch of altered samples raised "
            f"{plain(repr(error), 300)}."
        )
    return measured


def _measure_own(data: AuditData, swaps: Swaps, own: Sequence[Candidate]) -> Iterator[_Measured]:
    for candidate in own:
        pairs = swaps.pairs(min(_PAIRS, _PAIRS_OF_ALL_OWN_PARTS // len(own)), "pull")
        first, second = (
            rows.tensors_in(swaps.altered(candidate.focus, pairs.samples[:64], givers[:64]))
            for givers in (pairs.donors, pairs.controls)
        )
        if all(map(torch.equal, first, second)):
            data.notes.append(
                f"Your part {candidate.name!r} was not measured, because its focus takes nothing "
                "from the donor. It must remove something that differs between samples, and must "
                "not draw random numbers."
            )
        else:
            yield _Measured(candidate, data.inputs[0], swaps.pull(candidate.focus, pairs))


def _lower_level_of_tags(labels: PoolLabels, swaps: Swaps, measured: Sequence[_Measured]) -> None:
    """Let a small box be suspect at a low pull if it alone predicts the label. Pieces of objects rarely do."""
    boxes = [
        one
        for one in measured
        if one.candidate.argument("region") and one.candidate.donors is None
    ]
    found = labels.predicted_by([one.candidate for one in boxes], swaps.whole_pool())
    for one, alone in zip(boxes, found, strict=True):
        if alone.label is not None:
            one.level = _LEVEL_OF_TAG


def _ranked(swaps: Swaps, measured: Sequence[_Measured]) -> list[_Measured]:
    """Return the suspects that no stronger ones explain, and then all other parts by their pull."""
    preferred = sorted(
        measured, key=lambda one: (not one.suspect, -one.pull.value * one.candidate.preference)
    )
    suspects = [one for one in preferred if one.suspect]
    with suppress(OutOfRows):  # the remaining suspects stay suspect
        for rank, one in enumerate(suspects):
            suspects[rank] = _narrowest(swaps, one, measured)
        _explain(swaps, [one for one in dict.fromkeys(suspects) if one.suspect])
    ordered = dict.fromkeys([*suspects, *preferred])
    return sorted(ordered, key=lambda one: -math.inf if one.suspect else -one.pull.value)


def _narrowest(swaps: Swaps, broad: _Measured, measured: Sequence[_Measured]) -> _Measured:
    """Return the narrowest part that takes away a suspect's pull, or else the suspect itself.

    A stamp also pulls as texture, and a mark in a corner as the border. Their focuses would repair little.
    """
    widest = min((broad.candidate.share or 0) / 2, SMALL_SHARE)
    # The border is only a piece of the background. Without it, a new model would learn the rest.
    is_background = broad.candidate.argument("mask_key") is not None
    narrower = [
        one
        for one in measured
        if one.field is broad.field
        and one.explained_by is None
        and not (is_background and one.candidate.argument("border"))
        and 0 < (one.candidate.share or 0) <= widest
        and one.pull.value >= broad.pull.value / 2
        and one.pull.interval[0] > 0
    ]
    for one in sorted(narrower, key=lambda one: one.candidate.share or 0):
        rest = _pull_without(swaps, broad, [one])
        if rest <= min(broad.pull.value / 2, broad.candidate.usual_pull):
            broad.explained_by = one.candidate.name
            one.level = 0
            return one
    return broad


def _explain(swaps: Swaps, suspects: Sequence[_Measured]) -> None:
    """Measure each suspect again while the earlier ones stay in place, and mark it if it loses half its pull."""
    standing = list(suspects[:1])
    for one in suspects[1:]:
        if _pull_without(swaps, one, standing) > max(one.pull.value / 2, one.level):
            standing.append(one)
        else:
            one.explained_by = " and ".join(earlier.candidate.name for earlier in standing)


def _pull_without(swaps: Swaps, one: _Measured, others: Sequence[_Measured]) -> float:
    """Return a part's pull while each sample keeps its own of some other parts."""
    candidate = one.candidate
    pairs = swaps.pairs(_PAIRS_TO_EXPLAIN, "explain", candidate.donors, candidate.among)
    # Among validation rows, no part has been moved.
    kept = [
        other.candidate.training_focus if candidate.among is None else other.candidate.focus
        for other in others
    ]
    return swaps.pull(candidate.focus, pairs, kept).value


def _predictions(
    labels: PoolLabels, swaps: Swaps, measured: Sequence[_Measured]
) -> dict[_Measured, Prediction]:
    """Return how well each part alone predicts the label.

    A part is judged while the suspects are swapped, and so are the narrower parts that predict the label. Otherwise a
    mark in a corner would count for the border too.
    """

    def turn(one: _Measured) -> float:
        return 0 if one.suspect else one.candidate.share or 1

    predictions: dict[_Measured, Prediction] = {}
    for _, group in itertools.groupby(sorted(measured, key=turn), turn):
        telling = [
            one.candidate.training_focus
            for one, alone in predictions.items()
            if one.suspect or alone.label is not None
        ]
        batches = swaps.whole_pool(Compose(telling) if telling else None)
        judged = list(group)
        found = labels.predicted_by([one.candidate for one in judged], batches)
        predictions.update(zip(judged, found, strict=True))
    return predictions


def _examples(swaps: Swaps, one: _Measured, names: list[str]) -> Iterator[tuple[Example, ...]]:
    """Yield a sample, a donor and the altered sample, where the prediction followed the donor and not the control."""
    pull = one.pull
    for pair in (pull.followed & ~pull.followed_control).nonzero()[:_EXAMPLES]:
        sample = pull.pairs.samples[pair]
        donor = pull.pairs.donors[pair]
        altered = swaps.altered(one.candidate.focus, sample, donor)
        shown = (swaps.rows_of(sample), sample), (swaps.rows_of(donor), donor), (altered, donor)
        yield tuple(
            one.field.example(batch, names[swaps.predicted[row]], one.candidate)
            for batch, row in shown
        )


def _as_finding(
    swaps: Swaps, one: _Measured, examples: tuple[tuple[Example, ...], ...], alone: Prediction
) -> Part:
    candidate = one.candidate
    config = candidate.training_config or candidate.config
    part = Part(
        name=candidate.name,
        pull=one.pull.value,
        interval=one.pull.interval,
        suspect=one.suspect,
        label=None if candidate.donors is None else int(swaps.predicted[candidate.donors][0]),
        explained_by=one.explained_by,
        examples=examples,
        config=config and focus_config("Swapped", focus=config),
        auc=alone.auc,
        predicts=alone.label,
    )
    # This fills the cached property, which cannot build the focus of a user's own part.
    vars(part)["focus"] = Swapped(candidate.training_focus)
    return part
