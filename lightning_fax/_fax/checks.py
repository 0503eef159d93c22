"""The checks of a user's focus that are too slow for every step."""

from typing import Any

from torch import Tensor

from lightning_fax._data import fields
from lightning_fax._fax.expansion import combine
from lightning_fax._util.checks import UsageError
from lightning_fax.focus import FocusContext
from lightning_fax.focus._focusing import Focus, focus_all
from lightning_fax.focus._functions import as_batch_focus


def check_first_batch(batch: Any, focus: Focus, strategy: str, context: FocusContext) -> None:
    """Try the focus and the strategy on a batch, so that a mistake shows at once and at any alpha."""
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
