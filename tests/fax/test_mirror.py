"""Mirroring through a real Trainer, on modules that know nothing of it."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from torchvision.ops import StochasticDepth

from lightning_fax import AlphaScheduler, FaXDataModule, focus, schedules
from lightning_fax._model.mirroring import PairedRandomness
from tests.support import (
    Data,
    Interrupt,
    Net,
    Seen,
    blobs,
    condition,
    same_weights,
    trainer,
    weights,
)

HIDE = focus.Hide(columns=[0, 5])


def fit(model, *callbacks, alpha=0.0, data=None, wrapper=None, ckpt_path=None, **options):
    schedule = alpha if callable(alpha) else schedules.Constant(alpha)
    wrapped = FaXDataModule(
        data or Data(), **{"focus": HIDE, "strategy": "mirror", **(wrapper or {})}
    )
    trainer(AlphaScheduler(schedule), *callbacks, **{"max_epochs": 1, **options}).fit(
        model, wrapped, ckpt_path=ckpt_path
    )
    return model


class Logits(Net):
    """Keeps what its step saw of the last batch, and what the head really gave."""

    def training_step(self, batch, batch_idx):
        features = self.body(batch[0])
        self.seen, self.real = (
            self.head(features),
            F.linear(features, self.head.weight, self.head.bias),
        )
        return F.cross_entropy(self.seen, batch[1])


def test_a_step_follows_the_gradient_of_the_mirrored_loss():
    by_hand, (x, y) = Net(), blobs([4] * 3).tensors
    full, focused = by_hand(torch.cat([x, x * torch.tensor([0, 1, 1, 1, 1, 0])])).chunk(2)
    sum(F.cross_entropy(focused + s * (full - focused), y) / 2 for s in (3, -3)).backward()
    model = fit(Net(), data=Data(TensorDataset(x, y)), wrapper={"mirror_scale": 3})
    for ours, start in zip(model.parameters(), by_hand.parameters(), strict=True):
        assert torch.allclose(ours, start - 0.05 * start.grad, atol=1e-6)


@pytest.mark.parametrize("alpha", [0, 0.3, 1])
def test_alpha_is_the_share_of_pairs_that_are_left_alone(alpha):
    model = fit(Logits(), alpha=alpha, data=Data(blobs([200] * 3), batch_size=600))
    first, second = (model.seen == model.real).all(1).chunk(2)
    assert torch.equal(first, second)
    assert first.float().mean() == pytest.approx(alpha, abs=0.05 if 0 < alpha < 1 else 0)


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "bf16-true", "64"])
@pytest.mark.slow
def test_a_leaky_column_is_unlearnt(precision):
    x, y = blobs([60] * 3).tensors
    x[:, 5] = 2 * y - 2
    data, leaning = Data(TensorDataset(x, y), shuffle=True), []
    for alpha in (0, 1):
        model = (
            fit(
                Net(),
                alpha=alpha,
                data=data,
                max_epochs=5,
                precision=precision,
                limit_val_batches=0,
            )
            .float()
            .eval()
        )
        leaning.append((model(x).softmax(1) - model(HIDE(x)).softmax(1)).abs().mean())
    assert leaning[0] < 0.025 < 2 * leaning[0].clamp_min(0.02) < leaning[1]


def test_every_other_field_is_repeated_and_held_out_batches_are_left_alone():
    class Fields(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch["x"], batch["y"]), 0)

        def validation_step(self, batch, batch_idx):
            features = self.body(batch["x"])
            assert torch.equal(
                self.head(features), F.linear(features, self.head.weight, self.head.bias)
            )

    samples = [
        {"x": torch.ones(6), "y": k, "file": f"{k}.png", "size": (k, 7), "keep": torch.eye(6)[k]}
        for k in (0, 1)
    ]
    seen, keys = (
        Seen(),
        {
            "input_key": "x",
            "target_key": "y",
            "drop_keys": "keep",
            "focus": focus.Foreground("keep"),
        },
    )
    fit(Fields(), seen, data=Data(samples, samples), wrapper=keys, max_epochs=2)
    batch = seen.train[0]
    assert batch["x"].tolist() == [[1] * 6] * 2 + torch.eye(2, 6).tolist()
    assert (batch["y"].tolist(), batch["file"]) == ([0, 1] * 2, ["0.png", "1.png"] * 2)
    assert [side.tolist() for side in batch["size"]] == [[0, 1] * 2, [7] * 4]


def test_samples_focused_in_advance_give_the_same_run():
    x, y = Data().train_set.tensors
    in_advance = fit(
        Net(), alpha=0.5, wrapper={"focus": None, "focused": TensorDataset(HIDE(x), y)}
    )
    assert same_weights(weights(in_advance), weights(fit(Net(), alpha=0.5)))


def test_a_run_resumed_inside_an_epoch_ends_the_same():
    options = {"alpha": schedules.Linear(), "max_epochs": 3, "accumulate_grad_batches": 2}
    data = Data(
        TensorDataset(
            *(part[:16].repeat(10, *[1] * (part.ndim - 1)) for part in Data().train_set.tensors)
        )
    )
    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=7, save_top_k=-1)
    whole = fit(Net(), saving, data=data, enable_checkpointing=True, **options)
    with pytest.warns(UserWarning, match="resuming|resumable"):
        resumed = fit(Net(), data=data, ckpt_path="step=7.ckpt", **options)
    assert same_weights(weights(resumed), weights(whole))


def test_the_model_is_handed_back_as_it_came_and_its_copies_are_plain():
    class Teacher(Net):
        def training_step(self, batch, batch_idx):
            teacher, features = copy.deepcopy(self.head), self.body(batch[0])
            assert torch.equal(teacher(features), F.linear(features, teacher.weight, teacher.bias))
            return super().training_step(batch, batch_idx)

    assert condition(fit(Teacher(), WeightAveraging())) == condition(Net())
    model = Net()
    with pytest.raises(RuntimeError, match="interrupted"):
        fit(model, Interrupt(0))
    assert condition(model) == condition(Net())


@pytest.mark.slow
def test_a_compiled_model_that_has_already_run():
    model = Net()
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    model(torch.rand(32, 6))
    model.load_state_dict(Net().state_dict())
    assert torch.allclose(fit(model).head.weight, fit(Net()).head.weight, atol=1e-6)
    assert torch.equal(model.eval()(torch.eye(32, 6)), model.head(model.body(torch.eye(32, 6))))


def stepping(step):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(step(self, batch[0]), batch[1])

    return type("Stepping", (Net,), {"training_step": training_step})()


class HeadFirst(Net):
    def __init__(self):
        super().__init__()
        self.body = self._modules.pop("body")


class TwoHeads(Net):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(8, 1)

    def training_step(self, batch, batch_idx):
        features = self.body(batch[0])
        return (
            F.cross_entropy(self.head(features), batch[1]) + self.other(features).square().mean()
        )


class Gated(Net):
    """Its last nn.Linear is a gate, and its classifier a convolution."""

    def __init__(self):
        super().__init__()
        self.head, self.gate = nn.Conv1d(8, 3, 1), nn.Linear(8, 8)

    def forward(self, x):
        features = self.body(x)
        return self.head((features * self.gate(features).sigmoid())[..., None])[..., 0]


class BareBackward(TwoHeads):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        F.cross_entropy(self(batch[0]), batch[1]).backward()
        self.optimizers().step()


@pytest.mark.parametrize(
    ("make", "head", "message"),
    [
        (
            lambda: stepping(lambda net, x: F.linear(net.body(x), net.head.weight)),
            None,
            "was not called",
        ),
        (
            lambda: stepping(lambda net, x: torch.cat([net(part) for part in x.chunk(2)])),
            None,
            "not one row for each",
        ),
        (
            lambda: stepping(lambda net, x: net(x[torch.randperm(len(x))])),
            None,
            "shuffles or mixes",
        ),
        (
            lambda: stepping(lambda net, x: net(0.7 * x + 0.3 * x.roll(1, 0))),
            None,
            "shuffles or mixes",
        ),
        (HeadFirst, None, "also takes the outputs of 'head'"),
        (TwoHeads, None, "also takes the outputs of 'head'"),
        (Gated, None, "also takes the outputs of"),
        (BareBackward, None, "was not called"),
        (Net, "classifier", "'classifier' is no submodule"),
    ],
)
def test_a_step_that_would_not_be_mirrored_is_refused(make, head, message):
    model = make()
    with pytest.raises(ValueError, match=message):
        fit(model, wrapper={"head": head})
    assert not any(
        module._forward_hooks or module._forward_pre_hooks for module in model.modules()
    )


@pytest.mark.parametrize(
    "prepare", [lambda x: x / 4 - 1, lambda x: x + torch.randn_like(x), lambda x: x.flip(1)]
)
def test_a_step_may_prepare_its_inputs(prepare):
    assert not torch.equal(
        fit(stepping(lambda net, x: net(prepare(x)))).head.weight, Net().head.weight
    )


def test_any_submodule_can_be_named_as_the_head():
    model = HeadFirst()
    model.head = nn.Sequential(model.head)
    assert torch.equal(
        fit(model, wrapper={"head": ["head"]}).head[0].weight, fit(Net()).head.weight
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_and_a_second_look_without_gradients_change_nothing(reentrant):
    def step(net, x):
        with torch.no_grad():
            net.head(torch.ones(1, 8))
        return net.head(
            net.body[1:](checkpoint(net.body[0], x.requires_grad_(), use_reentrant=reentrant))
        )

    assert same_weights(weights(fit(stepping(step))), weights(fit(Net())))


def test_manual_optimisation_gives_the_same_run():
    class Manual(Net):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    assert same_weights(weights(fit(Manual())), weights(fit(Net())))


def test_a_step_may_transform_the_hidden_column_and_penalise_its_features():
    def step(net, x):
        features = net.body(torch.column_stack([x[:, 0].abs().log1p(), x[:, 1:]]))
        return net.head(features) + 0.01 * features.square().mean()

    model = fit(stepping(step), wrapper={"focus": focus.Hide(columns=0, fill=15)})
    assert not torch.equal(model.head.weight, Net().head.weight)


class Dropping(Net):
    """Keeps what went into its dropout layer in the last training step, and what came out."""

    def __init__(self, dropout, call=lambda layer, x: layer(x)):
        super().__init__()
        self.dropout, self.call = dropout, call

    def forward(self, x):
        before = self.body(x)[..., None].repeat(1, 1, 3).exp()
        after = self.call(self.dropout, before.clone())
        if self.training:
            self.before, self.after = before.detach(), after.detach()
        return self.head(after.mean(2))


@pytest.mark.parametrize(
    "dropout",
    [nn.Dropout(0.25), nn.Dropout(0.25, inplace=True), nn.Dropout1d(0.25)],
    ids=["plain", "in place", "1d"],
)
def test_both_rows_of_a_pair_get_one_dropout_mask(dropout):
    model = fit(Dropping(dropout), data=Data(blobs([100] * 3), batch_size=300))
    full, focused = (model.after != 0).chunk(2)
    assert torch.equal(full, focused)
    assert len(full.flatten(1).unique(dim=0)) > 50
    assert full.float().mean() == pytest.approx(0.75, abs=0.03)
    assert torch.allclose(model.after, model.before * (model.after != 0) / 0.75)
    assert not torch.equal(*(model.dropout.train()(torch.ones(600, 8, 3)) != 0).chunk(2))


@pytest.mark.slow
def test_paired_dropout_is_the_same_when_compiled_or_checkpointed():
    def trained(model):
        torch.manual_seed(0)
        return weights(fit(model))

    compiled = Dropping(nn.Dropout(0.25))
    compiled.forward = torch.compile(compiled.forward, backend="eager", fullgraph=True)
    recomputed = Dropping(
        nn.Dropout(0.25), lambda layer, x: checkpoint(layer, x, use_reentrant=False)
    )
    plain = trained(Dropping(nn.Dropout(0.25)))
    assert same_weights(trained(compiled), plain)
    assert same_weights(trained(recomputed), plain)


class Applies(nn.Module):
    """Shows a sample's eight features to ``layer`` as four tokens."""

    def __init__(self, call, layer=None):
        super().__init__()
        self.call, self.layer = call, layer

    def forward(self, features):
        return self.call(self.layer, features.view(-1, 4, 2).clone()).reshape(-1, 8)


