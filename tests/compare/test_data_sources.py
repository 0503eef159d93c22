"""`compare` reads whatever data a Trainer reads, and reads the right split."""

import itertools

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset

from lightning_fax import SelMixDataModule, compare, fine_tune_head
from lightning_fax._model import reading
from tests.support import TRAIN_COUNTS, VAL_COUNTS, Data, Net, blobs, confusion_of

pytestmark = pytest.mark.usefixtures("short_searches")

TRAIN, VALIDATION, TEST = blobs(TRAIN_COUNTS), blobs(VAL_COUNTS, 1), blobs([20, 30, 40], 2)
METHODS = ["logit_adjustment", "balanced"]


class Stream(IterableDataset):
    def __init__(self, dataset, endless=False):
        self.dataset, self.endless = dataset, endless

    def __iter__(self):
        return itertools.cycle(self.dataset) if self.endless else iter(self.dataset)


class Backwards(Sampler):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return reversed(range(self.size))


LOADERS = {
    "stream": lambda rows: DataLoader(Stream(rows), 32),
    "ready-made": lambda rows: DataLoader(
        list(zip(*(t.split(32) for t in rows.tensors), strict=True)), None
    ),
    "shuffled and dropping": lambda rows: DataLoader(rows, 32, shuffle=True, drop_last=True),
    "own sampler": lambda rows: DataLoader(rows, 32, sampler=Backwards(len(rows))),
}


def data_of(make, train=TRAIN, validation=VALIDATION, **options):
    return SelMixDataModule.from_loaders(
        train and make(train), make(validation), make(TEST), **options
    )


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.slow
def test_every_kind_of_loader_gives_each_sample_once(kind):
    found = compare(model := Net(), data_of(LOADERS[kind]), methods=METHODS)
    assert torch.equal(found.validation["as_is"].confusion, confusion_of(model, VALIDATION))
    assert found.rule().about["samples"] == {
        "training": len(TRAIN),
        "validation": len(VALIDATION),
        "test": len(TEST),
    }
    found.apply(model, "balanced")
    assert torch.equal(found.test["balanced"].confusion, confusion_of(model, TEST))


@pytest.mark.slow
def test_a_stream_serves_selmix_and_the_class_counts():
    data = data_of(LOADERS["stream"])
    report = fine_tune_head(Net(), data, "min_recall", steps=50, verbose=False)
    assert report.best.value > report.start.value
    streamed, indexed = (
        compare(Net(), given, methods="logit_adjustment") for given in (data, Data())
    )
    assert streamed.offsets == indexed.offsets and any(indexed.offsets["logit_adjustment"])


def test_an_endless_training_stream_is_cut_off(monkeypatch):
    monkeypatch.setattr(reading, "MOST_STREAMED", 320)
    data = SelMixDataModule.from_loaders(
        DataLoader(Stream(TRAIN, endless=True), 32), DataLoader(VALIDATION, 32)
    )
    assert "Only the first 320 rows of the training stream" in str(
        compare(Net(), data, methods="balanced")
    )


@pytest.mark.slow
def test_validation_data_alone_is_enough():
    found = compare(model := Net(), data_of(lambda rows: DataLoader(rows, 32), train=None))
    assert list(found.validation) == ["as_is", "offsets", "dfr"]
    assert "There is no training data." in str(found)
    found.apply(model)
    assert torch.equal(found.test[found.best].confusion, confusion_of(model, TEST))
    assert found.test[found.best].value > found.test["as_is"].value + 0.05


class Ignoring(Net):
    def validation_step(self, batch, batch_idx):
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1], ignore_index=self.ignored))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("ignored", [-100, 255])
@pytest.mark.slow
def test_rows_that_the_loss_ignores_are_left_out_and_counted(ignored, method):
    def marked(rows):
        x, y = rows.tensors
        return TensorDataset(x, y.masked_fill(torch.arange(len(y)) % 10 == 0, ignored))

    model = Ignoring()
    model.ignored = ignored
    found = compare(model, Data(marked(TRAIN), marked(VALIDATION)), methods=method)
    labelled = TensorDataset(
        *(part[torch.arange(len(VALIDATION)) % 10 > 0] for part in VALIDATION.tensors)
    )
    assert torch.equal(found.validation["as_is"].confusion, confusion_of(model, labelled))
    assert "17 rows of the validation data" in str(
        found
    ) and "16 rows of the training data" in str(found)


