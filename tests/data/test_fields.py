from collections import OrderedDict, UserDict, namedtuple
from dataclasses import make_dataclass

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


class Movable:
    def __init__(self, **values):
        vars(self).update(values)

    def to(self, device):
        return self


def as_dataclass(**values):
    return make_dataclass("Batch", list(values))(**values)


@pytest.mark.parametrize("kind", [dict, UserDict, Movable, as_dataclass])
def test_keys_that_are_not_given_go_by_the_usual_names(kind):
    batch, layout = kind(label="target", mask="other", image="input"), fields.Layout()
    assert (layout.inputs(batch), layout.targets(batch)) == ("input", "target")
    assert layout.given_keys == {}
    assert layout.resolved(batch).given_keys == {"input_key": "image", "target_key": ["label"]}
    assert layout.with_options(input_key="mask").inputs(batch) == "other"
    with pytest.raises(ValueError, match=r"Several have .* `target_key` to one of .'label', 'y'."):
        layout.targets(kind(y=0, label=1, image=2))
    with pytest.raises(ValueError, match=r"None has .* `input_key` to one of .'label', 'scan'."):
        layout.inputs(kind(label=1, scan=2))


def test_a_dataclass_goes_by_position_where_the_keys_or_its_names_say_so():
    assert fields.Layout().inputs(as_dataclass(scan="input", label="target")) == "input"
    reversed_keys = fields.Layout().with_options(input_key=1, target_key=0)
    assert reversed_keys.inputs(as_dataclass(label="target", image="input")) == "input"
