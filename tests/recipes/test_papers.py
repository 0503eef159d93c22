"""The papers' data sets, networks and losses."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from lightning_fax import recipes
from lightning_fax.recipes._colored_digits import MEANS, colorize
from lightning_fax.recipes._long_tail import tail_sizes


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
