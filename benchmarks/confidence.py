"""How often requirements with `confidence=0.95` are true of the remedy that `compare_outputs` picks, beside MAPIE.

Each draw is a new simulated data set with two classes, a logistic regression, and 20,000 new rows to find the truth.
Bounds on other objectives take `compare_outputs` seconds a draw, so those rows pick among three tuned models directly.
"""

import warnings
from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import Any, NamedTuple

import torch
from mapie.risk_control import BinaryClassificationController
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from benchmarks._runs import arguments, cell
from lightning_fax import Outputs, Scores, compare_outputs, evaluate_logits
from lightning_fax._compare.offsets import search_offsets
from lightning_fax._data.task import OneClass
from lightning_fax._scoring.ordering import rank_key
from lightning_fax._scoring.score import score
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
from lightning_fax.objectives._binding import bind

SETTINGS = {
    "draws": 300,
    "train": 200,
    "test": 20_000,
    "features": 8,
    "positives": 0.3,
    "patient_correlation": 0.8,
}
METHODS = [
    "offsets",
    "balanced",
    "refit",
]  # with two classes, logit adjustment ends at the threshold of offsets
MAPIE_TESTS = {
    "mapie": "bonferroni_holm",
    "mapie_fixed_sequence": "fixed_sequence",
}  # the first is its default


class Case(NamedTuple):
    objective: Callable[..., Constrained]  # takes the `confidence` of its requirements
    rows: int = 600
    groups: int = 0
    per_patient: int = 1
    mapie: tuple[str, float] | None = None  # the same requirement in MAPIE's terms
    separations: tuple[float, ...] = (2.2,)  # of the two classes, in each group in turn
    direct: bool = False


CASES = {
    "recall": Case(
        lambda **sure: Constrained(Specificity(1), [RecallAtLeast(0.85, classes=1, **sure)]),
        mapie=("recall", 0.85),
    ),
    "precision": Case(
        lambda **sure: Constrained(Recall(1), [PrecisionAtLeast(0.8, classes=1, **sure)]),
        mapie=("precision", 0.8),
    ),
    "recall in 3 groups, five rows a patient": Case(
        lambda **sure: Constrained(
            "accuracy", [RecallAtLeast(0.8, classes=1, groups="each", **sure)]
        ),
        3000,
        groups=3,
        per_patient=5,
    ),
    "specificity in 2 groups and a ceiling": Case(
        lambda **sure: Constrained(
            Recall(1),
            [
                AtLeast(Specificity(1), 0.85, groups="each", **sure),
                AtMost(lambda joint: joint[:, 1].sum(), 0.35, **sure),
            ],
        ),
        groups=2,
        direct=True,
    ),
    "gap": Case(
        lambda **sure: Constrained("accuracy", [GapAtMost(Recall(1), 0.15, **sure)]),
        1200,
        2,
        separations=(2.6, 1.8),
        direct=True,
    ),
}


def sample(case: Case, rows: int, per_patient: int = 1) -> dict[str, Any]:
    patients, size = torch.arange(rows) // per_patient, int(SETTINGS["features"])
    labels = (torch.rand(rows) < SETTINGS["positives"]).long()[patients]
    shared = SETTINGS["patient_correlation"]
    noise = shared**0.5 * torch.randn(rows, size)[patients] + (1 - shared) ** 0.5 * torch.randn(
        rows, size
    )
    groups = patients % max(case.groups, 1)
    separation = torch.tensor(case.separations)[groups % len(case.separations)]
    return {
        "labels": labels,
        "features": noise + (labels * separation)[:, None] / size**0.5,
        "groups": groups if case.groups else None,
        "keep_together": patients if per_patient > 1 else None,
    }


def one_draw(case: Case) -> dict[str, tuple[bool, bool, float]]:
    """Return for each method whether it claims the requirements, whether they are true, and its true value."""
    train, test = (sample(case, int(SETTINGS[name])) for name in ("train", "test"))
    validation = sample(case, case.rows, case.per_patient)
    model = LogisticRegression().fit(train["features"].numpy(), train["labels"].numpy())
    for split in (train, validation, test):
        split["logits"] = torch.tensor(model.decision_function(split["features"].numpy()))

    def truth(margins: Tensor) -> Scores:
        return evaluate_logits(margins, test["labels"], case.objective(), groups=test["groups"])

    outputs = {"train": Outputs(**train), "test": Outputs(**test), "methods": METHODS}
    found = compare_outputs(Outputs(**validation), case.objective(confidence=0.95), **outputs)
    results = {
        name: (found.floors_met[method], _all_true(found.test[method]), found.test[method].value)
        for name, method in {"pick": found.best, "offsets": "offsets"}.items()
    }
    for name, test_method in MAPIE_TESTS.items() if case.mapie else ():
        assert case.mapie is not None
        controller = BinaryClassificationController(
            model.predict_proba, *case.mapie, confidence_level=0.95, fwer_method=test_method
        )
        with warnings.catch_warnings(action="ignore"):
            controller.calibrate(validation["features"].numpy(), validation["labels"].numpy())
        if controller.best_predict_param is None:
            results[name] = (False, False, 0.0)
        else:
            scores = truth(torch.tensor(controller.predict(test["features"].numpy())) - 0.5)
            results[name] = (True, _all_true(scores), scores.value)
    return results


def one_direct_draw(case: Case) -> dict[str, tuple[bool, bool, float]]:
    """Tune the thresholds of three models, and pick the best on the very rows that tuned them."""
    validation, test = sample(case, case.rows), sample(case, int(SETTINGS["test"]))
    given = Outputs(validation["labels"], groups=validation["groups"])
    targets = given.with_task(OneClass(2)).targets
    objective = bind(case.objective(confidence=0.95), targets, picked=True)
    tuned = []
    for _ in METHODS:
        train = sample(case, int(SETTINGS["train"]))
        model = LogisticRegression().fit(train["features"].numpy(), train["labels"].numpy())
        logits = torch.tensor(model.predict_log_proba(validation["features"].numpy()))
        offsets = search_offsets(objective, Outputs.of(targets, logits))
        tuned.append((score(objective, targets, (logits + offsets).argmax(1)), model, offsets))
    scores, model, offsets = max(tuned, key=lambda result: rank_key(result[0]))
    margins = (
        torch.tensor(model.decision_function(test["features"].numpy())) + offsets[1] - offsets[0]
    )
    truth = evaluate_logits(margins, test["labels"], case.objective(), groups=test["groups"])
    return {"pick": (not scores.violation, _all_true(truth), truth.value)}


def _all_true(scores: Scores) -> bool:
    return all(check.verdict != "missed" for check in scores.constraints)


def run(case: Case) -> dict[str, Any]:
    """The value is a mean over the draws in which the method found a classifier that meets the requirements."""
    draw_once = one_direct_draw if case.direct else one_draw
    draws, summary = [draw_once(case) for _ in range(int(SETTINGS["draws"]))], {}
    for name in draws[0]:
        claimed = [
            (true, value) for claims, true, value in (draw[name] for draw in draws) if claims
        ]
        summary[name] = {
            "claimed": len(claimed),
            "false_claims": sum(not true for true, _ in claimed),
            "value": round(mean(value for _, value in claimed), 4) if claimed else None,
        }
    return summary


def main() -> None:
    args = arguments(__doc__, seeds=[1])
    for seed in args.seeds:
        for name, case in CASES.items():
            cell(args, "confidence", name, seed, SETTINGS, partial(run, case))


if __name__ == "__main__":
    main()
