"""Giving a model the head or the offsets that a remedy found, and checking that it then predicts as was scored."""

import itertools
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerStatus
from torch import Tensor, nn

from lightning_fax._model.agreement import close
from lightning_fax._model.averaging import averaging_trainers, replace_average
from lightning_fax._model.calling import call_on_inputs
from lightning_fax._model.changes import Changes
from lightning_fax._model.explaining import Probe
from lightning_fax._model.head import Head
from lightning_fax._model.head_layer import HeadLayer, linear_layers
from lightning_fax._model.predicting import ModelFacts
from lightning_fax._model.quiet import lightning_module_of
from lightning_fax._model.runner import Runner
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import overrides

_DRIFT = 0.005  # of the spread between samples; another kernel's rounding stays below this


class NotApplicable(UsageError):
    """The model cannot be made to predict as a remedy was scored. It was not modified."""

    def __init__(self, cause: str, way_out: str | None = None) -> None:
        message = cause if way_out is None else f"{cause} The model was not modified. {way_out}"
        super().__init__(message)
        self.cause = cause


class Installer:
    """Installs one of several heads in the model that was compared, or in a copy of it.

    Args:
        runner: Runs the model that was compared. That runs on the probes now, and no reference to it is kept.
        layer: The model's head, or None if no linear layer explains its output.
        heads: What each remedy found.
        probes: A few validation batches, among them those with the rows nearest each remedy's decision boundary.
        test_probes: A few test batches, on which ``test_step`` is checked. By default, it gets the others.

    Attributes:
        facts: What a rule must know of the model.
        present: The head that the very model which was compared has now, or None if that is as it was compared.
    """

    def __init__(
        self,
        runner: Runner,
        layer: HeadLayer | None,
        heads: Mapping[str, Head],
        probes: list[Any],
        test_probes: list[Any] | None = None,
    ) -> None:
        self.facts = ModelFacts(layer.name if layer else None, None, runner.step_changes_outputs)
        self.present: Head | None = None
        self._compared = weakref.ref(runner.model)
        self._test_probes = test_probes or probes
        self._runner = runner.for_model(nn.Identity())
        self._name = layer.name if layer else None
        self._pooled = layer is not None and layer.pooled
        self._heads = heads
        self._probes = probes
        self._before = self._probe(runner.model)
        self._start = {
            name: values.detach().cpu().clone()
            for name, values in self._changeable(runner.model).items()
        }

    @torch.no_grad()
    def install(self, model: nn.Module, method: str) -> None:
        """Change ``model`` in place, or raise ``NotApplicable`` and leave it unmodified."""
        head = self._heads[method]
        trainers = averaging_trainers(model, self._runner.given_trainer)
        for state in (trainer.state for trainer in trainers):
            if state.status == TrainerStatus.RUNNING:
                raise NotApplicable(
                    "`WeightAveraging` is at work, and would replace the new weights.",
                    "Call `compare` and `apply` after the run has ended.",
                )
        tensors = self._changeable(model)
        if _shapes(tensors) != _shapes(self._start):
            raise _other_model("features or logits")
        with Changes() as changes:
            # This undoes a remedy that was installed earlier.
            for name, start in self._start.items():
                changes.overwrite(tensors[name], start)
            self._check_same_model(model)
            predictions = self._predictions(model)
            tested = self._tested(model)
            if head.weight is not None:
                self._install_weights(model, head, changes)
            elif head.bias is not None and head.bias.any():
                self._install_offsets(model, head.bias.cpu().float(), method, changes)
            self._check_predictions_follow(model, predictions)
            if tested:
                self._check_test_step(model, head, tested)
            changes.pop_all()
        for trainer in trainers:
            replace_average(trainer)
        if model is self._compared():
            self.present = head

    @torch.no_grad()
    def note_present(self, model: nn.Module) -> None:
        """Note that the model holds an earlier remedy, which was set aside while it was compared."""
        layer = self._layer(model)
        if layer:
            self.present = layer.weights(self._runner.trainer).to("cpu")
        else:
            moved = (self._probe(model).logits - self._before.logits).float().nan_to_num(0, 0, 0)
            self.present = Head(None, moved.median(0).values)

    def _layer(self, model: nn.Module) -> HeadLayer | None:
        layers = linear_layers(model)
        if self._name is None or self._name not in layers:
            return None
        return HeadLayer(model, self._name, layers[self._name], pooled=self._pooled)

    def _changeable(self, model: nn.Module) -> dict[str, Tensor]:
        """Return the head's parameters, and every bias with an entry for each class, as a 1 by 1 convolution has."""
        num_classes = self._before.task.num_classes
        sizes = (2, 1) if num_classes == 2 else (num_classes,)
        tensors = {
            name: values
            for name, values in itertools.chain(model.named_buffers(), model.named_parameters())
            if "bias" in name and values.numel() in sizes and values.is_floating_point()
        }
        head = self._layer(model)
        if head:
            tensors.update(head.layer.named_parameters(head.name))
        return tensors

    def _probe(self, model: nn.Module, times: int = 1) -> Probe:
        return Probe.of(self._runner.for_model(model, self._layer(model)), self._probes * times)

    def _check_same_model(self, model: nn.Module) -> None:
        if close(self._probe(model).features, self._before.features, spread=_DRIFT):
            return
        first, second = self._probe(model, times=2).features.chunk(2)
        if not close(first, second, spread=_DRIFT):
            raise NotApplicable(
                "The model draws random numbers in evaluation mode, so its predictions cannot "
                "be checked.",
                "A common cause is `F.dropout` without `training=self.training`.",
            )
        raise _other_model("logits" if self._name is None else "features")

    def _predictions(self, model: nn.Module) -> dict[str, Tensor]:
        """Return the logits of each way in which a user may predict, besides the step that was scored."""
        module = lightning_module_of(model)
        if module is None or self._runner.forward is not None:
            return {}

        def forward(_: nn.Module, batch: Any) -> Any:
            return call_on_inputs(module, batch, self._runner.layout)

        def predict_step(_: nn.Module, batch: Any) -> Any:
            given = module.predict_step(batch, 0)
            # Classes or flags would pass for logits, and a small change moves none of them.
            return None if isinstance(given, Tensor) and not given.is_floating_point() else given

        predict = predict_step if overrides(module, "predict_step") else forward
        found = {}
        for name, call in {"forward": forward, "Trainer.predict": predict}.items():
            runner = self._runner.for_model(model).with_forward(call)
            with suppress(Exception), runner:  # it may take other arguments, or give no logits
                if name != "forward":
                    runner.start_predicting()
                logits = Probe.of(runner, self._probes).logits
                is_embedding = self._name is not None and close(logits, self._before.features)
                if logits.shape == self._before.logits.shape and not is_embedding:
                    found[name] = logits
        return found

    def _check_predictions_follow(self, model: nn.Module, before: dict[str, Tensor]) -> None:
        """Refuse a change that reaches the step but not the predictions, as when those use an averaged copy."""
        after = self._predictions(model) if before else {}
        unmoved = [
            name for name in before if name in after and close(after[name], before[name], size=0)
        ]
        if not unmoved or close(self._probe(model).logits, self._before.logits, spread=_DRIFT):
            return
        # A module that validates and predicts with its average often keeps `forward` for training.
        if unmoved == ["forward"] and "Trainer.predict" in before:
            return
        raise NotApplicable(
            f"`{unmoved[-1]}` does not use the layer that `validation_step` scores, as when one of "
            "them uses an averaged copy, so its predictions would not change.",
            "Let `predict_step` or the predict hooks use the same copy. Or, to score and change "
            "the other one, start again with `forward=lambda model, batch: ...`, a function that "
            "calls it.",
        )

    def _tested(self, model: nn.Module) -> Probe | None:
        """Return what ``test_step`` gives, with the head's features if it calls the head, or None if it cannot run."""
        for layer in (self._layer(model), None):
            runner = self._runner.for_model(model, layer)
            if runner.has_test_step:
                with suppress(UsageError):
                    return Probe.of(runner, self._test_probes, test=True)
        return None

    def _check_test_step(self, model: nn.Module, head: Head, before: Probe) -> None:
        """Refuse a change after which ``Trainer.test`` would not predict what the test scores describe."""
        if close(self._probe(model).logits, self._before.logits, spread=_DRIFT):
            return
        after = self._tested(model)
        expected = []
        if head.weight is None:
            expected = [head.logits(before.logits)]
        elif before.features is not before.logits:
            # The step decides by the head's logits, or adds to them what it did before.
            own = head.logits(before.features)
            start = self._heads_weights(head).logits(before.features)
            expected = [own, own + (before.logits - start).nan_to_num(0, 0)]
        if after is None or close(after.logits, before.logits, size=0):
            cause = (
                "does not use the weights that `validation_step` scores, as with an averaged copy"
            )
        elif not any(map(after.agrees, expected)):
            cause = "changes the logits in a way that the test scores did not allow for"
        else:
            return
        raise NotApplicable(
            f"`test_step` {cause}, so `Trainer.test` would not predict as was scored.",
            "Let both steps predict alike, or pass `forward=lambda model, batch: ...`, the one "
            "way in which the model is to predict.",
        )

    def _heads_weights(self, like: Head) -> Head:
        """Return the head as it was compared."""
        prefix = f"{self._name}." if self._name else ""
        return like.holding(self._start[f"{prefix}weight"], self._start.get(f"{prefix}bias"))

    def _install_weights(self, model: nn.Module, head: Head, changes: Changes) -> None:
        own = self._layer(model)
        assert own is not None and head.weight is not None
        changes.overwrite(own.layer.weight, head.weight)
        if head.bias is not None:
            if own.layer.bias is None:
                raise NotApplicable(
                    f"The head {own.name!r} has no bias to hold offsets.", "Use another method."
                )
            changes.overwrite(own.layer.bias, head.bias)

        after = self._probe(model)
        if after.swapped:
            cause = "gets other weights from a validation hook, which would replace the new ones"
        elif not close(after.features, self._before.features, spread=_DRIFT):
            cause = "is not the whole classifier: its weights also serve elsewhere, so new ones change the features"
        elif not after.agrees(head.logits(self._before.features)):
            cause = "is not the whole classifier: its logits are changed afterwards, so other classes are predicted"
        else:
            return
        raise NotApplicable(
            f"The head {own.name!r} {cause}.",
            "Use the SelMixFineTune callback, which takes such a head.",
        )

    def _install_offsets(
        self, model: nn.Module, offsets: Tensor, method: str, installed: Changes
    ) -> None:
        """Try each bias in turn. Where the logits follow it by a factor, as under a temperature, allow for that."""
        before = self._before.logits.float()
        biases = {name: bias for name, bias in self._changeable(model).items() if "bias" in name}
        reached = []
        for name, bias in reversed(biases.items()):
            step = (offsets if bias.numel() > 1 else offsets.diff()).reshape(bias.shape)
            for _ in range(2):
                with Changes() as changes:
                    changes.overwrite(bias, self._start[name] + step)
                    after = self._probe(model)
                    gain, is_exact = _response(offsets, before, after)
                    if is_exact and after.agrees(before + offsets):
                        installed.enter_context(changes.pop_all())
                        return
                if abs(gain) < 1e-3:
                    break
                step = step / gain
                reached.append(name)
        if reached:
            cause = f"The logits are changed after the bias {reached[0]!r}, so offsets in it do not act as was scored."
        elif biases:
            cause = "No bias of this model reaches its output: each is unused, or a validation hook replaces it."
        else:
            cause = "No bias of this model has one entry for each class, so nothing can hold the offsets."
        raise NotApplicable(cause, f"Add `comparison.offsets[{method!r}]` to its logits yourself.")


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: values.shape for name, values in tensors.items()}


def _other_model(outputs: str) -> NotApplicable:
    return NotApplicable(
        f"This model gives other {outputs} than the one that was compared, so the scores do not "
        "describe it.",
        "Call `compare` again after any further training.",
    )


def _response(offsets: Tensor, before: Tensor, after: Probe) -> tuple[float, bool]:
    """Return by what multiple of ``offsets`` the logits moved, and whether they moved by just the offsets.

    Classes that are switched off with minus infinity do not count, and neither does what cannot change a prediction.
    """
    live = before.isfinite().all(0)
    moved = after.task.centred((after.logits.float() - before)[:, live])
    wanted = after.task.centred(offsets[live]).expand_as(moved)
    rounding = 2**-7 if after.half else 1e-5
    allowed = 0.02 * wanted.norm() + rounding * (before[:, live].norm() + wanted.norm())
    gain = (moved * wanted).sum() / wanted.square().sum()
    return float(gain.nan_to_num(0, 0, 0)), bool((moved - wanted).norm() <= allowed)
