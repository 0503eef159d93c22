"""The FaX algorithm: focus a batch, and expand it towards the full one (section 3.2 and appendix D.2 of the paper)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields, rows
from lightning_fax._util.checks import UsageError
from lightning_fax.focus import BatchFocus, FocusContext, Swapped
from lightning_fax.focus._base import beside
from lightning_fax.focus._combined import without_swapping
from lightning_fax.focus._focusing import Focus, focus_all, shaped_like
from lightning_fax.focus._graphs import owners_of

STRATEGIES = ("mix", "swap", "blend", "random_blend", "mirror")


def expand(batch: Any, focus: Focus, strategy: str, context: FocusContext) -> Any:
    """Return the batch that the model trains on at ``context.alpha``."""
    if isinstance(focus, BatchFocus) and focus.changes_targets:
        # Mixup and CutMix apply to a whole batch or not at all (appendix C).
        if torch.rand((), generator=context.generator) < context.alpha:
            return focus.clean(batch, context)
        return focus_all(batch, focus, context)
    if strategy == "swap":
        # As in mixing, but a sample that is shown in full has the removed part of another.
        focus = without_swapping(focus)
        swapped = focus_all(batch, Swapped(focus), context) if context.alpha else batch
        if context.alpha == 1:
            return swapped
        return combine(swapped, focus_all(batch, focus, context), "mix", context)
    if context.alpha == 1 and strategy != "mirror":
        return batch
    return combine(batch, focus_all(batch, focus, context), strategy, context)


def combine(full: Any, focused: Any, strategy: str, context: FocusContext) -> Any:
    """Combine the full and the focused form of a batch, sample by sample."""
    inputs = context.inputs(full)
    size = rows.size_of(full, inputs)
    if strategy == "mirror":
        # The model sees both forms. Alpha acts later, on the outputs of its head.
        return rows.concat([full, focused], size)
    weights = full_weights(strategy, context.alpha, size, context.generator)
    if strategy != "mix":
        blend = partial(_blend, _for_field(weights, full, context.input_key))
        blended = rows.map_tensors(blend, inputs, context.inputs(focused))
        return context.with_inputs(full, blended)
    # Every field that the focus has changed follows the chosen row.
    mixed = {}
    for key in fields.keys_of(full):
        before = fields.get(full, key)
        after = fields.get(focused, key)
        if after is not before:
            mix = partial(_mix, _for_field(weights, full, key))
            mixed[key] = rows.map_tensors(mix, before, after)
    return fields.replace(full, mixed)


def full_weights(strategy: str, alpha: float, size: int, generator: torch.Generator) -> Tensor:
    """Return the full input's weight in each row: alpha for "blend", a coin for "mix", and otherwise U(0, alpha)."""
    if strategy == "blend" or alpha == 1:
        return torch.full((size,), alpha, dtype=torch.float64)
    uniform = torch.rand(size, generator=generator, dtype=torch.float64)
    return (uniform < alpha).double() if strategy == "mix" else uniform * alpha


def _for_field(weights: Tensor, batch: Any, key: fields.Key) -> Tensor:
    """Return a weight for each row of a field. The nodes and edges of a graph all get that graph's."""
    if key == "edge_index":
        raise UsageError(
            "A focus may change the features of nodes and edges, but not `edge_index`. To hide "
            "edges, set their weights to 0."
        )
    owners = owners_of(batch, key)
    return weights if owners is None else beside(owners, weights, torch.float32)[owners]


def _mix(weights: Tensor, full: Tensor, focused: Tensor) -> Tensor:
    return torch.where(_by_row(weights, full, torch.bool), full, focused)


def _blend(weights: Tensor, full: Tensor, focused: Tensor) -> Tensor:
    if not full.is_floating_point():
        raise UsageError(
            f"Blending interpolates the inputs, which makes no sense for {full.dtype} values. "
            'Use `strategy="mix"`, or convert the inputs to float.'
        )
    return shaped_like(full, focused).lerp(full, _by_row(weights, full, full.dtype))


def _by_row(weights: Tensor, inputs: Tensor, dtype: torch.dtype) -> Tensor:
    return beside(inputs, weights, dtype).reshape(-1, *[1] * (inputs.ndim - 1))
