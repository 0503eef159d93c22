"""Matching the samples of one split with their near copies in an earlier one."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit.findings import Copy
from lightning_fax._audit.images import Images, file_fingerprints
from lightning_fax._audit.inputs import Inputs, row_hashes
from lightning_fax._audit.reading import AuditData, AuditedSplit
from lightning_fax._compare.copies import NEIGHBOURS, copy_radius
from lightning_fax._data import fields, rows
from lightning_fax._util import draws

_IDENTICAL = 2e-3  # the distance that rounding alone may give
_CHUNK = 256
_PROBED = 16  # rows on which a field is changed, to see whether the model reads it
_ILLUSTRATED = 9  # the first copies have examples


class _Match(NamedTuple):
    split: AuditedSplit
    row: int
    other: AuditedSplit
    other_row: int
    similarity: float


def check_copies(data: AuditData) -> list[Copy]:
    """Return the held-out samples that have a near copy in an earlier split, closest first."""
    is_known = all(field.is_known for field in data.inputs)
    if not is_known or len(data.splits) < 2:
        cause = "there is only one split" if is_known else "inputs of this kind cannot be compared"
        data.notes.append(f"No copies between splits were sought, because {cause}.")
        return []
    fingerprints = _fingerprints(data, _read_by_model(data))
    sought = "; ".join(dict.fromkeys(field.copies_sought for field in fingerprints))
    where = f", in each of {len(fingerprints)} input fields" if len(fingerprints) > 1 else ""
    data.tried.append(
        f"Near copies: between the splits ({', '.join(data.splits)}){where}. The kinds that were "
        f"sought: {sought}."
    )

    # A sample with copies in two splits is listed once, with the earlier one.
    matches: dict[tuple[str, int], _Match] = {}
    for other, split in itertools.combinations(data.splits.values(), 2):
        own, others = (
            {field: by_split[name] for field, by_split in fingerprints.items()}
            for name in (split.name, other.name)
        )
        for row, other_row, similarity in _copies(own, others):
            matches.setdefault((split.name, row), _Match(split, row, other, other_row, similarity))

    closest = sorted(matches.values(), key=lambda match: -match.similarity)
    return [_as_finding(data, match, rank < _ILLUSTRATED) for rank, match in enumerate(closest)]


def _copies(
    own: dict[Inputs, Tensor], others: dict[Inputs, Tensor]
) -> Iterator[tuple[int, int, float]]:
    """Yield each row that is a copy of one other row in every field, that row, and their similarity."""
    exact = [field for field in own if not field.copy_distance]
    near = [field for field in own if field.copy_distance]
    keys, other_keys = (_joint_hashes(side, exact) for side in (own, others))
    if not near:
        first = {key: row for row, key in reversed(list(enumerate(other_keys.tolist())))}
        yield from (
            (row, first[key], 1.0) for row, key in enumerate(keys.tolist()) if key in first
        )
        return

    references = [_views(field, others[field], 1)[:, 0] for field in near]
    max_distance = max(field.copy_distance for field in near)
    for chunk in torch.arange(len(keys)).split(_CHUNK):
        by_field = (
            (_views(field, own[field][chunk], 2) @ reference.T).amax(1)
            for field, reference in zip(near, references, strict=True)
        )
        similarities = functools.reduce(torch.minimum, by_field)
        allowed = (
            similarities.where(keys[chunk, None] == other_keys, -1) if exact else similarities
        )
        best, places = allowed.max(1)
        for at in stand_out(best, similarities, max_distance).tolist():
            yield int(chunk[at]), int(places[at]), min(float(best[at]), 1.0)


def _joint_hashes(fingerprints: dict[Inputs, Tensor], exact: Sequence[Inputs]) -> Tensor:
    """Return one hash for each row, of all the fields that must be identical. It overflows on purpose."""
    joint = torch.zeros(len(next(iter(fingerprints.values()))), dtype=torch.long)
    for field in exact:
        joint = joint * 1_000_003 + fingerprints[field]
    return joint


def stand_out(best: Tensor, similarities: Tensor, max_distance: float) -> Tensor:
    """Return the rows whose ``best`` cosine similarity is that of a copy, given their similarities to all others.

    A copy lies within ``max_distance`` at unit length, and far closer than the row's ordinary neighbours do. The second
    condition keeps samples that are all much alike, such as handwritten ones, from being taken for copies.
    """
    close = (_distance(best) <= max_distance).nonzero()[:, 0]
    radius = torch.tensor(max_distance / 2)
    if len(close) and similarities.shape[1] >= NEIGHBOURS:
        radius = copy_radius(_distance(similarities[close].topk(NEIGHBOURS).values))
    return close[_distance(best[close]) < radius.nan_to_num().clamp_min(_IDENTICAL)]


def _views(field: Inputs, fingerprints: Tensor, most: int) -> Tensor:
    """Return each row's fingerprint at unit length, and for images in ``most`` orientations.

    Of the eight ways to mirror and turn an image, those come first that best match a fixed pattern. A copy has the same
    first one, or in a close call the second, which is cheaper than comparing all eight.
    """
    units = F.normalize(fingerprints.float())
    if not isinstance(field, Images):
        return units[:, None]
    side = math.isqrt(units.shape[1])
    grid = torch.arange(side * side).view(side, side)
    orders = torch.stack(
        [one.rot90(turns).flatten() for one in (grid, grid.T) for turns in range(4)]
    )
    coarse = torch.randn(1, 1, 4, 4, generator=draws.generator("upright"))
    pattern = F.interpolate(coarse, side, mode="bilinear").flatten()
    chosen = (units @ pattern[orders.argsort()].T).topk(most).indices
    return units[:, None].expand(-1, most, -1).gather(2, orders[chosen])


def _read_by_model(data: AuditData) -> list[Inputs]:
    """Return the fields that change the model's outputs. Others, such as a file name, differ even in a copy."""
    candidates = data.inputs + data.further
    if len(candidates) == 1:
        return candidates
    pool, _ = data.pool(data.probes)

    def logits(batch: Any, size: int) -> Tensor:
        chunks = (rows.take(batch, size, at) for at in torch.arange(size).split(data.batch_size))
        with draws.seeded(0):
            outputs: list[Any] = [one.outputs for one in data.runner.run(chunks, ready=True)]
        return torch.cat([one.logits for one in outputs])

    def is_read(field: Inputs) -> bool:
        hashes = row_hashes(field.values(pool.batch)).tolist()
        distinct = torch.tensor([*{key: row for row, key in enumerate(hashes)}.values()][:_PROBED])
        batch, rolled = (pool[index].batch for index in (distinct, distinct.roll(1)))
        values = field.values(rolled)
        if field.key is not None:
            values = fields.replace(field.layout.inputs(batch), {field.key: values})
        changed = fields.replace(batch, {field.layout.input_key: values})
        try:
            before, after = (logits(one, len(distinct)) for one in (batch, changed))
        except (IndexError, RuntimeError):  # the model needs its fields to agree
            return True
        return not torch.allclose(before, after, atol=1e-5, equal_nan=True)

    read = list(filter(is_read, candidates))
    # A single number, such as an age, does not make a copy.
    return read if any(field.is_known for field in read) else [*data.inputs, *read]


def _distance(similarity: Tensor) -> Tensor:
    """Return the distance between unit vectors with this cosine similarity."""
    return (2 - 2 * similarity).clamp_min(0).sqrt()


def _fingerprints(data: AuditData, compared: list[Inputs]) -> dict[Inputs, dict[str, Tensor]]:
    """Return the fingerprints by field and split. Those of augmented images come from their files, if possible."""
    if any(map(_is_augmented, data.splits.values())):
        if isinstance(compared[0], Images) and (of_files := _file_fingerprints(data)):
            return {compared[0]: of_files}
        data.notes.append(
            "Samples are augmented at random as they load, which can hide their copies."
        )
    return {
        field: {name: torch.cat(data.fingerprints[field, name]) for name in data.splits}
        for field in compared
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
