"""Grad-CAM maps, and how much of them falls on the foreground."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from captum.attr import LayerAttribution, LayerGradCam
from torch import Tensor, nn

from lightning_fax._data.logits import by_class
from lightning_fax._model.changes import Changes
from lightning_fax._util.checks import UsageError


def grad_cam_maps(
    model: nn.Module, inputs: Tensor, covariates: Sequence[Tensor], layer: str | None
) -> Tensor:
    """Return non-negative maps of the inputs' size, (N, H, W), for each predicted class."""
    device = next(model.parameters()).device
    images, extra = (
        inputs.detach().to(device).requires_grad_(),
        tuple(value.to(device) for value in covariates),
    )

    def logits(*arguments: Tensor) -> Tensor:
        return by_class(model(*arguments), len(images))

    ran: list[tuple[nn.Module, torch.Size]] = []

    def note(module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            ran.append((module, output.shape))

    with Changes() as undo:
        undo.remember_modes(model)
        model.eval()
        with Changes() as hooks, torch.no_grad():
            for name, module in model.named_modules():
                if layer in (None, name):
                    hooks.enter_context(module.register_forward_hook(note))
            predicted = logits(images, *extra).argmax(1)
        candidates = _last_feature_map(ran) if layer is None else [module for module, _ in ran]
        if not candidates:
            raise UsageError(
                f"The model runs no layer {layer or 'nn.Conv2d'!r} that gives a feature map, (N, C, H, W). "
                "Pass the dotted name of one as `layer=`."
            )
        maps = LayerGradCam(logits, candidates[-1]).attribute(
            images, predicted, extra or None, relu_attributions=True
        )
    return (
        LayerAttribution.interpolate(maps.detach(), tuple(images.shape[-2:]), "bilinear")[:, 0]
        .float()
        .cpu()
    )


def _last_feature_map(ran: list[tuple[nn.Module, torch.Size]]) -> list[nn.Module]:
    """Return the last convolution with more than one pixel, then the norms, activations and blocks that finish it."""
    wide = [
        k
        for k, (module, shape) in enumerate(ran)
        if isinstance(module, nn.Conv2d) and shape[2:].numel() > 1
    ]
    if not wide:
        return []
    calls, (last, size) = Counter(module for module, _ in ran), ran[wide[-1]]
    return [
        last,
        *(module for module, shape in ran[wide[-1] + 1 :] if shape == size and calls[module] == 1),
    ]


def share_inside(maps: Tensor, keep: Tensor) -> float:
    """Return the mean share of a map that lies inside its mask. Empty maps are left out."""
    return float(((maps * keep).sum((1, 2)) / maps.sum((1, 2))).nanmean())
