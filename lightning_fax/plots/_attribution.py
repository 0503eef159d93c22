"""Grad-CAM maps, and how much of them falls on the foreground."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from captum.attr import LayerAttribution, LayerGradCam
from torch import Tensor, nn

from lightning_fax._checks import UsageError
from lightning_fax._selmix.freezing import remember_modes
from lightning_fax._selmix.logits import by_class


def grad_cam_maps(model: nn.Module, inputs: Tensor, covariates: Sequence[Tensor], layer: str | None) -> Tensor:
    """Return non-negative maps of the inputs' size, (N, H, W), for each predicted class."""
    device = next(model.parameters()).device
    images, extra = inputs.detach().to(device).requires_grad_(), tuple(value.to(device) for value in covariates)

    def logits(*arguments: Tensor) -> Tensor:
        return by_class(model(*arguments), len(images))

    ran: list[nn.Module] = []
    with ExitStack() as undo:
        remember_modes(model, undo)
        model.eval()
        with ExitStack() as hooks, torch.no_grad():
            for name, module in model.named_modules():
                if name == layer or (layer is None and isinstance(module, nn.Conv2d)):
                    hooks.enter_context(module.register_forward_hook(lambda module, *_: ran.append(module)))
            predicted = logits(images, *extra).argmax(1)
        if not ran:
            raise UsageError(f"The model runs no layer {layer or 'nn.Conv2d'!r}. Pass a dotted name as `layer=`.")
        maps = LayerGradCam(logits, ran[-1]).attribute(images, predicted, extra or None, relu_attributions=True)
    return LayerAttribution.interpolate(maps.detach(), tuple(images.shape[-2:]), "bilinear")[:, 0].float().cpu()


def share_inside(maps: Tensor, keep: Tensor) -> float:
    """Return the mean share of a map that lies inside its mask. Empty maps are left out."""
    return float(((maps * keep).sum((1, 2)) / maps.sum((1, 2))).nanmean())
