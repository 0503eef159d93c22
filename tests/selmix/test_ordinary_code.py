"""Code that passes a plain fit passes SelMix too, and trains on the right thing."""

import copy
from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import TensorDataset, default_collate, get_worker_info

from lightning_fax import (
    AlphaScheduler,
    FaXDataModule,
    SelMixDataModule,
    SelMixFineTune,
    evaluate,
    fine_tune_head,
    focus,
)
from tests.selmix.test_wrapper import TRAIN, Exposing, rows_in
from tests.support import (
    Data,
    Net,
    Seen,
    blobs,
    confusion_of,
    same_weights,
    trainer,
    tune,
    weights,
)


@dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Movable:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def to(self, device):
        return Movable(self.x.to(device), self.y.to(device))


class ByAttribute(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch.x, batch.y), batch_idx)

    def validation_step(self, batch, batch_idx):
        super().validation_step((batch.x, batch.y), batch_idx)

    def log(self, *args, **options):
        super().log(*args, batch_size=1, **options)


@pytest.mark.parametrize("kind", [Record, Movable])
@pytest.mark.slow
def test_batches_that_are_objects(kind):
    data, keys = (
        Data(collate_fn=lambda samples: kind(*default_collate(samples))),
        {"input_key": "x", "target_key": "y"},
    )
    assert tune(ByAttribute(), data, wrapper=keys).report == tune(Net()).report
    assert fine_tune_head(
        ByAttribute(), SelMixDataModule(data, **keys), steps=9
    ) == fine_tune_head(Net(), Data(), steps=9)
    assert evaluate(ByAttribute(), data.val_dataloader(), **keys) == evaluate(
        Net(), Data().val_dataloader()
    )
    trainer(AlphaScheduler()).fit(
        ours := ByAttribute(), FaXDataModule(data, focus=torch.neg, **keys)
    )
    trainer(AlphaScheduler()).fit(plain := Net(), FaXDataModule(Data(), focus=torch.neg))
    assert same_weights(weights(ours), weights(plain))


@pytest.mark.parametrize("exposed", [True, False])
def test_labels_that_change_between_epochs(exposed):
    class Relabelling(Exposing):
        def __getitem__(self, index):
            return TRAIN.tensors[0][index], labels[index]

    class Relabel(Callback):
        def on_train_epoch_start(self, run, module):
            labels.add_(run.current_epoch).remainder_(3)
            history.append(labels.clone())

    def anchor_of_class_one(gain):
        return torch.tensor([[0, 0, 0], [1, 1, 1], [0, 0, 0]])

    labels, history, seen = TRAIN.tensors[1].clone(), [], Seen()
    tune(
        Net(),
        Data(Relabelling(labels if exposed else None)),
        Relabel(),
        seen,
        sampling=anchor_of_class_one,
    )
    assert len(seen.train) == 15
    for epoch, then in enumerate(history):
        assert (then[rows_in(seen.inputs(epoch)[::2], TRAIN.tensors[0])] == 1).all()


def open_handle(worker_id):
    get_worker_info().dataset.handle = worker_id


class NeedsHandle(TensorDataset):
    def __getitem__(self, index):
        assert get_worker_info() is None or self.handle == 0
        return super().__getitem__(index)


def test_a_worker_init_fn_prepares_the_users_data_sets():
    data, other = (
        Data(NeedsHandle(*TRAIN.tensors), num_workers=1, worker_init_fn=open_handle),
        blobs([9] * 3),
    )
    ours = tune(
        Net(), data, wrapper={"unlabeled": NeedsHandle(*other.tensors)}, options={"max_epochs": 1}
    )
    assert (
        ours.report == tune(Net(), wrapper={"unlabeled": other}, options={"max_epochs": 1}).report
    )
    (run := trainer(AlphaScheduler(), max_epochs=1)).fit(
        Net(), FaXDataModule(data, focused=NeedsHandle(*other.tensors))
    )
    assert run.global_step == 10


def test_with_lr_the_modules_scheduler_tells_the_true_rate():
    class Asking(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {
                "optimizer": optimizer,
                "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"},
            }

        def on_before_optimizer_step(self, optimizer):
            assert self.lr_schedulers().get_last_lr() == [optimizer.param_groups[0]["lr"]]

    assert tune(model := Asking(), lr=0.2).report == tune(Net(), lr=0.2).report
    assert isinstance(model.lr_schedulers(), torch.optim.lr_scheduler.ReduceLROnPlateau)


