"""Finding the linear layer that explains a model's real output, by running the model and comparing predictions."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_fax._data.logits import same_predictions
from lightning_fax._data.outputs import Outputs
from lightning_fax._model.head import HeadWeights
from lightning_fax._model.head_layer import Head, HeadProblem, find_head, linear_layers
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import half_precision

_BATCHES = 2


class Probe(NamedTuple):
    """What a model makes of a few batches: every row's logits and features, on the host."""

    logits: Tensor
    features: Tensor | None
    trainer: Trainer
    half: bool  # whether the model computes in 16 bits
    swapped: bool  # whether a validation hook gave the head other weights than it has outside validation
    multilabel: bool

    def agrees(self, expected: Tensor, logits: Tensor) -> bool:
        """Return whether this model would predict the same from both sets of logits, apart from near ties."""
        return same_predictions(expected, logits, half=self.half, multilabel=self.multilabel)


def probe(
    run: Callable[..., Any], model: nn.Module, head: Head | None, batches: list[Any]
) -> Probe:
    """Run the model on copies of ``batches``, as steps may work in place. Warnings are left to the real pass."""
    outside = head.layer.state_dict() if head else {}
    outside = {name: value.clone() for name, value in outside.items()}
    with warnings.catch_warnings(action="ignore"), run(model, head=head) as runner:
        reads = list(runner.read(copy.deepcopy(batches), keep_ignored=True))
        inside = head.layer.state_dict() if head else {}
        swapped = any(
            not torch.equal(value, outside[name].to(value)) for name, value in inside.items()
        )
        half = bool(half_precision(runner.trainer)) or any(
            p.element_size() == 2 for p in model.parameters()
        )
    features = torch.cat([read.features.cpu() for read in reads]) if head else None
    logits = torch.cat([read.logits.cpu() for read in reads])
    return Probe(logits, features, runner.trainer, half, swapped, reads[0].labels.ndim == 2)


def head_weights(head: Head, trainer: Trainer) -> HeadWeights:
    """Return a copy of the head's weights, on the Trainer's device, that rounds as the Trainer's precision does."""
    weight = head.layer.weight
    if not isinstance(weight, nn.Parameter):
        raise head.problem(
            "computes its weight from other parameters",
            "Use the SelMixFineTune callback (`fit` with a `selmix` section).",
        )
    wide = weight.detach().to(
        trainer.strategy.root_device, torch.promote_types(weight.dtype, torch.float32)
    )
    half = half_precision(trainer) or (weight.dtype if weight.element_size() == 2 else None)
    return HeadWeights(wide, None, weight.dtype, half).holding(weight, head.layer.bias)


def explains(head: Head, outputs: Outputs, trainer: Trainer) -> bool:
    """Return whether the head predicts from the features the classes that the logits do, apart from near ties."""
    assert outputs.features is not None and outputs.logits is not None
    weights = head_weights(head, trainer)
    own = weights.logits(outputs.features)
    return same_predictions(
        own, outputs.logits, half=weights.half is not None, multilabel=outputs.multilabel
    )


def find_explaining_head(
    model: nn.Module, name: str | None, run: Callable[..., Any], batches: Iterable[Any]
) -> tuple[Head | None, str | None]:
    """Return the ``nn.Linear`` that explains the model's output on the first batches, or None and the reason.

    Args:
        model: The classifier.
        name: The layer that the user named, if any.
        run: Opens ``running``, given the model and ``head=``.
        batches: The validation loader, or its first batches.

    Raises:
        UsageError: If the named layer does not explain the output, or the model cannot run.
    """
    named = None if name is None else find_head(model, name)
    layers = linear_layers(model)
    if not layers:
        return None, "The model has no nn.Linear."
    with isolate_rng():
        first = list(itertools.islice(batches, _BATCHES))
    if not first:
        raise UsageError("The validation loader gave no batch.")
    real = probe(run, model, None, first).logits
    if named:
        return _checked(named, run, first, real), None
    problems = []
    for head in (Head(model, *layer, guessed=False) for layer in reversed(layers.items())):
        if head.num_classes == real.shape[1]:
            try:
                return _checked(head, run, first, real, must_match=True), None
            except HeadProblem as problem:
                problems.append(problem)
    if not problems:
        return (
            None,
            f"No nn.Linear of the model has one output for each of its {real.shape[1]} classes.",
        )
    closest = next(
        (problem for problem in problems if not problem.cause.startswith("is not called")),
        problems[0],
    )
    return None, f"The layer {closest.name!r} {closest.cause}."


def _checked(
    head: Head, run: Callable[..., Any], batches: list[Any], real: Tensor, must_match: bool = False
) -> Head:
    """Return the head if it explains the output. A named one may pick another classifier that the step scores."""
    if head.num_classes != real.shape[1]:
        raise head.problem(
            f"has {head.layer.out_features} outputs, but the model predicts {real.shape[1]} classes"
        )
    try:
        found = probe(run, head.model, head, batches)
    except HeadProblem as problem:
        if not problem.cause.startswith("gets features of shape"):
            raise
        head = replace(head, pooled=True)
        found = probe(run, head.model, head, batches)
    assert found.features is not None
    if found.swapped:
        raise head.problem("gets other weights from a validation hook, such as averaged ones")
    own = head_weights(head, found.trainer).logits(found.features)
    if not found.agrees(own, real if must_match else found.logits):
        raise head.not_linear()
    if must_match and not _follows(own, real.float(), found.half):
        raise head.not_linear()
    return head


def _follows(own: Tensor, real: Tensor, half: bool) -> bool:
    """Return whether the real output rises with the head's logits across all rows, up to a shift in each row.

    A temperature, a softmax or a sigmoid passes. One member of an ensemble does not, though on easy data it may predict
    every row as the ensemble does.
    """
    live = own.isfinite().all(0)
    own, real = own[:, live], real[:, live]
    if (own == own[0]).all():  # as for an adapter that starts at zero
        return bool((real == real[0]).all())
    allowed = (0.03 if half else 0.002) * own.abs().max()
    shifted = [
        [values - values.mean(1, keepdim=True) for values in (own, form)]
        for form in (real, real.log())
    ]
    for ours, theirs in ((own, real), *shifted):
        known = theirs.isfinite()
        ours, order = ours[known].sort()
        ours = ours[theirs[known][order].argsort(stable=True)]
        if known.float().mean() > 0.5 and (ours.cummax(0).values - ours).max() <= allowed:
            return True
    return False
