"""A torchvision or timm network with a new head."""

import difflib
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models

from lightning_fax._util.checks import UsageError, count

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "input_size": (224,)}


class ImageNetwork(nn.Module):
    """Takes images in [0, 1] and normalises them itself, so that 0 stays black for a focus.

    Args:
        architecture: A torchvision model's name, such as "resnet18", or a timm model's after "timm/".
        num_classes: The new head's size.
        pretrained: Download the architecture's default weights.
        covariate_size: The length of a vector, such as a one-hot age, that joins the features before the head.

    Raises:
        ValueError: If the architecture is unknown, or does not end in a linear layer.

    Examples:
        >>> import torch
        >>> ImageNetwork("shufflenet_v2_x0_5", num_classes=3)(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 3])
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        architecture: str,
        num_classes: int,
        *,
        pretrained: bool = False,
        covariate_size: int = 0,
    ) -> None:
        super().__init__()
        library, _, name = architecture.strip().rpartition("/")
        build = _timm if library.lower() == "timm" else _torchvision
        self.backbone, width, statistics = build(name, pretrained)
        self.head = nn.Linear(width + covariate_size, count("num_classes", num_classes))
        self._size_of_weights = statistics["input_size"][-1]
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(statistics[key]).view(3, 1, 1))

    @property
    def _usual_size(self) -> int:
        return getattr(self.backbone, "image_size", self._size_of_weights)

    def features(self, images: Tensor) -> Tensor:
        normalised = (images - self.mean) / self.std
        try:
            return self.backbone(normalised)
        except (AssertionError, RuntimeError) as error:
            out_of_memory = isinstance(error, torch.OutOfMemoryError)
            if out_of_memory or not self._works_at_its_usual_size(normalised):
                raise
            raise UsageError(
                f"This network takes no images of {images.shape[-2]} by {images.shape[-1]} "
                f"pixels. Set `image_size` to {self._usual_size}, the size that it was made for."
            ) from error

    def _works_at_its_usual_size(self, images: Tensor) -> bool:
        with suppress(AssertionError, RuntimeError, ValueError), torch.no_grad():
            self.backbone(nn.functional.interpolate(images[:2], self._usual_size))
            return images.shape[-2:] != (self._usual_size, self._usual_size)
        return False

    def forward(self, images: Tensor, *covariates: Tensor) -> Tensor:
        if any(covariate.ndim != 2 for covariate in covariates):
            raise UsageError(
                "The batch still holds its masks. Remove them with `drop_keys: [-1]` in the "
                "`fax` section, or without FaX, with `masks: false` for the data."
            )
        return self.head(torch.cat([self.features(images), *covariates], dim=1))

    def __prepare_scriptable__(self) -> nn.Module:
        own_forward = type(self).forward is not ImageNetwork.forward
        own_features = type(self).features is not ImageNetwork.features
        return self if own_forward or own_features else _Scriptable(self)


class _Scriptable(nn.Module):
    """An ``ImageNetwork`` with one optional covariate, since TorchScript cannot compile ``*covariates``."""

    def __init__(self, network: ImageNetwork) -> None:
        super().__init__()
        self.backbone = network.backbone
        self.head = network.head
        self.training = network.training
        self.mean = nn.Buffer(network.mean)
        self.std = nn.Buffer(network.std)

    def forward(self, images: Tensor, covariate: Tensor | None = None) -> Tensor:
        features = self.backbone((images - self.mean) / self.std)
        if covariate is not None:
            features = torch.cat([features, covariate], dim=1)
        return self.head(features)


def match_checkpoint(backbone: Any, pretrained: bool, state: Mapping[str, Tensor]) -> None:
    """Restore what torchvision builds in another way for pretrained weights, so that a checkpoint's state fits."""
    # GoogLeNet and Inception rescale their inputs for their pretrained weights.
    if hasattr(backbone, "transform_input"):
        backbone.transform_input = pretrained

    # A vision transformer takes the size of its weights, which is 518 pixels for vit_h_14.
    positions = state.get("network.backbone.encoder.pos_embedding")
    if isinstance(backbone, models.VisionTransformer) and positions is not None:
        backbone.seq_length = positions.shape[1]
        backbone.image_size = backbone.patch_size * math.isqrt(backbone.seq_length - 1)
        own = backbone.encoder.pos_embedding
        if own.shape[1] != backbone.seq_length:
            own.data = own.new_zeros(1, backbone.seq_length, backbone.hidden_dim)


def _torchvision(name: str, pretrained: bool) -> tuple[nn.Module, int, dict]:
    _check_name(name.lower(), models.list_models(models), "torchvision")
    network = models.get_model(name, weights="DEFAULT" if pretrained else None)
    if getattr(network, "aux_logits", False):
        network.aux_logits = False
        network.aux1 = network.aux2 = network.AuxLogits = None
    linear = [
        (path, module) for path, module in network.named_modules() if isinstance(module, nn.Linear)
    ]
    if not linear:
        raise UsageError(
            f"{name} does not end in a linear layer. Choose another architecture, such as "
            "resnet18."
        )
    path, head = linear[-1]
    network.set_submodule(path, nn.Identity())
    preset = models.get_model_weights(name).DEFAULT.transforms()
    statistics = {"mean": preset.mean, "std": preset.std, "input_size": preset.crop_size}
    return network, head.in_features, statistics


def _timm(name: str, pretrained: bool) -> tuple[nn.Module, int, dict]:
    try:
        import timm
    except ImportError as error:
        raise UsageError(
            f"The architecture timm/{name} needs timm: `pip install timm`."
        ) from error
    _check_name(name.partition(".")[0], timm.list_models(), "timm")
    if "." in name:
        _check_name(name, timm.list_pretrained(), "timm")
    network = timm.create_model(name, pretrained=pretrained, num_classes=0)
    return network, network.head_hidden_size, {**_IMAGENET, **network.pretrained_cfg}


def _check_name(name: str, known: list[str], library: str) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(name, known, n=5, cutoff=0)
        raise UsageError(
            f"{library} has no classifier named {name!r}. The nearest names are "
            f"{', '.join(nearest)}."
        )
