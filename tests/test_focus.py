import pytest
import torch
from torch.nn import functional as F
from torchvision.transforms.v2.functional import normalize, rgb_to_grayscale

from lightning_fax import focus
from lightning_fax._fax import expansion

MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.3, 0.25]


def context(alpha=0.0, seed=0):
    return focus.FocusContext(alpha, torch.Generator().manual_seed(seed))


def test_grayscale_agrees_with_torchvision():
    images = torch.rand(4, 3, 5, 5)
    gray = rgb_to_grayscale(images, 3)
    assert torch.allclose(focus.Grayscale()(images), gray, atol=2e-4)
    normalized = focus.Grayscale(mean=MEAN, std=STD)(normalize(images, MEAN, STD))
    assert torch.allclose(normalized, normalize(gray, MEAN, STD), atol=1e-3)
    eight_bit = focus.Grayscale()((images * 255).round().byte())
    assert eight_bit.dtype == torch.uint8
    assert torch.allclose(eight_bit / 255, gray, atol=1.1 / 255)


def test_random_color_keeps_the_shape_and_forgets_the_colour():
    shape = torch.rand(500, 1, 4, 4)
    red, dim_blue = (shape * torch.tensor(color).view(3, 1, 1) for color in ([1.0, 0, 0], [0, 0.1, 0.4]))
    from_red, from_blue = (focus.RandomColor()((images, None), context())[0] for images in (red, dim_blue))
    assert torch.allclose(from_red, from_blue, atol=1e-5)
    colors = from_red.amax((2, 3))
    assert torch.allclose(from_red, colors[..., None, None] * shape / shape.amax((2, 3), keepdim=True), atol=1e-5)
    assert colors.mean(0).tolist() == pytest.approx([0.5] * 3, abs=0.05)


@pytest.mark.parametrize("form", [lambda m: m, lambda m: m.byte() * 255, torch.Tensor.float, lambda m: m[:, None]])
def test_foreground_takes_any_form_of_mask(form):
    images, mask = torch.rand(2, 3, 4, 4), torch.rand(2, 4, 4) > 0.5
    focused = focus.Foreground(2, fill=[-1, -2, -3])((images, None, form(mask)), context())[0].movedim(1, -1)
    assert torch.equal(focused[mask], images.movedim(1, -1)[mask])
    assert (focused[~mask] == torch.tensor([-1, -2, -3])).all()


@pytest.mark.parametrize("kind", [focus.MixUp, focus.CutMix])
def test_targets_are_the_shares_of_the_pixels(kind):
    labels = torch.arange(5)
    images = F.one_hot(labels).float()[..., None, None].expand(5, 5, 9, 7)
    for seed in range(20):
        mixed, targets = expansion.expand((images, labels), kind(5), "mix", context(0.3, seed))
        assert torch.allclose(mixed.mean((2, 3)), targets, atol=1e-6)


def test_mixup_follows_appendix_c():
    labels, alpha = torch.arange(8), 0.4
    batches = (expansion.expand((torch.eye(8), labels), focus.MixUp(8), "mix", context(alpha, s)) for s in range(2000))
    shares = torch.tensor([targets.diagonal().min() for _, targets in batches])
    assert (shares == 1).float().mean() == pytest.approx(alpha, abs=0.03)
    assert shares.min() >= alpha
    assert shares[shares < 1].mean() == pytest.approx((1 + alpha) / 2, abs=0.02)


def test_the_strategies_weights():
    def weights(strategy, alpha):
        batch = (torch.ones(4000, 2), None)
        return expansion.expand(batch, torch.zeros_like, strategy, context(alpha))[0][:, 0]

    assert set(weights("mix", 0.3).tolist()) == {0, 1}
    assert weights("mix", 0.3).mean() == pytest.approx(0.3, abs=0.03)
    assert torch.allclose(weights("blend", 0.3), torch.tensor(0.3))
    assert weights("random_blend", 0.4).max() <= 0.4
    assert weights("random_blend", 0.4).mean() == pytest.approx(0.2, abs=0.01)
    for strategy in expansion.STRATEGIES:
        assert (weights(strategy, 0) == 0).all()
        assert (weights(strategy, 1) == 1).all()


def test_a_focus_may_work_in_place():
    inputs = torch.ones(4, 2)
    assert (expansion.expand((inputs, None), torch.Tensor.zero_, "blend", context(0.5))[0] == 0.5).all()
    assert (inputs == 1).all()


@pytest.mark.parametrize(
    ("chosen", "strategy"),
    [
        *((c, s) for c in (focus.Grayscale(), focus.RandomColor(), focus.Foreground(2)) for s in expansion.STRATEGIES),
        (focus.MixUp(3), "mix"),
        (focus.CutMix(3), "mix"),
    ],
)
def test_no_step_reads_from_the_device(chosen, strategy):
    """A meta tensor has no values, so any wait for them raises."""
    batch = [torch.rand(4, 3, 8, 8), torch.tensor([0, 1, 2, 0]), torch.ones(4, 8, 8)]
    shown = expansion.expand([part.to("meta") for part in batch], chosen, strategy, context(0.01))
    assert shown[0].is_meta
    assert shown[0].shape == batch[0].shape


class Relabel(focus.BatchFocus):
    def __call__(self, batch, context):
        return batch[0], batch[1] + 1


@pytest.mark.parametrize(
    ("chosen", "inputs", "message"),
    [
        (lambda x: x[:, :1], torch.rand(2, 3, 4, 4), "must keep the shape"),
        (focus.Grayscale(), torch.rand(2, 1, 4, 4), "needs RGB images"),
        (focus.RandomColor(), torch.randn(2, 3, 4, 4), "normalised"),
        (focus.Foreground(2), torch.rand(2, 3, 4, 4), "no field 2. Set `mask_key`"),
        (focus.Foreground(1), torch.rand(2, 3, 4, 4), "does not fit inputs"),
        (focus.MixUp(2), torch.rand(2, 3), "class indices from 0 to 1"),
        (focus.CutMix(3), torch.rand(2, 3), "CutMix needs images"),
        (torch.zeros_like, torch.ones(2, 3, dtype=torch.long), 'Use `strategy="mix"`'),
        (Relabel(), torch.rand(2, 3), "changes_targets = True"),
    ],
)
def test_mistakes(chosen, inputs, message):
    with pytest.raises(ValueError, match=message):
        expansion.check_first_batch((inputs, torch.tensor([0, 2])), chosen, "blend", context())
