"""The eXpand step: combine a focused batch with the full one (section 3.2 and appendix D.2 of the paper)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields
from lightning_fax._data import rows as _rows
from lightning_fax._util.checks import UsageError
from lightning_fax.focus import BatchFocus, FocusContext
from lightning_fax.focus._base import describe, map_tensors, with_copied_inputs
from lightning_fax.focus._functions import as_batch_focus

STRATEGIES = ("mix", "blend", "random_blend", "mirror")

Focus = BatchFocus | Callable[..., Any]


def full_weights(strategy: str, alpha: float, rows: int, generator: torch.Generator) -> Tensor:
    """Return the full input's weight in each row: a coin for "mix", alpha for "blend", U(0, alpha) otherwise."""
    if strategy == "blend" or alpha == 1:
        return torch.full((rows,), alpha, dtype=torch.float64)
    draws = torch.rand(rows, generator=generator, dtype=torch.float64)
    return (draws < alpha).double() if strategy == "mix" else draws * alpha


def expand(batch: Any, focus: Focus, strategy: str, context: FocusContext) -> Any:
    """Return the batch that the model trains on at ``context.alpha``."""
    if isinstance(focus, BatchFocus) and focus.changes_targets:
        if torch.rand((), generator=context.generator) < context.alpha:
            return focus.clean(batch, context)
        return focus_all(batch, focus, context)
    if context.alpha == 1 and strategy != "mirror":
        return batch
    return combine(batch, focus_all(batch, focus, context), strategy, context)


def focus_all(batch: Any, focus: Focus, context: FocusContext) -> Any:
    """Return the fully focused batch. The focus gets a copy of the inputs, so it may work in place."""
    focused = as_batch_focus(focus)(with_copied_inputs(batch, context), context)
    if fields.keys_of(focused) != fields.keys_of(batch):
        raise UsageError(
            f"{type(focus).__name__} must return the whole batch, with the fields {fields.keys_of(batch)}. "
            "Return `context.with_inputs(batch, focused)`, and remove fields with `drop_keys`."
        )
    return conformed(batch, focused, context)


def conformed(batch: Any, changed: Any, context: FocusContext) -> Any:
    """Return ``changed``, if its inputs have the shape of the batch's, and with their dtype."""
    return context.with_inputs(
        changed, map_tensors(_conformed, context.inputs(batch), context.inputs(changed))
    )


def combine(full: Any, focused: Any, strategy: str, context: FocusContext) -> Any:
    """Mix or blend two batches row by row. Fields other than the inputs follow the chosen row and are never blended.

    For mirroring, the focused rows follow the full ones, and alpha acts later, on the head's outputs.
    """
    inputs = context.inputs(full)
    if strategy == "mirror":
        return _rows.concat([full, focused], _rows.count(inputs))
    weights = full_weights(strategy, context.alpha, _rows.count(inputs), context.generator)
    if strategy != "mix":
        return context.with_inputs(
            full, map_tensors(lambda a, b: _blend(a, b, weights), inputs, context.inputs(focused))
        )
    pairs = {
        key: (fields.get(full, key), fields.get(focused, key)) for key in fields.keys_of(full)
    }
    changed = {key: pair for key, pair in pairs.items() if pair[0] is not pair[1]}
    return fields.replace(
        full,
        {
            key: map_tensors(lambda a, b: _mix(a, b, weights), *pair)
            for key, pair in changed.items()
        },
    )


def check_first_batch(batch: Any, focus: Focus, strategy: str, context: FocusContext) -> None:
    """Try the focus out, whatever alpha is, with the checks that are too slow for every step."""
    as_batch_focus(focus)._check_values(batch, context)
    present = [key for key in context.target_keys if fields.has(batch, key)]
    targets = [fields.get(batch, key) for key in present]
    copies = {
        key: value.clone()
        for key, value in zip(present, targets, strict=True)
        if isinstance(value, Tensor)
    }
    focused = focus_all(fields.replace(batch, copies), focus, context)
    if isinstance(focus, BatchFocus) and focus.changes_targets:
        return
    if not all(
        same(target, fields.get(focused, key))
        for key, target in zip(present, targets, strict=True)
    ):
        raise UsageError(
            f"{type(focus).__name__} changed the targets. Set `changes_targets = True` on its class."
        )
    combine(batch, focused, strategy, context)


def same(left: Any, right: Any) -> bool:
    """Whether two samples or fields hold equal values. NaN equals NaN."""
    if fields.has_fields(left) and fields.has_fields(right):
        keys = fields.keys_of(left)
        return keys == fields.keys_of(right) and all(
            same(fields.get(left, key), fields.get(right, key)) for key in keys
        )
    if hasattr(left, "shape") and hasattr(right, "shape"):
        return left.shape == right.shape and bool(
            ((left == right) | ((left != left) & (right != right))).all()
        )
    return bool(left == right)


def _mix(full: Tensor, focused: Tensor, weights: Tensor) -> Tensor:
    return torch.where(_by_row(weights.bool(), full), full, focused)


def _blend(full: Tensor, focused: Tensor, weights: Tensor) -> Tensor:
    if not full.is_floating_point():
        raise UsageError(
            f"Blending interpolates the inputs, which makes no sense for {full.dtype} values. "
            'Use `strategy="mix"`, or convert the inputs to float.'
        )
    return _conformed(full, focused).lerp(full, _by_row(weights.to(full.dtype), full))


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.device, non_blocking=like.is_cuda).reshape(-1, *[1] * (like.ndim - 1))


def _conformed(full: Tensor, focused: Any) -> Tensor:
    if not isinstance(focused, Tensor) or focused.shape != full.shape:
        raise UsageError(
            f"The focus turned inputs of {describe(full)} into {describe(focused)}. It must keep the shape: put a "
            "neutral value in place of what it removes (for a gray image, repeat the channel)."
        )
    if focused.is_floating_point() and not full.is_floating_point():
        raise UsageError(
            f"The focus turned {full.dtype} inputs into {focused.dtype}. It must keep their dtype."
        )
    return focused.to(full.dtype)
