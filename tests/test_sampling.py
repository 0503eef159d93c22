import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_fax import sampling
from lightning_fax._selmix.algorithm import draw_betas, mix_pairs, pair_distribution
from lightning_fax._selmix.pairs import ClassIndex, PairPlan

GAIN, ALL = (
    torch.tensor([[4.0, -8.0], [2.0, 0.0]], dtype=torch.float64),
    torch.tensor([True, True]),
)


def test_the_rules_by_hand():
    first = torch.tensor(2 * 4 / 8 - 2 * 2 / 8).sigmoid().item()
    scaled = pair_distribution(sampling.ScaledSoftmax(), GAIN, ALL)
    assert scaled.flatten().tolist() == pytest.approx([first, 0, 1 - first, 0])
    assert torch.allclose(pair_distribution(sampling.ScaledSoftmax(), GAIN * 1e6, ALL), scaled)
    assert pair_distribution(
        sampling.Proportional(), GAIN, ALL
    ).flatten().tolist() == pytest.approx([2 / 3, 0, 1 / 3, 0])
    first = torch.tensor(0.5 * 4 - 0.5 * 2).sigmoid().item()
    published = pair_distribution(sampling.Softmax(0.5), GAIN, ALL)
    assert published.flatten().tolist() == pytest.approx([first, 0, 1 - first, 0])


@pytest.mark.parametrize(
    "rule", [sampling.ScaledSoftmax(), sampling.Proportional(), sampling.Softmax()]
)
@pytest.mark.parametrize("gain", [-GAIN.abs(), 0 * GAIN])
def test_no_positive_gain_gives_uniform_pairs(rule, gain):
    assert (pair_distribution(rule, gain, ALL) == 0.25).all()


@pytest.mark.parametrize("rule", [lambda g: g, lambda g: g[0].abs(), lambda g: g * torch.nan])
def test_a_faulty_rule(rule):
    with pytest.raises(ValueError, match="2 by 2 finite weights"):
        pair_distribution(rule, GAIN, ALL)


@given(st.lists(st.integers(0, 9), min_size=9, max_size=9).filter(any), st.integers(0, 2**31))
def test_frequencies_follow_the_distribution(odds, seed):
    expected, labels = torch.tensor(odds).double() / sum(odds), torch.tensor([2, 0, 0, 1, 2, 0])
    pairs = PairPlan.of(expected.view(3, 3), None, seed, 3).draw(
        ClassIndex(labels, 3), 40_000, 0, 0, 0
    )
    drawn = labels[pairs.indices]
    found = (drawn[::2] * 3 + drawn[1::2]).bincount(minlength=9) / 20_000
    assert (
        (found - expected).abs() <= 5 * (expected * (1 - expected) / 20_000).sqrt() + 1e-7
    ).all()
    within = pairs.indices[drawn == 0].bincount(minlength=6)[[1, 2, 5]].double()
    assert ((within - within.mean()).abs() <= 5 * within.mean().sqrt()).all()


def test_quantiles_on_an_edge_never_pick_a_pair_of_no_weight():
    odds = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 1], [0, 0, 0, 0], [1, 0, 1, 0]]).double()
    quantiles = torch.tensor([0, 0.2, 0.25, 0.5, 0.75, 1 - 2**-53], dtype=torch.float64)
    pairs = PairPlan.of(odds / 4, None, 0, 4)._pairs_at(quantiles)
    assert pairs.tolist() == [[1, 1], [1, 1], [1, 3], [3, 0], [3, 2], [3, 2]]


def test_a_class_with_no_pseudo_label_keeps_labelled_partners():
    labels, pseudo = torch.tensor([0, 1, 1]), torch.zeros(7, dtype=torch.long)
    pairs = PairPlan.of(torch.full((2, 2), 0.25), pseudo, 0, 2).draw(
        ClassIndex(labels, 2), 200, 0, 0, 0
    )
    assert not pairs.pooled[::2].any()
    assert torch.equal(pairs.pooled[1::2], pairs.classes[1::2] == 0)
    assert torch.equal(labels[pairs.indices[~pairs.pooled]], pairs.classes[~pairs.pooled])


def test_mixing_by_hand():
    mixed = mix_pairs(
        torch.tensor([[10.0], [0.0], [1.0], [3.0]]), torch.tensor([0.6, 0.9, 1.0, 0.75])
    )
    assert mixed.flatten().tolist() == pytest.approx([6, 9, 1, 1.5])
    betas = draw_betas(0.6, 5000, 0, 0, 0, 0)
    assert [betas.min(), betas.mean(), betas.max()] == pytest.approx([0.6, 0.8, 1], abs=0.01)
