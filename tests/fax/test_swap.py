"""The callback with a focus of its own: swapping, graphs, and what it says or refuses."""

import logging
import re

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import AlphaScheduler, FaXDataModule, evaluate_focus, focus
from lightning_fax.schedules import Constant
from tests.support import Data, Net, Seen, same_weights, trainer, weights

FIRST = focus.Hide(columns=0, fill=-1)


class Line(LightningModule):
    def __init__(self, head=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.head = head or nn.Linear(2, 2)

    def forward(self, inputs):
        return self.head(inputs)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


def tied(size):
    """Column 0 is the label, and column 1 is weaker evidence."""
    labels = torch.arange(size) % 2
    signs = 2.0 * labels - 1
    return TensorDataset(torch.stack([3 * signs, signs + torch.randn(size)], 1), labels)


def shown(samples, batch_size, alpha, **options):
    seen = Seen()
    scheduler = AlphaScheduler(Constant(alpha), focus=FIRST, **options)
    trainer(scheduler, seen, max_epochs=1).fit(Line(), DataLoader(samples, batch_size))
    return seen.inputs()


@pytest.mark.parametrize("alpha", [0, 0.3, 1])
def test_a_sample_is_focused_or_has_anothers_part(alpha):
    numbers = torch.arange(600.0) / 600
    samples = TensorDataset(numbers[:, None].repeat(1, 2), torch.arange(600) % 2)
    inputs = shown(samples, 200, alpha, strategy="swap")
    is_full = inputs[:, 0] != -1
    assert is_full.float().mean() == pytest.approx(alpha, abs=0.05 * (0 < alpha < 1))
    assert torch.isin(inputs[is_full, 0], numbers).all()
    assert (inputs[:, 0] != numbers).all()
    assert torch.equal(inputs[:, 1], numbers)


def test_a_class_that_most_batches_lack_gives_half_of_the_parts():
    labels = (torch.arange(1000) % 100 == 0).long()
    samples = TensorDataset(labels[:, None].float().repeat(1, 2), labels)
    assert shown(samples, 25, 1, strategy="swap")[:, 0].mean() == pytest.approx(0.5, abs=0.05)


def test_a_resumed_run_of_the_callback_alone_swaps_as_the_wrapper_does():
    wrapped, resumed = Net(), Net()
    saving = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    data = FaXDataModule(Data(), focus=FIRST, strategy="swap")
    trainer(AlphaScheduler(), saving, enable_checkpointing=True).fit(wrapped, data)
    alone = AlphaScheduler(focus=FIRST, strategy="swap")
    trainer(alone).fit(resumed, Data(), ckpt_path="epoch=1.ckpt")
    assert same_weights(weights(wrapped), weights(resumed))


def test_settings_that_would_be_ignored_are_refused():
    with pytest.raises(ValueError, match="go with `focus=`"):
        AlphaScheduler(strategy="swap")
    with pytest.raises(ValueError, match="needs `focus=`"):
        FaXDataModule(Data(), focused=tied(4), strategy="swap")
    with pytest.raises(ValueError, match="Keep one"):
        trainer(AlphaScheduler(focus=FIRST)).fit(Net(), FaXDataModule(Data(), focus=FIRST))


@pytest.fixture
def said(caplog, monkeypatch):
    for package in ("lightning", "lightning.pytorch", "pytorch_lightning"):
        monkeypatch.setattr(logging.getLogger(package), "propagate", True)
    caplog.set_level(logging.INFO)
    return lambda: "".join(dict.fromkeys(line for line in caplog.messages if "FaX" in line))


@pytest.mark.parametrize(
    ("strategy", "grade", "advises"), [("mix", "heavily", True), ("swap", "hardly", False)]
)
def test_a_fit_ends_by_saying_how_far_the_model_follows_the_part(said, strategy, grade, advises):
    model, data = Line(), Data(tied(4096), tied(3000), batch_size=128)
    scheduler = AlphaScheduler(Constant(1), focus=FIRST, strategy=strategy)
    trainer(scheduler, limit_val_batches=1).fit(model, data)
    assert grade in said()
    assert ('strategy="swap"' in said()) == advises

    # Half of the 1,000 samples draw a donor of the other class.
    altered, changed = map(int, re.search(r"alters (\d+) .* changes (\d+)%", said()).groups())
    inputs = data.val_set.tensors[0]
    flipped = model(inputs).argmax(1) != model(inputs * torch.tensor([-1, 1])).argmax(1)
    assert altered == pytest.approx(500, abs=50)
    assert changed == pytest.approx(100 * flipped.float().mean(), abs=4)


def test_a_focus_on_a_place_that_is_nearly_always_blank_is_not_called_a_success(said):
    train, val = tied(256), tied(200)
    for samples in (train, val):
        samples.tensors[0][2:, 1] = 0
    scheduler = AlphaScheduler(focus=focus.Hide(columns=1), strategy="swap")
    trainer(scheduler, max_epochs=10).fit(Line(), Data(train, val, batch_size=32))
    assert re.search(r"may miss the shortcut.* only [2-9] of 200 validation samples", said())
    assert "hardly" not in said()


def test_a_model_that_cannot_be_measured_still_fits(said):
    class Regression(Line):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self(batch[0])[:, 0], batch[1])

    samples = TensorDataset(torch.randn(16, 2), torch.randn(16))
    trainer(AlphaScheduler(focus=FIRST), max_epochs=1).fit(Regression(), Data(samples, samples))
    assert "could not measure" in said()


