"""What a user would tune by hand on a real task. Each peer gives logits for the validation and the test data."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import make_scorer
from sklearn.model_selection import TunedThresholdClassifierCV
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn import functional as F

from benchmarks._heads import first_stage
from benchmarks._real_tasks import Split, Task
from lightning_fax import Outputs, Scores
from lightning_fax._compare.offsets import search_offsets
from lightning_fax._data.groups import Groups
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass
from lightning_fax._scoring.score import score
from lightning_fax.objectives._binding import bind

CS = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 1.0)
STRENGTHS = [tenths / 10 for tenths in range(21)]


class Logits(NamedTuple):
    validation: Tensor
    test: Tensor

    def shifted(self, offsets: Tensor) -> "Logits":
        return Logits(self.validation + offsets, self.test + offsets)


class Judge:
    """One objective on one task."""

    def __init__(self, task: Task, objective: Any) -> None:
        self.task = task
        counts = task.train.labels.bincount()
        self.objective = bind(objective, self.targets(task.validation), train_counts=counts)

    def targets(self, split: Split) -> Targets:
        classes = OneClass(len(self.task.classes), tuple(self.task.classes))
        groups = None
        if self.task.group_names:
            groups = replace(Groups.from_keys(self.task.group_names), codes=split.groups)
        return Targets(classes, split.labels, groups)

    def scores(self, split: Split, predicted: Tensor) -> Scores:
        return score(self.objective, self.targets(split), predicted)

    def rank(self, logits: Logits) -> tuple[float, float]:
        found = self.scores(self.task.validation, logits.validation.argmax(1))
        return -found.violation, found.value

    def best(self, candidates: Iterable[Logits]) -> Logits:
        return max(candidates, key=self.rank)

    def offsets(self, logits: Logits) -> Tensor:
        outputs = Outputs.of(self.targets(self.task.validation), logits.validation)
        return search_offsets(self.objective, outputs)

    def with_offsets(self, logits: Logits) -> Logits:
        return logits.shifted(self.offsets(logits))

    def result(self, logits: Logits) -> dict[str, float]:
        return {
            **figures(self.scores(self.task.test, logits.test.argmax(1))),
            "met": self.rank(logits)[0] == 0,
        }


def figures(scores: Scores) -> dict[str, Any]:
    found = {name: round(getattr(scores, name), 5) for name in ("value", "violation", "accuracy")}
    return found | (
        {"recalls": scores.recall.round(decimals=3).tolist()} if len(scores.recall) <= 10 else {}
    )


class Peers:
    """The fits that no objective changes."""

    def __init__(self, task: Task, seed: int) -> None:
        self.task, self._seed = task, seed
        self._scaler = StandardScaler().fit(task.train.features)
        self._refits: dict[float, Logits] = {}

    def of_head(self, head: torch.nn.Linear) -> Logits:
        return Logits(
            head(self.task.validation.features).detach(), head(self.task.test.features).detach()
        )

    @cached_property
    def head(self) -> torch.nn.Linear:
        return first_stage(self.task.train, self._seed)

    @cached_property
    def plain(self) -> Logits:
        return self.of_head(self.head)

    def adjusted(self) -> list[Logits]:
        return [
            self.plain.shifted(-strength * self.task.train.labels.bincount().log())
            for strength in STRENGTHS
        ]

    def scaled(self, split: Split) -> np.ndarray:
        return self._scaler.transform(split.features).astype("float32")

    def path(self, split: Split, strata: Tensor, cs: Iterable[float] = CS) -> dict[float, Logits]:
        """scikit-learn's LogisticRegression at each C, on standardised features, with ``strata`` weighted equally."""
        weights = (len(strata) / len(strata.unique()) / strata.bincount()[strata]).numpy()
        model, features, found = (
            LogisticRegression(warm_start=True, max_iter=200),
            self.scaled(split),
            {},
        )
        for c in cs:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                model.set_params(C=c).fit(features, split.labels.numpy(), weights)
            found[c] = self.of_estimator(model, "decision_function")
        return found

    def of_estimator(self, model: Any, method: str = "predict") -> Logits:
        found = (
            getattr(model, method)(self.scaled(split))
            for split in (self.task.validation, self.task.test)
        )
        values = [
            torch.tensor(part, dtype=torch.float32) - 0.5 * (method == "predict") for part in found
        ]
        return Logits(
            *(F.pad(part[:, None], (1, 0)) if part.ndim == 1 else part for part in values)
        )

    @cached_property
    def class_weighted(self) -> dict[float, Logits]:
        return self.path(self.task.train, self.task.train.labels)

    def refitted(self, c: float) -> Logits:
        """The same, on training and validation rows together."""
        if c not in self._refits:
            both = Split(
                *map(torch.cat, zip(self.task.train[:2], self.task.validation[:2], strict=True))
            )
            self._refits[c] = self.path(both, both.labels, [c])[c]
        return self._refits[c]

    def tuned_threshold(self, judge: Judge, c: float) -> Logits:
        def merit(labels: np.ndarray, predicted: np.ndarray) -> float:
            found = judge.scores(self.task.validation, torch.tensor(predicted).long())
            return -found.violation if found.violation else found.value

        train, validation = self.task.train, self.task.validation
        fitted = LogisticRegression(C=c, max_iter=200).fit(
            self.scaled(train), train.labels.numpy()
        )
        tuned = TunedThresholdClassifierCV(
            fitted, scoring=make_scorer(merit), thresholds=500, cv="prefit", refit=False
        )
        return self.of_estimator(tuned.fit(self.scaled(validation), validation.labels.numpy()))
