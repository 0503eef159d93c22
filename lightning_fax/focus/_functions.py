"""Functions of the inputs as focuses: on the whole batch, or on one sample at a time."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._util.checks import UsageError
from lightning_fax.focus._base import (
    ROUNDING,
    BatchFocus,
    FocusContext,
    Normalized,
    apply_to_copy,
    describe,
)

# To tell that a function draws once for a whole batch takes this many samples and calls.
_FEWEST_COPIES = 8
_TRIES = 4


class PerSample(Normalized, BatchFocus):
    """Apply a transform to each sample separately, so that a random transform draws anew for each.

    Its random draws from torch on the CPU follow the run's seed, also after a resume. It loops over the batch in
    Python, so prefer ``ColorJitter`` and the other built-in focuses where they do the job. Without it, a focus that
    draws once for a whole batch, or clamps normalised images, gets a warning.

    Args:
        transform: A function from one sample's tensor to one of the same shape, such as a torchvision transform.
        mean: The mean of each channel, if the inputs are normalised. The transform then gets the original colours.
        std: The standard deviation of each channel, to go with ``mean``.

    Raises:
        ValueError: If ``transform`` is not a function of one sample, or changes the sample's shape.

    Examples:
        >>> centred = PerSample(lambda sample: sample - sample.mean())
        >>> centred((torch.tensor([[1.0, 3.0], [10.0, 20.0]]),), FocusContext(0.0, torch.Generator()))[0].tolist()
        [[-1.0, 1.0], [-5.0, 5.0]]
    """

    def __init__(
        self,
        transform: Callable[..., Any],
        *,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        super().__init__(mean=mean, std=std)
        if isinstance(transform, type | BatchFocus | Normalized) or not callable(transform):
            raise UsageError(
                "`transform` must be a function of one sample, such as `v2.RandomRotation(30)`, "
                f"but is {transform!r}. The built-in focuses already treat each sample by itself."
            )
        self.transform = transform

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        if not isinstance(inputs, Tensor):
            raise UsageError(
                f"PerSample needs a tensor of inputs, but got {describe(inputs)}. Check "
                "`input_key`."
            )
        with _drawing_from(context.generator):
            results = [self.transform(sample) for sample in self.denormalize(inputs)]
        for result in results:
            if not isinstance(result, Tensor) or result.shape != inputs.shape[1:]:
                raise UsageError(
                    f"The transform turned a sample of {describe(inputs[0])} into "
                    f"{describe(result)}. It must keep the shape."
                )
        return context.with_inputs(batch, self._normalize(torch.stack(results), inputs))

    def check_values(self, batch: Any, context: FocusContext) -> None:
        focused = _focused_inputs(self, batch, context)
        before = self.denormalize(context.inputs(batch))
        _check_clamping(before, self.denormalize(focused), self.transform)


def as_batch_focus(focus: Any) -> BatchFocus:
    """Return a ``BatchFocus`` for anything that a user may give as a focus."""
    if isinstance(focus, type) or not callable(focus):
        raise UsageError(
            "`focus` must be a function or an instance, such as `focus.Grayscale()`, but is "
            f"{focus!r}."
        )
    if isinstance(focus, BatchFocus):
        return focus
    if isinstance(focus, Normalized):
        return _BuiltIn(focus)
    return _Transform(focus) if _is_torchvision(focus) else _Function(focus)


@dataclass
class _BuiltIn(BatchFocus):
    """One of our own functions of the inputs. It draws nothing, and has its own way to swap."""

    function: Any

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        return context.with_inputs(batch, self.function(context.inputs(batch)))

    def swap_removed_part(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        return self.function.swap_removed_part(batch, donors, context)


@dataclass
class _Function(BatchFocus):
    """A user's function of a batch of inputs."""

    function: Callable[..., Any]

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        with _drawing_from(context.generator):
            return context.with_inputs(batch, self.function(context.inputs(batch)))

    def check_values(self, batch: Any, context: FocusContext) -> None:
        inputs = context.inputs(batch)
        if not isinstance(inputs, Tensor):
            return
        _check_clamping(inputs, _focused_inputs(self, batch, context), self.function)
        if len(inputs) >= _FEWEST_COPIES and self._draws_once_a_batch(batch, context):
            warnings.warn(
                "The focus draws once for the whole batch, so its samples all change alike. Wrap "
                "the transform in `focus.PerSample` to draw for each sample.",
                stacklevel=2,
            )

    def _draws_once_a_batch(self, batch: Any, context: FocusContext) -> bool:
        """Return whether copies of one sample come out equal within each call, but differ between calls."""
        inputs = context.inputs(batch)
        copies = context.with_inputs(batch, inputs[:1].expand_as(inputs))
        try:
            tries = [_focused_inputs(self, copies, context) for _ in range(_TRIES)]
            results = torch.stack(tries).nan_to_num()
        except Exception:
            # A function of the whole batch, such as whitening, may need rows that differ.
            return False
        if results.shape[1:] != inputs.shape:
            return False
        return bool((results == results[:, :1]).all() and (results != results[:1]).any())


class _Transform(_Function):
    """A torchvision transform, which draws once a call. If it draws at all, each sample gets a call of its own."""

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        if isinstance(inputs, Tensor) and inputs.ndim > 3:
            before = context.generator.get_state()
            super().__call__(context.with_inputs(batch, inputs[:1].clone()), context)
            if not torch.equal(before, context.generator.get_state()):
                return PerSample(self.function)(batch, context)
        return super().__call__(batch, context)

    def check_values(self, batch: Any, context: FocusContext) -> None:
        _check_clamping(
            context.inputs(batch), _focused_inputs(self, batch, context), self.function
        )


def _is_torchvision(transform: Any) -> bool:
    """Return whether all steps of a transform are torchvision's own. A user's step may need the batch dimension."""
    kind = type(transform)
    if kind is nn.Sequential:
        return all(map(_is_torchvision, transform))
    if not kind.__module__.startswith("torchvision.transforms") or kind.__name__ == "Lambda":
        return False
    return all(map(_is_torchvision, getattr(transform, "transforms", ())))


def _focused_inputs(focus: BatchFocus, batch: Any, context: FocusContext) -> Any:
    return context.inputs(apply_to_copy(focus, batch, context))


@contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Let ``generator`` stand in for torch's global one on the CPU."""
    outer = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outer)


def _check_clamping(before: Any, after: Any, function: Any) -> None:
    """Refuse torchvision's transforms where they cut normalised images to [0, 1]. A user's function may mean to."""
    are_images = isinstance(before, Tensor) and before.ndim == 4
    if not are_images or getattr(after, "shape", None) != before.shape:
        return
    low, high = before.flatten(1).float().aminmax(dim=1)
    new_low, new_high = after.flatten(1).float().aminmax(dim=1)
    was_outside = (low < -ROUNDING) | (high > 1 + ROUNDING)
    is_inside = (new_low > -1e-4) & (new_high < 1 + 1e-4)
    is_clamped = was_outside & is_inside & (new_high > new_low)
    if not is_clamped.any():
        return
    message = (
        f"The focus clamps to [0, 1] images that run from {low.min():.3g} to {high.max():.3g}. If "
        "they are normalised, give `mean` and `std` to `focus.PerSample(transform, ...)` or to "
        "`focus.ColorJitter`."
    )
    # Noise can take an image a little below 0, but only normalisation takes it this far.
    if _is_torchvision(function) and low[is_clamped].min() < -0.5:
        raise UsageError(message)
    warnings.warn(message, stacklevel=2)
