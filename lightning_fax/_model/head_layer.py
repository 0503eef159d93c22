"""The linear layer that gives a classifier's logits."""

from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_fax._model.head import Head
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import half_precision

_LISTED = 8  # layers that a message names


class HeadProblem(UsageError):
    """A layer cannot serve as the head. ``reason`` says why in one sentence, without the way out."""

    reason = ""


class NotCalled(HeadProblem):
    """The step does not call the layer."""


class NotPooled(HeadProblem):
    """The layer does not get one row of features for each sample."""


@dataclass(frozen=True)
class HeadLayer:
    """A linear layer that is taken for a model's head.

    Attributes:
        model: The whole model.
        name: The layer's name in the model.
        layer: The layer.
        guessed: Whether it was taken only because it is the last one.
        pooled: Whether it runs on every token, and the model then picks one token's logits, as a decoder does.
    """

    model: nn.Module
    name: str
    layer: nn.Linear
    guessed: bool = False
    pooled: bool = False

    @property
    def num_classes(self) -> int:
        return max(_sizes(self.layer)[1], 2)

    @property
    def width(self) -> int:
        return _sizes(self.layer)[0]

    def weights(self, trainer: Trainer) -> Head:
        """Return a copy of the weights on the Trainer's device, which rounds as the Trainer's precision does."""
        weight = self.layer.weight
        if not isinstance(weight, nn.Parameter):
            raise self.problem(
                "computes its weight from other parameters",
                "Use the SelMixFineTune callback (`fit` with a `selmix` section).",
            )
        wide_dtype = torch.promote_types(weight.dtype, torch.float32)
        wide = weight.detach().to(trainer.strategy.root_device, wide_dtype)
        own_half = weight.dtype if weight.element_size() == 2 else None
        like = Head(wide, None, weight.dtype, half_precision(trainer) or own_half)
        return like.holding(weight, self.layer.bias)

    def copies(self) -> list["HeadLayer"]:
        """Return this head, and then the layers that may be the same one in a copy of the network, as in an average."""

        def kind(name: str, layer: nn.Linear) -> tuple[Any, ...]:
            path, _, own_name = name.rpartition(".")
            parent = self.model.get_submodule(path)
            return type(parent), own_name, _sizes(layer)

        others = [
            replace(self, name=name, layer=layer)
            for name, layer in linear_layers(self.model).items()
            if layer is not self.layer and kind(name, layer) == kind(self.name, self.layer)
        ]
        return [self, *others]

    def pool(self, features: Tensor, outputs: Tensor, logits: Tensor) -> Tensor:
        """Return, for each sample, the features of the token whose ``outputs`` became its ``logits``."""
        if features.ndim > 2 and len(features) == len(logits):
            padding = self.num_classes - outputs.shape[-1]
            tokens = F.pad(outputs.flatten(1, -2).float(), (padding, 0))
            differences = (tokens - logits[:, None].to(tokens)).nan_to_num(0)
            # A log-softmax shifts all classes alike, so only the range of the differences counts.
            errors, places = (differences.amax(2) - differences.amin(2)).min(1)
            if (errors <= 1e-4 * logits.nan_to_num(0, 0, 0).abs().max()).all():
                samples = torch.arange(len(features), device=places.device)
                return features.flatten(1, -2)[samples, places]
        self.check_features(features, len(logits))
        return features

    def check_features(self, features: Tensor, rows: int) -> None:
        if features.shape != (rows, self.width):
            raise self.problem(
                f"gets features of shape {tuple(features.shape)} from a batch of {rows} samples",
                "It needs one feature row for each sample, so pool before the head, and call it "
                "once a view.",
                NotPooled,
            )

    def not_called(self) -> HeadProblem:
        return self.problem(
            "is not called on this batch",
            "Training and validation must both call it as `head(features)`, not as "
            "`F.linear(features, head.weight)`. To validate an average of the weights, use "
            "Lightning's `WeightAveraging`.",
            NotCalled,
        )

    def not_linear(self) -> HeadProblem:
        return self.problem(
            "is not the whole classifier: the logits are changed afterwards, in "
            "`validation_step` or by another layer, a low-rank adapter or a cosine head",
            "The model was not modified. Merge an adapter first, or use the SelMixFineTune "
            "callback (`fit` with a `selmix` section), which takes any of these.",
        )

    def problem(
        self, cause: str, way_out: str = "", kind: type[HeadProblem] = HeadProblem
    ) -> HeadProblem:
        """Return the error for a ``cause``, which completes a sentence whose subject is this layer."""
        advice = f"{way_out} {_how_to_choose(self.model)}".lstrip()
        error = kind(f"The head {self.name!r} {cause}. {advice}")
        error.reason = f"The layer {self.name!r} {cause}."
        return error


def find_head(model: nn.Module, name: str | None = None) -> HeadLayer:
    """Return the submodule ``name``, or else the last ``nn.Linear``. The first batch shows whether that was right."""
    layers = linear_layers(model)
    if not layers:
        raise UsageError(
            f"SelMix mixes the features that enter a final nn.Linear, and {type(model).__name__} "
            "has none. End the network in one (a 1 by 1 convolution after pooling is the same "
            "thing)."
        )
    if name is None:
        return HeadLayer(model, *layers.popitem(), guessed=True)
    if name not in layers:
        raise UsageError(f"The model has no nn.Linear named {name!r}. {_how_to_choose(model)}")
    return HeadLayer(model, name, layers[name])


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Return the model's linear layers by name, in the order in which they were defined."""
    return {name: layer for name, layer in model.named_modules() if is_linear(layer)}


def is_linear(module: Any) -> TypeGuard[nn.Linear]:
    """Return whether a module is an ``nn.Linear``, or a library's own class of that name and form, as PyG has."""
    if isinstance(module, nn.Linear):
        return True
    if not any(kind.__name__ == "Linear" for kind in type(module).__mro__):
        return False
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    is_matrix = weight is not None and (nn.parameter.is_lazy(weight) or weight.ndim == 2)
    return is_matrix and hasattr(module, "bias")


def _sizes(layer: nn.Linear) -> tuple[int, int]:
    """Return the numbers of inputs and outputs. A lazy layer knows only the second until it has weights."""
    if nn.parameter.is_lazy(layer.weight):
        return 0, getattr(layer, "out_features", 0) or getattr(layer, "out_channels", 0)
    outputs, inputs = layer.weight.shape
    return inputs, outputs


def _how_to_choose(model: nn.Module) -> str:
    shown = [
        "{!r} ({} -> {})".format(name, *_sizes(layer))
        for name, layer in linear_layers(model).items()
    ]
    if len(shown) > _LISTED:
        shown[2 : 2 - _LISTED] = ["..."]
    return (
        "`head=` names the layer that gives the logits (`--head` for the `compare` command, or "
        f"`selmix.head` in a config); the candidates are {', '.join(shown)}."
    )