class OneAttribute(LightningDataModule):
    def setup(self, stage):
        self.train_set, self.held_out = (None, TEST) if stage == "test" else (TRAIN, VALIDATION)

    def train_dataloader(self):
        return DataLoader(self.train_set, 32)

    def val_dataloader(self):
        return DataLoader(self.held_out, 32)

    test_dataloader = val_dataloader


def test_each_split_is_read_after_its_own_setup_and_the_data_is_handed_back():
    data, groups = OneAttribute(), {"val": ["a"] * len(VALIDATION), "test": ["b"] * len(TEST)}
    found = compare(model := Net(), SelMixDataModule(data, groups=groups), methods=METHODS)
    assert torch.equal(found.validation["as_is"].confusion, confusion_of(model, VALIDATION))
    assert torch.equal(found.test["as_is"].confusion, confusion_of(model, TEST))
    assert list(found.test["as_is"].groups) == ["b"]
    assert data.val_dataloader().dataset is VALIDATION and data.train_set is TRAIN


def test_a_test_loader_of_none_is_no_test_data():
    data = Data()
    data.test_dataloader = lambda: None
    assert compare(Net(), data, methods="offsets").test == {}


def patients(number, copies, spread):
    labels = torch.arange(number) % 2
    inputs = torch.randn(number, 200)
    inputs[:, 0] += 2.4 * labels - 1.2
    inputs, labels, who = (
        part.repeat_interleave(copies, 0) for part in (inputs, labels, torch.arange(number))
    )
    return TensorDataset(
        inputs + spread * torch.randn_like(inputs) * (torch.arange(200) > 0), labels, who
    )


def true_model():
    model = nn.Linear(200, 2)
    model.load_state_dict(
        {
            "weight": torch.eye(2, 200).flip(0) * torch.tensor([[0.0], [2.0]]),
            "bias": torch.zeros(2),
        }
    )
    return model


@pytest.mark.parametrize("given", ["key", "list", "list, shuffled", "attribute"])
@pytest.mark.slow
def test_the_rows_of_one_patient_share_a_fold(given):
    """The rows are too far apart to be found as copies, and near enough for a refit to know the patient."""
    train, validation = patients(60, 1, 0), patients(60, 8, 0.9)
    train.tensors[2].add_(60)
    loaders = DataLoader(train, 100), DataLoader(validation, 100, shuffle="shuffled" in given)
    by_row = compare(true_model(), SelMixDataModule.from_loaders(*loaders), methods="refit")
    who = [f"patient {number}" for number in validation.tensors[2].tolist()]
    validation.keep_together = who if given == "attribute" else None
    declared = {"key": 2, "attribute": None}.get(given, {"val": who})
    found = compare(
        true_model(),
        SelMixDataModule.from_loaders(*loaders, keep_together=declared),
        methods="refit",
    )
    assert by_row.best == "refit" and found.best == "as_is"
    assert found.validation["refit"].value < by_row.validation["refit"].value - 0.1
    (low, high), (row_low, row_high) = found.intervals["as_is"], by_row.intervals["as_is"]
    assert high - low > 2 * (row_high - row_low)


@pytest.mark.parametrize(
    ("keep_together", "message"),
    [
        (5, "no such field"),
        ([1, 2, 3], "has 3 entries"),
        ({"train": range(60)}, "no values for the validation data"),
    ],
)
def test_keep_together_that_cannot_be_used_is_refused(keep_together, message):
    data = SelMixDataModule.from_datasets(
        patients(60, 1, 0), patients(20, 5, 1), batch_size=50, keep_together=keep_together
    )
    with pytest.raises(ValueError, match=message):
        compare(true_model(), data, methods="offsets")


def test_undeclared_copies_are_found_and_do_not_win():
    data = SelMixDataModule.from_datasets(
        patients(100, 1, 0), patients(100, 5, 0.1), batch_size=250
    )
    found = compare(true_model(), data, methods="refit")
    assert found.best == "as_is"
    assert "near copy among the other validation rows" in str(found) and "keep_together" in str(
        found
    )
    assert "in the training data" not in str(found)


