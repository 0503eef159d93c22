"""How often the 95% intervals hold the truth, and how often equal remedies are all tied, on simulated predictions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import NormalDist, mean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks._runs import arguments, cell
from lightning_fax._data.groups import Groups
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass
from lightning_fax._scoring.estimates import estimate, interval_of
from lightning_fax._scoring.score import score
from lightning_fax.objectives import Constrained, GapAtMost, Objective, Recall
from lightning_fax.objectives._binding import bind
from lightning_fax.objectives._constrained import as_objective

SETTINGS = {"draws": 300, "patient_correlation": 0.8, "remedies": 6, "remedy_correlation": 0.8}
PATIENTS = {"independent rows": 1, "five rows a patient": 5}


class Case(NamedTuple):
    """``recalls`` holds the true recall of each class in each group. Errors fall evenly on the other classes."""

    objective: Objective
    recalls: Tensor
    rows: int  # in each cell

    def truth(self) -> Tensor:
        size = self.recalls.shape[1]
        eye, recalls = torch.eye(size), self.recalls.double()[..., None]
        return (eye * recalls + (1 - eye) * (1 - recalls) / (size - 1)) / self.recalls.numel()

    def draw(self, per_patient: int, remedies: int = 1) -> tuple[Targets, Tensor]:
        """Return the labels with their groups and patients, and each remedy's predictions."""
        num_groups, size = self.recalls.shape
        cells = torch.arange(self.recalls.numel()).repeat_interleave(self.rows)
        patients, labels = torch.arange(len(cells)) // per_patient, cells % size

        def noise(count: int) -> Tensor:
            shared = torch.randn(count, len(cells))[:, patients]
            return _mixed(shared, torch.randn(count, len(cells)), SETTINGS["patient_correlation"])

        difficulty = _mixed(noise(1), noise(remedies), SETTINGS["remedy_correlation"])
        limits = torch.tensor(
            [NormalDist().inv_cdf(recall) for recall in self.recalls.flatten().tolist()]
        )
        mistaken = (labels + torch.randint(1, size, labels.shape)[patients]) % size
        groups = Groups.of([*map(str, (cells // size).tolist())]) if num_groups > 1 else None
        targets = Targets(OneClass(size), labels, groups, patients if per_patient > 1 else None)
        return targets, labels.where(difficulty < limits[cells], mistaken)


def _mixed(shared: Tensor, own: Tensor, correlation: float) -> Tensor:
    return correlation**0.5 * shared + (1 - correlation) ** 0.5 * own


def equal(objective: Any, groups: int, classes: int, recall: float, rows: int) -> Case:
    return Case(as_objective(objective), torch.full((groups, classes), recall), rows)


GAP = Constrained("accuracy", [GapAtMost(Recall(1), 0.05)])
CASES = {
    "recall: 0.9 on 50 rows": equal(Recall(1), 1, 2, 0.9, 50),
    "recall: 0.7 on 250 rows": equal(Recall(1), 1, 2, 0.7, 250),
    "mean recall: 100 classes of 10 rows": equal("mean_recall", 1, 100, 0.6, 10),
    "min recall: 10 equal classes of 50 rows": equal("min_recall", 1, 10, 0.7, 50),
    "min recall: 100 equal classes of 25 rows": equal("min_recall", 1, 100, 0.95, 25),
    "min recall: one weak class of 7": Case(
        as_objective("min_recall"), torch.tensor([[0.4] + [0.85] * 6]), 50
    ),
    "worst group: 14 equal cells of 50 rows": equal("worst_group", 2, 7, 0.7, 50),
    "macro F1: 10 classes of 50 rows": equal("macro_f1", 1, 10, 0.7, 50),
    "gap: 2 equal groups": equal(GAP, 2, 2, 0.7, 100),
    "gap: 5 equal groups": equal(GAP, 5, 2, 0.7, 100),
    "gap: 15 points between 2 groups": Case(GAP, torch.tensor([[0.8, 0.9], [0.8, 0.75]]), 100),
    "a user's own minimum: 10 equal classes": equal(
        lambda c: (c.diagonal() / c.sum(1)).min(), 1, 10, 0.7, 50
    ),
}
TIES = {
    "accuracy": equal("accuracy", 1, 2, 0.8, 250),
    "min recall": equal("min_recall", 1, 7, 0.7, 50),
    "macro F1": equal("macro_f1", 1, 10, 0.7, 50),
}


def coverage(case: Case, per_patient: int) -> dict[str, float]:
    bound = bind(case.objective)
    is_gap = case.objective is GAP
    truth = (
        case.recalls[:, 1].max() - case.recalls[:, 1].min()
        if is_gap
        else case.objective(_scored(case))
    )

    def interval(targets: Targets, predicted: Tensor) -> Any:
        if is_gap:
            return score(bound, targets, predicted).constraints[0].interval
        return interval_of(bound, targets, predicted)

    def summary(find: Callable[..., Any], prefix: str = "") -> dict[str, float]:
        ends = [find(*case.draw(per_patient)) for _ in range(int(SETTINGS["draws"]))]
        covered = mean(low - 1e-6 <= float(truth) <= high + 1e-6 for low, high in ends)
        return {
            f"{prefix}coverage": round(covered, 4),
            f"{prefix}width": round(mean(b - a for a, b in ends), 4),
        }

    if per_patient == 1:
        return summary(interval)
    undeclared = summary(
        lambda targets, found: interval(replace(targets, units=None), found), "undeclared_"
    )
    return summary(interval) | undeclared


def ties(case: Case, per_patient: int) -> dict[str, float]:
    """The flattery is measured against one remedy's score, which for a minimum is itself below the truth."""
    bound = bind(case.objective)
    results = []
    for _ in range(int(SETTINGS["draws"])):
        targets, predicted = case.draw(per_patient, int(SETTINGS["remedies"]))
        methods = {str(number): found for number, found in enumerate(predicted)}
        values = {name: score(bound, targets, found).value for name, found in methods.items()}
        best, unpicked = max(values, key=values.__getitem__), mean(values.values())
        found = estimate(bound, targets, methods, best=best, eligible=list(methods))
        results.append(
            (
                len(found.tied) == len(methods) - 1,
                values[best] - unpicked,
                found.estimate - unpicked,
            )
        )
    columns = zip(
        ("all_tied", "best_flatters", "estimate_flatters"), zip(*results, strict=True), strict=True
    )
    return {name: round(mean(column), 4) for name, column in columns}


def _scored(case: Case) -> Tensor:
    return case.truth() if case.objective.needs_groups else case.truth().sum(0)


def main() -> None:
    args = arguments(__doc__, seeds=[1])
    for seed in args.seeds:
        for rows, per_patient in PATIENTS.items():
            for name, case in CASES.items():
                cell(
                    args,
                    "coverage",
                    f"{name} | {rows}",
                    seed,
                    SETTINGS,
                    partial(coverage, case, per_patient),
                )
            for name, case in TIES.items():
                cell(
                    args,
                    "ties",
                    f"{name}, {rows}",
                    seed,
                    SETTINGS,
                    partial(ties, case, per_patient),
                )


if __name__ == "__main__":
    main()
