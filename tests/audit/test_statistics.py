"""The audit's statistics, against SciPy and against simulations whose truth is known."""

import pytest
import torch
from scipy import stats
from torch.nn import functional as F

from lightning_fax._audit.copies import stand_out
from lightning_fax._audit.inputs import Attribute
from lightning_fax._audit.labels import find_wrong_labels
from lightning_fax._audit.slices import find_slices
from lightning_fax._audit.swaps import Pairs, Pull
from lightning_fax._audit.tables import one_hot_groups
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass


def slices_of(attributes, labels, is_wrong, units=None):
    by_class = F.one_hot(labels).T.bool()
    return find_slices(attributes, by_class, by_class & is_wrong, units)


@pytest.mark.parametrize(
    ("size", "wrong", "total", "all_wrong"),
    [(20, 9, 200, 30), (5, 5, 40, 5), (20_000, 6700, 50_000, 15_000), (50, 30, 60, 31)],
)
def test_the_q_value_is_that_of_fishers_test_over_all_slices(size, wrong, total, all_wrong):
    rows = torch.arange(total)
    is_wrong = (rows < wrong) | (rows >= total - (all_wrong - wrong))
    attributes = [Attribute("inside", rows < size), Attribute("outside", rows >= size)]
    (found,), tested = slices_of(attributes, torch.zeros_like(rows), is_wrong)
    table = [[wrong, size - wrong], [all_wrong - wrong, total - size - all_wrong + wrong]]
    expected = stats.fisher_exact(table, alternative="greater").pvalue
    assert found.slice.q_value == pytest.approx(tested * expected, rel=1e-6)


def test_a_slice_is_found_once_and_chance_is_not():
    labels, members = torch.arange(1200) % 2, torch.rand(200, 1200) < 0.2
    members[1] = members[0] & (torch.rand(1200) < 0.9)
    attributes = [Attribute(str(number), rows) for number, rows in enumerate(members)]
    alarms = sum(bool(slices_of(attributes, labels, torch.rand(1200) < 0.2)[0]) for _ in range(40))
    assert alarms <= 4
    is_wrong = torch.rand(1200) < 0.1 + 0.5 * (members[0] & (labels == 1))
    (first, *rest), tested = slices_of(attributes, labels, is_wrong)
    assert not any(other.slice.name in ("0", "1") for other in rest)
    found = first.slice
    inside = members[int(found.name)] & (labels == 1)
    assert found.name in ("0", "1")
    assert (found.label, found.size, tested) == (1, inside.sum(), 400)
    assert found.error_rate == pytest.approx(float(is_wrong[inside].float().mean()))
    assert found.error_rate_elsewhere == pytest.approx(
        float(is_wrong[~inside & (labels == 1)].float().mean())
    )


def test_attributes_that_are_too_rare_to_test_give_no_slices():
    rows = torch.arange(100)
    assert slices_of([Attribute("rare", rows < 3)], rows % 2, rows < 3) == ([], 0)


def test_the_rows_of_one_patient_count_once():
    units = torch.arange(600) // 10
    attributes = [Attribute(str(k), (torch.rand(60) < 0.3)[units]) for k in range(30)]
    labels, is_wrong = torch.zeros(600, dtype=torch.long), (torch.rand(60) < 0.3)[units]
    assert slices_of(attributes, labels, is_wrong)[0]
    assert not slices_of(attributes, labels, is_wrong, units)[0]


def test_the_interval_of_a_pull_covers_the_truth_when_donors_repeat():
    covered = 0
    for _ in range(300):
        pairs = Pairs(
            torch.randint(500, (400,)), torch.randint(30, (400,)), torch.randint(500, (400,))
        )
        followed = (torch.rand(30) < 0.5)[pairs.donors] & (torch.rand(400) < 0.8)
        low, high = Pull(pairs, followed, torch.rand(400) < 0.1).interval
        covered += low <= 0.3 <= high
    assert covered >= 0.91 * 300


