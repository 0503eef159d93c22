"""The residual networks for 32 by 32 images that the two papers use."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_fax._util.checks import UsageError, count

_FIXMATCH_SLOPE = 0.1


def initialize_by_fan_out(network: nn.Module) -> None:
    """Draw the weights of every convolution as He et al. (2015) do, scaled by the number of its outputs."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")


class _Pooled(nn.Module):
    def __init__(
        self, layers: list[nn.Module], width: int, num_classes: int, *, by_fan_out: bool = True
    ) -> None:
        super().__init__()
        self.features = nn.Sequential(*layers)
        self.fc = nn.Linear(width, count("num_classes", num_classes))
        if by_fan_out:
            initialize_by_fan_out(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.features(images).mean((2, 3)))


class ResNet32(_Pooled):
    """The 32-layer CIFAR ResNet of He et al. (2016), which supervised SelMix starts from.

    It maps RGB images of shape (N, 3, 32, 32) to logits. Its head is the layer ``fc``.

    Args:
        num_classes: The number of logits.

    Raises:
        ValueError: If ``num_classes`` is not a positive whole number.

    Examples:
        >>> import torch
        >>> ResNet32()(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """

    def __init__(self, num_classes: int = 10) -> None:
        blocks = [_BasicBlock(*shape) for shape in _stages(16, [16, 32, 64], blocks=5)]
        super().__init__([_conv(3, 16), nn.BatchNorm2d(16), nn.ReLU(), *blocks], 64, num_classes)


class PreActResNet18(_Pooled):
    """ResNet-18 with pre-activation blocks (He et al., 2016), from the FaX paper's mixup experiments.

    It maps RGB images of shape (N, 3, 32, 32) to logits. Its head is the layer ``fc``.

    Args:
        num_classes: The number of logits.
        mixup_variant: Build it as the code of mixup (Zhang et al., 2018) does, on which the FaX paper builds. That has
            BatchNorm and ReLU after the first convolution and not before the pooling, takes every shortcut from the
            activated input, and keeps PyTorch's initialisation. The two variants do not share checkpoints.

    Raises:
        ValueError: If ``num_classes`` is not a positive whole number.

    Examples:
        >>> import torch
        >>> PreActResNet18()(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """

    def __init__(self, num_classes: int = 10, *, mixup_variant: bool = False) -> None:
        shapes = _stages(64, [64, 128, 256, 512], blocks=2)
        blocks = [_PreActBlock(*shape, skips_activation=not mixup_variant) for shape in shapes]
        if mixup_variant:
            layers = [_conv(3, 64), nn.BatchNorm2d(64), nn.ReLU(), *blocks]
        else:
            layers = [_conv(3, 64), *blocks, nn.BatchNorm2d(512), nn.ReLU()]
        super().__init__(layers, 512, num_classes, by_fan_out=not mixup_variant)


class WideResNet(_Pooled):
    """The wide ResNet of Zagoruyko and Komodakis (2016). The defaults give WRN-28-2, which FixMatch trains.

    It maps RGB images of shape (N, 3, 32, 32) to logits. Its head is the layer ``fc``. Its activation is FixMatch's
    leaky ReLU with a slope of 0.1. The slope is stored with the weights, and weights without one are run with ReLU.

    Args:
        num_classes: The number of logits.
        depth: The number of layers: 10, 16, 22, 28 and so on.
        widen: The factor by which the three stages are wider than 16, 32 and 64 channels.

    Raises:
        ValueError: If ``depth`` is not 6 * n + 4, or ``num_classes`` or ``widen`` is not a positive whole number.

    Examples:
        >>> import torch
        >>> WideResNet(depth=10, widen=1)(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """

    def __init__(self, num_classes: int = 10, *, depth: int = 28, widen: int = 2) -> None:
        widths = [width * count("widen", widen) for width in (16, 32, 64)]
        shapes = _stages(16, widths, _blocks_a_stage(depth, fixed=4, layers=6))
        activation = partial(nn.LeakyReLU, _FIXMATCH_SLOPE)
        blocks = [_PreActBlock(*shape, activation=activation) for shape in shapes]
        layers = [_conv(3, 16), *blocks, nn.BatchNorm2d(widths[-1]), activation()]
        super().__init__(layers, widths[-1], num_classes)
        self.register_buffer("negative_slope", torch.tensor(_FIXMATCH_SLOPE))
        self.register_load_state_dict_pre_hook(_take_stored_slope)


