"""Rows that a model has learned from are left out of a comparison, and no requirement holds on them."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from lightning_fax import Comparison, Outputs, compare, compare_outputs
from lightning_fax._model import record
from lightning_fax.objectives import AtLeast, Constrained
from tests.support import Data, Net, blobs, confusion_of, same_weights, trainer, weights

pytestmark = pytest.mark.usefixtures("short_searches")

TRAIN, VALIDATION, TEST = (blobs([40] * 3, seed) for seed in range(3))
EASY = Constrained("accuracy", [AtLeast("accuracy", 0.3, confidence=0.95)])


def loaders(train=TRAIN, val=VALIDATION, test=None):
    given = {"train": train, "val": val, "test": test}
    return {split: DataLoader(rows, 50) for split, rows in given.items() if rows is not None}


def copied(rows, number):
    return TensorDataset(*(column[:number].clone() for column in rows.tensors))


def counts(comparison, split="validation"):
    stored = json.loads(json.dumps(comparison.to_dict()))
    return Comparison.from_dict(stored).details.figure("held_out")[split]


class Noisy(Dataset):
    """Augments, so that no two loads are equal."""

    def __init__(self, rows, files=None):
        self.rows, self.files = rows, files

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        inputs, label = self.rows[index]
        return inputs + 3 * torch.randn(6), label


@pytest.mark.parametrize("method", ["offsets", "balanced"])
def test_copies_of_training_and_validation_rows_are_left_out_and_counted(method):
    val = ConcatDataset([copied(TRAIN, 30), VALIDATION])
    test = ConcatDataset([copied(VALIDATION, 7), TEST, copied(TRAIN, 5)])
    found = compare(Net(), loaders(val=val, test=test), EASY, methods=method)
    assert torch.equal(found.validation["as_is"].confusion, confusion_of(Net(), VALIDATION))
    assert torch.equal(found.test["as_is"].confusion, confusion_of(Net(), TEST))
    assert counts(found) == {
        "rows": 150,
        "learned": {"training": 30},
        "left_out": 30,
        "unseeded": False,
    }
    assert counts(found, "test")["learned"] == {"training": 5, "validation": 7}
    assert any("30 of the 150 validation rows" in note for note in found.notes)
    assert found.verdicts[found.best] == "holds"


def test_augmented_rows_are_known_by_their_index_or_their_file(tmp_path):
    whole = Noisy(TRAIN)
    by_index = loaders(Subset(whole, range(80)), Subset(whole, range(70, 120)))
    files = [tmp_path / f"{number}.png" for number in range(120)]
    files[0].touch()
    by_file = loaders(
        Subset(Noisy(TRAIN, files), range(80)), Subset(Noisy(TRAIN, files), range(70, 120))
    )
    for data in (by_index, by_file):
        assert counts(compare(Net(), data, methods="offsets"))["learned"] == {"training": 10}

    # Bare names may stand for the files of two folders.
    names = [file.name for file in files[1:]] + ["last.png"]
    apart = loaders(Noisy(TRAIN, names), Noisy(VALIDATION, names))
    assert counts(compare(Net(), apart, methods="offsets"))["learned"] == {}


def test_a_bare_loader_is_checked_against_the_last_fit():
    model = Net()
    trainer(max_epochs=1, limit_val_batches=0).fit(model, Data(TRAIN))
    val = DataLoader(ConcatDataset([VALIDATION, copied(TRAIN, 9)]), 50)
    assert counts(compare(model, val, methods="offsets"))["learned"] == {"training": 9}


def test_validation_data_that_was_all_trained_on_is_refused_and_such_test_data_is_not_scored():
    with pytest.raises(ValueError, match="learned from 60 of the 60 validation rows"):
        compare(Net(), loaders(val=copied(TRAIN, 60)), methods="offsets")
    found = compare(Net(), loaders(test=copied(VALIDATION, 120)), methods="offsets")
    assert not found.test and counts(found, "test")["left_out"] == 120


def test_patients_of_an_earlier_split_are_left_out():
    patients = {
        "train": np.arange(120) // 2,
        "val": [str(number) for number in np.arange(120) // 2 + 50],
        "test": np.arange(120) // 2 + 105.0,
    }
    patients["test"][-4:] = np.nan
    splits = {"train": TRAIN, "val": VALIDATION, "test": TEST}
    saved = {
        split: Outputs(rows[:][1], logits=rows[:][0][:, :3], keep_together=patients[split])
        for split, rows in splits.items()
    }
    for found in (
        compare(Net(), loaders(**splits), methods="offsets", keep_together=patients),
        compare_outputs(saved["val"], train=saved["train"], test=saved["test"], methods="offsets"),
    ):
        assert counts(found)["learned"] == {"keep_together": 20}
        assert counts(found, "test")["learned"] == {"validation": 10}
        assert found.validation["as_is"].confusion.sum() == 100


@pytest.mark.parametrize("kind", ["features", "logits"])
def test_saved_outputs_that_equal_training_rows_are_left_out(kind):
    def saved(*parts):
        inputs, labels = map(torch.cat, zip(*(part.tensors for part in parts), strict=True))
        return Outputs(labels, **{kind: inputs[:, :3]})

    method = "balanced" if kind == "features" else "offsets"
    val = saved(VALIDATION, copied(TRAIN, 40))
    found = compare_outputs(val, train=saved(TRAIN), methods=method)
    assert counts(found)["learned"] == {"training": 40}


def survey(size, seed, noise):
    """Seven questions with three answers each, so that many people answer alike."""
    draws = torch.Generator().manual_seed(seed)
    answers = torch.randint(3, (size, 7), generator=draws).float()
    labels = answers.sum(1) + noise * torch.randn(size, generator=draws) > 7
    return TensorDataset(answers, labels.long())


@pytest.mark.parametrize("noise", [0, 2])
def test_rows_that_repeat_by_chance_stay_and_copies_of_them_do_not(noise):
    model = nn.Sequential(nn.Linear(7, 16), nn.ReLU(), nn.Linear(16, 2))
    train, val, test = survey(900, 0, noise), survey(300, 1, noise), survey(300, 2, noise)
    assert (torch.cdist(val[:][0], train[:][0]).amin(1) < 0.1).float().mean() > 0.25
    found = compare(model, loaders(train, val, test), methods="balanced")
    assert counts(found)["learned"] == counts(found, "test")["learned"] == {}
    with pytest.raises(ValueError, match="300 of the 300"):
        compare(model, loaders(train, copied(train, 300)), methods="offsets")


def test_rows_that_differ_in_one_measurement_are_no_copies():
    def saved(size, seed):
        answers, labels = survey(size, seed, noise=0).tensors
        return Outputs(labels, features=torch.cat([answers, torch.randn(size, 1) ** 3], 1))

    found = compare_outputs(saved(400, 1), train=saved(1500, 0), methods="balanced")
    assert counts(found)["learned"] == {}


def test_rows_that_were_repeated_before_the_split_are_copies():
    """The training data repeats itself just as much, but a measurement does not do so by chance."""
    twice = TensorDataset(*(column.repeat_interleave(2, 0) for column in TRAIN.tensors))
    order = torch.randperm(240)
    train, val = (TensorDataset(*twice[rows]) for rows in (order[:160], order[160:]))
    shared = int(torch.isin(order[160:] // 2, order[:160] // 2).sum())
    found = compare(Net(), loaders(train, val), methods="offsets")
    assert counts(found)["learned"] == {"training": shared}


def test_a_second_comparison_starts_from_the_head_before_the_first():
    model, data = Net(), loaders(test=TEST)
    compare(model, data, methods="refit").apply(model, "refit")
    refitted = weights(model)
    fresh = Net()
    expected = compare(fresh, data, EASY, methods="offsets")
    for form in (copy.deepcopy(model), nn.Sequential(model.body, model.head), model):
        again = compare(form, data, EASY, methods="offsets")
        assert again.validation == expected.validation and again.test == expected.test
        assert any("earlier `apply`" in note for note in again.notes)
        assert same_weights(weights(model), refitted)
    again.apply(model, "offsets")
    expected.apply(fresh, "offsets")
    assert same_weights(weights(model), weights(fresh))


def test_a_refitted_head_knows_its_rows_from_its_weights_alone():
    def wide():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 24), nn.Linear(24, 3))

    model = wide()
    compare(model, loaders(), methods="refit").apply(model, "refit")
    record._saved.clear()  # as in another process
    loaded = wide()
    loaded.load_state_dict(model.state_dict(), strict=True)
    again = compare(loaded, loaders(test=TEST), EASY, methods="offsets")
    assert set(again.verdicts.values()) == {"not confirmed"}
    assert counts(again)["learned"] == {"tuning": 120} and counts(again, "test")["learned"] == {}
    assert compare(loaded, loaders(val=TEST), EASY, methods="offsets").verdicts["as_is"] == "holds"


def test_a_fall_on_test_data_is_noted_only_beyond_chance():
    def falls(seed, test_signal):
        draws = torch.Generator().manual_seed(seed)
        labels = torch.arange(80) % 2
        val, test = (
            Outputs(labels, logits=torch.randn(80, generator=draws) + signal * (2 * labels - 1))
            for signal in (1.2, test_signal)
        )
        found = compare_outputs(val, "accuracy", test=test, methods="as_is")
        return any("far below" in note for note in found.notes)

    assert falls(0, test_signal=0) and not any(falls(seed, 1.2) for seed in range(40))


def test_a_tuned_head_stays_on_new_rows_and_is_forgotten_with_its_weights():
    model = Net()
    compare(model, loaders(), methods="refit").apply(model, "refit")
    mostly_new = ConcatDataset([TEST, copied(VALIDATION, 20)])
    found = compare(model, loaders(val=mostly_new), methods="offsets")
    assert torch.equal(found.validation["as_is"].confusion, confusion_of(model, TEST))
    assert counts(found)["learned"] == {"tuning": 20}

    # A head that has moved on cannot be taken back, and still knows the rows.
    with torch.no_grad():
        model.head.weight += 0.1 * (Net().head.weight - model.head.weight)
    moved = compare(model, loaders(), EASY, methods="offsets")
    assert set(moved.verdicts.values()) == set(moved.requirements.values()) == {"not confirmed"}

    model.load_state_dict(Net().state_dict())
    reloaded = compare(model, loaders(), EASY, methods="offsets")
    assert reloaded.verdicts["as_is"] == "holds" and counts(reloaded)["learned"] == {}
