"""Grad-CAM maps, and the choice of the layer that they explain."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from captum.attr import LayerAttribution, LayerGradCam
from torch import Tensor, nn

from lightning_fax._data.outputs import by_class
from lightning_fax._model.changes import Changes
from lightning_fax._util.checks import UsageError

_Call = tuple[nn.Module, torch.Size]  # a layer that gave a feature map, and the map's shape


def grad_cam_maps(
    model: nn.Module, inputs: Tensor, covariates: Sequence[Tensor], layer: str | None
) -> Tensor:
    """Return each input's non-negative map for its predicted class, of shape (N, H, W)."""
    device = next(model.parameters()).device
    images = inputs.detach().to(device).requires_grad_()
    extra = tuple(value.to(device) for value in covariates)
    calls: list[_Call] = []

    def logits(*arguments: Tensor) -> Tensor:
        return by_class(model(*arguments), len(images))

    def record(module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            calls.append((module, output.shape))

    with Changes() as changes:
        changes.remember_modes(model)
        model.eval()
        with Changes() as hooks, torch.no_grad():
            for name, module in model.named_modules():
                if layer in (None, name):
                    hooks.enter_context(module.register_forward_hook(record))
            predicted = logits(images, *extra).argmax(1)
        if layer is None:
            calls = _last_block(calls)
        if not calls:
            raise UsageError(
                f"The model runs no layer {layer or 'nn.Conv2d'!r} that gives a feature map, "
                "(N, C, H, W). Pass the dotted name of one as `layer=`."
            )
        explained, _ = calls[-1]
        method = LayerGradCam(logits, explained)
        maps = method.attribute(images, predicted, extra or None, relu_attributions=True)
    enlarged = LayerAttribution.interpolate(maps.detach(), images.shape[-2:], "bilinear")
    return enlarged[:, 0].float().cpu()


def _last_block(calls: list[_Call]) -> list[_Call]:
    """Return the last convolution with more than one pixel, then the norms, activations and blocks that finish it."""
    times = Counter(module for module, _ in calls)
    block: list[_Call] = []
    for module, shape in calls:
        if isinstance(module, nn.Conv2d) and shape[2:].numel() > 1:
            block = [(module, shape)]
        # A layer that runs several times, such as a shared ReLU, has no single map.
        elif block and shape == block[0][1] and times[module] == 1:
            block.append((module, shape))
    return block
