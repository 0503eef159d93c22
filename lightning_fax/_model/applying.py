"""Giving a model the head or the offsets that a remedy found, and checking that it then predicts as was scored."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._model.changes import Changes
from lightning_fax._model.explaining import Probe, probe
from lightning_fax._model.head import HeadWeights
from lightning_fax._model.head_layer import Head, linear_layers
from lightning_fax._util.checks import UsageError

_DRIFT = 0.005  # of the spread between samples; another kernel's rounding stays below this
_OTHER_MODEL = (
    "This model gives other {} than the one that was compared, so the scores do not describe it."
)
_COMPARE_AGAIN = "Call `compare` again after any further training."


class NotApplicable(UsageError):
    """The model cannot be made to predict as a remedy was scored. It was not modified."""

    def __init__(self, cause: str, way_out: str | None = None) -> None:
        super().__init__(
            cause if way_out is None else f"{cause} The model was not modified. {way_out}"
        )
        self.cause = cause


class Applier:
    """Installs one of ``heads`` in a model. An entry whose weight has no columns holds offsets for the logits.

    Args:
        model: The model that was compared. It is run on the probes now, and no reference to it is kept.
        head: Its head, or None if no linear layer explains its output.
        heads: What each remedy found.
        run: Opens ``running``, given a model and ``head=``.
        probes: A few validation batches, among them those with the rows nearest each remedy's decision boundary.
    """

    def __init__(
        self,
        model: nn.Module,
        head: Head | None,
        heads: Mapping[str, HeadWeights],
        run: Callable[..., Any],
        probes: Iterable[Any],
    ) -> None:
        self._name = head.name if head else None
        self._pooled = head is not None and head.pooled
        self._heads, self._run, self._probes = heads, run, list(probes)
        self._seen = probe(run, model, head, self._probes)
        self._start = {
            name: value.detach().cpu().clone() for name, value in self._changeable(model).items()
        }

    @torch.no_grad()
    def __call__(self, model: nn.Module, method: str) -> None:
        """Change ``model`` in place, or raise ``NotApplicable`` and leave it unmodified."""
        tensors, found = self._changeable(model), self._heads[method]
        if {name: value.shape for name, value in tensors.items()} != {
            n: v.shape for n, v in self._start.items()
        }:
            raise NotApplicable(_OTHER_MODEL.format("features or logits"), _COMPARE_AGAIN)
        with Changes() as changes:
            for (
                name,
                start,
            ) in self._start.items():  # this undoes a remedy that was applied earlier
                changes.overwrite(tensors[name], start)
            self._check_same_model(model)
            if found.weight.numel():
                self._install(model, found, changes)
            elif found.bias is not None and found.bias.any():
                self._shift(model, found.bias.cpu().float(), method)
            changes.pop_all()

    def _head(self, model: nn.Module) -> Head | None:
        layer = linear_layers(model).get(self._name) if self._name is not None else None
        return (
            None
            if layer is None
            else Head(model, str(self._name), layer, guessed=False, pooled=self._pooled)
        )

    def _changeable(self, model: nn.Module) -> dict[str, Tensor]:
        """Return the head's parameters, and every bias with an entry for each class, as a 1 by 1 convolution has."""
        size, head = self._seen.logits.shape[1], self._head(model)
        named = itertools.chain(model.named_buffers(), model.named_parameters())
        sizes = (size, 1) if size == 2 else (size,)
        biases = {
            name: value for name, value in named if "bias" in name and value.numel() in sizes
        }
        own = head.layer.named_parameters(head.name) if head else ()
        return {name: value for name, value in biases.items() if value.is_floating_point()} | dict(
            own
        )

    def _probe(self, model: nn.Module, times: int = 1) -> Probe:
        return probe(self._run, model, self._head(model), self._probes * times)

    def _check_same_model(self, model: nn.Module) -> None:
        if _near(_outputs(self._probe(model)), _outputs(self._seen)):
            return
        if not _near(*_outputs(self._probe(model, times=2)).chunk(2)):
            raise NotApplicable(
                "The model draws random numbers in evaluation mode, so its predictions cannot be checked.",
                "A common cause is `F.dropout` without `training=self.training`.",
            )
        raise NotApplicable(
            _OTHER_MODEL.format("logits" if self._name is None else "features"), _COMPARE_AGAIN
        )

    def _install(self, model: nn.Module, found: HeadWeights, changes: Changes) -> None:
        head, features = self._head(model), self._seen.features
        assert head is not None and features is not None
        for name, value in found.state_dict().items():
            if getattr(head.layer, name) is None:
                raise NotApplicable(
                    f"The head {head.name!r} has no bias to hold offsets.", "Use another method."
                )
            changes.overwrite(getattr(head.layer, name), value)
        after = self._probe(model)
        if after.swapped:
            cause = "gets other weights from a validation hook, which would replace the new ones"
        elif not _near(_outputs(after), features):
            cause = "is not the whole classifier: its weights also serve elsewhere, so new ones change the features"
        elif not after.agrees(found.logits(features), after.logits):
            cause = "is not the whole classifier: its logits are changed afterwards, so other classes are predicted"
        else:
            return
        raise NotApplicable(
            f"The head {head.name!r} {cause}.",
            "Use the SelMixFineTune callback, which takes such a head.",
        )

    def _shift(self, model: nn.Module, offsets: Tensor, method: str) -> None:
        """Try each bias in turn. Where the logits follow it by a factor, as under a temperature, allow for that."""
        before, tensors, reached = self._seen.logits.float(), self._changeable(model), []
        for name, bias in reversed(
            [(name, value) for name, value in tensors.items() if "bias" in name]
        ):
            step = (offsets if bias.numel() > 1 else offsets.diff()).reshape(bias.shape)
            for _ in range(2):
                with Changes() as changes:
                    changes.overwrite(bias, self._start[name] + step)
                    after = self._probe(model)
                    gain, error = _response(offsets, before, after)
                    if error <= 1 and after.agrees(before + offsets, after.logits):
                        changes.pop_all()
                        return
                if abs(gain) < 1e-3:
                    break
                step = step / gain
                reached.append(name)
        if reached:
            cause = f"The logits are changed after the bias {reached[0]!r}, so offsets in it do not act as was scored."
        elif self._start.keys() - {f"{self._name}.weight"}:
            cause = "No bias of this model reaches its output: each is unused, or a validation hook replaces it."
        else:
            cause = "No bias of this model has one entry for each class, so nothing can hold the offsets."
        raise NotApplicable(cause, f"Add `comparison.offsets[{method!r}]` to its logits yourself.")


