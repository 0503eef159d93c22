import itertools
from dataclasses import replace

import pytest
import torch
from sklearn.metrics import recall_score

from lightning_fax import Outputs
from lightning_fax import objectives as o
from lightning_fax._compare.offsets import correct_rounding, moves, search_offsets, useful_offsets
from lightning_fax._data.groups import Groups
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass
from lightning_fax._model.head import Head
from lightning_fax._scoring.score import score
from lightning_fax.objectives._binding import bind
from lightning_fax.objectives._constrained import as_objective


def rows(size, total, seed=0, *, signal=2.0, skew=1.0):
    """Return logits that favour the first classes, labels and groups. The second group is the harder."""
    rng = torch.Generator().manual_seed(seed)
    labels, groups = (
        torch.randint(size, (total,), generator=rng),
        torch.randint(2, (total,), generator=rng),
    )
    logits = torch.randn(total, size, generator=rng) - skew * torch.linspace(0, 2, size)
    logits[range(total), labels] += signal - 0.7 * groups
    return logits, labels, groups


def targets_of(labels, groups, size, units=None):
    if groups is not None:
        groups = replace(Groups.from_keys(["0", "1"]), codes=groups)
    return Targets(OneClass(size), labels, groups, units)


def standing(objective, predicted, labels, groups, size):
    scores = score(bind(objective), targets_of(labels, groups, size), predicted)
    return -round(scores.violation, 9), round(scores.value, 9)


def searched(objective, logits, labels, groups=None):
    targets = targets_of(labels, groups, logits.shape[1])
    return search_offsets(bind(objective, targets), Outputs.of(targets, logits))


def found(objective, logits, labels, groups, search=searched):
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
    "each group": o.Constrained(
        "accuracy", [o.RecallAtLeast(0.7, classes=1, groups="each", confidence=0.8)]
    ),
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
@pytest.mark.slow
def test_two_classes_get_the_best_of_all_thresholds(name, ties, monkeypatch):
    objective, (logits, labels, groups) = as_objective(OBJECTIVES[name]), rows(2, 120)
    if ties:
        logits = (2 * logits).round()
        monkeypatch.setattr(moves, "CHUNK", 32)
        monkeypatch.setattr("lightning_fax._compare.offsets.space.CHUNK", 32)
    margins = logits[:, 1] - logits[:, 0]
    thresholds = [
        -99,
        *margins.unique()[: -1 if name == "python floats" else None],
    ]  # its last divides by zero
    best = max(standing(objective, (margins > t).long(), labels, groups, 2) for t in thresholds)
    assert found(objective, logits, labels, groups) == best


def test_the_threshold_lies_midway_between_two_samples():
    logits = torch.tensor([[0.0, -5], [0, -4], [0, -2], [0, 1]])
    assert searched(o.Accuracy(), logits, torch.tensor([0, 0, 1, 1])).tolist() == [0, 3]
    assert not searched(o.Accuracy(), logits, torch.tensor([0, 0, 0, 1])).any()


@pytest.mark.parametrize(
    "name", ["mean", "worst group", "recall floor", "each group", "function", "no gradient"]
)
@pytest.mark.slow
def test_three_classes_come_near_a_grid_search(name):
    objective, (logits, labels, groups) = as_objective(OBJECTIVES[name]), rows(3, 400)
    grid = itertools.product([0], torch.linspace(0, 4, 13), torch.linspace(0, 4, 13))
    best = max(
        standing(objective, (logits + torch.tensor(p)).argmax(1), labels, groups, 3) for p in grid
    )
    violation, value = found(objective, logits, labels, groups)
    assert violation == best[0] == 0
    assert value > best[1] - 0.015


def test_floors_on_forty_classes_are_met_where_the_true_offsets_meet_them():
    logits, labels, groups = rows(40, 2000, signal=3.5, skew=2)
    fair = (logits + torch.linspace(0, 4, 40)).argmax(1)
    floor = standing(o.WorstGroup(), fair, labels, groups, 40)[1]
    objective = o.Constrained("accuracy", [o.RecallAtLeast(floor, groups="each")])
    with torch.inference_mode():
        assert found(objective, logits.clone(), labels.clone(), groups) >= standing(
            objective, fair, labels, groups, 40
        )


def useful(objective, logits, labels, groups=None, units=None, before=None, **options):
    before = recalls(logits, labels) if before is None else before
    targets = targets_of(labels, groups, logits.shape[1], units)
    outputs = Outputs.of(targets, logits)
    return useful_offsets(bind(objective, targets), outputs, before, **options).offsets


def recalls(logits, labels):
    return torch.tensor(recall_score(labels, logits.argmax(1), average=None))