class Late(Net):
    """Records how fast each step moves the backbone, as a share of the head's rate."""

    def __init__(self, by_hook):
        super().__init__()
        self.by_hook, self.shares = by_hook, []
        self.body.requires_grad_(False)

    @property
    def backbone(self):
        return self.body

    def configure_optimizers(self):
        return torch.optim.SGD((self if self.by_hook else self.head).parameters(), 0.1)

    def on_train_epoch_start(self):
        if self.by_hook and self.current_epoch:
            self.body.requires_grad_(True)

    def optimizer_step(self, *args):
        watched = (self.body[0].weight, self.head.weight)
        before = copy.deepcopy(watched)
        super().optimizer_step(*args)
        if watched[0].grad is not None:
            body, head = (
                (now - old).norm() / now.grad.norm()
                for now, old in zip(watched, before, strict=True)
            )
            self.shares.append((body / head).item())


@pytest.mark.parametrize("by_hook", [True, False], ids=["own hook", "BackboneFinetuning"])
def test_a_backbone_that_is_unfrozen_during_the_fit_is_slowed(by_hook):
    callbacks = [] if by_hook else [BackboneFinetuning(1, train_bn=False)]
    tune(
        model := Late(by_hook),
        None,
        *callbacks,
        lr=0.3,
        freeze_backbone=False,
        backbone_lr_scale=0.2,
    )
    assert model.shares == pytest.approx([0.2] * 10, rel=0.02)


def test_lbfgs_has_no_rate_for_the_backbone():
    class SecondOrder(Net):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)

    with pytest.raises(ValueError, match=r"LBFGS.*`backbone_lr_scale=1`"):
        tune(SecondOrder(), freeze_backbone=False)
    assert tune(SecondOrder(), freeze_backbone=False, backbone_lr_scale=1).report.best_round > 0


class OnGraphs(Net):
    """Takes each graph's mean node. It is called twice a step, as for a metric and for the loss."""

    def training_step(self, batch, batch_idx):
        sums = torch.zeros(len(batch["y"]), 6).index_add(0, batch["batch"], batch["x"])
        means = sums / batch["batch"].bincount()[:, None]
        self(means).argmax(1)
        return F.cross_entropy(self(means), batch["y"])

    def validation_step(self, batch, batch_idx):
        self.training_step(batch, batch_idx)


def as_graphs(samples):
    """Each row becomes a graph of one, two or four equal nodes."""
    inputs, labels = default_collate(samples)
    owners = torch.arange(len(labels)).repeat_interleave(2 ** (torch.arange(len(labels)) % 3))
    return {"y": labels, "x": inputs[owners], "batch": owners}


@pytest.mark.parametrize("hides", [False, True])
def test_graphs_with_the_usual_names_train_as_their_rows_do(hides):
    def fit(model, data):
        data = FaXDataModule(data, focus=focus.Hide(columns=5)) if hides else data
        selmix = SelMixFineTune(steps_per_epoch=3, restore_best=False, verbose=False)
        trainer(selmix, max_epochs=1).fit(model, data)
        return model.head.weight

    on_graphs = fit(OnGraphs(), Data(collate_fn=as_graphs))
    torch.testing.assert_close(on_graphs, fit(Net(), Data()))
    assert not torch.equal(on_graphs, Net().head.weight)


def test_a_lazy_head_gets_its_size_from_init_from():
    torch.save(Net().state_dict(), "trained.ckpt")
    model = Net()
    model.head = nn.LazyLinear(3)
    assert tune(model, init_from="trained.ckpt").report == tune(Net()).report


def test_a_backbone_that_is_built_in_setup_gets_no_gradients():
    class Built(Net):
        def setup(self, stage):
            self.body = Net().body

        def on_after_backward(self):
            assert [name for name, p in self.named_parameters() if p.grad is not None] == [
                "head.weight",
                "head.bias",
            ]

    tune(model := Built())
    assert all(parameter.requires_grad for parameter in model.parameters())


