"""Telling from a batch whether its inputs are images, a table or texts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_fax._audit.images import ChannelsLastImages, Images
from lightning_fax._audit.inputs import Inputs, Signals
from lightning_fax._audit.tables import MAX_COLUMNS, Table
from lightning_fax._audit.texts import Texts, Tokens, padding_id
from lightning_fax._data import fields, rows
from lightning_fax._data.fields import Key, Layout
from lightning_fax._data.vocabulary import Vocabulary
from lightning_fax._util.checks import UsageError
from lightning_fax.focus._base import describe
from lightning_fax.focus._tokens import MASK

_BESIDE_TOKENS = (MASK, "token_type_ids", "position_ids", "special_tokens_mask", "pixel_mask")


def inputs_of(
    batch: Any,
    size: int,
    layout: Layout,
    vocabulary: Vocabulary,
    column_names: Sequence[str] | None = None,
    notes: list[str] | None = None,
) -> list[Inputs]:
    """Return the fields of the inputs that have checks of their own, or else one ``Inputs`` that has none."""
    inputs, found, notes = layout.inputs(batch), [], [] if notes is None else notes
    keys: Sequence[Key | None] = fields.keys_of(inputs) if rows.is_container(inputs) else [None]
    for key in (key for key in keys if key not in _BESIDE_TOKENS):
        if kind := _kind_of(batch, size, layout, key, vocabulary, column_names):
            found.append(kind)
        else:
            which = "The inputs" if key is None else f"The inputs in {key!r}"
            notes.append(
                f"{which} ({describe(Inputs(layout, key).values(batch))}) are neither images, nor a table, nor texts, "
                "so they were not searched."
            )
    if column_names and not any(isinstance(kind, Table) and kind.is_named for kind in found):
        shapes = " and ".join(describe(tensor) for tensor in rows.tensors_in(inputs)) or describe(
            inputs
        )
        raise UsageError(
            f"There are {len(column_names)} column names, but the inputs have {shapes}. Give one name for each "
            "column that the model gets, after any one-hot encoding."
        )
    shown = layout.dropped(batch)
    others = [
        repr(key)
        for key in fields.keys_of(shown)
        if key not in _BESIDE_TOKENS
        and layout.has_extra(shown, key)
        and isinstance(fields.get(shown, key), Tensor)
    ]
    if others:
        notes.append(
            f"Only the inputs were searched, and not the batch's other fields ({', '.join(others)})."
        )
    return found or [Inputs(layout, None)]


def _kind_of(
    batch: Any,
    size: int,
    layout: Layout,
    key: Key | None,
    vocabulary: Vocabulary,
    names: Sequence[str] | None,
) -> Inputs | None:
    values = Inputs(layout, key).values(batch)
    if (
        isinstance(values, list | tuple)
        and len(values) == size
        and all(isinstance(text, str) for text in values)
    ):
        return Texts(layout, key)
    if not isinstance(values, Tensor) or values.ndim < 2 or len(values) != size:
        return None
    if values.is_sparse or values.is_nested or values.is_complex():
        return None
    if names and len(names) == values.shape[-1]:
        return Table(layout, key, values.shape[-1], names)
    if values.ndim == 2 and not values.is_floating_point() and values.max() > 1:
        has_mask = fields.has(layout.inputs(batch), MASK) or fields.has(batch, MASK)
        if (
            vocabulary.is_known
            or has_mask
            or "input_ids" in (key, layout.input_key)
            or padding_id(values) is not None
        ):
            return Tokens(layout, key, vocabulary, batch)
    for kind in (Images, ChannelsLastImages):
        if kind.fits(values):
            return kind(layout, key)
    is_table = values.shape[-1] <= MAX_COLUMNS and (
        values.ndim == 2 or values.shape[-1] < values.shape[-2]
    )
    return Table(layout, key, values.shape[-1], None) if is_table else Signals(layout, key)