@pytest.mark.parametrize("chosen", [focus.Grayscale(), focus.Swapped(focus.Grayscale())])
def test_a_focus_that_changes_nothing_stops_the_run_but_a_rare_change_does_not(chosen):
    images = torch.rand(160, 1, 2, 2).repeat(1, 3, 1, 1)
    loader = DataLoader(TensorDataset(images, torch.arange(160) % 2), 8)

    def fit(**options):
        model = Line(nn.Sequential(nn.Flatten(), nn.Linear(12, 2)))
        trainer(AlphaScheduler(focus=chosen), max_epochs=2, **options).fit(model, loader)

    with pytest.raises(ValueError, match="changed no sample in a whole epoch"):
        fit()
    images[-1, 0] = 0
    with pytest.warns(UserWarning, match="changed none of this run's batches"):
        fit(limit_train_batches=1)
    fit()


def test_a_random_focus_may_leave_a_short_epoch_as_it_is():
    factors = iter([1] * 3 + [0] * 50)
    scheduler = AlphaScheduler(focus=lambda inputs: inputs * next(factors))
    run = trainer(scheduler, max_epochs=10)
    run.fit(Line(nn.Linear(2, 2)), DataLoader(tied(16), 16))
    assert run.global_step == 10


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
def test_no_hook_of_mirroring_reaches_a_checkpoint(hook):
    def save(self, run, *_):
        run.save_checkpoint("during.ckpt")
        head = torch.load("during.ckpt", weights_only=False)["hyper_parameters"]["head"]
        assert not head._forward_hooks

    def fitted(*others):
        torch.manual_seed(0)
        scheduler = AlphaScheduler(focus=FIRST, strategy="mirror")
        run = trainer(*others[:1], scheduler, *others[1:], max_epochs=1)
        run.fit(model := Line(nn.Linear(2, 2)), DataLoader(tied(16), 8))
        return weights(model)

    saving = type("Saving", (Callback,), {hook: save})
    assert same_weights(fitted(saving(), saving()), fitted())


def graphs(numbers):
    """Graph k is a ring of 2 to 4 nodes. Its nodes and edges carry k + 1, in two columns."""
    sizes = torch.tensor([2 + number % 3 for number in numbers])
    owners = torch.arange(len(numbers)).repeat_interleave(sizes)
    rings = torch.arange(len(owners)).split(sizes.tolist())
    values = (torch.tensor(numbers) + 1.0)[owners, None].repeat(1, 2)
    return {
        "x": values,
        "edge_index": torch.stack([torch.cat(rings), torch.cat([r.roll(1) for r in rings])]),
        "edge_attr": values.clone(),
        "y": torch.tensor(numbers) % 2,
        "batch": owners,
    }


class Pooled(Line):
    def training_step(self, batch, batch_idx):
        sums = torch.zeros(len(batch["y"]), 2).index_add(0, batch["batch"], batch["x"])
        return F.cross_entropy(self(sums / 100), batch["y"])


@pytest.mark.parametrize("key", ["x", "edge_attr"])
@pytest.mark.parametrize("strategy", ["mix", "swap", "random_blend", "mirror"])
def test_a_graph_is_changed_as_a_whole(strategy, key):
    seen = Seen()
    scheduler = AlphaScheduler(Constant(0.5), focus=FIRST, strategy=strategy, input_key=key)
    loader = DataLoader(range(32), 32, collate_fn=graphs)
    trainer(scheduler, seen, max_epochs=1).fit(Pooled(), loader)
    (batch,) = seen.train
    by_graph = [batch[key][batch["batch"] == k].unique(dim=0) for k in range(len(batch["y"]))]
    first, second = torch.cat(by_graph).T
    assert second.tolist() == [k % 32 + 1 for k in range(len(batch["y"]))]
    assert torch.equal(*batch["batch"][batch["edge_index"]])
    if strategy != "random_blend":
        assert 0.2 < (first == -1).float().mean() < 0.8
        assert set((first == second)[first != -1].tolist()) == {strategy != "swap"}


def test_the_views_of_graphs():
    loader = DataLoader(range(30), 8, collate_fn=graphs)
    data = FaXDataModule.from_loaders(None, loader, focus=FIRST)

    def by_first_column(model, batch):
        sums = torch.zeros(len(batch["y"])).index_add(0, batch["batch"], batch["x"][:, 0])
        return F.one_hot((sums / batch["batch"].bincount() + 1).long() % 2, 2).float()

    views = ["full", "swapped"]
    scores = evaluate_focus(Line(), data, split="val", views=views, forward=by_first_column)
    assert scores["full"].value == 1
    assert scores["swapped"].value == pytest.approx(0.5, abs=0.25)