class Recurrent(Net):
    """Sorts its rows by length and back, with dropout between."""

    def __init__(self):
        super().__init__()
        self.body = nn.GRU(1, 8, 2, batch_first=True, dropout=0.5)

    def forward(self, x):
        lengths = 3 + (x[:, 0] > 0) + (x[:, 1] > 0)
        return self.head(
            self.body(pack_padded_sequence(x[..., None], lengths, True, enforce_sorted=False))[1][
                -1
            ]
        )


OWN_GENERATOR = torch.Generator()


def preparing(function):
    class Preparing(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step([function(batch[0]), batch[1]], batch_idx)

    return Preparing()


@pytest.mark.parametrize(
    "build",
    [
        Recurrent,
        lambda: preparing(lambda x: (x - x.mean(0)) / x.max()),
        lambda: preparing(lambda x: torch.from_numpy(x.numpy() * 2)),
        lambda: preparing(lambda x: F.dropout(x) + torch.randn_like(x)),
        lambda: preparing(lambda x: x + torch.randn(x.shape, generator=OWN_GENERATOR)),
    ],
    ids=["packed", "batch statistics", "numpy", "noise", "own generator"],
)
@pytest.mark.slow
def test_steps_that_keep_their_rows_apart_run(build):
    model = build()
    assert torch.equal(tune(model).report.best.confusion, confusion_of(model, Data().val_set))


def mixed(x):
    return x.lerp(x[torch.randperm(len(x))], 0.3)


class MixingData(Data):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [mixed(batch[0]) if self.trainer.training else batch[0], batch[1]]


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (preparing(torch.no_grad()(mixed)), Data()),
        (preparing(lambda x: (x * 9).long().flip(0).float()), Data()),
        (Net(), MixingData()),
    ],
    ids=["under no_grad", "integers", "in a hook"],
)
def test_a_mixup_of_the_users_own_is_refused(model, data):
    with pytest.raises(ValueError, match="shuffles or mixes the rows"):
        tune(model, data)
    assert same_weights(weights(model), weights(Net()))


def test_the_optimiser_shows_the_true_rate_of_a_backbone_that_joins_it_later():
    model = Late(by_hook=False)
    tune(
        model,
        None,
        BackboneFinetuning(1, train_bn=False),
        lr=0.3,
        freeze_backbone=False,
        backbone_lr_scale=0.2,
    )
    head, backbone = (group["lr"] for group in model.trainer.optimizers[0].param_groups)
    assert backbone == pytest.approx(0.2 * head)


class Averaged(Net):
    """Trains a network and keeps a moving average of it, as timm's ModelEmaV3 does. It predicts with one of them."""

    def __init__(self, predicts):
        super().__init__()
        self.live = nn.Sequential(self._modules.pop("body"), self._modules.pop("head"))
        self.average, self.predicts = copy.deepcopy(self.live).eval(), predicts

    def forward(self, x):
        return getattr(self, "live" if self.training else self.predicts)(x)

    def on_train_batch_end(self, *_):
        for average, live in zip(self.average.parameters(), self.live.parameters(), strict=True):
            average.detach().lerp_(live.detach(), 0.5)


@pytest.mark.parametrize("head", [None, "live.1", "average.1"])
@pytest.mark.parametrize("predicts", ["live", "average"])
@pytest.mark.slow
def test_a_module_with_its_own_moving_average_is_trained_in_one_copy_and_scored_in_the_one_that_predicts(
    predicts, head
):
    report = tune(model := Averaged(predicts), head=head, lr=0.1, offsets=True).report
    assert len(set(report.values)) > 1
    assert predicts == "average" or report.values == tune(Net(), lr=0.1).report.values
    assert torch.equal(
        report.best.confusion, confusion_of(getattr(model, predicts), Data().val_set)
    )


def test_validation_rows_that_the_loss_ignores_are_left_out():
    x, y = Data().val_set.tensors
    known = torch.arange(len(y)) % 4 > 0
    marked, removed = TensorDataset(x, y.where(known, -100)), TensorDataset(x[known], y[known])
    assert (
        tune(Net(), Data(val=marked), offsets=True).report.values
        == tune(Net(), Data(val=removed)).report.values
    )
