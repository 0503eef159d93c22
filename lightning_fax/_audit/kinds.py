"""Telling from a batch whether its inputs are images, a table or texts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_fax._audit.images import ChannelsLastImages, Images
from lightning_fax._audit.inputs import Inputs, Signals
from lightning_fax._audit.tables import Table
from lightning_fax._audit.texts import Texts, Tokens, padding_id
from lightning_fax._data import fields, rows
from lightning_fax._data.fields import Key, Layout
from lightning_fax._data.vocabulary import Vocabulary
from lightning_fax._util.checks import UsageError
from lightning_fax.focus._base import describe
from lightning_fax.focus._tokens import MASK

_BESIDE_TOKENS = (MASK, "token_type_ids", "position_ids", "special_tokens_mask", "pixel_mask")
_MOST_COLUMNS = 4096  # a wider input without column names is taken for a signal, such as audio


def inputs_of(
    batch: Any,
    size: int,
    layout: Layout,
    vocabulary: Vocabulary,
    column_names: Sequence[str] | None = None,
) -> tuple[list[Inputs], list[str]]:
    """Return the fields of the inputs that have checks of their own, and notes on the other fields.

    If no field has such checks, the list holds one plain ``Inputs``.

    Raises:
        UsageError: If there are column names, but no table of that width.
    """
    layout = layout.resolved(batch)
    inputs = layout.inputs(batch)
    keys: Sequence[Key | None] = fields.keys_of(inputs) if rows.is_container(inputs) else [None]
    found = []
    notes = []
    for key in keys:
        if key in _BESIDE_TOKENS:
            continue
        field = Inputs(layout, key)
        if known := _of_known_kind(field, batch, size, vocabulary, column_names):
            found.append(known)
        else:
            which = "The inputs" if key is None else f"The inputs in {key!r}"
            notes.append(
                f"{which} ({describe(field.values(batch))}) are neither images, nor a table, nor "
                "texts, so they were not searched."
            )

    if column_names and not any(isinstance(field, Table) and field.is_named for field in found):
        shapes = " and ".join(map(describe, rows.tensors_in(inputs) or [inputs]))
        raise UsageError(
            f"There are {len(column_names)} column names, but the inputs have {shapes}. Give one "
            "name for each column that the model gets, after any one-hot encoding."
        )

    shown = layout.dropped(batch)
    others = ", ".join(
        repr(key)
        for key in fields.keys_of(shown)
        if key not in _BESIDE_TOKENS
        and layout.has_extra(shown, key)
        and isinstance(fields.get(shown, key), Tensor)
    )
    if others:
        notes.append(f"The batch's other fields ({others}) were not searched for parts or slices.")
    return found or [Inputs(layout, None)], notes


def further_fields(batch: Any, size: int, searched: Sequence[Inputs]) -> list[Inputs]:
    """Return all other fields with a value for each sample. Those that the model reads must agree in a copy."""
    layout = searched[0].layout
    found = []
    for outer in fields.keys_of(batch):
        is_extra = layout.has_extra(batch, outer)
        if not (is_extra or outer == fields.locate(batch, layout.input_key)):
            continue
        values = fields.get(batch, outer)
        for key in fields.keys_of(values) if rows.is_container(values) else [None]:
            is_searched = not is_extra and any(field.key == key for field in searched)
            place = replace(layout, input_key=outer), key
            if is_searched or key in _BESIDE_TOKENS or outer in _BESIDE_TOKENS:
                continue
            if has_rows(Inputs(*place), batch, size):
                found.append(Images(*place) if Images(*place).accepts(batch) else Inputs(*place))
    return found


def has_rows(field: Inputs, batch: Any, size: int) -> bool:
    """Return whether the batch has this field, with a text or some plain numbers for each sample."""
    try:
        values = field.values(batch)
    except UsageError:
        return False
    tensors = rows.tensors_in(values)
    if not tensors:
        return _are_texts(values, size)
    is_dense = not any(one.is_sparse or one.is_nested or one.is_complex() for one in tensors)
    return is_dense and all(one.shape[:1] == (size,) for one in tensors) and field.accepts(batch)


def texts_in(batch: Any, size: int, layout: Layout, vocabulary: Vocabulary) -> list[str] | None:
    """Return a batch's inputs as texts, or None if they are neither strings nor the ids of a known vocabulary."""
    (field, *_), _ = inputs_of(batch, size, layout, vocabulary)
    if isinstance(field, Tokens) and not vocabulary.is_known:
        return None
    return field.texts(batch) if isinstance(field, Texts) else None


def _of_known_kind(
    field: Inputs,
    batch: Any,
    size: int,
    vocabulary: Vocabulary,
    column_names: Sequence[str] | None,
) -> Inputs | None:
    """Return the field as the kind that its values show, or None if they are of none."""
    place = field.layout, field.key
    values = field.values(batch)
    if isinstance(values, list | tuple):
        return Texts(*place) if _are_texts(values, size) else None
    if not isinstance(values, Tensor) or values.ndim < 2 or len(values) != size:
        return None
    if values.is_sparse or values.is_nested or values.is_complex():
        return None

    width = values.shape[-1]
    if column_names and len(column_names) == width:
        return Table(*place, width, column_names)
    if _are_token_ids(field, batch, vocabulary):
        return Tokens(*place, vocabulary, batch)
    for images in (Images(*place), ChannelsLastImages(*place)):
        if images.accepts(batch):
            return images
    # A series of rows has more steps than columns, where a signal has few channels of many values.
    if width <= _MOST_COLUMNS and (values.ndim == 2 or width < values.shape[-2]):
        return Table(*place, width)
    return Signals(*place)


def _are_texts(values: Any, size: int) -> bool:
    has_size = isinstance(values, list | tuple) and len(values) == size
    return has_size and all(isinstance(text, str) for text in values)


def _are_token_ids(field: Inputs, batch: Any, vocabulary: Vocabulary) -> bool:
    """Return whether the values are rows of integers, and something shows that they are not a table."""
    values = field.values(batch)
    if values.ndim != 2 or values.is_floating_point() or values.max() <= 1:
        return False
    return (
        vocabulary.is_known
        or fields.has(field.layout.inputs(batch), MASK)
        or fields.has(batch, MASK)
        or "input_ids" in (field.key, field.layout.input_key)
        or padding_id(values) is not None
    )
