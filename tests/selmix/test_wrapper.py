"""The forms of data that SelMix takes, and its pool."""

from collections import namedtuple

import pytest
import torch
from torch.utils import data as d

from lightning_fax import SelMixDataModule, fine_tune_head, objectives
from lightning_fax._data.columns import labels_in
from lightning_fax._util import limits
from tests.support import TRAIN_COUNTS, Data, Net, Seen, blobs, same_weights, tune, weights

TRAIN = blobs(TRAIN_COUNTS)
POOL = blobs([20] * 3, seed=5)
Sample = namedtuple("Sample", "x y")


def rows_in(inputs, table):
    """Return, for each input, its row in ``table``, or -1."""
    matches = (inputs[:, None] == table).all(2)
    return matches.float().argmax(1).where(matches.any(1), -1)


class OwnSampler:
    """Gives 30 of the first 80 rows an epoch, without end if asked."""

    def __init__(self, endless=False):
        self.endless = endless

    def __iter__(self):
        yield from torch.randint(80, (30,)).tolist()
        while self.endless:
            yield int(torch.randint(80, ()))


@pytest.mark.parametrize(
    "sampler",
    [
        d.SubsetRandomSampler(range(80)),
        d.WeightedRandomSampler([1] * 80 + [0] * 76, 50),
        list(range(80)),
        OwnSampler(),
        OwnSampler(endless=True),
    ],
)
def test_held_out_rows_are_never_drawn(sampler):
    tune(Net(), Data(sampler=sampler), seen := Seen(), sampling=torch.ones_like)
    rows = rows_in(seen.inputs(), TRAIN.tensors[0])
    assert 0 <= rows.min() < rows.max() < 80
    assert len(rows.unique()) > 45


class Stream(d.IterableDataset):
    def __iter__(self):
        return iter(TRAIN)


class Exposing(d.Dataset):
    def __init__(self, targets):
        self.targets, self.loads = targets, 0

    def __len__(self):
        return len(TRAIN)

    def __getitem__(self, index):
        self.loads += 1
        return TRAIN[index]


def sorting(samples):
    return d.default_collate(sorted(samples, key=lambda sample: float(sample[0][5])))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Data(sampler=(key for key in [(0, 32)])), r"keys such as \(0, 32\)"),
        (Data(Stream()), "Stream is an IterableDataset"),
        (Data(collate_fn=sorting), "reorders the samples"),
        (Data(collate_fn=sorting, num_workers=1), "^`collate_fn` reorders the samples"),
        (Data(Exposing(TRAIN.tensors[1].roll(1))), "not its samples' labels"),
    ],
)
def test_loaders_that_would_be_silently_wrong(data, message):
    with pytest.raises(ValueError, match=message):
        tune(Net(), data)


@pytest.mark.parametrize("split", ["train", "val"])
def test_an_absent_class_is_masked(split):
    with pytest.warns(
        UserWarning, match=f"The {split}[a-z]* data has no sample of 1 of the head's 3 classes"
    ):
        selmix = tune(Net(), Data(**{split: blobs([50, 0, 50])}), seen := Seen())
    assert selmix.pair_distribution[::2, ::2].sum() == pytest.approx(1)
    assert 1 not in torch.cat([y for _, y in seen.train])


def test_exposed_labels_load_no_sample():
    labels = TRAIN.tensors[1]
    base = Exposing(labels.tolist())
    nested = d.ConcatDataset([d.Subset(d.Subset(base, range(10, 50)), [3, 1]), TRAIN, base])
    assert torch.equal(labels_in(nested, 1), torch.cat([labels[[13, 11]], labels, labels]))
    base.target_transform = lambda label: 2 - label
    assert torch.equal(labels_in(base, 1), 2 - labels)
    assert base.loads == 0


def test_other_labels_take_one_pass_with_a_bar(capsys):
    hidden, given, expected = Exposing(None), Exposing(None), tune(Net()).report
    assert tune(Net(), Data(hidden)).report == expected
    assert tune(Net(), Data(given), wrapper={"labels": TRAIN.tensors[1]}).report == expected
    steps = 16 * 16  # 15 steps, and the check of the rows
    search_for_copies = len(TRAIN) + 2 * 16  # it first looks for random augmentation
    assert given.loads == steps + search_for_copies
    assert hidden.loads == given.loads + len(TRAIN)
    assert capsys.readouterr().err.count("Reading labels:   0%") == 1


def test_named_tuples_and_one_hot_targets():
    expected = tune(Net()).report
    named = Data(*([Sample(*sample) for sample in split] for split in (TRAIN, Data().val_set)))
    assert tune(Net(), named, wrapper={"input_key": "x", "target_key": "y"}).report == expected
    one_hot = d.TensorDataset(TRAIN.tensors[0], torch.eye(3)[TRAIN.tensors[1]])
    assert tune(Net(), Data(one_hot)).report == expected