def _take_stored_slope(network: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Give the activations the slope that these weights were trained with."""
    if f"{prefix}features.0.weight" not in state:
        return
    slope = state.setdefault(f"{prefix}negative_slope", torch.tensor(0.0))
    for module in network.modules():
        if isinstance(module, nn.LeakyReLU):
            module.negative_slope = float(slope)


class PyramidNet(_Pooled):
    """The bottleneck PyramidNet of Han et al. (2017). The defaults give PyramidNet-200.

    It maps RGB images of shape (N, 3, 32, 32) to logits. Its head is the layer ``fc``.

    Args:
        num_classes: The number of logits.
        depth: The number of layers: 11, 20, 29 and so on.
        widening: How many channels the bottlenecks gain, in equal steps, from the first block to the last.

    Raises:
        ValueError: If ``depth`` is not 9 * n + 2, or ``num_classes`` is not a positive whole number.

    Examples:
        >>> import torch
        >>> PyramidNet(depth=11, widening=12)(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """

    def __init__(self, num_classes: int = 10, *, depth: int = 200, widening: int = 240) -> None:
        per_stage = _blocks_a_stage(depth, fixed=2, layers=9)
        widths = [
            16,
            *(4 * round(16 + widening * k / (3 * per_stage)) for k in range(1, 3 * per_stage + 1)),
        ]
        blocks = [
            _PyramidBlock(inputs, outputs, stride=2 if k in (per_stage, 2 * per_stage) else 1)
            for k, (inputs, outputs) in enumerate(pairwise(widths))
        ]
        layers = [_conv(3, 16), nn.BatchNorm2d(16), *blocks, nn.BatchNorm2d(widths[-1]), nn.ReLU()]
        super().__init__(layers, widths[-1], num_classes)


class _BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.body = nn.Sequential(
            _conv(inputs, outputs, stride),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            _conv(outputs, outputs),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(_add_padded(self.body(x), x[:, :, :: self.stride, :: self.stride]))


class _PreActBlock(nn.Module):
    skips_activation = True  # for a network that a checkpoint pickled whole without it

    def __init__(
        self,
        inputs: int,
        outputs: int,
        stride: int,
        *,
        activation: Callable[[], nn.Module] = nn.ReLU,
        skips_activation: bool = True,
    ) -> None:
        super().__init__()
        self.skips_activation = skips_activation
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), activation())
        self.body = nn.Sequential(
            _conv(inputs, outputs, stride),
            nn.BatchNorm2d(outputs),
            activation(),
            _conv(outputs, outputs),
        )
        self.project = (
            _conv(inputs, outputs, stride, size=1) if stride > 1 or inputs != outputs else None
        )

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        if self.project is not None:
            return self.body(activated) + self.project(activated)
        return self.body(activated) + (x if self.skips_activation else activated)


class _PyramidBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        narrow, self.stride = outputs // 4, stride
        self.body = nn.Sequential(
            *(nn.BatchNorm2d(inputs), _conv(inputs, narrow, size=1)),
            *(nn.BatchNorm2d(narrow), nn.ReLU(), _conv(narrow, narrow, stride)),
            *(
                nn.BatchNorm2d(narrow),
                nn.ReLU(),
                _conv(narrow, outputs, size=1),
                nn.BatchNorm2d(outputs),
            ),
        )

    def forward(self, x: Tensor) -> Tensor:
        return _add_padded(
            self.body(x), x if self.stride == 1 else F.avg_pool2d(x, self.stride, ceil_mode=True)
        )


def _conv(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def _add_padded(wide: Tensor, narrow: Tensor) -> Tensor:
    return wide + F.pad(narrow, (0, 0, 0, 0, 0, wide.shape[1] - narrow.shape[1]))


def _stages(stem: int, widths: list[int], blocks: int) -> list[tuple[int, int, int]]:
    """Return each block's input width, output width and stride. Every stage but the first halves the size."""
    outputs = [width for width in widths for _ in range(blocks)]
    return [
        (a, b, 2 if k and k % blocks == 0 else 1)
        for k, (a, b) in enumerate(pairwise([stem, *outputs]))
    ]


def _blocks_a_stage(depth: int, fixed: int, layers: int) -> int:
    if depth <= fixed or (depth - fixed) % layers:
        raise UsageError(
            f"`depth` must be {layers} * n + {fixed}, such as {3 * layers + fixed}, but is "
            f"{depth}."
        )
    return (depth - fixed) // layers