def _outputs(found: Probe) -> Tensor:
    return found.logits if found.features is None else found.features


def _near(found: Tensor, seen: Tensor) -> bool:
    found, seen = (values.float().nan_to_num(0, 0, 0) for values in (found, seen))
    allowed = _DRIFT * (seen - seen.mean(0)).norm() + 1e-5 * seen.norm()
    return found.shape == seen.shape and bool((found - seen).norm() <= allowed)


def _response(offsets: Tensor, before: Tensor, after: Probe) -> tuple[float, float]:
    """Return by what multiple of ``offsets`` the logits moved, and how far from ``offsets``, where 1 is the limit.

    Classes that are switched off with minus infinity do not count. With one class a sample, neither does what all
    classes of a row share.
    """
    live = before.isfinite().all(0)
    moved, wanted = (after.logits.float() - before)[:, live], offsets[live]
    if not after.multilabel:
        moved, wanted = (values - values.mean(-1, keepdim=True) for values in (moved, wanted))
    wanted = wanted.expand_as(moved)
    allowed = 0.02 * wanted.norm() + (2**-7 if after.half else 1e-5) * (
        before[:, live].norm() + wanted.norm()
    )
    gain = (moved * wanted).sum() / wanted.square().sum()
    return float(gain.nan_to_num(0, 0, 0)), float((moved - wanted).norm() / allowed)
