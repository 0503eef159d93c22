"""A decision rule that can be shipped: classes, calibrated probabilities, and the cases for a person."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_fax._compare.familiarity import Familiarity
from lightning_fax._data.column_order import column_names, column_order
from lightning_fax._data.output_kind import OutputKind
from lightning_fax._data.outputs import Outputs, as_features, as_logits, logits_field
from lightning_fax._data.task import Task
from lightning_fax._model.agreement import close
from lightning_fax._model.head import Head
from lightning_fax._model.predicting import ModelCall, ModelFacts, call_model
from lightning_fax._stored import as_json, migrated, save, stamped
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import AnyPath
from lightning_fax._util.text import plain

CHECKPOINT_KEY = _KIND = "lightning_fax.Rule"  # `compare --save` keeps the rule under this key
_SOFTMAX_ROWS = 8  # so many different rows of logits do not all sum to 1 by chance


class Decisions(NamedTuple):
    """What a ``Rule`` gives for N rows.

    Attributes:
        classes: The N decided classes. One need not be the likeliest, since the objective sets what a mistake costs.
            With several labels a sample, N by K flags, true where the sample gets the label.
        probabilities: N by K calibrated probabilities.
        referred: N flags, true for the cases that should go to a person: those nearest the decision boundary, and those
            that are unlike the validation data, where the rule sees their features or their images.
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
        kind: How the model's outputs become logits. It is None for a rule of format 3 or earlier with one class a
            sample, which did not store that.
        columns: The names of the columns that the rule was made from, if that was a table.
        model: What is known of the model.
        familiarity: What the validation data was like, if that is known.
    """

    task: Task
    head: Head
    factor: float
    calibration_scale: float
    calibration_bias: Tensor
    least_margin: float
    kind: OutputKind | None
    columns: tuple[str, ...] = ()
    model: ModelFacts = field(default_factory=ModelFacts)
    familiarity: Familiarity | None = None

    @property
    def takes(self) -> str:
        return "probabilities" if self.kind and self.kind.probabilities else self.head.takes

    def kind_of(self, outputs: Tensor) -> OutputKind:
        """Return the stored kind. A rule that has none tells a softmax from logits by the batch, as it always did."""
        if self.kind is not None:
            return self.kind
        is_single = not outputs[:, 0].any()
        return OutputKind(not is_single and self.task.are_probabilities(outputs))

    def read(self, table: Any) -> Tensor:
        """Return the logits or the features that a user's table stands for, or refuse one that cannot be meant."""
        weight = self.head.weight
        values = as_logits(table) if weight is None else as_features(table)
        width = self.task.num_classes if weight is None else weight.shape[1]
        is_single = weight is None and np.shape(table)[1:] in ((), (1,))
        if values.shape[1] != width:
            raise self._other_width(width, 1 if is_single else values.shape[1])

        names = column_names(table)
        classes = self.task.class_names if weight is None else None
        if is_single and classes and names == classes[:1]:
            raise UsageError(
                f"A single column stands for the second class, {classes[1]!r}, but this one is "
                f"named {classes[0]!r}. Pass both columns."
            )
        order = None if is_single else column_order(self.takes, names, self.columns, classes)
        if order:
            values = values[:, order]
        if weight is not None:
            return values
        if self.kind is not None:
            values = self._checked(self.kind, values, is_single)
        return self.kind_of(values).logits(self.task, values)

    def _checked(self, kind: OutputKind, values: Tensor, is_single: bool) -> Tensor:
        """Return N by K outputs as ``kind`` takes them. A probability for each of two classes says what one does."""
        way_out = "Call it on the outputs that it was made from."
        if kind.probabilities:
            if is_single:
                values = torch.stack([1 - values[:, 1], values[:, 1]], 1)
            both = replace(kind, sums_to_one=True) if kind.single else kind
            both.check(self.task, values, "This rule takes probabilities", way_out)
        elif is_single != kind.single and (is_single or values[:, 0].any()):
            raise self._other_width(*((1, 2) if kind.single else (2, 1)))
        elif not (kind.single or kind.sums_to_one) and self._are_softmax(values):
            raise UsageError(f"This rule takes logits, but these rows are a softmax. {way_out}")
        return values

    def _are_softmax(self, values: Tensor) -> bool:
        # Sigmoids do not show in their values, since any of those can be a logit too.
        could_be = self.task.choose(one_class=self.task.are_probabilities(values), tags=False)
        return could_be and len(values.unique(dim=0)) >= _SOFTMAX_ROWS

    def _other_width(self, expected: int, found: int) -> UsageError:
        return UsageError(
            f"This rule takes {expected} {self.takes} for each sample, but got {found}. Call it on "
            f"the {self.takes} of the model that it was made for, with a row for each sample."
        )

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
        decisions = Decisions(predict(), self.task.probabilities(calibrated), referred)
        return decisions if self.head.weight is None else self.referring(decisions, values)

    def referring(
        self, decisions: Decisions, features: Tensor | None, image_statistics: Tensor | None = None
    ) -> Decisions:
        """Return the decisions, with the rows that are unlike the validation data referred too."""
        if self.familiarity is None:
            return decisions
        referred = decisions.referred
        # Other rows than the samples' are those of several views, or of a video's frames.
        seen = [
            rows if rows is not None and rows.shape[0] == referred.shape[0] else None
            for rows in (features, image_statistics)
        ]
        unfamiliar = self.familiarity.is_unfamiliar(*seen)
        return decisions._replace(referred=referred | unfamiliar.to(referred.device))


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """Turns a model's outputs into classes, calibrated probabilities and referrals. ``Comparison.rule`` returns one.

    It is a fixed function of one row, so a row gets the same answer alone as in any batch.

    Attributes:
        takes: "logits", "probabilities" or "features", whichever the rule must be called with.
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
        return self.details.takes

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.details.task.class_names

    @property
    def multilabel(self) -> bool:
        return self.details.task.multilabel

    def __call__(self, outputs: Any) -> Decisions:
        """Decide each row.

        Args:
            outputs: One row of logits, probabilities or features for each sample, as ``takes`` says, or an ``Outputs``.
                The named columns of a table are matched by name.

        Returns:
            ``classes``, ``probabilities`` and ``referred``, as tensors on the CPU.

        Raises:
            ValueError: If the outputs have another shape or other column names than those that the rule was made for,
                or cannot be of the kind that it takes.
        """
        details = self.details
        if isinstance(outputs, Outputs):
            table = self._table_in(outputs)
        else:
            table = outputs if hasattr(outputs, "columns") else logits_field(outputs)
        if table is None:
            raise UsageError(f"This rule takes {self.takes}, and the outputs have none.")
        decisions = details.decide(details.read(table))
        if isinstance(outputs, Outputs) and self.takes != "features":
            return details.referring(decisions, outputs.features)
        return decisions

    def predict(self, model: nn.Module, *inputs: Any) -> Decisions:
        """Run the model on a batch of inputs, and decide each sample.

        The model runs in evaluation mode, without gradients and on its own device, and is left as it came. A rule that
        takes features gets those that enter the model's head. Any rule refers the samples whose features or images are
        unlike those of its validation data.

        Args:
            model: The model that the rule was made for. If the rule was made from saved embeddings, it may be the
                network that gives them.
            inputs: The arguments of the model's ``forward``, prepared as in validation. A tokenizer's output is passed
                by keyword.

        Returns:
            ``classes``, ``probabilities`` and ``referred``, as tensors on the CPU.

        Raises:
            ValueError: If the model is seen to be another than the rule was made for, or its ``validation_step``
                changes the outputs before it decides.

        Examples:
            >>> from torch.utils.data import DataLoader, TensorDataset
            >>> from lightning_fax import compare
            >>> labels = torch.arange(200) % 2
            >>> rows = TensorDataset(torch.randn(200, 2) + 6 * torch.eye(2)[labels], labels)
            >>> model = nn.Linear(2, 2)
            >>> rule = compare(model, DataLoader(rows, 50), methods="dfr").rule("dfr")
            >>> rule.takes, rule.predict(model, 6 * torch.eye(2)).classes
            ('features', tensor([0, 1]))
        """
        details = self.details
        call = call_model(model, inputs, details.task.num_classes, details.model.head)
        return details.referring(self._decided(call), call.features, call.image_statistics)

    def _decided(self, call: ModelCall) -> Decisions:
        if self.takes == "features":
            if call.head is not None and call.features is None:
                raise UsageError(
                    f"This rule takes features, and the layer {call.head.name!r} does not get one "
                    "row of them for each sample. Call the rule on the features themselves."
                )
            return self(call.outputs if call.head is None else call.features)
        self._check_model(call)
        outputs = call.outputs
        if call.features is not None:  # `squeeze()` takes the rows' dimension from a batch of one
            outputs = outputs.reshape(len(call.features), -1)
        return self(outputs)

    def _check_model(self, call: ModelCall) -> None:
        """Refuse a model whose outputs are not those that the rule's offsets and calibration were fitted to."""
        facts = self.details.model
        if facts.step_changes_outputs:
            raise UsageError(
                "This rule was made for the values that `validation_step` decides by, which are "
                "not those of a plain call of the model. Call the rule on those values, or let "
                "`forward` give them."
            )
        bias = None if call.head is None else call.head.layer.bias
        if bias is None or facts.head_bias is None:
            return
        # The model may have been cast to 16 bits since.
        if not close(bias.detach().cpu(), torch.tensor(facts.head_bias), size=2**-7):
            raise UsageError(
                "This model's last layer is not the one that the rule was made for. A rule from "
                "before `apply` is for the unchanged model, and one from after it is for the "
                "changed model."
            )

    def _table_in(self, outputs: Outputs) -> Any:
        """Return the values as they were given, since the rule knows better than a few rows what kind they are."""
        details = self.details
        if self.takes == "features":
            values, names, classes = outputs.features, outputs.feature_names, None
        else:
            values, names, classes = outputs.given, outputs.logit_names, self.class_names
        if values is None:
            return None
        if self.takes != "features" and outputs.kind.single and len(names) < 2:
            return values[:, 1]
        order = column_order(self.takes, names, details.columns, classes)
        return values[:, order] if order else values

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
            "outputs": details.kind and asdict(details.kind),
            "columns": list(details.columns),
            "model": asdict(details.model),
            "familiarity": details.familiarity and details.familiarity.to_dict(),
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
    rows = {"logits": (), "probabilities": (), "features": bias.shape}[state["takes"]]
    if weight.shape[:1] != rows or calibration_bias.shape != bias.shape:
        raise ValueError("its parts differ in their number of classes")
    details = RuleDetails(
        Task.of(state["multilabel"], len(bias), state["class_names"]),
        Head(weight if rows else None, bias),
        1.0 if rows else float(state["weight"]),
        float(state["calibration"]["scale"]),
        calibration_bias,
        float(state["least_margin"]),
        state["outputs"] and OutputKind(**state["outputs"]),
        tuple(state["columns"]),
        ModelFacts(**state["model"]),
        state["familiarity"] and Familiarity.from_dict(state["familiarity"]),
    )
    about = {key: state[key] for key in ("objective", "method", "refer", "samples", "version")}
    return Rule(about, details)


def rule_in(checkpoint: Mapping[str, Any]) -> Rule | None:
    """Return the rule that `compare --save` kept in a checkpoint, if it has one."""
    return opened_rule(checkpoint[CHECKPOINT_KEY]) if CHECKPOINT_KEY in checkpoint else None