def test_partners_get_every_target_of_their_anchor():
    class TwoTargets(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[:2], batch_idx)

    data = Data(d.TensorDataset(*TRAIN.tensors, torch.arange(len(TRAIN))))
    tune(TwoTargets(), data, seen := Seen(), wrapper={"target_key": (1, 2)})
    x, _, extra = seen.train[0]
    assert torch.equal(extra, rows_in(x[::2], TRAIN.tensors[0]).repeat_interleave(2))


def test_partners_come_from_the_pool_by_the_models_own_labels():
    def partner_of_class_two(gain):
        return torch.tensor([[0, 0, 1], [0, 0, 0], [0, 0, 0]])

    pool, seen = POOL.tensors[0], Seen()
    tune(
        Net(),
        None,
        seen,
        sampling=partner_of_class_two,
        wrapper={"unlabeled": POOL, "batch_size": 64},
    )
    taken_for_two = (Net().eval()(pool).argmax(1) == 2).nonzero()[:, 0]
    assert set(taken_for_two.tolist()) != set((POOL.tensors[1] == 2).nonzero()[:, 0].tolist())
    assert set(rows_in(seen.inputs(0)[1::2], pool).tolist()) == set(taken_for_two.tolist())
    assert (TRAIN.tensors[1][rows_in(seen.inputs()[::2], TRAIN.tensors[0])] == 0).all()


def test_pseudo_labels_are_refreshed_as_often_as_asked():
    def counted(model, batch):
        passes.append(model.current_epoch) if len(batch[0]) == 5 else None
        return model(batch[0])

    passes = []
    tune(
        Net(),
        forward=counted,
        pseudo_label_every=2,
        wrapper={"unlabeled": POOL.tensors[0][:5]},
        options={"max_epochs": 5},
    )
    assert passes == [0, 1, 3]


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.slow
def test_the_pools_own_labels_never_matter(cached):
    def tuned(pool):
        model = Net()
        if cached:
            fine_tune_head(
                model,
                SelMixDataModule(Data(), unlabeled=pool),
                "min_recall",
                steps=100,
                offsets=False,
            )
        else:
            tune(model, wrapper={"unlabeled": pool})
        return weights(model)

    x, y = POOL.tensors
    bare = tuned(x)
    for pool in (
        POOL,
        d.TensorDataset(x, 2 - y),
        d.TensorDataset(x),
        [(row, "unknown") for row in x],
        [(row, None) for row in x],
    ):
        assert same_weights(tuned(pool), bare)
    assert not same_weights(tuned(None), bare)


def test_pseudo_labels_come_from_the_modules_own_step():
    class Flipping(Net):
        def validation_step(self, batch, batch_idx):
            self(batch[0].flip(1))

    selmix = tune(Flipping(), wrapper={"unlabeled": POOL}, pseudo_label_every=9)
    assert torch.equal(
        selmix.state_dict()["pseudo_labels"], Net().eval()(POOL.tensors[0].flip(1)).argmax(1)
    )


def test_limits():
    with pytest.raises(ValueError, match="the limit is 100,000,000"):
        SelMixDataModule(Data(), unlabeled=range(limits.MAX_POOL + 1))
    with pytest.raises(ValueError, match="the limit is 25,000"):
        tune(Net(classes=limits.MAX_CLASSES + 1))


@pytest.mark.parametrize("label", [-100, -1])
def test_training_rows_with_a_negative_label_are_never_drawn(label):
    x, y = blobs([40, 40, 40]).tensors
    x[::2, 5], y[::2] = 99, label
    tune(Net(), Data(d.TensorDataset(x, y)), seen := Seen())
    assert len(seen.inputs()) and not (seen.inputs()[:, 5] == 99).any()


class Shifting(Net):
    """Its data numbers the classes from -1."""

    def training_step(self, batch, batch_idx):
        return super().training_step([batch[0], batch[1] + 1], batch_idx)

    def validation_step(self, batch, batch_idx):
        super().validation_step([batch[0], batch[1] + 1], batch_idx)


def test_a_class_that_is_numbered_minus_one_is_refused():
    x, y = blobs([40, 40]).tensors
    with pytest.raises(ValueError, match="-1 seems to be a class"):
        tune(Net(2), Data(d.TensorDataset(x, 2 * y - 1), d.TensorDataset(x, y)))
    x, y = blobs([40, 40, 40]).tensors
    shifted = d.TensorDataset(x, y - 1)
    with pytest.raises(ValueError, match="renumber the labels in the data"):
        tune(Shifting(), Data(shifted, shifted))


def test_repeating_each_patients_row_does_not_narrow_the_callbacks_margin():
    floor = objectives.RecallAtLeast(0.7, classes=2)
    objective = objectives.Constrained("accuracy", [floor])
    once = blobs([60, 60, 60], 1)
    repeated = d.TensorDataset(*(part.repeat_interleave(5, 0) for part in once.tensors))
    patients = {"keep_together": {"val": torch.arange(900) // 5}}

    def margin(rows, wrapper=None):
        (check,) = tune(
            Net(), Data(val=rows), objective=objective, wrapper=wrapper
        ).report.start.constraints
        return check.observed - check.bound

    assert margin(repeated, patients) >= 0.95 * margin(once) > 1.5 * margin(repeated)
