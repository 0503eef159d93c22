"""How often a requirement that `compare` says holds is true of the rule that it hands over, beside MAPIE.

Each draw is a new simulated data set of Gaussian classes, a logistic regression, and 20,000 new rows to find the truth.
Every option but `methods` has its default.
"""

import warnings
from functools import partial
from statistics import mean
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from mapie.risk_control import BinaryClassificationController
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks._runs import arguments, cell
from lightning_fax import Comparison, Outputs, compare, compare_outputs, evaluate_logits
from lightning_fax.objectives import (
    AtLeast,
    AtMost,
    Constrained,
    GapAtMost,
    PrecisionAtLeast,
    Recall,
    RecallAtLeast,
    Specificity,
)

SETTINGS = {"draws": 300, "train": 200, "test": 20_000, "patient_correlation": 0.8}
# With two classes, logit adjustment ends at the threshold of offsets.
METHODS = ["offsets", "balanced", "refit"]
# The first is its default.
MAPIE_TESTS = {"mapie": "bonferroni_holm", "mapie_fixed_sequence": "fixed_sequence"}

Split = dict[str, Any]


class Case(NamedTuple):
    objective: Constrained
    rows: int = 600
    prior: tuple[float, ...] = (0.7, 0.3)
    features: int = 8
    groups: int = 0
    per_patient: int = 1
    separations: tuple[float, ...] = (2.2,)  # of any two classes, in each group in turn
    mapie: tuple[str, float] | None = None  # the same requirement in MAPIE's terms
    leaked: int = 0  # training rows that are in the validation data too
    refitted_before: bool = False


class Outcome(NamedTuple):
    claimed: bool
    true: bool
    value: float
    rate: float  # the true value of the first requirement
    error: float | None = None  # of the estimate


def _recall(floor: float, **options: Any) -> RecallAtLeast:
    return RecallAtLeast(floor, **{"classes": 1, **options})


# With 100 features, the best head scores about 0.84 on new rows, and far more on learned ones.
_OVERFITTED = Case(Constrained("accuracy", [AtLeast("accuracy", 0.83)]), features=100)
_THREE = (0.6, 0.3, 0.1)
_TEN = (0.1,) * 10
CASES = {
    "recall of 0.85": Case(Constrained(Specificity(1), [_recall(0.85)]), mapie=("recall", 0.85)),
    "recall of 0.9 on 50 rows": Case(
        Constrained(Specificity(1), [_recall(0.9)]), 500, (0.9, 0.1), mapie=("recall", 0.9)
    ),
    "precision of 0.8": Case(
        Constrained(Recall(1), [PrecisionAtLeast(0.8, classes=1)]), mapie=("precision", 0.8)
    ),
    "recall in 3 groups, five rows a patient": Case(
        Constrained("accuracy", [_recall(0.8, groups="each")]), 3000, groups=3, per_patient=5
    ),
    "accuracy near its best, a third of the rows leaked": _OVERFITTED._replace(leaked=200),
    "accuracy near its best, after an earlier `apply`": _OVERFITTED._replace(refitted_before=True),
    "specificity in 2 groups and a ceiling": Case(
        Constrained(
            Recall(1),
            [
                AtLeast(Specificity(1), 0.85, groups="each"),
                AtMost(lambda joint: joint[:, 1].sum(), 0.35),
            ],
        ),
        groups=2,
    ),
    "gap between 2 groups": Case(
        Constrained("accuracy", [GapAtMost(Recall(1), 0.15)]),
        1200,
        groups=2,
        separations=(2.6, 1.8),
    ),
    "3 classes, recall of 0.9 on 50 rows": Case(
        Constrained("mean_recall", [_recall(0.9, classes=2)]), 500, _THREE
    ),
    "3 classes, accuracy of 0.75": Case(
        Constrained("min_recall", [AtLeast("accuracy", 0.75)]), 1000, _THREE
    ),
    "10 classes, each recall of 0.5": Case(
        Constrained("accuracy", [RecallAtLeast(0.5)]), 1000, _TEN, 10, separations=(3.2,)
    ),
}


def sample(case: Case, rows: int, per_patient: int = 1) -> Split:
    """Return rows whose classes have exactly the case's frequencies."""
    patients = torch.arange(rows) // per_patient
    count = rows // per_patient
    ends = torch.tensor(case.prior).cumsum(0)
    labels = torch.bucketize((torch.randperm(count) + 0.5) / count, ends)[patients]
    shared = SETTINGS["patient_correlation"]
    of_patient, of_row = torch.randn(2, rows, case.features)
    noise = shared**0.5 * of_patient[patients] + (1 - shared) ** 0.5 * of_row
    groups = patients % max(case.groups, 1)
    separation = torch.tensor(case.separations)[groups % len(case.separations)]
    means = torch.eye(case.features)[labels] * separation[:, None] / 2**0.5
    return {
        "labels": labels,
        "features": noise + means,
        "groups": groups if case.groups else None,
        "keep_together": patients if per_patient > 1 else None,
    }


