"""A rule refers inputs that are unlike those that it was tuned on, and few others."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import Outputs, Rule, compare, compare_outputs
from lightning_fax._commands import export_formats
from lightning_fax._commands.export import _Deciding
from lightning_fax._compare.familiarity import Envelope
from tests.support import condition


def embeddings(size, seed, draw="normal"):
    rng = np.random.default_rng(seed)
    labels = np.arange(size) % 3
    noise = rng.normal(size=(size, 48)) if draw == "normal" else rng.standard_t(4, (size, 48))
    features = noise + 4 * np.eye(48)[labels] + 2
    return Outputs(labels, logits=features[:, :3], features=features)


def photos(size, seed):
    """Smooth images whose class is their brightest channel."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(size) % 3
    coarse = 0.3 + 0.3 * torch.rand(size, 3, 4, 4, generator=generator)
    coarse += 0.2 * torch.eye(3)[labels][..., None, None]
    return F.interpolate(coarse, 12, mode="bicubic"), labels


def test_the_distance_is_mahalanobis_with_shrinkage():
    rows = torch.randn(200, 5) @ torch.randn(5, 5)
    envelope = Envelope.fit(rows, torch.arange(200) % 4, 0.01)
    standardised = ((rows - envelope.mean) / envelope.scale).double()
    covariance = standardised.T @ standardised / 200
    added = 0.1 * covariance.trace() / 5
    inverse = torch.linalg.inv(covariance + added * torch.eye(5))
    expected = added * (standardised @ inverse * standardised).sum(1)
    torch.testing.assert_close(envelope.distances(rows), expected.float(), atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize(("size", "draw"), [(40, "normal"), (600, "normal"), (600, "heavy tails")])
@pytest.mark.parametrize("method", ["offsets", "dfr"])
def test_other_features_are_referred_and_at_most_one_in_100_of_the_same(size, draw, method):
    rule = compare_outputs(embeddings(size, 0, draw), methods=method).rule(method)
    rule.save("rule.json")
    assert Rule.load("rule.json") == rule
    assert Rule.load("rule.json")(embeddings(5000, 1, draw)).referred.double().mean() <= 0.01
    features = np.random.default_rng(2).normal(size=(200, 48))
    strange = Outputs(np.zeros(200, int), logits=features[:, :3], features=features)
    assert Rule.load("rule.json")(strange).referred.double().mean() >= 0.95


def test_images_are_referred_even_where_their_features_are_ordinary():
    """This model sees only the mean colour, so noise around that colour looks to it like any photo."""
    model = nn.Sequential(
        nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3)
    )
    state = condition(model)
    rule = compare(model, DataLoader(TensorDataset(*photos(300, 0)), 100), methods="dfr").apply(
        model
    )
    same = photos(1000, 1)[0]
    blank = same[:20].mean((2, 3), keepdim=True).expand(-1, -1, 12, 12)
    noise = torch.rand(20, 3, 12, 12)
    images = torch.cat([same, blank, blank + noise - noise.mean((2, 3), keepdim=True)])
    referred = rule.predict(model, images).referred
    assert referred[:1000].double().mean() <= 0.01
    assert referred[1000:].all()
    assert not rule(model(images)).referred.any()
    assert [bool(rule.predict(model, images[[k]]).referred) for k in (0, -1)] == [False, True]
    assert condition(model) == state

    example = {"images": images[:2]}
    deciding = _Deciding(model.eval(), rule, example, head_name=None)
    program = export_formats.traced(deciding, [example])
    assert torch.equal(program.module()(images)[2], referred)
