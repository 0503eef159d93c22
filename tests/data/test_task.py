"""Both tasks against scikit-learn and torch, and the running counts against the whole."""

import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix, multilabel_confusion_matrix
from torch.nn import functional as F

from lightning_fax._data.counts import Counts
from lightning_fax._data.groups import Groups
from lightning_fax._data.targets import FOLDS, Targets
from lightning_fax._data.task import OneClass, Tags, parse_targets

SITES = ["site 10", "site 2", "site 1"]


def drawn(task, rows=120):
    generator = torch.Generator().manual_seed(0)
    labels, logits = (torch.randn(rows, task.num_classes, generator=generator) for _ in range(2))
    sites = [SITES[row * 3 // rows] for row in range(rows)]
    return Targets(task, task.predict(labels), Groups.of(sites)), logits, np.array(sites)


@pytest.mark.parametrize(
    ("task", "oracle"), [(OneClass(4), confusion_matrix), (Tags(4), multilabel_confusion_matrix)]
)
def test_counts_are_scikit_learns_in_each_group_whole_or_batch_by_batch(task, oracle):
    targets, logits, sites = drawn(task)
    predicted = task.predict(logits)
    assert targets.groups.names == ("site 1", "site 2", "site 10")
    expected = [
        oracle(targets.labels[sites == name], predicted[sites == name]).tolist()
        for name in targets.groups.names
    ]
    assert targets.count(predicted).tolist() == expected

    counts = Counts(task)
    for rows in torch.arange(len(targets)).split(32):
        batch = Targets(task, targets.labels[rows], Groups.of(sites[rows].tolist()))
        counts.add(batch, predicted[rows])
    counts.arrange(targets.groups.keys)
    assert counts.confusion.tolist() == expected


def test_the_loss_of_tags_is_the_binary_cross_entropy_of_the_known_labels():
    targets, logits, _ = drawn(Tags(4))
    expected = F.binary_cross_entropy_with_logits(logits, targets.labels.float(), reduction="none")
    targets.labels[0, 0], expected[0, 0] = -1, 0
    torch.testing.assert_close(Tags(4).loss(logits, targets.labels), expected)


@pytest.mark.parametrize("task", [OneClass(4), Tags(4)])
def test_probabilities_are_recognised_and_give_their_logits_back(task):
    _, logits, _ = drawn(task)
    probabilities = task.probabilities(logits)
    assert task.are_probabilities(probabilities) and not task.are_probabilities(logits)
    recovered = task.to_logits(probabilities)
    torch.testing.assert_close(task.centred(recovered), task.centred(logits), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("given", "setting", "kind", "labels"),
    [
        ([2, 0], None, OneClass, [2, 0]),
        ([[0, 1], [1, 0]], None, OneClass, [1, 0]),
        ([[0, 1], [1, 0]], True, Tags, [[0, 1], [1, 0]]),
        ([[1, 1], [float("nan"), 0]], None, Tags, [[1, 1], [-1, 0]]),
        ([[1.0], [float("nan")]], True, OneClass, [1, -1]),
    ],
)
def test_the_targets_and_the_setting_decide_the_task(given, setting, kind, labels):
    task, parsed = parse_targets(given, setting)
    assert (type(task), parsed.tolist()) == (kind, labels)


def test_overlapping_groups_add_up_from_their_combinations():
    groups = Groups.of([("a", "b"), ("a",), (), ("a", "b"), ("b",)])
    assert groups.names == ("a", "b")
    assert groups.add_up(groups.codes.bincount(), 0).tolist() == [3, 3]
    places, members = groups.memberships(torch.arange(5))
    assert [places[members == group].tolist() for group in range(2)] == [[0, 1, 3], [0, 3, 4]]


def test_folds_keep_a_unit_together_and_spread_each_class():
    labels, units = torch.arange(80) // 40, torch.arange(80) // 5
    folds = Targets(OneClass(2), labels, units=units).folds()
    assert (folds.view(-1, 5) == folds[::5, None]).all()
    assert (folds * 2 + labels).bincount().tolist() == [10] * 2 * FOLDS
