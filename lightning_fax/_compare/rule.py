"""A decision rule that can be shipped: classes, calibrated probabilities, and the cases for a person."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data.outputs import Outputs, as_features, as_logits
from lightning_fax._data.task import Task
from lightning_fax._model.head import Head
from lightning_fax._stored import as_json, migrated, save, stamped
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import AnyPath
from lightning_fax._util.text import plain

CHECKPOINT_KEY = _KIND = "lightning_fax.Rule"  # `compare --save` keeps the rule under this key


class Decisions(NamedTuple):
    """What a ``Rule`` gives for N rows.

    Attributes:
        classes: The N decided classes. One need not be the likeliest, since the objective sets what a mistake costs.
            With several labels a sample, N by K flags, true where the sample gets the label.
        probabilities: N by K calibrated probabilities.
        referred: N flags, true for the cases that should go to a person.
    """

    classes: Tensor
    probabilities: Tensor
    referred: Tensor


@dataclass(frozen=True)
class RuleDetails:
    """The numbers of a ``Rule``: a head, its calibration and a margin.

    Attributes:
        task: How the head's logits are read.
        head: Gives the logits that decide. It has a bias, and a row for each class if it has a weight.
        factor: What a head with no weight first multiplies the model's logits by, as to undo a temperature.
        calibration_scale: What the head's logits are multiplied by, for the probabilities.
        calibration_bias: What is then added to them.
        least_margin: A case that is nearer than this to another prediction is referred.
        takes_probabilities: With several labels a sample, whether the model ends in a sigmoid.
    """

    task: Task
    head: Head
    factor: float
    calibration_scale: float
    calibration_bias: Tensor
    least_margin: float
    takes_probabilities: bool

    def decide(self, values: Tensor) -> Decisions:
        """Decide N rows of logits or features. No branch depends on them, so this can be exported with a model."""
        assert self.head.bias is not None
        bias = self.head.bias.to(values)
        if self.head.weight is None:
            logits = values * self.factor + bias
        else:
            logits = F.linear(values, self.head.weight.to(values), bias)
        calibrated = self.calibration_scale * logits + self.calibration_bias.to(values)
        # Unlike `Task.decide`, this gives flags as booleans, which is what users get.
        predict = self.task.choose(one_class=lambda: logits.argmax(1), tags=lambda: logits > 0)
        referred = self.task.margins(logits) < self.least_margin
        return Decisions(predict(), self.task.probabilities(calibrated), referred)


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """Turns a model's outputs into classes, calibrated probabilities and referrals. ``Comparison.rule`` returns one.

    Attributes:
        takes: "logits" or "features", whichever the rule must be called with.
        class_names: The name of each class, where the data had names.
        about: The objective, the method, the share to refer, the sizes of the data and the version that made it.
        multilabel: Whether a sample may get several labels. A case is then referred if any label is near its threshold.

    Examples:
        >>> import torch
        >>> from lightning_fax import Outputs, compare_outputs
        >>> labels = torch.arange(400) % 2
        >>> rule = compare_outputs(Outputs(labels, logits=4.0 * labels - 5)).rule()
        >>> rule([-5.0, -1.0]).classes
        tensor([0, 1])
    """

    about: Mapping[str, Any]
    details: RuleDetails

    @property
    def takes(self) -> str:
        return self.details.head.takes

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.details.task.class_names

    @property
    def multilabel(self) -> bool:
        return self.details.task.multilabel

    def __call__(self, outputs: Any) -> Decisions:
        """Decide each row.

        Args:
            outputs: One row of logits or features for each sample, as ``takes`` says, or an ``Outputs``.

        Returns:
            ``classes``, ``probabilities`` and ``referred``, as tensors on the CPU.

        Raises:
            ValueError: If the outputs have another shape than those that the rule was made for.
        """
        task = self.details.task
        weight = self.details.head.weight
        if not isinstance(outputs, Outputs):
            values = getattr(outputs, "logits", outputs)
        elif weight is None and outputs.probabilities is not None:
            values = (
                outputs.probabilities
            )  # as they were given, since the rule knows what it takes
        else:
            values = getattr(outputs, self.takes)
        if values is None:
            raise UsageError(f"This rule takes {self.takes}, and the outputs have none.")

        values = as_logits(values) if weight is None else as_features(values)
        width = task.num_classes if weight is None else weight.shape[1]
        if values.shape[1] != width:
            raise UsageError(
                f"This rule takes {width} {self.takes} for each sample, but got "
                f"{values.shape[1]}. Call it on the {self.takes} of the model that it was made "
                "for."
            )
        # A softmax shows in its values. Sigmoids do not, so the rule remembers them.
        are_probabilities = weight is None and task.choose(
            one_class=task.are_probabilities(values), tags=self.details.takes_probabilities
        )
        return self.details.decide(task.to_logits(values) if are_probabilities else values)

    def save(self, path: AnyPath) -> None:
        """Write the rule to a JSON file.

        Args:
            path: The file, which is replaced only once the new one is whole.

        Raises:
            ValueError: If the name does not end in .json, or the file cannot be written.
        """
        save(path, {".json": lambda: as_json(self.__getstate__())})

    @classmethod
    def load(cls, path: AnyPath) -> "Rule":
        """Open a file that ``save`` wrote. It holds only numbers and names, so no code runs.

        Args:
            path: The JSON file.

        Returns:
            The rule.

        Raises:
            ValueError: If the file holds no rule, or a later release wrote it.
        """
        try:
            return opened_rule(json.loads(Path(path).expanduser().read_bytes()))
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise UsageError(
                f"{path} is damaged, or is not a file that `Rule.save` wrote ({error!r})."
            ) from error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and self.__getstate__() == other.__getstate__()

    def __repr__(self) -> str:
        task = self.details.task
        purpose = f"{self.about['method']} for {plain(self.about['objective'], 60)}"
        referral = f", refers {self.about['refer']:.0%}" if self.about["refer"] else ""
        return f"Rule({purpose}, {task.num_classes} {task.plural}, takes {self.takes}{referral})"

    def __getstate__(self) -> dict[str, Any]:
        details = self.details
        head = details.head
        assert head.bias is not None
        state = {
            "kind": _KIND,
            **self.about,
            "takes": self.takes,
            "class_names": None if self.class_names is None else list(self.class_names),
            "multilabel": self.multilabel,
            "takes_probabilities": details.takes_probabilities,
            "least_margin": details.least_margin,
            "calibration": {
                "scale": details.calibration_scale,
                "bias": details.calibration_bias.tolist(),
            },
            "bias": head.bias.nan_to_num().tolist(),  # JSON has no minus infinity
            "weight": details.factor if head.weight is None else head.weight.tolist(),
        }
        return stamped(state)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(vars(opened_rule(state)))


def opened_rule(stored: Mapping[str, Any]) -> Rule:
    """Return the rule that this release or an earlier one stored."""
    if stored["kind"] != _KIND:
        raise KeyError("kind")
    state = migrated("Rule", stored)
    weight = torch.tensor(state["weight"])
    bias = torch.tensor(state["bias"])
    calibration_bias = torch.tensor(state["calibration"]["bias"])
    # For logits, "weight" is a single factor.
    rows = {"logits": (), "features": bias.shape}[state["takes"]]
    if weight.shape[:1] != rows or calibration_bias.shape != bias.shape:
        raise ValueError("its parts differ in their number of classes")
    details = RuleDetails(
        Task.of(state["multilabel"], len(bias), state["class_names"]),
        Head(weight if rows else None, bias),
        1.0 if rows else float(state["weight"]),
        float(state["calibration"]["scale"]),
        calibration_bias,
        float(state["least_margin"]),
        bool(state["takes_probabilities"]),
    )
    about = {key: state[key] for key in ("objective", "method", "refer", "samples", "version")}
    return Rule(about, details)


def rule_in(checkpoint: Mapping[str, Any]) -> Rule | None:
    """Return the rule that `compare --save` kept in a checkpoint, if it has one."""
    return opened_rule(checkpoint[CHECKPOINT_KEY]) if CHECKPOINT_KEY in checkpoint else None
