"""The classifier's last linear layer."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_fax._util.checks import UsageError

_LISTED = 8


class HeadProblem(UsageError):
    """A layer cannot serve as the head. ``cause`` completes a sentence whose subject is the layer ``name``."""

    name = cause = ""


@dataclass(frozen=True)
class Head:
    model: nn.Module
    name: str
    layer: nn.Linear
    guessed: bool
    pooled: bool = False  # it runs on every token, and the model then picks one token's logits, as a decoder does

    @property
    def num_classes(self) -> int:
        return max(self.layer.out_features, 2)

    @property
    def width(self) -> int:
        """A lazy layer that got its weights from a checkpoint does not know its ``in_features`` yet."""
        return self.layer.weight.shape[1]

    def not_called(self) -> UsageError:
        way_out = (
            "Training and validation must both call it as `head(features)`, not as `F.linear(features, head.weight)`. "
            "To validate an average of the weights, use Lightning's `WeightAveraging`."
        )
        return self.problem("is not called on this batch", way_out)

    def not_linear(self) -> HeadProblem:
        return self.problem(
            "is not the whole classifier: the logits are changed afterwards, in `validation_step` or by another "
            "layer, a low-rank adapter or a cosine head",
            "The model was not modified. Merge an adapter first, or use the SelMixFineTune callback (`fit` with a "
            "`selmix` section), which takes any of these.",
        )

    def pool(self, features: Tensor, outputs: Tensor, logits: Tensor) -> Tensor:
        """Return, for each sample, the features of the token whose ``outputs`` became its ``logits``."""
        if features.ndim > 2 and len(features) == len(logits):
            tokens = F.pad(
                outputs.flatten(1, -2).float(), (self.num_classes - self.layer.out_features, 0)
            )
            differences = (tokens - logits[:, None].to(tokens)).nan_to_num(0)
            errors, places = (differences.amax(2) - differences.amin(2)).min(
                1
            )  # a log-softmax shifts all alike
            if (errors <= 1e-4 * logits.nan_to_num(0, 0, 0).abs().max()).all():
                return features.flatten(1, -2)[
                    torch.arange(len(features), device=places.device), places
                ]
        self.check_features(features, len(logits))
        return features

    def check_features(self, features: Tensor, rows: int) -> None:
        if features.shape != (rows, self.width):
            raise self.problem(
                f"gets features of shape {tuple(features.shape)} from a batch of {rows} samples",
                "It needs one feature row for each sample, so pool before the head, and call it once a view.",
            )

    def problem(self, cause: str, way_out: str = "") -> HeadProblem:
        error = HeadProblem(
            f"The head {self.name!r} {cause}. {way_out}{' ' if way_out else ''}{_choose(self.model)}"
        )
        error.name, error.cause = self.name, cause
        return error


def find_head(model: nn.Module, name: str | None) -> Head:
    """Return the submodule ``name``, or else the last ``nn.Linear``. The first batch shows whether that was right."""
    linear = linear_layers(model)
    if not linear:
        raise UsageError(
            f"SelMix mixes the features that enter a final nn.Linear, and {type(model).__name__} has none. "
            "End the network in one (a 1 by 1 convolution after pooling is the same thing)."
        )
    if name is None:
        return Head(model, *list(linear.items())[-1], guessed=True)
    if name not in linear:
        raise UsageError(f"The model has no nn.Linear named {name!r}. {_choose(model)}")
    return Head(model, name, linear[name], guessed=False)


def by_class_weights(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return W and b in float64 on the host, with a row for each class. A single logit w is W = [0; w]."""
    weight = weight.detach().cpu().double()
    bias = weight.new_zeros(len(weight)) if bias is None else bias.detach().cpu().double()
    if len(weight) == 1:
        return torch.cat([torch.zeros_like(weight), weight]), torch.cat(
            [torch.zeros_like(bias), bias]
        )
    return weight, bias


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {
        name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)
    }


def _choose(model: nn.Module) -> str:
    layers = [
        f"{name!r} ({m.in_features} -> {m.out_features})"
        for name, m in linear_layers(model).items()
    ]
    shown = layers if len(layers) <= _LISTED else [*layers[:2], "...", *layers[2 - _LISTED :]]
    return (
        "`head=` names the layer that gives the logits (`--head` for the `compare` command, or `selmix.head` in a "
        f"config); the candidates are {', '.join(shown)}."
    )
