import pickle
import random

import pytest
import torch
from torch.nn import functional as F
from torchvision.ops import DropBlock2d
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import gaussian_blur, normalize, rgb_to_grayscale

from lightning_fax import focus
from lightning_fax._data.fields import Layout
from lightning_fax._fax import expansion
from lightning_fax._fax.checks import check_first_batch
from lightning_fax.focus._focusing import Focusing, focus_all
from tests import letter_tokenizers

MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.3, 0.25]
HIDING = {
    "Grayscale": focus.Grayscale(),
    "RandomColor": focus.RandomColor(),
    "ColorJitter": focus.ColorJitter(),
    "Foreground": focus.Foreground(2),
    "columns": focus.Hide(columns=[0, -1]),
    "region": focus.Hide(region=(-2, 1, 2, 3)),
    "border": focus.Hide(border=1),
    "Blur": focus.Blur(),
    "FixedExposure": focus.FixedExposure(),
    "PerSample": focus.PerSample(v2.RandomHorizontalFlip()),
    "Compose": focus.Compose(
        [focus.Grayscale(), torch.Tensor.zero_, focus.Hide(columns=0, fill=1)]
    ),
    "function": lambda images: images.flip(-1),
}
IMAGE_FOCUSES = HIDING | {
    f"swapped {name}": focus.Swapped(chosen) for name, chosen in HIDING.items()
}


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
    red, dim_blue = (
        shape * torch.tensor(color).view(3, 1, 1) for color in ([1.0, 0, 0], [0, 0.1, 0.4])
    )
    from_red, from_blue = (
        focus.RandomColor()((images, None), context())[0] for images in (red, dim_blue)
    )
    assert torch.allclose(from_red, from_blue, atol=1e-5)
    colors = from_red.amax((2, 3))
    assert torch.allclose(
        from_red, colors[..., None, None] * shape / shape.amax((2, 3), keepdim=True), atol=1e-5
    )
    assert colors.mean(0).tolist() == pytest.approx([0.5] * 3, abs=0.05)


@pytest.mark.parametrize(
    "form", [lambda m: m, lambda m: m.byte() * 255, torch.Tensor.float, lambda m: m[:, None]]
)
def test_foreground_takes_any_form_of_mask(form):
    images, mask = torch.rand(2, 3, 4, 4), torch.rand(2, 4, 4) > 0.5
    focused = focus.Foreground(2, fill=[-1, -2, -3])((images, None, form(mask)), context())[
        0
    ].movedim(1, -1)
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
    batches = (
        expansion.expand((torch.eye(8), labels), focus.MixUp(8), "mix", context(alpha, s))
        for s in range(2000)
    )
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
    for strategy in ("mix", "blend", "random_blend"):
        assert (weights(strategy, 0) == 0).all()
        assert (weights(strategy, 1) == 1).all()


def test_a_focus_may_work_in_place():
    inputs = torch.ones(4, 2)
    assert (
        expansion.expand((inputs, None), torch.Tensor.zero_, "blend", context(0.5))[0] == 0.5
    ).all()
    assert (inputs == 1).all()


