from collections import OrderedDict, UserDict, namedtuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_fax._data import fields


@st.composite
def batches(draw):
    """Return a batch, its keys, its values, and the position of one field."""
    values = draw(st.lists(st.integers(), min_size=1, max_size=5))
    names = [f"field{k}" for k in range(len(values))]
    kind = draw(st.sampled_from([tuple, list, dict, OrderedDict, UserDict, namedtuple]))
    position = draw(st.integers(0, len(values) - 1))
    if kind in (tuple, list):
        return kind(values), list(range(len(values))), values, position
    batch = (
        namedtuple("Batch", names)(*values)
        if kind is namedtuple
        else kind(zip(names, values, strict=True))
    )
    return batch, names, values, position


def values_of(batch):
    return list(batch.values() if hasattr(batch, "values") else batch)


@given(batches())
def test_replace_changes_one_field_of_a_copy(case):
    batch, keys, values, position = case
    changed = fields.replace(batch, {keys[position]: "new"})
    assert type(changed) is type(batch)
    assert values_of(changed) == [*values[:position], "new", *values[position + 1 :]]
    assert values_of(batch) == values
    assert fields.get(changed, keys[position]) == "new"


@given(batches())
def test_drop_removes_one_field_of_a_copy(case):
    batch, keys, values, position = case
    shorter = fields.drop(batch, [keys[position]])
    assert type(shorter).__name__ == type(batch).__name__
    assert values_of(shorter) == values[:position] + values[position + 1 :]
    assert values_of(batch) == values


def test_a_missing_key_lists_the_fields():
    with pytest.raises(
        ValueError, match=r"no field 0. Set `input_key` to one of \['image', 'label'\]"
    ):
        fields.get({"image": 1, "label": 2}, 0, "input_key")
