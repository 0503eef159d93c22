"""Mirroring: whatever a model takes from the removed part helps one row of a pair and hurts the other."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

Function = Callable[..., Any]

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_NEW_NOISE = (torch.rand, torch.randn, torch.rand_like, torch.randn_like)
_FILLED_NOISE = (Tensor.bernoulli_, Tensor.uniform_, Tensor.normal_)
_WATCHED = (  # a tuple, since torch 2.6 cannot compile a lookup in a set
    *_DROPOUTS,
    *_NEW_NOISE,
    *_FILLED_NOISE,
    torch.bernoulli,
    Tensor.bernoulli,
    F.scaled_dot_product_attention,
    F.multi_head_attention_forward,
    Tensor.backward,
    torch.autograd.backward,
)


def mirrored(full: Tensor, focused: Tensor, scale: float) -> Tensor:
    """Return the rows focused + scale * d, and then the rows focused - scale * d, where d = full - focused.

    A convex loss on both is least at d = 0. The head is linear, so features and logits give the same result.

    >>> mirrored(torch.tensor([3.0]), torch.tensor([2.0]), 2)
    tensor([4., 0.])
    """
    pushed = scale * (full - focused)
    return torch.cat([focused + pushed, focused - pushed])


class PairedRandomness(TorchFunctionMode):
    """Inside this context, the second half of a batch of ``rows`` samples gets the random draws of the first half.

    With separate draws, the difference between the two rows of a pair is partly noise, which mirroring would magnify.
    The draws are paired where torch makes them, so it does not matter which layer asks for them.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _WATCHED or (args and isinstance(args[0], nn.Parameter)):
            return func(*args, **kwargs)
        if func in _DROPOUTS:
            return self._dropout(func, *args, **kwargs)
        if func in (Tensor.backward, torch.autograd.backward):
            return self._backward(func, args, kwargs)
        if func in (F.scaled_dot_product_attention, F.multi_head_attention_forward):
            return self._attention(func, args, kwargs)
        if func in (torch.bernoulli, Tensor.bernoulli) and len(args) == 1 and not kwargs:
            chances = args[0]
            return (self._paired(torch.rand_like(chances)) < chances).to(chances.dtype)
        noise = func(*args, **kwargs)
        if noise.requires_grad:
            return noise
        return noise.copy_(self._paired(noise)) if func in _FILLED_NOISE else self._paired(noise)

    def _sample_axis(self, tensor: Tensor) -> int | None:
        """Return 0 for a batch-first tensor, 1 for a sequence-first one, and None if it has no row for each sample."""
        for axis, size in enumerate(tensor.shape[:2]):
            if size == self._rows:
                return axis
        return None

    def _paired(self, noise: Tensor) -> Tensor:
        axis = self._sample_axis(noise)
        return noise if axis is None else torch.cat([noise.chunk(2, axis)[0]] * 2, axis)

    def _dropout(
        self,
        dropout: Function,
        input: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
    ) -> Tensor:
        axis = self._sample_axis(input)
        if axis is None and input.ndim and input.shape[0] % self._rows == 0:
            axis = 0  # each sample has several rows, such as its tokens or its attention heads
        if axis is None or not (training and p and input.numel()):
            return dropout(input, p, training, inplace)
        half = dropout(torch.ones_like(input.chunk(2, axis)[0]), p, training)
        mask = torch.cat([half, half], axis)
        return input.mul_(mask) if inplace else input * mask

    def _attention(self, attend: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Fused attention never shows its dropout mask, so run each half of the batch from the same random state."""
        if torch.compiler.is_compiling() or not args:
            return attend(*args, **kwargs)
        query = args[0]
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        # `axis` is the query's axis of samples, and `axes` has that of each argument to be halved.
        if attend is F.scaled_dot_product_attention:
            rate = given.get(4, given.get("dropout_p"))
            axis = 0
            axes = {
                key: 0 for key, value in given.items() if getattr(value, "ndim", 0) == query.ndim
            }
        else:  # nn.MultiheadAttention has made its inputs sequence-first by now
            rate = given[10] * given["training"]  # argument 10 is `dropout_p`
            axis = 1
            axes = {0: 1, 1: 1, 2: 1, "key_padding_mask": 0, "static_k": 0, "static_v": 0}
            if getattr(given["attn_mask"], "ndim", 0) == 3:
                axes["attn_mask"] = 0
        if not rate or query.ndim < 3 or query.shape[axis] % self._rows:
            return attend(*args, **kwargs)
        devices = [] if query.is_cpu else [query.device]
        with torch.random.fork_rng(devices, device_type=query.device.type):
            first = _call_on_half(attend, given, axes, 0)
        second = _call_on_half(attend, given, axes, 1)
        if isinstance(first, Tensor):
            return torch.cat([first, second])
        outputs, weights = zip(first, second, strict=True)
        return torch.cat(outputs, 1), None if weights[0] is None else torch.cat(weights)

    def _backward(self, backward: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stay on during the backward pass, where gradient checkpointing must draw the same masks again.

        Torch turns a mode off for a call on tensors that the mode handles, but not for a call on their gradient edges.
        """
        outputs = [args[0]] if isinstance(args[0], Tensor) else list(args[0])
        is_plain = len(args) == 1 and kwargs.get("inputs") is None
        if not is_plain or not all(output.requires_grad for output in outputs):
            return backward(*args, **kwargs)
        gradients = kwargs.get("gradient", kwargs.get("grad_tensors"))
        edges = [get_gradient_edge(output) for output in outputs]
        with self:
            return torch.autograd.backward(
                edges, gradients, kwargs.get("retain_graph"), kwargs.get("create_graph", False)
            )


def _call_on_half(
    function: Function, arguments: Mapping[Any, Any], axes: Mapping[Any, int], half: int
) -> Any:
    """Call ``function`` on one half of the batch.

    ``arguments`` are keyed by position or by name. One that is broadcast along its axis is passed whole.
    """
    halved = dict(arguments)
    for key, axis in axes.items():
        if arguments[key] is not None:  # the last chunk is the second half, or else the whole
            halved[key] = arguments[key].chunk(2, axis)[-half]
    keywords = {key: value for key, value in halved.items() if isinstance(key, str)}
    return function(*(value for key, value in halved.items() if key not in keywords), **keywords)
