"""Matching the samples of one split with their near copies in an earlier one."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit.findings import Copy
from lightning_fax._audit.images import Images, file_fingerprints
from lightning_fax._audit.inputs import Inputs
from lightning_fax._audit.reading import AuditData, AuditedSplit
from lightning_fax._compare.copies import NEIGHBOURS, copy_radius
from lightning_fax._data import rows
from lightning_fax._util import draws

_IDENTICAL = 2e-3  # the distance that rounding alone may give
_CHUNK = 256
_ILLUSTRATED = 9  # the first copies have examples


class _Match(NamedTuple):
    split: AuditedSplit
    row: int
    other: AuditedSplit
    other_row: int
    similarity: float


def check_copies(data: AuditData) -> list[Copy]:
    """Return the held-out samples that have a near copy in an earlier split, closest first."""
    fields = [field for field in data.inputs if field.is_known]
    if not fields or len(data.splits) < 2:
        cause = "there is only one split" if fields else "inputs of this kind cannot be compared"
        data.notes.append(f"No copies between splits were sought, because {cause}.")
        return []
    fingerprints = _fingerprints(data, fields)
    data.tried.append(f"Near copies: between the splits ({', '.join(data.splits)}).")

    # A sample with copies in two splits is listed once, with the earlier one.
    matches: dict[tuple[str, int], _Match] = {}
    for other, split in itertools.combinations(data.splits.values(), 2):
        first, *rest = (
            near_copies(by_split[split.name], by_split[other.name], field.copy_distance)
            for field, by_split in fingerprints.items()
        )
        for row, (other_row, similarity) in first.items():
            # It must be a copy of the same row in every field.
            if all(row in found and found[row][0] == other_row for found in rest):
                match = _Match(split, row, other, other_row, similarity)
                matches.setdefault((split.name, row), match)

    closest = sorted(matches.values(), key=lambda match: -match.similarity)
    return [_as_finding(data, match, rank < _ILLUSTRATED) for rank, match in enumerate(closest)]


def near_copies(
    fingerprints: Tensor, others: Tensor, max_distance: float
) -> dict[int, tuple[int, float]]:
    """Return, for each row with a near copy among ``others``, that copy's row and their cosine similarity.

    A copy lies within ``max_distance`` at unit length, and far closer than the row's ordinary neighbours do. The second
    condition keeps samples that are all much alike, such as handwritten ones, from being taken for copies.
    """
    own = F.normalize(fingerprints.float())
    others = F.normalize(others.float())
    found = {}
    for chunk in torch.arange(len(own)).split(_CHUNK):
        similarities = own[chunk] @ others.T
        is_close = _distance(similarities.amax(1)) <= max(max_distance, _IDENTICAL)
        if not is_close.any():
            continue
        nearest, places = similarities[is_close].topk(min(NEIGHBOURS, len(others)))
        distances = _distance(nearest)
        radius = copy_radius(distances) if len(others) >= NEIGHBOURS else max_distance / 2
        is_copy = (distances[:, 0] < radius) | (distances[:, 0] <= _IDENTICAL)
        close_rows = chunk[is_close].tolist()
        for at in is_copy.nonzero()[:, 0].tolist():
            found[close_rows[at]] = int(places[at, 0]), min(float(nearest[at, 0]), 1.0)
    return found


def _distance(similarity: Tensor) -> Tensor:
    """Return the distance between unit vectors with this cosine similarity."""
    return (2 - 2 * similarity).clamp_min(0).sqrt()


def _fingerprints(data: AuditData, fields: list[Inputs]) -> dict[Inputs, dict[str, Tensor]]:
    """Return the fingerprints by field and split. Those of augmented images come from their files, if possible."""
    if any(map(_is_augmented, data.splits.values())):
        if isinstance(fields[0], Images) and (of_files := _file_fingerprints(data)):
            return {fields[0]: of_files}
        data.notes.append(
            "Samples are augmented at random as they load, which can hide their copies."
        )
    return {
        field: {name: torch.cat(data.fingerprints[field, name]) for name in data.splits}
        for field in fields
    }


def _file_fingerprints(data: AuditData) -> dict[str, Tensor] | None:
    """Return each split's fingerprints, or None unless every split lists its files and all are images."""
    if not all(split.files for split in data.splits.values()):
        return None
    found = {}
    for name, split in data.splits.items():
        fingerprints = file_fingerprints(data.runner.progress(split.files, "Comparing files"))
        if fingerprints is None:
            return None
        found[name] = fingerprints
    return found


def _is_augmented(split: AuditedSplit) -> bool:
    """Return whether loading one of the first samples twice gives different tensors."""
    if not split.can_load:
        return False
    with draws.seeded(0):
        for row in range(min(8, len(split.outputs))):
            first, second = (
                [tensor.nan_to_num() for tensor in rows.tensors_in(split.load(row))]
                for _ in range(2)
            )
            if not all(map(torch.equal, first, second)):
                return True
    return False


def _as_finding(data: AuditData, match: _Match, is_shown: bool) -> Copy:
    split, row, other, other_row, similarity = match
    label = split.outputs.labels[row]
    other_label = other.outputs.labels[other_row]
    examples = []
    if is_shown:
        examples.append(data.example(split, row, data.classes.describe(label)))
        examples.append(data.example(other, other_row, data.classes.describe(other_label)))
    return Copy(
        split=split.name,
        index=split.index[row],
        other_split=other.name,
        other_index=other.index[other_row],
        similarity=similarity,
        same_label=torch.equal(label, other_label),
        file=split.file(row),
        other_file=other.file(other_row),
        examples=tuple(filter(None, examples)),
    )
