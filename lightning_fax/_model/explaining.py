"""Finding the linear layer that explains a model's real output, by running the model and comparing predictions."""

import copy
import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data.outputs import Outputs
from lightning_fax._data.task import Task
from lightning_fax._model.agreement import same_classes
from lightning_fax._model.head import Head
from lightning_fax._model.head_layer import (
    HeadLayer,
    HeadProblem,
    NotCalled,
    NotPooled,
    find_head,
    linear_layers,
)
from lightning_fax._model.runner import Runner
from lightning_fax._util.trainer import half_precision

_LOG_OF_ZERO = math.log(torch.finfo(torch.float32).tiny)  # as `Task.to_logits` gives it


@dataclass(frozen=True)
class Probe:
    """What a model makes of a few batches.

    Attributes:
        task: How the logits are read.
        logits: Every row's logits, on the host.
        features: What entered the head, or the logits again where there is none.
        half: Whether the model computes in 16 bits.
        swapped: Whether a validation hook gave the head other weights than it has outside validation.
    """

    task: Task
    logits: Tensor
    features: Tensor
    half: bool
    swapped: bool

    @classmethod
    def of(cls, runner: Runner, batches: list[Any], test: bool = False) -> "Probe":
        """Run the model on copies of the batches, since a step may work in place."""
        layer = runner.layer.layer if runner.layer else torch.nn.Identity()
        outside = copy.deepcopy(layer.state_dict())
        # The real pass gives the warnings.
        with warnings.catch_warnings(action="ignore"), runner:
            results = runner.run(copy.deepcopy(batches), test=test)
            parts: list[Any] = [batch.outputs for batch in results]
            swapped = any(
                not torch.equal(value, outside[name].to(value))
                for name, value in layer.state_dict().items()
            )
            has_half_weights = any(p.element_size() == 2 for p in runner.model.parameters())
        half = has_half_weights or half_precision(runner.trainer) is not None
        logits = torch.cat([part.logits.cpu() for part in parts])
        features = torch.cat([part.features.cpu() for part in parts]) if runner.layer else logits
        return cls(runner.task, logits, features, half, swapped)

    def agrees(self, expected: Tensor) -> bool:
        """Return whether the model predicted as the expected logits do, apart from near ties."""
        return same_classes(expected, self.logits, self.task, half=self.half)


def explains(head: Head, outputs: Outputs) -> bool:
    """Return whether the head predicts from the features the classes that the logits do, apart from near ties."""
    assert outputs.logits is not None
    half = head.half is not None
    return same_classes(head.logits(outputs), outputs.logits, outputs.task, half=half)


def with_step_shift(head: Head, outputs: Outputs) -> Outputs:
    """Return test rows on which any head gives what ``test_step`` would make of it, such as a further threshold."""
    if explains(head, outputs):
        return outputs
    assert outputs.logits is not None
    shifted = copy.copy(outputs)
    shifted.step_shift = (outputs.logits - head.logits(outputs)).nan_to_num(0, 0)
    return shifted


def explaining_layer(
    runner: Runner, name: str | None, batches: list[Any]
) -> tuple[HeadLayer | None, str | None]:
    """Return the ``nn.Linear`` that explains the model's output on some batches, or None and the reason.

    Args:
        runner: Runs the model.
        name: The layer that the user named, if any.
        batches: The first validation batches.

    Raises:
        UsageError: If the named layer does not explain the output, or the model cannot run.
    """
    model = runner.model
    named = None if name is None else find_head(model, name)
    layers = linear_layers(model)
    if not layers:
        return None, "The model has no nn.Linear."
    real = Probe.of(runner.for_model(model), batches)
    num_classes = real.task.num_classes
    if named:
        if named.num_classes != num_classes:
            raise named.problem(
                f"has {len(named.layer.weight)} outputs, but the model predicts {num_classes} "
                "classes"
            )
        # A named head may pick another of the classifiers that the step scores.
        return _checked(runner, named, batches), None

    problems = []
    for candidate in reversed([HeadLayer(model, *item) for item in layers.items()]):
        if candidate.num_classes == num_classes:
            try:
                return _checked(runner, candidate, batches, real), None
            except HeadProblem as problem:
                problems.append(problem)
    if not problems:
        reason = f"No nn.Linear of the model has one output for each of its {num_classes} classes."
        return None, reason
    # A layer that is not even called says the least about the model.
    return None, min(problems, key=lambda problem: isinstance(problem, NotCalled)).reason


def _checked(
    runner: Runner, layer: HeadLayer, batches: list[Any], real: Probe | None = None
) -> HeadLayer:
    """Return the layer if it explains the ``real`` output or, without one, the logits that the step makes of it."""
    try:
        found = Probe.of(runner.for_model(layer.model, layer), batches)
    except NotPooled:
        layer = replace(layer, pooled=True)
        found = Probe.of(runner.for_model(layer.model, layer), batches)
    if found.swapped:
        raise layer.problem("gets other weights from a validation hook, such as averaged ones")
    own = layer.weights(runner.trainer).logits(found.features)
    if not (real or found).agrees(own) or (real and not _rises_with(own, real)):
        raise layer.not_linear()
    return layer


def _rises_with(own: Tensor, real: Probe) -> bool:
    """Return whether the real output rises with the head's logits across all rows, up to a shift in each row.

    A temperature, a softmax or a sigmoid passes. One member of an ensemble does not, though on easy data it may predict
    every row as the ensemble does.
    """
    live = own.isfinite().all(0)
    own = own[:, live]
    output = real.logits.float()[:, live]
    # A probability that has rounded to 0 says nothing of its logit.
    output = output.masked_fill((output - _LOG_OF_ZERO).abs() < 1e-4, -math.inf)
    if (own == own[0]).all():  # as for an adapter that starts at zero
        return bool((output == output[0]).all())

    def centred(values: Tensor) -> Tensor:
        return values - values.mean(1, keepdim=True)

    allowed = (0.03 if real.half else 0.002) * own.abs().max()
    forms = (own, output), (centred(own), centred(output)), (centred(own), centred(output.log()))
    for ours, theirs in forms:
        known = theirs.isfinite()
        # Put our values in the order of theirs. Where theirs tie, ours are in their own order.
        ours, order = ours[known].sort()
        ours = ours[theirs[known][order].argsort(stable=True)]
        if known.float().mean() > 0.5 and (ours.cummax(0).values - ours).max() <= allowed:
            return True
    return False