@pytest.mark.parametrize(
    ("chosen", "strategy"),
    [
        *((c, s) for c in IMAGE_FOCUSES.values() for s in expansion.STRATEGIES),
        (focus.MixUp(3), "mix"),
        (focus.CutMix(3), "mix"),
    ],
)
def test_no_step_reads_from_the_device(chosen, strategy):
    """A meta tensor has no values, so any wait for them raises."""
    batch = [torch.rand(4, 3, 8, 8), torch.tensor([0, 1, 2, 0]), torch.ones(4, 8, 8)]
    shown = expansion.expand([part.to("meta") for part in batch], chosen, strategy, context(0.01))
    assert shown[0].is_meta
    assert shown[0].shape == (8 if strategy == "mirror" else 4, 3, 8, 8)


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
        (focus.ColorJitter(), torch.randn(2, 3, 4, 4), r"ColorJitter\(mean="),
        (
            focus.Swapped(focus.Compose([focus.ColorJitter()])),
            torch.randn(2, 3, 4, 4),
            "normalised",
        ),
        (focus.Hide(columns=3), torch.rand(2, 3), r"lack some of the `columns` \[3\]"),
        (focus.Hide(region=(2, 0, 3, 4)), torch.rand(2, 3, 4, 4), "does not lie within"),
        (focus.Hide(region=(0, 0, 1, 1)), torch.rand(2, 3), "does not lie within"),
        (focus.Hide(border=2), torch.rand(2, 3, 4, 4), "leaves nothing"),
        (focus.Blur(), torch.rand(2, 3), "needs images"),
        (focus.Hide(token_ids=3), torch.rand(2, 3), "needs integer inputs"),
        (focus.Hide(columns=0, fill=0.5), torch.ones(2, 3, dtype=torch.long), "cannot hold"),
        (focus.Hide(columns=0), {"numbers": torch.rand(2, 3)}, "or pass `key`"),
        (focus.PerSample(v2.RandomCrop(2)), torch.rand(2, 3, 4, 4), "must keep the shape"),
        (Relabel(), torch.rand(2, 3), "changes_targets = True"),
    ],
)
def test_mistakes(chosen, inputs, message):
    with pytest.raises(ValueError, match=message):
        check_first_batch((inputs, torch.tensor([0, 2])), chosen, "blend", context())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (focus.Hide, "exactly one"),
        (lambda: focus.Hide(columns=["age"]), "not names"),
        (lambda: focus.Hide(columns=torch.tensor([True, False])), "or a mask"),
        (lambda: focus.Hide(columns=[]), "at least one"),
        (lambda: focus.Hide(columns=[0, 1], fill=[1, 2, 3]), "one for each of the 2"),
        (lambda: focus.Hide(region=(0, 0, 4)), "top, left, height, width"),
        (lambda: focus.ColorJitter(hue=0.7), "`hue` must be in"),
        (lambda: focus.Grayscale(mean=MEAN, std=[1, 0, 1]), "above 0"),
        (lambda: focus.PerSample(v2.ColorJitter), "function of one sample"),
        (lambda: focus.Swapped(focus.MixUp(3)), "nothing to swap"),
        (lambda: focus.Compose([focus.Grayscale]), "function or an instance"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("name", IMAGE_FOCUSES)
def test_the_contract(name, dtype):
    """A focus changes the inputs alone, keeps their form, and draws from the context and from nothing else."""
    images = (torch.rand(6, 3, 4, 4) * (255 if dtype == torch.uint8 else 1)).to(dtype)
    batch = (images.clone(), torch.arange(6), torch.rand(6, 4, 4) < 0.5)
    chosen = (
        IMAGE_FOCUSES[name]
        if "function" in name
        else pickle.loads(pickle.dumps(IMAGE_FOCUSES[name]))
    )
    state = torch.get_rng_state()
    first, second = (focus_all(batch, chosen, context()) for _ in range(2))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(batch[0], images)
    assert (first[0].shape, first[0].dtype, first[1], first[2]) == (
        images.shape,
        dtype,
        batch[1],
        batch[2],
    )
    assert torch.equal(first[0], second[0])
    assert not torch.equal(first[0], images)
    check_first_batch(batch, chosen, "mirror", context())


@pytest.mark.parametrize(
    "make",
    [
        focus.ColorJitter,
        lambda **norm: focus.Hide(region=(0, 0, 2, 2), fill=[1, 0, 0], **norm),
        lambda **norm: focus.PerSample(v2.ColorJitter(0.5, hue=0.3), **norm),
        lambda **norm: focus.Swapped(focus.Grayscale(**norm)),
    ],
)
def test_a_normalisation_changes_nothing(make):
    images = torch.rand(5, 3, 4, 4)
    plain = focus_all((images, None), make(), context())[0]
    normalized = focus_all(
        (normalize(images, MEAN, STD), None), make(mean=MEAN, std=STD), context()
    )[0]
    assert torch.allclose(normalized, normalize(plain, MEAN, STD), atol=1e-3)


def test_color_jitter_agrees_with_torchvision():
    images, reach = torch.rand(20, 3, 5, 5), torch.tensor([0.3, 0.4, 0.9, 0.5])
    images[0] = 0.5  # gray has no hue
    chosen = focus.ColorJitter(brightness=0.3, contrast=0.4, saturation=0.9)
    drawn = (2 * torch.rand(20, 4, generator=context().generator) - 1) * reach
    for ours, image, (b, c, s, h) in zip(
        chosen((images,), context())[0], images, drawn.tolist(), strict=True
    ):
        image = v2.functional.adjust_contrast(v2.functional.adjust_brightness(image, 1 + b), 1 + c)
        assert torch.allclose(
            ours,
            v2.functional.adjust_hue(v2.functional.adjust_saturation(image, 1 + s), h),
            atol=1e-3,
        )


def test_hide():
    table = {"numbers": torch.tensor([[1.0, 2, 3]]), "kinds": torch.tensor([[4]])}
    hidden = focus.Hide(columns=torch.tensor([2, 0]), fill=[-1, -2], key="numbers")(table)
    assert (hidden["numbers"].tolist(), hidden["kinds"].tolist()) == ([[-2, 2, -1]], [[4]])
    assert focus.Hide(region=(-1, 1, 1, 2))(torch.ones(1, 1, 2, 4)).tolist() == [
        [[[1, 1, 1, 1], [1, 0, 0, 1]]]
    ]
    text = {"input_ids": torch.tensor([[5, 9, 0]]), "attention_mask": torch.tensor([[1, 1, 0]])}
    hidden = focus.Hide(token_ids=[1, 9], fill=3)(text)
    assert [part.tolist() for part in hidden.values()] == [[[5, 3, 0]], [[1, 1, 0]]]


def swapped(chosen, *batch):
    """In a batch of two, each is the other's donor."""
    inputs, *others = map(torch.tensor, batch)
    return focus.Swapped(chosen)((inputs, torch.arange(2), *others), context())[0]


def test_what_each_focus_swaps():
    for hide in (focus.Hide(columns=1), lambda rows: rows * torch.tensor([1, 0])):
        assert swapped(hide, [[1, 2], [3, 4]]).tolist() == [[1, 4], [3, 2]]
        assert swapped(hide, [[0.5, 0], [3, 4]]).tolist() == [[0.5, 4], [3, 0]]
    assert swapped(
        lambda rows: rows - rows.mean(1, keepdim=True), [[1.0, 3], [20, 0]]
    ).tolist() == [[9, 11], [12, -8]]
    words = focus.Hide(token_ids=[7, 8, 9], fill=0)
    assert swapped(words, [[7, 1, 2, 0], [3, 4, 9, 2]]).tolist() == [[9, 1, 2, 0], [3, 4, 7, 2]]
    assert swapped(words, [[7, 8, 1, 2], [3, 4, 2, 0]]).tolist() == [[1, 2, 0, 0], [7, 8, 3, 2]]
    scenes, masks = [[[[9.0, 1, 2]]], [[[4, 6, 8]]]], [[[1, 0, 0]], [[0, 1, 0]]]
    assert swapped(focus.Foreground(2), scenes, masks).flatten(1).tolist() == [
        [9, 6, 8],
        [1.5, 6, 2],
    ]


def test_swapping_colours_keeps_the_shape_and_takes_the_hue():
    shapes, colors = (
        torch.eye(2).view(2, 1, 1, 2),
        torch.tensor([[0.5, 0.2, 0.2], [0.1, 0.3, 0.5]]).view(2, 3, 1, 1),
    )
    result = swapped(focus.Grayscale(), (shapes * colors).tolist())
    assert torch.allclose(rgb_to_grayscale(result), rgb_to_grayscale(shapes * colors), atol=1e-3)
    assert torch.allclose(
        F.normalize(result.sum(3, keepdim=True)), F.normalize(colors.flip(0)), atol=0.01
    )


def test_every_sample_gets_another_ones_part_and_a_lone_one_is_hidden():
    chosen, table = focus.Swapped(focus.Hide(columns=0, fill=-1)), torch.arange(9.0)[:, None]
    for seed in range(10):
        donors = chosen((table, None), context(seed=seed))[0]
        assert (donors != table).all()
    assert chosen((table[:1], None), context())[0].tolist() == [[-1]]


@pytest.mark.parametrize(
    "form", [torch.clone, torch.Tensor.double, torch.nn.functional.one_hot, lambda y: y[:, None]]
)
def test_a_donors_class_is_drawn_evenly_whatever_the_samples_own(form):
    labels = torch.tensor([0] * 2700 + [1] * 200 + [2] * 100)[torch.randperm(3000)]
    rows = torch.arange(3000)[:, None]
    donors = focus.Swapped(focus.Hide(columns=0))((rows, form(labels)), context())[0]
    assert (donors != rows).all()
    assert len(donors[labels[donors] == 2].unique()) == 100
    for own, noise in ((0, 0.03), (2, 0.12)):
        shares = labels[donors[labels == own, 0]].bincount() / (labels == own).sum()
        assert shares.tolist() == pytest.approx([1 / 3] * 3, abs=noise)


def test_compose_swaps_all_its_parts_and_may_end_in_mixup():
    both = focus.Compose([focus.Hide(columns=0), focus.Hide(columns=2)])
    assert swapped(both, [[1, 2, 3], [4, 5, 6]]).tolist() == [[4, 2, 6], [1, 5, 3]]
    mixing = focus.Compose([focus.Hide(columns=0), focus.MixUp(2)])
    for alpha in (0, 1):
        inputs, targets = expansion.expand(
            (torch.ones(2, 2), torch.arange(2)), mixing, "mix", context(alpha)
        )
        assert (inputs[:, 0].tolist(), targets.shape) == ([alpha] * 2, (2, 2))


COPIES = (
    torch.rand(3, 4, 4, generator=torch.Generator().manual_seed(0)).repeat(16, 1, 1, 1),
    torch.arange(16),
)
JITTER = v2.ColorJitter(hue=0.5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "chosen",
    [
        JITTER,
        v2.Compose([v2.Identity(), JITTER]),
        torch.nn.Sequential(JITTER),
        focus.Compose([JITTER]),
        focus.PerSample(lambda image: JITTER(image)),
        focus.ColorJitter(),
        lambda images: images * torch.rand(len(images), 3, 1, 1),
    ],
)
def test_each_sample_has_its_own_draw(chosen):
    check_first_batch(COPIES, chosen, "mix", context())
    assert len(focus_all(COPIES, chosen, context())[0].unique(dim=0)) == 16


@pytest.mark.parametrize(
    ("chosen", "batch", "message"),
    [
        (lambda images: JITTER(images), COPIES, "once for the whole batch"),
        (lambda images: images.clamp(0, 1), (normalize(COPIES[0], MEAN, STD), None), "clamps"),
        (focus.Swapped(focus.Grayscale()), (COPIES[0], torch.zeros(16)), "sorted"),
    ],
)
def test_what_would_go_wrong_silently_is_named(chosen, batch, message):
    with pytest.warns(UserWarning, match=message):
        check_first_batch(batch, chosen, "mix", context())


@pytest.mark.parametrize(
    "chosen", [v2.ColorJitter(0.1), focus.PerSample(v2.RandomApply([v2.ColorJitter(0.1)]))]
)
def test_a_transform_that_clamps_normalised_images_is_refused(chosen):
    with pytest.raises(ValueError, match="clamps"):
        check_first_batch((normalize(COPIES[0], MEAN, STD), COPIES[1]), chosen, "mix", context())


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("left", [False, True])
def test_swapped_words_stay_inside_the_text_and_the_mask_follows(nested, left):
    def padded(*texts):
        ids = torch.tensor(
            [[1] * (6 - len(t)) + t if left else t + [1] * (6 - len(t)) for t in texts]
        )
        return {"input_ids": ids, "attention_mask": (ids != 1).long()}

    given, keys = (
        padded([0, 4, 5, 8, 9, 2], [0, 6, 2]),
        focus.FocusContext(0, torch.Generator(), 0 if nested else "input_ids"),
    )
    result = focus.Swapped(focus.Hide(token_ids=[8, 9], pad_id=1))(
        (given,) if nested else given, keys
    )
    torch.testing.assert_close(
        result[0] if nested else result, padded([0, 4, 5, 2], [0, 6, 8, 9, 2])
    )


def test_a_focus_that_draws_from_another_generator_is_applied_as_it_is():
    assert swapped(lambda rows: rows * 0 + 5 + (random.random() > 2), [[1.0], [2.0]]).tolist() == [
        [5],
        [5],
    ]


def test_a_batch_focus_that_draws_from_torchs_global_generator_is_applied_as_it_is():
    class Drawing(focus.BatchFocus):
        def __call__(self, batch, context):
            return context.with_inputs(batch, batch[0] * 0 + 5 + (torch.rand(()) > 2))

    assert swapped(Drawing(), [[1.0], [2.0]]).tolist() == [[5], [5]]


@pytest.mark.parametrize(
    "chosen",
    [DropBlock2d(0.5, 3), lambda x: x * torch.linalg.inv(x.flatten(1)[:, :2].T.cov())[0, 0]],
)
def test_a_focus_may_need_the_whole_batch(chosen):
    batch = (torch.rand(8, 3, 4, 4), torch.arange(8), torch.eye(8).to_sparse())
    check_first_batch(batch, chosen, "mix", context())
    assert not torch.equal(focus_all(batch, chosen, context())[0], batch[0])


def test_the_border_is_hidden_and_swapped_on_all_four_sides():
    images, inner = torch.rand(2, 3, 7, 9), F.pad(torch.ones(3, 5), [2] * 4).bool()
    assert torch.equal(focus.Hide(border=2, fill=-1)(images), images.where(inner, -1))
    assert torch.equal(
        focus.Swapped(focus.Hide(border=2))((images,), context())[0],
        images.where(inner, images.flip(0)),
    )


def test_blur_agrees_with_torchvision_and_swaps_the_fine_texture():
    images = torch.rand(2, 3, 12, 16)
    blurred = gaussian_blur(images, [11, 11], [1.5, 1.5])
    torch.testing.assert_close(focus.Blur(1.5)(images), blurred)
    torch.testing.assert_close(focus.Blur(1.5)(images[:, 0]), blurred[:, 0])
    assert (focus.Blur(1.5)((images * 255).round().byte()) - 255 * blurred).abs().max() <= 1
    expected = (blurred + (images - blurred).flip(0)).clamp(images.min(), images.max())
    torch.testing.assert_close(focus.Swapped(focus.Blur(1.5))((images,), context())[0], expected)


def test_exposure_is_fixed_or_taken_from_the_donor():
    pattern = torch.rand(1, 6, 6)
    dark, bright = 0.1 * pattern, 0.5 + 0.4 * pattern
    fixed = focus.FixedExposure(brightness=0.4, contrast=0.1)(torch.stack([dark, bright]))
    torch.testing.assert_close(fixed[0], fixed[1])
    assert (fixed.mean().item(), fixed.std(correction=0).item()) == pytest.approx((0.4, 0.1))
    exchanged = focus.Swapped(focus.FixedExposure())((torch.stack([dark, bright]),), context())[0]
    torch.testing.assert_close(exchanged, torch.stack([bright, dark]))
    tinted = pattern * torch.tensor([[1.0, 0.2, 0.1], [0.1, 0.3, 0.6]])[..., None, None]
    exchanged = focus.Swapped(focus.FixedExposure(per_channel=True))((tinted,), context())[0]
    torch.testing.assert_close(exchanged, tinted.flip(0))


def test_positions_count_from_either_end_of_each_text():
    ids = torch.tensor([[4, 5, 6, 7], [8, 9, 0, 0]])
    assert focus.Hide(positions=[0, -1], fill=1)(ids).tolist() == [[1, 5, 6, 1], [1, 1, 0, 0]]
    assert focus.Swapped(focus.Hide(positions=-1))((ids,), context())[0].tolist() == [
        [4, 5, 6, 9],
        [8, 7, 0, 0],
    ]
    left = {"input_ids": ids.flip(1), "attention_mask": ids.flip(1) > 0}
    assert focus.Hide(positions=0, fill=1)(left)["input_ids"].tolist() == [
        [1, 6, 5, 4],
        [0, 0, 1, 8],
    ]


@pytest.mark.parametrize(
    "tokenizer", [letter_tokenizers.word_pieces, letter_tokenizers.byte_pairs]
)
def test_words_are_found_by_their_text_and_only_whole(tokenizer):
    tokenizer = tokenizer()

    def texts(inputs):
        return [
            text.strip().lower()
            for text in tokenizer.batch_decode(inputs["input_ids"], skip_special_tokens=True)
        ]

    inputs = tokenizer(
        ["a Cat and a bobcat", "my catalog is the cat", "my dog"],
        padding=True,
        return_tensors="pt",
    )
    words = pickle.loads(
        pickle.dumps(focus.Words(["cat"], tokenizer=tokenizer, fill=tokenizer.pad_token_id))
    )
    assert len(tokenizer.encode("cat", add_special_tokens=False)) > 1
    assert [text.split() for text in texts(words(inputs))] == [
        ["a", "and", "a", "bobcat"],
        ["my", "catalog", "is", "the"],
        ["my", "dog"],
    ]
    (mixed,) = focus.Swapped(words)(
        (
            tokenizer(
                ["a cat", "my dog too"], padding="max_length", max_length=20, return_tensors="pt"
            ),
        ),
        context(),
    )
    assert ["cat" in text for text in texts(mixed)] == [False, True]
    assert torch.equal(
        mixed["attention_mask"].bool(), mixed["input_ids"] != tokenizer.pad_token_id
    )


def test_words_are_found_after_a_mark_where_the_tokenizer_splits_them_otherwise():
    from transformers import T5Tokenizer

    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁refund", "re", "fund", "▁(", ")", "▁no", "-", "s"]
    tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    texts = ["refund", "(refund)", "no-refund", "(refunds)", "norefund"]
    ids = tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]
    hidden = focus.Words("refund", tokenizer=tokenizer)(ids)
    left = tokenizer.batch_decode(hidden, skip_special_tokens=True)
    assert left == ["", "()", "no-", "(refunds)", "norefund"]


