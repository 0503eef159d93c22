"""The checks of a user's focus that are too slow for every step."""

from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields, rows
from lightning_fax._fax.expansion import combine
from lightning_fax._util.checks import UsageError
from lightning_fax.focus import FocusContext, Swapped
from lightning_fax.focus._base import ROUNDING
from lightning_fax.focus._focusing import Focus, focus_all
from lightning_fax.focus._functions import as_batch_focus
from lightning_fax.focus._graphs import owners_of


def check_first_batch(batch: Any, focus: Focus, strategy: str, context: FocusContext) -> None:
    """Try the focus and the strategy on a batch, so that a mistake shows at once and at any alpha."""
    if strategy == "swap":
        focus = Swapped(focus)
        strategy = "mix"
    batch_focus = as_batch_focus(focus)
    batch_focus.check_values(batch, context)
    targets = targets_in(batch, context)
    # The focus gets copies, so that a change in place shows too.
    copies = {key: value.clone() for key, value in targets.items() if isinstance(value, Tensor)}
    focused = focus_all(fields.replace(batch, copies), focus, context)
    if batch_focus.changes_targets:
        return
    if not are_equal(targets, targets_in(focused, context)):
        raise UsageError(
            f"{type(focus).__name__} changed the targets. Set `changes_targets = True` on its "
            "class."
        )
    combine(batch, focused, strategy, context)


def changes_anything(batch: Any, focus: Focus, context: FocusContext) -> bool:
    """Return whether the focus changes a value in some field of the batch, by more than rounding."""
    if as_batch_focus(focus).changes_targets:
        return True
    before = rows.tensors_in(batch)
    after = rows.tensors_in(focus_all(batch, focus, context))
    if [tensor.shape for tensor in before] != [tensor.shape for tensor in after]:
        return True
    pairs = zip(before, after, strict=True)
    return any(old is not new and _really_differs(old, new).any() for old, new in pairs)


def altered_rows(batch: Any, shown: Any, input_key: fields.Key) -> Tensor:
    """Return a mask, on the host, of the samples whose inputs differ between two forms of a batch."""
    inputs = fields.get(batch, input_key)
    others = rows.tensors_in(fields.get(shown, input_key))
    altered = torch.zeros(rows.size_of(batch, inputs), dtype=torch.bool)
    owners = owners_of(batch, input_key)
    for before, after in zip(rows.tensors_in(inputs), others, strict=True):
        if before.ndim and before.numel():
            found = _really_differs(before, after).reshape(len(before), -1).any(1)
            altered[(found if owners is None else owners[found]).cpu()] = True
    return altered


def _really_differs(before: Tensor, after: Tensor) -> Tensor:
    """Return where two tensors differ by more than the rounding with which a gray image is made gray again."""
    found = differs(before, after)
    if not before.is_floating_point() or not before.numel():
        return found
    # Each column or channel has its own scale.
    dims = [dim for dim in range(before.ndim) if dim != 1]
    scale = before.nan_to_num(0, 0, 0).abs().amax(dims, keepdim=True)
    tolerance = min(8 * torch.finfo(before.dtype).eps, ROUNDING) * scale
    return found & ~((before - after).abs() <= tolerance)


def targets_in(batch: Any, context: FocusContext) -> dict[fields.Key, Any]:
    """Return those fields of targets that the batch has."""
    return {key: fields.get(batch, key) for key in context.target_keys if fields.has(batch, key)}


def are_equal(left: Any, right: Any) -> bool:
    """Return whether two samples or fields hold equal values. NaN equals NaN."""
    if fields.has_fields(left) and fields.has_fields(right):
        keys = fields.keys_of(left)
        if keys != fields.keys_of(right):
            return False
        return all(are_equal(fields.get(left, key), fields.get(right, key)) for key in keys)
    if hasattr(left, "shape") and hasattr(right, "shape"):
        return left.shape == right.shape and not differs(left, right).any()
    return bool(left == right)


def differs(left: Any, right: Any) -> Any:
    """Return where two tensors or arrays differ. NaN equals NaN."""
    both_nan = (left != left) & (right != right)
    return (left != right) & ~both_nan