def test_offsets_are_kept_for_a_gain_or_a_floor_and_not_for_noise():
    assert useful(o.MeanRecall(), *rows(10, 600)).any()
    already_best = rows(20, 400, skew=0)
    assert searched(o.MeanRecall(), *already_best).any()
    assert not useful(o.MeanRecall(), *already_best).any()
    assert found(OBJECTIVES["recall floor"], *already_best, useful)[0] == 0


def test_shrunk_offsets_beat_free_ones_on_new_rows():
    (logits, labels, _), (new_logits, new_labels, _) = (
        rows(30, 450, signal=2.5),
        rows(30, 30_000, 1, signal=2.5),
    )
    none, shrunk, free = (
        recalls(new_logits + offsets, new_labels).mean()
        for offsets in (
            0,
            useful(o.MeanRecall(), logits, labels),
            searched(o.MeanRecall(), logits, labels),
        )
    )
    assert shrunk > max(none, free) + 0.005


def test_copies_of_a_row_do_not_vouch_for_each_other():
    logits, labels, _ = (part.repeat_interleave(8, 0) for part in rows(20, 200, skew=0))
    assert useful(o.MeanRecall(), logits, labels).any()
    assert not useful(o.MeanRecall(), logits, labels, units=torch.arange(1600) // 8).any()


def test_a_floor_moves_only_its_own_class_and_no_further_than_it_must():
    logits, labels, _ = rows(6, 600, signal=3, skew=0)
    objective = o.Constrained("accuracy", [o.RecallAtLeast(0.95, classes=1, confidence=None)])
    offsets = useful(objective, logits, labels, only_floors=True)
    assert offsets.nonzero().tolist() == [[1]]
    assert 0.95 <= recalls(logits + offsets, labels)[1] < 0.95 + 1 / (labels == 1).sum()


@pytest.mark.parametrize(("size", "is_kept"), [(40, True), (4000, False)])
@pytest.mark.slow
def test_a_floor_gives_up_another_class_only_for_a_real_gain(size, is_kept):
    """Class 2 looks much like class 1, which has the floor. The logits are the true log posteriors."""
    labels = torch.arange(3).repeat_interleave(torch.tensor([10, 4, 3]) * size)
    means = torch.tensor([[0.0, 0], [1.5, 0], [1.7, 0.8]])
    points = means[labels] + torch.randn(
        len(labels), 2, generator=torch.Generator().manual_seed(0)
    )
    logits = labels.bincount().log() - torch.cdist(points, means) ** 2 / 2
    objective = o.Constrained("accuracy", [o.RecallAtLeast(0.88, classes=1, confidence=None)])
    free, kept = (
        recalls(logits + f(objective, logits, labels), labels) for f in (searched, useful)
    )
    assert min(free[1], kept[1]) >= 0.88
    assert free[2] < 0.1 < 0.3 < recalls(logits, labels)[2]
    assert (kept[2] > 0.1) == is_kept


def test_masked_classes_low_precision_and_a_class_with_no_rows():
    logits, labels, _ = rows(4, 300)
    logits[::7, 0], kept = -torch.inf, labels != 2
    offsets = searched(o.MinRecall(), logits[kept].bfloat16(), labels[kept])
    assert offsets.isfinite().all()
    assert offsets[2] == 0 < offsets[3]
    assert not searched(o.Accuracy(), logits[:, 1:3], 0 * labels).any()
    with pytest.raises(ValueError, match="NaN"):
        searched(o.MinRecall(), logits * torch.nan, labels)
    with pytest.raises(ValueError, match="group_key"):
        searched(o.WorstGroup(), logits, labels)


@pytest.mark.parametrize(("pushes", "is_met"), [(1, False), (8, True)])
def test_offsets_that_rounding_has_undone_are_pushed_until_the_floor_holds(pushes, is_met):
    """The model keeps only whole numbers in its bias, and the floor needs an offset of about 0.2."""
    logits = torch.stack([torch.zeros(100), torch.linspace(-0.7, 0.7, 100)], 1)
    targets = targets_of((logits[:, 1] > -0.2).long(), None, 2)
    objective = bind(o.Constrained("accuracy", [o.RecallAtLeast(1.0, classes=1)]), targets)
    measured = []

    def measure(head):
        measured.append(head)
        return Outputs.of(targets, logits + head.bias.round())

    start = Head.unchanged(logits)
    head, outputs = correct_rounding(objective, start, measure, torch.ones(2), pushes)
    assert len(measured) == 1 + pushes
    assert (recalls(outputs.logits, targets.labels)[1] == 1) == is_met
    assert (head is start) != is_met
