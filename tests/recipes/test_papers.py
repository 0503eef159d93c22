"""The papers' data sets, networks and losses."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import SelMixFineTune, recipes
from lightning_fax._model.checkpoints import load_weights
from lightning_fax.recipes._colored_digits import MEANS, colorize
from lightning_fax.recipes._long_tail import tail_sizes
from tests.support import trainer as quiet_trainer


def test_long_tails_have_the_standard_sizes():
    assert tail_sizes(5000, 100, 10) == [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50]
    assert sum(tail_sizes(500, 100, 100)) == 10_847
    labels = torch.arange(300) % 3
    for dataset in (TensorDataset(labels, labels), [(0, int(label)) for label in labels]):
        assert labels[recipes.long_tailed(dataset, 25).indices].bincount().tolist() == [100, 20, 4]


def test_cifar_splits_never_overlap():
    for name, first in (("train", 0), ("test", 1000)):
        images = np.zeros((1000, 32, 32, 3), np.uint8)
        images[:, 0, 0, :2] = np.stack(np.divmod(np.arange(first, first + 1000), 256), 1)
        np.savez(name, images=images, labels=np.arange(1000) % 10, classes=list("abcdefghij"))
    data = recipes.LongTailedCIFAR(
        train_file="train.npz",
        test_file="test.npz",
        imbalance=10,
        unlabeled_largest=60,
        val_size=300,
    )
    data.setup("fit")
    splits = (data.train_set, data.unlabeled, data.val_set, data.test_set)
    numbers = torch.cat(
        [split.images[:, 0, 0, 0].long() * 256 + split.images[:, 1, 0, 0] for split in splits]
    )
    assert (
        len(numbers.unique())
        == len(numbers)
        == sum(tail_sizes(40, 10, 10) + tail_sizes(60, 10, 10)) + 1000
    )
    assert data.val_set.targets.bincount().tolist() == [30] * 10
    assert data.unlabeled.targets is None


@pytest.mark.parametrize("variance", [0.02, 0.05])
def test_colours_follow_the_truncated_normal(variance):
    def colors(coloring):
        images = colorize(
            torch.ones(3000, 1, 1),
            torch.full((3000,), 2),
            coloring,
            variance,
            torch.Generator().manual_seed(0),
        )
        return images.tensors[0][..., 0, 0].double()

    def cdf(means):
        mean, std = np.asarray(means)[:, None] / 255, variance**0.5
        return lambda x: stats.truncnorm(-mean / std, (1 - mean) / std, mean, std).cdf(x).mean(0)

    for channel, means in enumerate(np.array(MEANS).T):
        for coloring, centers in (
            ("biased", means[2:3]),
            ("ten_means", means),
            ("average", [means.mean()]),
        ):
            assert stats.kstest(colors(coloring)[:, channel], cdf(centers)).pvalue > 0.001


def test_kims_stem_is_batchnorm_and_a_convolution():
    stem, norm, images = (
        recipes.KimNet().stem.double(),
        nn.BatchNorm2d(3).double(),
        torch.rand(4, 3, 9, 9).double(),
    )
    norm.weight.data, norm.bias.data = (
        stem.scale.data.normal_().flatten().clone(),
        stem.shift.data.normal_().flatten().clone(),
    )
    ours, plain = stem(images), stem.conv(norm(images))
    assert torch.allclose(ours, plain)
    found = torch.autograd.grad(ours.square().sum(), [stem.scale, stem.shift, stem.conv.weight])
    expected = torch.autograd.grad(
        plain.square().sum(), [norm.weight, norm.bias, stem.conv.weight]
    )
    assert all(
        torch.allclose(a.flatten(), b.flatten()) for a, b in zip(found, expected, strict=True)
    )


@pytest.mark.parametrize(
    ("kind", "millions"),
    [
        (recipes.ResNet32, 0.46),
        (recipes.WideResNet, 1.47),
        (recipes.PreActResNet18, 11.17),
        (recipes.PyramidNet, 26.6),
    ],
)
def test_networks_have_their_usual_sizes(kind, millions):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in kind().parameters()) / 1e6 == pytest.approx(
            millions, rel=0.02
        )


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_the_fixmatch_loss_by_hand():
    model, labelled = recipes.FixMatch(nn.Identity()), torch.tensor([[1.0, 0.0]])
    model.log_prior = torch.tensor([0.9, 0.1]).log()
    weak, strong = torch.tensor([[0.0, 5.0], [1.0, 0.0]]), torch.tensor([[2.0, 0.0], [0.0, 9.0]])
    loss = model.training_step(
        {"labelled": (labelled, torch.tensor([1])), "unlabeled": (weak, strong)}, 0
    )
    assert loss == pytest.approx(np.log(1 + 9 * np.e) + float(F.softplus(torch.tensor(2.0))) / 2)


@pytest.mark.parametrize(
    ("imbalance", "sizes"), [(1, [60] * 10), (0.1, tail_sizes(60, 10, 10)[::-1])]
)
def test_the_pool_can_be_balanced_or_reversed(imbalance, sizes):
    labels = np.arange(1000) % 10
    images = np.broadcast_to(labels.astype(np.uint8)[:, None, None, None], (1000, 4, 4, 3))
    np.savez("all", images=images, labels=labels, classes=list("abcdefghij"))
    data = recipes.LongTailedCIFAR(
        train_file="all.npz",
        test_file="all.npz",
        imbalance=10,
        largest=40,
        unlabeled_largest=60,
        unlabeled_imbalance=imbalance,
        val_size=10,
    )
    data.setup("fit")
    assert data.unlabeled.images[:, 0, 0, 0].bincount().tolist() == sizes
    assert data.train_set.targets.bincount().tolist() == tail_sizes(40, 10, 10)


def test_colored_mnist_is_flat():
    class Ramps(recipes.ColoredMNIST):
        def _digits(self, train, download=False):
            return torch.arange(256, dtype=torch.uint8).expand(10, 1, 256), torch.arange(10)

    images, _ = next(iter(Ramps().test_dataloader()))
    assert (images[..., :129] == 0).all()
    assert (images[..., 129:] == images[..., -1:]).all()
    assert torch.equal(
        recipes.uncolored(images), (torch.arange(256) > 128).expand_as(images).float()
    )


def test_kims_convolutions_start_from_hes_initialisation():
    for layer in recipes.KimNet().modules():
        if isinstance(layer, nn.Conv2d):
            fan_out = layer.weight[:, 0].numel()
            assert layer.weight.detach().var() == pytest.approx(2 / fan_out, rel=0.15)


@pytest.mark.parametrize("mixup_variant", [False, True])
def test_where_the_preactivation_shortcut_starts(mixup_variant):
    features = recipes.PreActResNet18(mixup_variant=mixup_variant).features.eval()
    block = features[3 if mixup_variant else 1]
    nn.init.zeros_(block.body[-1].weight)
    planes = torch.randn(1, 64, 2, 2)
    assert torch.allclose(block(planes), planes.relu() if mixup_variant else planes, atol=1e-4)
    assert isinstance(features[1 if mixup_variant else -2], nn.BatchNorm2d)


def test_wide_weights_run_with_the_activation_that_they_were_trained_with():
    leaky, plain, loaded = (recipes.WideResNet(depth=10, widen=1).eval() for _ in range(3))
    for parent in plain.modules():
        for name, layer in parent.named_children():
            if isinstance(layer, nn.LeakyReLU):
                setattr(parent, name, nn.ReLU())
    without_slope = plain.state_dict()
    del without_slope["negative_slope"]
    images = torch.randn(2, 3, 8, 8)
    for state, trained in ((without_slope, plain), (leaky.state_dict(), leaky)):
        nn.Sequential(loaded).load_state_dict(
            {f"0.{name}": value for name, value in state.items()}
        )
        assert torch.allclose(loaded(images), trained(images), atol=1e-6)
    model = recipes.Classifier(loaded)
    stored = {f"network.{name}": value for name, value in without_slope.items()}
    load_weights(model, {"state_dict": stored}, "first_stage.ckpt", "init_from")
    assert torch.allclose(model(images), plain(images), atol=1e-6)


def test_fixmatch_spares_batchnorm_unless_it_resumes_a_run_that_did_not():
    class DecaysAll(recipes.FixMatch):
        def _norms(self):
            return []

    def fitted(kind, epochs, **options):
        model = kind(nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)))
        rows = torch.randn(4, 2)
        batch = {"labelled": (rows, torch.arange(4) % 2), "unlabeled": (rows, rows)}
        trainer = quiet_trainer(max_epochs=epochs)
        trainer.fit(model, DataLoader([batch], batch_size=None, collate_fn=dict), **options)
        trainer.save_checkpoint("last.ckpt")
        groups = trainer.optimizers[0].param_groups
        return [(group["weight_decay"], [p.ndim for p in group["params"]]) for group in groups]

    assert fitted(recipes.FixMatch, 1) == [(5e-4, [2, 1]), (0, [1, 1])]
    assert len(fitted(recipes.FixMatch, 2, ckpt_path="last.ckpt")) == 2
    fitted(DecaysAll, 1)
    assert fitted(recipes.FixMatch, 2, ckpt_path="last.ckpt") == [(5e-4, [1, 1, 2, 1])]


def test_frozen_norms_use_the_batch_while_selmix_trains_and_keep_their_values():
    norm = nn.BatchNorm1d(4)
    model = recipes.Classifier(nn.Sequential(norm, nn.Linear(4, 2)), freeze_norms=True)
    before = copy.deepcopy(norm.state_dict())
    means = {}
    norm.register_forward_hook(lambda _, __, out: means.update({norm.training: out.mean()}))
    inputs = torch.randn(2, 100, 4) + 5
    loaders = [DataLoader(TensorDataset(rows, (rows[:, 0] > 5).long()), 20) for rows in inputs]
    selmix = SelMixFineTune(
        lr=0.1, freeze_backbone=False, restore_best=False, steps_per_epoch=2, verbose=False
    )
    quiet_trainer(selmix, max_epochs=1).fit(model, *loaders)
    assert abs(means[True]) < 1e-4 and means[False] > 4
    assert all(torch.equal(value, before[name]) for name, value in norm.state_dict().items())