def one_draw(case: Case, test: Split) -> dict[str, Outcome]:
    train = sample(case, int(SETTINGS["train"]))
    validation = sample(case, case.rows, case.per_patient)
    for name in ("labels", "features"):
        validation[name][: case.leaked] = train[name][: case.leaked]
    fitted = LogisticRegression().fit(train["features"].numpy(), train["labels"].numpy())
    model = nn.Linear(case.features, len(fitted.coef_)).requires_grad_(False)
    model.weight.copy_(torch.tensor(fitted.coef_))
    model.bias.copy_(torch.tensor(fitted.intercept_))

    def outcome(claimed: bool, logits: Tensor, estimate: float | None = None) -> Outcome:
        truth = evaluate_logits(logits, test["labels"], case.objective, groups=test["groups"])
        true = all(check.verdict != "missed" for check in truth.constraints)
        error = None if estimate is None else estimate - truth.value
        return Outcome(claimed, true, truth.value, truth.constraints[0].observed, error)

    def of_rule(found: Comparison, method: str) -> Outcome:
        rule = found.rule(method)
        taken = test["features"] if rule.takes == "features" else model(test["features"])
        classes = nn.functional.one_hot(rule(taken).classes, len(case.prior))
        estimate = found.estimate if method == found.best else None
        return outcome(found.verdicts[method] == "holds", 4.0 * classes - 2, estimate)

    if case.refitted_before:
        data = {"train": _loader(train), "val": _loader(validation)}
        trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        compare(model, data, "accuracy", methods="refit", trainer=trainer).apply(model, "refit")
        try:
            found = compare(model, data, case.objective, methods=METHODS, trainer=trainer)
        except ValueError:  # a refusal claims nothing
            return {"pick": outcome(False, model(test["features"]))}
        found.apply(model)
        claimed = found.verdicts[found.best] == "holds"
        return {"pick": outcome(claimed, model(test["features"]), found.estimate)}

    splits = [Outputs(**split, logits=model(split["features"])) for split in (validation, train)]
    methods = METHODS if len(case.prior) == 2 else ["offsets", "refit"]  # for speed
    found = compare_outputs(splits[0], case.objective, train=splits[1], methods=methods)
    outcomes = {"pick": of_rule(found, found.best)}
    if case.mapie is None:
        return outcomes
    outcomes["offsets"] = of_rule(found, "offsets")
    for name, method in MAPIE_TESTS.items():
        controller = BinaryClassificationController(
            fitted.predict_proba, *case.mapie, confidence_level=0.95, fwer_method=method
        )
        controller.calibrate(validation["features"].numpy(), validation["labels"].numpy())
        if controller.best_predict_param is None:
            outcomes[name] = outcome(False, model(test["features"]))
        else:
            classes = torch.tensor(controller.predict(test["features"].numpy()))
            outcomes[name] = outcome(True, 4.0 * classes - 2)
    return outcomes


def _loader(split: Split) -> DataLoader:
    return DataLoader(TensorDataset(split["features"], split["labels"]), 1000)


def run(case: Case) -> dict[str, Any]:
    """The value and the rate are means over the draws in which the method claimed that the requirements hold."""
    with warnings.catch_warnings(action="ignore"):
        draws = [
            one_draw(case, sample(case, int(SETTINGS["test"])))
            for _ in range(int(SETTINGS["draws"]))
        ]
    summary = {}
    for name in draws[0]:
        outcomes = [draw[name] for draw in draws]
        claimed = [outcome for outcome in outcomes if outcome.claimed]
        errors = [outcome.error for outcome in outcomes if outcome.error is not None]
        summary[name] = {
            "claimed": len(claimed),
            "false_claims": sum(not outcome.true for outcome in claimed),
            "value": round(mean(outcome.value for outcome in claimed), 4) if claimed else None,
            "rate": round(mean(outcome.rate for outcome in claimed), 4) if claimed else None,
            "estimate_error": round(mean(errors), 4) if name == "pick" and errors else None,
        }
    return summary


def main() -> None:
    args = arguments(__doc__, seeds=[7])
    for seed in args.seeds:
        for name, case in CASES.items():
            cell(args, "confidence", name, seed, SETTINGS, partial(run, case))


if __name__ == "__main__":
    main()
