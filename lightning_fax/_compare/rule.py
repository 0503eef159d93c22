"""A decision rule that can be shipped: classes, calibrated probabilities, and the cases for a person."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data.multilabel import from_probabilities
from lightning_fax._data.outputs import Outputs, as_features, as_logits
from lightning_fax._model.head import Shift
from lightning_fax._util.checks import UsageError, format_version
from lightning_fax._util.files import AnyPath, atomic_write
from lightning_fax._util.text import plain

_FORMAT_VERSION = 3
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


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """Turns a model's outputs into classes, calibrated probabilities and referrals. ``Comparison.rule`` returns one.

    Attributes:
        takes: "logits" or "features", whichever the rule must be called with.
        class_names: The name of each class, where the data had names.
        about: The objective, the method, the share to refer, the sizes of the data and the version that made it.
        multilabel: Whether a sample may get several labels. A case is then referred if any label is near its threshold.

    Examples:
        >>> from lightning_fax import compare_outputs
        >>> labels = torch.arange(400) % 2
        >>> rule = compare_outputs(Outputs(labels, logits=4.0 * labels - 5)).rule()
        >>> rule([-5.0, -1.0]).classes
        tensor([0, 1])
    """

    takes: str
    class_names: tuple[str, ...] | None
    about: Mapping[str, Any]
    _weight: Tensor  # K by D for features, and one factor for logits
    _bias: Tensor
    _calibration_scale: float
    _calibration_bias: Tensor
    _least_margin: float  # a case whose two best scores lie closer than this is referred
    multilabel: bool = False
    _takes_probabilities: bool = (
        False  # with several labels a sample, where the model ends in a sigmoid
    )

    def __call__(self, outputs: Any) -> Decisions:
        """Decide each row.

        Args:
            outputs: One row of logits or features for each sample, as ``takes`` says, or an ``Outputs``.

        Returns:
            ``classes``, ``probabilities`` and ``referred``, as tensors on the CPU.

        Raises:
            ValueError: If the outputs have another shape than those that the rule was made for.
        """
        values = (
            getattr(outputs, self.takes)
            if isinstance(outputs, Outputs)
            else getattr(outputs, "logits", outputs)
        )
        if values is None:
            raise UsageError(f"This rule takes {self.takes}, and the outputs have none.")
        values = as_logits(values) if self.takes == "logits" else as_features(values)
        width = len(self._bias) if self.takes == "logits" else self._weight.shape[1]
        if values.shape[1] != width:
            raise UsageError(
                f"This rule takes {width} {self.takes} for each sample, but got {values.shape[1]}. Call it on the "
                f"{self.takes} of the model that it was made for."
            )
        if self._takes_probabilities:
            return self._decide(from_probabilities(values))
        may_be_softmax = self.takes == "logits" and not self.multilabel
        return self._decide(Shift.zero(values).logits(values) if may_be_softmax else values)

    def save(self, path: AnyPath) -> None:
        """Write the rule to a JSON file.

        Args:
            path: The file, which is replaced only once the new one is whole.

        Raises:
            ValueError: If the name does not end in .json, or the file cannot be written.
        """
        if Path(path).suffix.lower() != ".json":
            raise UsageError(f"A rule is saved as JSON, so {path} must end in .json.")
        with atomic_write(path) as draft:
            draft.write_text(json.dumps(self._stored(), allow_nan=False), "utf-8")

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
            return cls._opened(json.loads(Path(path).expanduser().read_bytes()))
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{path} is damaged, or is not a file that `Rule.save` wrote ({error!r})."
            ) from error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and self._stored() == other._stored()

    def __repr__(self) -> str:
        referral = f", refers {self.about['refer']:.0%}" if self.about["refer"] else ""
        purpose = f"{self.about['method']} for {plain(self.about['objective'], 60)}"
        kind = "labels" if self.multilabel else "classes"
        return f"Rule({purpose}, {len(self._bias)} {kind}, takes {self.takes}{referral})"

    def _decide(self, values: Tensor) -> Decisions:
        """No branch depends on the values, so that this can be exported with a model."""
        weight, bias = self._weight.to(values), self._bias.to(values)
        scores = (
            values * weight + bias if self.takes == "logits" else F.linear(values, weight, bias)
        )
        calibrated = self._calibration_scale * scores + self._calibration_bias.to(values)
        classes = scores > 0 if self.multilabel else scores.argmax(1)
        referred = margins(scores, self.multilabel) < self._least_margin
        return Decisions(classes, as_probabilities(calibrated, self.multilabel), referred)

    def _stored(self) -> dict[str, Any]:
        return {
            "kind": _KIND,
            "format_version": _FORMAT_VERSION,
            **self.about,
            "takes": self.takes,
            "class_names": None if self.class_names is None else list(self.class_names),
            **(
                {"multilabel": True, "takes_probabilities": self._takes_probabilities}
                if self.multilabel
                else {}
            ),
            "least_margin": self._least_margin,
            "calibration": {
                "scale": self._calibration_scale,
                "bias": self._calibration_bias.tolist(),
            },
            "bias": self._bias.float().nan_to_num().tolist(),
            "weight": self._weight.tolist(),
        }

    @classmethod
    def _opened(cls, stored: Mapping[str, Any]) -> "Rule":
        if stored.get("kind") != _KIND:
            raise KeyError("kind")
        format_version("Rule", stored, _FORMAT_VERSION)
        weight, bias, calibration_bias = map(
            torch.tensor, (stored["weight"], stored["bias"], stored["calibration"]["bias"])
        )
        rows = {"logits": (), "features": bias.shape}[stored["takes"]]
        if weight.shape[:1] != rows or calibration_bias.shape != bias.shape:
            raise ValueError("its parts differ in their number of classes")
        return cls(
            stored["takes"],
            None if stored["class_names"] is None else tuple(stored["class_names"]),
            {key: stored[key] for key in ("objective", "method", "refer", "samples", "version")},
            weight,
            bias,
            float(stored["calibration"]["scale"]),
            calibration_bias,
            float(stored["least_margin"]),
            bool(stored.get("multilabel")),
            bool(stored.get("takes_probabilities")),
        )


def rule_in(checkpoint: Mapping[str, Any]) -> Rule | None:
    """Return the rule that `compare --save` kept in a checkpoint, if it has one."""
    return Rule._opened(checkpoint[CHECKPOINT_KEY]) if CHECKPOINT_KEY in checkpoint else None


def as_probabilities(scores: Tensor, multilabel: bool) -> Tensor:
    return scores.sigmoid() if multilabel else scores.softmax(1)


def margins(scores: Tensor, multilabel: bool = False) -> Tensor:
    """Return how far each row's best score lies above its second best, or its closest label from its threshold."""
    if multilabel:
        return scores.abs().amin(1)
    best = scores.topk(2).values
    return best[:, 0] - best[:, 1]
