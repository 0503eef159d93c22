"""Whether the new data differs from the validation data, in what, and whether the class frequencies explain it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_fax._audit.contrast import Contrast, compared_features, linked_units
from lightning_fax._audit.inputs import Attribute
from lightning_fax._audit.new_data import NewData
from lightning_fax._audit.reading import AuditData
from lightning_fax._audit.shift_findings import Difference, Shift
from lightning_fax._audit.shifted_parts import shifted_parts
from lightning_fax._compare.familiarity import Familiarity
from lightning_fax._data.outputs import Outputs
from lightning_fax._util import draws

_MOST_ROWS = 2000  # of each side
_FEWEST_MATCHED = 30  # validation rows, in effect, once they have the new class frequencies
# A model that is lost in new data often takes nearly all of it for one class. That must not pass
# for a change of frequencies.
_ONE_CLASS = 0.95
_MOST_SLICES = 5
_OVERLAP = 0.3  # a slice repeats an earlier one if the two correlate so strongly


def check_shift(data: AuditData, new_data: NewData, max_rows: int) -> Shift:
    """Compare the new data with the validation data. The search for parts may run the model on ``max_rows``."""
    old: Any = data.splits["validation"].outputs
    new: Any = new_data.outputs
    old_rows = _some_rows(old)
    rows = torch.cat([old_rows, len(old) + _some_rows(new)])
    is_new = rows >= len(old)
    weights = torch.where(is_new, 1 / is_new.sum(), -1 / len(old_rows))
    features = torch.cat([compared_features(old), compared_features(new)])[rows]
    units = linked_units(features, torch.cat([_units(old, 0), _units(new, len(old))])[rows])

    unfamiliar_share = None
    attributes = list(_attributes(data, new_data))
    if familiarity := Familiarity.fit(old):
        flags = [familiarity.is_unfamiliar(side.features) for side in (old, new)]
        unfamiliar_share = float(flags[1].float().mean())
        attributes.append(Attribute("unfamiliar inputs", torch.cat(flags)))
    slices = torch.stack([attribute.members[rows] for attribute in attributes])
    data.tried.append(
        f"New data: a linear classifier and {len(slices):,} slices, against the validation data."
    )

    contrast = Contrast(features, weights, units, slices)
    shift = Shift(contrast.auc, contrast.p_value, contrast.differs, unfamiliar_share)
    if not shift.differs:
        return shift

    # In a model's logits alone, any change looks like one of the class frequencies.
    if not data.no_head and old.task.choose(one_class=True, tags=False):
        frequencies = _frequencies(old, new)
        labels = old.labels[old_rows]
        matched = frequencies[labels] / labels.bincount()[labels]
        can_tell = (
            matched.sum() > 0.99  # the validation data has every class that the new data has
            and matched.square().sum() < 1 / _FEWEST_MATCHED
            and frequencies.max() < _ONE_CLASS
        )
        reweighted = torch.cat([-matched, weights[is_new]])
        if can_tell and not Contrast(features, reweighted, units, slices).differs:
            before = old.targets.class_counts() / len(old)
            return replace(shift, details={"frequencies": [before.tolist(), frequencies.tolist()]})

    parts, examples = shifted_parts(data, contrast, max_rows)
    for index in _distinct_slices(attributes, slices, contrast.gaps):
        members = slices[index].float()
        shares = float(members[~is_new].mean()), float(members[is_new].mean())
        parts.append(Difference(attributes[index].name, shares=shares))
    return replace(shift, parts=tuple(parts), examples=tuple(examples))


def _some_rows(outputs: Outputs) -> Tensor:
    return torch.randperm(len(outputs), generator=draws.generator("shift rows"))[:_MOST_ROWS]


def _units(outputs: Outputs, first: int) -> Tensor:
    """Return each row's unit as a number from ``first``, or -1 where the data gives none."""
    units = outputs.targets.units
    return torch.full((len(outputs),), -1) if units is None else units + first


def _attributes(data: AuditData, new: NewData) -> Iterator[Attribute]:
    """Yield the audit's slices, over the validation rows and then the new ones, and one for each predicted class."""
    old = data.splits["validation"]
    files = old.files + new.files if old.files and new.files else []
    for field in data.inputs:
        yield from field.attributes(data.descriptions[field] + new.descriptions[field], files)
    logits: Any = [old.outputs.logits, new.outputs.logits]
    predicted = data.classes.predicted(torch.cat(logits))
    for label in predicted.unique():
        yield Attribute(f'samples predicted as "{data.classes.names[label]}"', predicted == label)


def _frequencies(old: Any, new: Any) -> Tensor:
    """Return the class frequencies of the new rows. They are counted if all have labels.

    Otherwise they are the mixture of the validation classes whose mean probabilities are nearest to the new rows'.
    """
    from scipy.optimize import nnls

    counts = new.targets.class_counts() if new.labels.min() >= 0 else None
    if counts is None:
        size = old.task.num_classes
        totals = torch.zeros(size, size).index_add(0, old.labels, old.logits.float().softmax(1))
        # This gives a weight for each class's rows.
        factors, _ = nnls(totals.T, new.logits.float().softmax(1).sum(0))
        counts = totals.sum(1) * torch.tensor(factors).float()
    return counts / counts.sum()


def _distinct_slices(attributes: list[Attribute], slices: Tensor, gaps: Tensor) -> list[int]:
    """Return the slices with the widest gaps: one for each column, and none that repeats an earlier one."""
    listed: dict[Any, int] = {}
    for index in gaps.abs().topk(int(gaps.count_nonzero())).indices.tolist():
        overlaps = (slices[[index, other]].float().corrcoef()[0, 1] for other in listed.values())
        if len(listed) < _MOST_SLICES and all(abs(overlap) < _OVERLAP for overlap in overlaps):
            listed.setdefault(attributes[index].marked or index, index)
    return list(listed.values())