def dropping_in_place(_, tokens):
    F.dropout(tokens, 0.5, inplace=True)
    return tokens


def attending(layer, tokens):
    padding = (torch.arange(4) == 3).expand(len(tokens), 4)
    return layer(tokens, tokens, tokens, key_padding_mask=padding)[0]


RANDOM_LAYERS = {
    "stochastic depth": lambda: StochasticDepth(0.5, "row"),
    "drop path": lambda: Applies(lambda _, x: x * (0.5 + torch.rand(len(x), 1, 1)).floor()),
    "bernoulli": lambda: Applies(lambda _, x: x * torch.bernoulli(torch.full_like(x, 0.5))),
    "noise": lambda: Applies(lambda _, x: x + torch.randn_like(x)),
    "sequence first": lambda: Applies(lambda _, x: F.dropout(x.transpose(0, 1)).transpose(0, 1)),
    "tokens as rows": lambda: Applies(lambda _, x: F.dropout(x.flatten(0, 1))),
    "in place": lambda: Applies(dropping_in_place),
    "fused attention": lambda: Applies(
        lambda _, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    ),
    "multi-head attention": lambda: Applies(
        attending, nn.MultiheadAttention(2, 2, 0.5, batch_first=True)
    ),
}


@pytest.mark.parametrize("kind", RANDOM_LAYERS)
def test_the_two_rows_of_a_pair_share_their_random_draws_and_other_rows_do_not(kind):
    model, seen = Net(), []
    model.body = nn.Sequential(model.body[0], RANDOM_LAYERS[kind]())
    model.head.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach()))
    alike = TensorDataset(torch.tensor([0.0, 1, 2, 3, 4, 0]).repeat(20, 1), torch.arange(20) % 3)
    with pytest.warns(UserWarning, match="The focus changed none"):
        fit(model, data=Data(alike, batch_size=20), limit_train_batches=1, limit_val_batches=0)
    full, focused = seen[0].chunk(2)
    assert torch.equal(full, focused)
    assert len(full.unique(dim=0)) > 1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["stochastic depth", "in place", "multi-head attention"])