def doubts_about(labels, features, splits=None):
    rows = Outputs.of(Targets(OneClass(int(labels.max()) + 1), labels), features=features)
    return find_wrong_labels(rows, torch.zeros_like(labels) if splits is None else splits)


def test_changed_labels_are_found_and_an_unsure_model_doubts_none():
    true = torch.arange(1500) % 3
    given, features = torch.cat([(true[:60] + 1) % 3, true[60:]]), torch.randn(1500, 8)
    doubts = doubts_about(given, features + 4 * F.one_hot(true, 8))
    assert sum(doubt.row < 60 for doubt in doubts) >= max(52, 0.9 * len(doubts))
    assert all(doubt.suggested == true[doubt.row] for doubt in doubts[:40])
    assert not doubts_about(true, features + F.one_hot(true, 8))
    assert not doubts_about(given, features + F.one_hot(true, 8) / 2)


def test_a_class_that_often_gets_one_other_label_is_found():
    true = torch.arange(1200) % 6
    is_confused = (true == 4) & (torch.rand(1200) < 0.25)
    features = torch.randn(1200, 10) + 5 * F.one_hot(true, 10)
    doubts = doubts_about(true.masked_fill(is_confused, 2), features)
    found = sum(bool(is_confused[doubt.row]) and doubt.suggested == 4 for doubt in doubts)
    assert found >= 0.9 * max(len(doubts), is_confused.sum())


def test_the_right_labels_of_a_shifted_split_are_not_doubted():
    labels, splits = torch.arange(1000) % 2, (torch.arange(1000) >= 850).long()
    features = torch.randn(1000, 3) + 2.5 * labels[:, None] - 3 * splits[:, None]
    assert len(doubts_about(labels, features, splits)) <= 2
    assert len(doubts_about(labels, features)) > 20


def test_a_rare_class_that_the_features_do_not_show_is_not_doubted():
    labels = torch.arange(1000) % 2
    features = torch.randn(1000, 4) + 4 * labels[:, None]
    labels[0] = 1
    labels[1:60:2] = 2
    assert [doubt.row for doubt in doubts_about(labels, features)] == [0]


def test_a_kind_of_sample_that_no_linear_head_can_learn_is_not_doubted():
    features = torch.randn(1500, 3)
    labels = (features[:, 0] > 0).long() ^ (features[:, 1].abs() > 1.8)
    assert len(doubts_about(labels, features)) <= 8  # of about 110 that the head gets wrong


def test_samples_that_are_all_alike_are_no_copies():
    others = 10 + torch.randn(300, 64)
    own = torch.cat([others[7:8] + 0.1 * torch.randn(1, 64), 10 + torch.randn(50, 64)])
    similarities = F.normalize(own) @ F.normalize(others).T
    assert stand_out(similarities.amax(1), similarities, 0.35).tolist() == [0]


def test_one_hot_columns_go_together_and_rare_flags_do_not():
    first, second = F.one_hot(torch.randint(3, (400,))), F.one_hot(torch.randint(4, (400,)))[:, 1:]
    table = torch.column_stack([first * 2.5 - 1, second, torch.randn(400), torch.eye(400)[:, :2]])
    assert one_hot_groups(table) == [[0, 1, 2], [3, 4, 5], [6], [7], [8]]


def test_every_failing_group_is_listed_however_many_there_are(monkeypatch):
    monkeypatch.setattr("lightning_fax._audit.slices._BLOCK", 7 * 4001)
    codes = torch.arange(4001) % 100
    groups = (Attribute(str(code), codes == code, is_group=True) for code in range(100))
    found, tested = slices_of(groups, torch.zeros_like(codes), codes >= 60)
    assert (sorted(int(one.slice.name) for one in found), tested) == ([*range(60, 100)], 100)
    assert all((codes[one.mistakes] == int(one.slice.name)).all() for one in found)