def test_words_as_ids_and_their_mistakes():
    assert focus.Words([[2, 3], [5]])(torch.tensor([[2, 3, 2, 5, 3]])).tolist() == [
        [0, 0, 2, 0, 3]
    ]
    with pytest.raises(ValueError, match="pass `tokenizer=`"):
        focus.Words(["cat"])
    with pytest.raises(ValueError, match="does not know 'cat'"):
        focus.Words(["cat"], tokenizer={"dog": 1})


OWN = ("PerSample", "Compose", "function")


def stored(chosen):
    torch.save(Focusing(chosen, None, "mix", Layout(), 2.0, ()).to_dict(), "focus.pt")
    return Focusing.from_dict(torch.load("focus.pt", weights_only=True))


@pytest.mark.parametrize("name", HIDING)
def test_a_built_in_focus_is_rebuilt_from_plain_values(name):
    again = stored(focus.Swapped(focus.Compose([HIDING[name]])))
    assert (again is None) == (name in OWN)
    if again:
        batch = torch.rand(4, 3, 6, 6), torch.arange(4), torch.rand(4, 6, 6) > 0.5
        expected = focus.Compose([HIDING[name]])(batch, context())[0]
        assert torch.equal(again.focus(batch, context())[0], expected)


def test_stored_words_need_no_tokenizer_and_arrays_become_lists():
    tokenizer = letter_tokenizers.word_pieces()
    ids = tokenizer(["a cat", "my catalog"], padding=True, return_tensors="pt")["input_ids"]
    words = focus.Words("cat", tokenizer=tokenizer, fill=4)
    assert torch.equal(stored(words).focus(ids), words(ids))
    hide = focus.Hide(columns=[0, 1], fill=torch.tensor([3.0, 4.0]).numpy())
    assert stored(hide).focus(torch.zeros(1, 3)).tolist() == [[3, 4, 0]]