def test_near_copies_that_the_training_data_shares_are_left_out():
    rows = patients(200, 2, 0.1)
    train, validation = TensorDataset(*rows[:300:2]), TensorDataset(*rows[1::2])
    found = compare(
        true_model(),
        SelMixDataModule.from_datasets(train, validation, batch_size=250),
        methods="balanced",
    )
    unseen = TensorDataset(*validation[150:][:2])
    assert torch.equal(found.validation["as_is"].confusion, confusion_of(true_model(), unseen, 2))


def test_rows_that_are_only_as_close_as_paraphrases_are_all_scored():
    """As in Banking77, a seventh of the rows lie at 0.3 to 0.45 of the usual distance from a training row."""
    trained, new = torch.randn(600, 64), torch.randn(280, 64)
    usual = torch.cdist(new, trained).kthvalue(12).values.median()
    new[:40] = trained[:40] + torch.linspace(0.3, 0.45, 40)[:, None] * usual * new[:40] / 8
    splits = [TensorDataset(rows, torch.arange(len(rows)) % 2) for rows in (trained, new)]
    model = nn.Linear(64, 2)
    found = compare(
        model, SelMixDataModule.from_datasets(*splits, batch_size=300), methods="balanced"
    )
    assert torch.equal(found.validation["as_is"].confusion, confusion_of(model, splits[1], 2))


@pytest.mark.parametrize("width", [1, 2, 5, 50])
@pytest.mark.slow
def test_close_neighbours_in_few_dimensions_are_no_copies(width):
    splits = [
        TensorDataset(torch.randn(size, width), torch.arange(size) % 2) for size in (2000, 500)
    ]
    found = compare(
        nn.Linear(width, 2),
        SelMixDataModule.from_datasets(*splits, batch_size=500),
        methods="balanced",
    )
    assert "copy" not in str(found)


class Pooling(Net):
    def forward(self, x):
        return super().forward(x.mean(1))


def test_samples_that_differ_in_shape_are_read_one_at_a_time():
    rows = [(x.repeat(1 + k % 3, 1), y) for k, (x, y) in enumerate(blobs([12] * 3))]
    found = compare(
        Pooling(),
        SelMixDataModule.from_datasets(rows[:18], rows[18:], batch_size=1),
        methods="balanced",
    )
    assert found.rule().about["samples"]["training"] == 18


def as_dicts(rows, **names):
    """Return a loader of dicts. The site is the sign of a column of noise, and rows come in pairs."""
    x, y = rows.tensors
    fields = {"input": x, "target": y, "site": (x[:, 5] > 0).long()}
    fields["patient"] = torch.arange(len(y)) // 2 + 1000 * len(y)  # the splits differ in size
    samples = zip(*fields.values(), strict=True)
    keys = [names.get(name, name) for name in fields]
    return DataLoader([dict(zip(keys, sample, strict=True)) for sample in samples], 64)


def test_a_bare_loader_with_usual_keys_is_the_validation_data():
    model = nn.Sequential(nn.Linear(6, 3))
    found = compare(model, as_dicts(VALIDATION, input="image", target="label"), methods="offsets")
    assert torch.equal(found.validation["as_is"].confusion, confusion_of(model, VALIDATION))
    assert not found.test


def test_plain_loaders_take_keys_names_groups_and_patients():
    model = nn.Sequential(nn.Linear(6, 3))
    splits = {"train": TRAIN, "val": VALIDATION, "test": TEST}
    loaders = {
        split: as_dicts(rows, input="scan", target="finding") for split, rows in splits.items()
    }
    found = compare(
        model,
        loaders,
        "worst_group",
        methods="offsets",
        input_key="scan",
        target_key="finding",
        class_names=["a", "b", "c"],
        groups="site",
        keep_together="patient",
    )
    x, y = TEST[:]
    at_site = TensorDataset(x[x[:, 5] > 0], y[x[:, 5] > 0])
    assert torch.equal(found.test["as_is"].counts[1], confusion_of(model, at_site))
    assert list(found.test["as_is"].class_names) == ["a", "b", "c"]
    folds = found.details.problem.folds[: len(VALIDATION) // 2 * 2]
    assert torch.equal(folds[::2], folds[1::2])
