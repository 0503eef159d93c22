import itertools

import pytest
import torch

from lightning_fax import objectives as o
from lightning_fax._analysis.offsets import moves, search_offsets, useful_offsets
from lightning_fax._analysis.reports import score
from lightning_fax.objectives._constrained import as_objective


def rows(size, total, seed=0, *, signal=2.0, skew=1.0):
    """Return logits that favour the first classes, labels and groups. The second group is the harder."""
    rng = torch.Generator().manual_seed(seed)
    labels, groups = torch.randint(size, (total,), generator=rng), torch.randint(2, (total,), generator=rng)
    logits = torch.randn(total, size, generator=rng) - skew * torch.linspace(0, 2, size)
    logits[range(total), labels] += signal - 0.7 * groups
    return logits, labels, groups


def standing(objective, predicted, labels, groups, size):
    counts = torch.zeros(2, size, size, dtype=torch.long)
    counts.index_put_((groups, labels, predicted), torch.tensor(1), accumulate=True)
    scores = score(objective, counts if objective.needs_groups else counts.sum(0))
    return -round(scores.violation, 9), round(scores.value, 9)


def found(objective, logits, labels, groups, search=search_offsets):
    offsets = search(objective, logits, labels, groups)
    return standing(objective, (logits + offsets).argmax(1), labels, groups, logits.shape[1])


class Cautious(o.MeanRecall):
    def violation(self, confusion):
        return (confusion[:, 1].sum() - 0.2).clamp_min(0)


OBJECTIVES = {
    "mean": "mean_recall",
    "worst group": "worst_group",
    "recall floor": o.Constrained("accuracy", [o.RecallAtLeast(0.9, classes=1)]),
    "precision floor": o.Constrained(o.Recall(1), [o.PrecisionAtLeast(0.9, classes=1)]),
    "each group": o.Constrained("accuracy", [o.RecallAtLeast(0.7, classes=1, groups="each", confidence=0.8)]),
    "gap": o.Constrained("accuracy", [o.GapAtMost(o.Recall(1), 0.03)]),
    "out of reach": o.Constrained("accuracy", [o.RecallAtLeast(0.99)]),
    "prior": o.AtPrior("macro_f1", {1: 0.05}),
    "function": lambda c: c.trace() - 3 * c[1, 0],
    "no gradient": lambda c: c.numpy().trace() - (c[1, 0].item() > 0.02),
    "python floats": lambda c: float(c[1, 1]) / float(c[:, 1].sum()) + float(c[1, 1]),
    "subclass": Cautious(),
}


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("ties", [False, True])
def test_two_classes_get_the_best_of_all_thresholds(name, ties, monkeypatch):
    objective, (logits, labels, groups) = as_objective(OBJECTIVES[name]), rows(2, 120)
    if ties:
        logits = (2 * logits).round()
        monkeypatch.setattr(moves, "CHUNK", 32)
        monkeypatch.setattr("lightning_fax._analysis.offsets.rows.CHUNK", 32)
    margins = logits[:, 1] - logits[:, 0]
    thresholds = [-99, *margins.unique()[: -1 if name == "python floats" else None]]  # its last divides by zero
    best = max(standing(objective, (margins > t).long(), labels, groups, 2) for t in thresholds)
    assert found(objective, logits, labels, groups) == best


def test_the_threshold_lies_midway_between_two_samples():
    logits = torch.tensor([[0.0, -5], [0, -4], [0, -2], [0, 1]])
    assert search_offsets(o.Accuracy(), logits, torch.tensor([0, 0, 1, 1])).tolist() == [0, 3]
    assert not search_offsets(o.Accuracy(), logits, torch.tensor([0, 0, 0, 1])).any()


@pytest.mark.parametrize("name", ["mean", "worst group", "recall floor", "each group", "function", "no gradient"])
def test_three_classes_come_near_a_grid_search(name):
    objective, (logits, labels, groups) = as_objective(OBJECTIVES[name]), rows(3, 400)
    grid = itertools.product([0], torch.linspace(0, 4, 13), torch.linspace(0, 4, 13))
    best = max(standing(objective, (logits + torch.tensor(p)).argmax(1), labels, groups, 3) for p in grid)
    violation, value = found(objective, logits, labels, groups)
    assert violation == best[0] == 0
    assert value > best[1] - 0.015


def test_floors_on_forty_classes_are_met_where_the_true_offsets_meet_them():
    logits, labels, groups = rows(40, 2000, signal=3.5, skew=2)
    fair = (logits + torch.linspace(0, 4, 40)).argmax(1)
    floor = standing(o.WorstGroup(), fair, labels, groups, 40)[1]
    objective = o.Constrained("accuracy", [o.RecallAtLeast(floor, groups="each")])
    with torch.inference_mode():
        assert found(objective, logits.clone(), labels.clone(), groups) >= standing(objective, fair, labels, groups, 40)


def test_offsets_are_kept_for_a_gain_or_a_floor_and_not_for_noise():
    assert useful_offsets(o.MeanRecall(), *rows(10, 600)).any()
    already_best = rows(20, 400, skew=0)
    assert search_offsets(o.MeanRecall(), *already_best).any()
    assert not useful_offsets(o.MeanRecall(), *already_best).any()
    assert found(OBJECTIVES["recall floor"], *already_best, useful_offsets)[0] == 0


def test_masked_classes_low_precision_and_a_class_with_no_rows():
    logits, labels, _ = rows(4, 300)
    logits[::7, 0], kept = -torch.inf, labels != 2
    offsets = search_offsets(o.MinRecall(), logits[kept].bfloat16(), labels[kept])
    assert offsets.isfinite().all()
    assert offsets[2] == 0 < offsets[3]
    assert not search_offsets(o.Accuracy(), logits[:, 1:3], 0 * labels).any()
    with pytest.raises(ValueError, match="NaN"):
        search_offsets(o.MinRecall(), logits * torch.nan, labels)
    with pytest.raises(ValueError, match="group_key"):
        search_offsets(o.WorstGroup(), logits, labels)
