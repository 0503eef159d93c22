"""Functions of the inputs as focuses: on the whole batch, or on one sample at a time."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._util.checks import UsageError
from lightning_fax.focus._base import (
    ROUNDING,
    BatchFocus,
    FocusContext,
    Normalized,
    describe,
    with_copied_inputs,
)

_COPIES, _TRIES = 8, 4


class PerSample(Normalized, BatchFocus):
    """Apply a transform to each sample separately, so that a random transform draws anew for each.

    Its random draws from torch on the CPU follow the run's seed, also after a resume. It loops over the batch in
    Python, so prefer ``ColorJitter`` and the other built-in focuses where they do the job.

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
                f"`transform` must be a function of one sample, such as `v2.RandomRotation(30)`, but is {transform!r}. "
                "The built-in focuses already treat each sample by itself."
            )
        self.transform = transform

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        if not isinstance(inputs, Tensor):
            raise UsageError(
                f"PerSample needs a tensor of inputs, but got {describe(inputs)}. Check `input_key`."
            )
        with _drawing_from(context.generator):
            results = [self.transform(sample) for sample in self._undone(inputs)]
        for result in results:
            if not isinstance(result, Tensor) or result.shape != inputs.shape[1:]:
                raise UsageError(
                    f"The transform turned a sample of {describe(inputs[0])} into {describe(result)}. "
                    "It must keep the shape."
                )
        return context.with_inputs(batch, self._redone(torch.stack(results), inputs))

    def _check_values(self, batch: Any, context: FocusContext) -> None:
        after = context.inputs(self(with_copied_inputs(batch, context), context))
        _warn_of_clamping(self._undone(context.inputs(batch)), self._undone(after))


class _Function(BatchFocus):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        if isinstance(self.function, Normalized):  # our own, which draw nothing
            return context.with_inputs(batch, self.function(context.inputs(batch)))
        with _drawing_from(context.generator):
            return context.with_inputs(batch, self.function(context.inputs(batch)))

    def _swap(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        return getattr(self.function, "_swap", super()._swap)(batch, donors, context)

    def _check_values(self, batch: Any, context: FocusContext) -> None:
        inputs = context.inputs(batch)
        if not isinstance(inputs, Tensor) or isinstance(self.function, Normalized):
            return
        _warn_of_clamping(
            inputs, context.inputs(self(with_copied_inputs(batch, context), context))
        )
        copies = context.with_inputs(batch, inputs[:1].expand_as(inputs))
        try:
            tries = [
                context.inputs(self(with_copied_inputs(copies, context), context))
                for _ in range(_TRIES)
            ]
        except (
            Exception
        ):  # a function of the whole batch, such as whitening, may need different rows
            return
        if len(inputs) < _COPIES or any(
            getattr(result, "shape", None) != inputs.shape for result in tries
        ):
            return
        results = torch.stack(tries).nan_to_num()
        if (results == results[:, :1]).all() and (results != results[:1]).any():
            warnings.warn(
                "The focus draws once for the whole batch, so its samples all change alike. Wrap the transform in "
                "`focus.PerSample` to draw for each sample.",
                stacklevel=2,
            )


class _Transform(_Function):
    """A torchvision transform draws once a call. If it draws at all, each sample gets a call of its own."""

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        inputs, before = context.inputs(batch), context.generator.get_state()
        if isinstance(inputs, Tensor) and inputs.ndim > 3:
            super().__call__(context.with_inputs(batch, inputs[:1].clone()), context)
            if not torch.equal(before, context.generator.get_state()):
                return PerSample(self.function)(batch, context)
        return super().__call__(batch, context)

    def _check_values(self, batch: Any, context: FocusContext) -> None:
        _warn_of_clamping(
            context.inputs(batch),
            context.inputs(self(with_copied_inputs(batch, context), context)),
        )


def as_batch_focus(focus: Any) -> BatchFocus:
    if isinstance(focus, type) or not callable(focus):
        raise UsageError(
            f"`focus` must be a function or an instance, such as `focus.Grayscale()`, but is {focus!r}."
        )
    if isinstance(focus, BatchFocus):
        return focus
    return _Transform(focus) if _is_torchvision(focus) else _Function(focus)


def _is_torchvision(transform: Any) -> bool:
    """Whether all its steps are torchvision's own. One of the user's may need the batch dimension."""
    steps = (
        list(transform)
        if type(transform) is nn.Sequential
        else getattr(transform, "transforms", None)
    )
    kind = type(transform)
    ours = kind is nn.Sequential or (
        kind.__module__.startswith("torchvision.transforms") and kind.__name__ != "Lambda"
    )
    return ours and all(map(_is_torchvision, steps or ()))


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


def _warn_of_clamping(before: Any, after: Any) -> None:
    if (
        not isinstance(before, Tensor)
        or before.ndim != 4
        or getattr(after, "shape", None) != before.shape
    ):
        return
    (low, high), (new_low, new_high) = (
        images.flatten(1).float().aminmax(dim=1) for images in (before, after)
    )
    strayed = (low < -ROUNDING) | (high > 1 + ROUNDING)
    if (strayed & (new_low > -1e-4) & (new_high < 1 + 1e-4) & (new_high > new_low)).any():
        warnings.warn(
            f"The focus clamps to [0, 1] images that run from {low.min():.3g} to {high.max():.3g}. If they are "
            "normalised, give `mean` and `std` to `focus.PerSample(transform, ...)` or to `focus.ColorJitter`.",
            stacklevel=2,
        )