def test_checkpointing_draws_the_same_masks_again(kind, reentrant):
    def trained(call):
        torch.manual_seed(0)
        model = stepping(lambda net, x: net.head(call(net.random, net.body(x))))
        model.random = RANDOM_LAYERS[kind]()
        return weights(
            fit(model, wrapper={"head": "head"}, limit_train_batches=2, limit_val_batches=0)
        )

    recomputed = trained(lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant))
    torch.testing.assert_close(recomputed, trained(lambda layer, x: layer(x)))


def test_paired_attention_keeps_each_rows_own_values_and_masks():
    layer, tokens = nn.MultiheadAttention(4, 2, 1e-12), torch.randn(3, 6, 4)
    masks = {"key_padding_mask": torch.randn(6, 3), "attn_mask": torch.randn(12, 3, 3)}
    with PairedRandomness(6):
        paired = layer(tokens, tokens, tokens, **masks)
    torch.testing.assert_close(paired, layer(tokens, tokens, tokens, **masks))


def ending_in(last, width):
    """The last nn.Linear has ``width`` outputs, which ``last`` turns into the logits."""
    model = stepping(lambda net, x: net.last(net(x)))
    model.head, model.last = nn.Linear(8, width), last
    return model


def convolution(width):
    return nn.Sequential(nn.Unflatten(1, (width, 1)), nn.Conv1d(width, 3, 1), nn.Flatten())


