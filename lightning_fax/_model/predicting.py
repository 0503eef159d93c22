"""Running a model on new inputs, for its outputs and the features that enter its head."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from lightning_fax._data.outputs import by_class, logits_field
from lightning_fax._model.calling import takes_as_keywords
from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import HeadLayer, linear_layers
from lightning_fax._model.image_statistics import watching_images
from lightning_fax._util.checks import UsageError


@dataclass(frozen=True)
class ModelFacts:
    """What is known of the model that a rule was made for. Of saved outputs, nothing is.

    Attributes:
        head: The name of the layer that gives the logits.
        head_bias: That layer's bias, by which a model that ``apply`` has changed is told from one that it has not.
        step_changes_outputs: Whether ``validation_step`` decides by other values than a plain call gives, as when it
            adds a prior or a hook swaps in averaged weights.
    """

    head: str | None = None
    head_bias: list[float] | None = None
    step_changes_outputs: bool = False


class ModelCall(NamedTuple):
    """What a model gave for some inputs.

    Attributes:
        outputs: Its logits or probabilities, as it returned them.
        head: Its head, if one was called.
        features: What entered the head, if that was one row for each sample.
        image_statistics: Those of the first batch of images that its convolution got, if it has one.
    """

    outputs: Any
    head: HeadLayer | None
    features: Tensor | None
    image_statistics: Tensor | None


class HeadCall(NamedTuple):
    """What one call of a head took and gave."""

    head: HeadLayer
    features: Tensor
    logits: Tensor


@contextmanager
def watching_head(
    model: nn.Module, num_classes: int, head_name: str | None
) -> Iterator[list[HeadCall]]:
    """Yield a list that holds the calls of the model's head once the block has run the model.

    The head is the layer of that name. Where the model has none, as when it is only the network inside the module that
    was compared, the head is the last linear layer to run that has an output for each class.
    """
    layers = linear_layers(model)
    names = [head_name] if head_name in layers else list(layers)
    heads = [HeadLayer(model, name, layers[name]) for name in names]
    calls: list[HeadCall] = []

    def keep(head: HeadLayer, _: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        if args:
            calls.append(HeadCall(head, args[0], output.clone()))  # the model may go on in place

    with ExitStack() as hooks:
        for head in heads:
            if head.num_classes == num_classes:
                hooks.enter_context(head.layer.register_forward_hook(partial(keep, head)))
        yield calls
    if not calls and head_name in layers:
        raise UsageError(
            f"The rule was made for the layer {head_name!r}, which this model's `forward` "
            "does not call. Pass the submodule that does, such as the averaged copy."
        )
    calls[:] = [call for call in calls if call.head is calls[-1].head]


@torch.no_grad()
def call_model(
    model: nn.Module, inputs: tuple[Any, ...], num_classes: int, head_name: str | None
) -> ModelCall:
    """Run the model in evaluation mode and on its own device, and leave it as it came."""
    parameter = next(model.parameters(), None)
    if parameter is not None:
        inputs = move_data_to_device(inputs, parameter.device)
    with Changes() as changes:
        changes.remember_modes(model)
        changes.enter_context(torch.compiler.set_stance("force_eager"))  # for the hooks
        images = changes.enter_context(watching_images(model))
        with watching_head(model, num_classes, head_name) as calls:
            outputs = logits_field(_call(model.eval(), inputs))
    image_statistics = images[0] if images else None
    if not calls:
        return ModelCall(outputs, None, None, image_statistics)
    return ModelCall(outputs, calls[0].head, _features(calls, outputs), image_statistics)


def _call(model: nn.Module, inputs: tuple[Any, ...]) -> Any:
    """Call the model. A mapping of its arguments, as a tokenizer gives, is passed by keyword."""
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        is_scripted = isinstance(model, torch.jit.ScriptModule)
        if not is_scripted and takes_as_keywords(inspect.signature(model.forward), inputs[0]):
            return model(**inputs[0])
    return model(*inputs)


def _features(calls: list[HeadCall], outputs: Any) -> Tensor | None:
    """Return the features as ``compare`` reads them: of the token that counts, and averaged over the views."""
    head = calls[0].head
    rows = len(calls[0].features)
    # A model may put several views of each sample into one batch.
    if rows > 1 and getattr(outputs, "shape", ())[:1] != (rows,):
        return None
    try:
        logits = by_class(outputs, rows, head.num_classes)
        views = [head.pool(call.features, call.logits, logits) for call in calls]
    except UsageError:
        return None
    return torch.stack(views).mean(0)