@pytest.mark.parametrize(
    ("last", "width"),
    [(convolution(5), 5), (convolution(3), 3), (lambda x: F.normalize(x) @ torch.eye(5, 3), 5)],
    ids=["convolution", "convolution of the same width", "fixed cosine head"],
)
def test_a_hidden_layer_is_not_taken_for_the_head(last, width):
    with pytest.raises(ValueError, match="it is a hidden layer"):
        fit(ending_in(last, width), limit_val_batches=0)


@pytest.mark.parametrize(
    "last", [nn.BatchNorm1d(3), nn.LogSoftmax(1), lambda x: x + torch.tensor([9.0, 0, 0])]
)
def test_a_norm_layer_or_a_prior_may_follow_the_head(last):
    model = ending_in(last, 3)
    before = model.head.weight.clone()
    assert not torch.equal(fit(model, limit_val_batches=0).head.weight, before)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_backbone_gives_the_same_run():
    model = Net()
    model.body = torch.jit.script(model.body)
    torch.testing.assert_close(weights(fit(model)), weights(fit(Net())))


def test_a_cutmix_before_a_normalisation_is_refused():
    def step(net, x):
        return net(torch.cat([x[:, :3], x.roll(1, 0)[:, 3:]], 1) / 4 - 1)

    with pytest.raises(ValueError, match="shuffles or mixes"):
        fit(stepping(step))
