"""Mirroring through a real Trainer, on modules that know nothing of it."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from lightning_fax import AlphaScheduler, FaXDataModule, focus, schedules
from tests.support import Data, Interrupt, Net, Seen, blobs, condition, same_weights, trainer, weights

HIDE = focus.Hide(columns=[0, 5])


def fit(model, *callbacks, alpha=0.0, data=None, wrapper=None, ckpt_path=None, **options):
    schedule = alpha if callable(alpha) else schedules.Constant(alpha)
    wrapped = FaXDataModule(data or Data(), **{"focus": HIDE, "strategy": "mirror", **(wrapper or {})})
    trainer(AlphaScheduler(schedule), *callbacks, **{"max_epochs": 1, **options}).fit(
        model, wrapped, ckpt_path=ckpt_path
    )
    return model


class Logits(Net):
    """Keeps what its step saw of the last batch, and what the head really gave."""

    def training_step(self, batch, batch_idx):
        features = self.body(batch[0])
        self.seen, self.real = self.head(features), F.linear(features, self.head.weight, self.head.bias)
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
def test_a_leaky_column_is_unlearnt(precision):
    x, y = blobs([60] * 3).tensors
    x[:, 5] = 2 * y - 2
    data, leaning = Data(TensorDataset(x, y), shuffle=True), []
    for alpha in (0, 1):
        model = (
            fit(Net(), alpha=alpha, data=data, max_epochs=5, precision=precision, limit_val_batches=0).float().eval()
        )
        leaning.append((model(x).softmax(1) - model(HIDE(x)).softmax(1)).abs().mean())
    assert leaning[0] < 0.025 < 2 * leaning[0].clamp_min(0.02) < leaning[1]


def test_every_other_field_is_repeated_and_held_out_batches_are_left_alone():
    class Fields(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch["x"], batch["y"]), 0)

        def validation_step(self, batch, batch_idx):
            features = self.body(batch["x"])
            assert torch.equal(self.head(features), F.linear(features, self.head.weight, self.head.bias))

    samples = [
        {"x": torch.ones(6), "y": k, "file": f"{k}.png", "size": (k, 7), "keep": torch.eye(6)[k]} for k in (0, 1)
    ]
    seen, keys = Seen(), {"input_key": "x", "target_key": "y", "drop_keys": "keep", "focus": focus.Foreground("keep")}
    fit(Fields(), seen, data=Data(samples, samples), wrapper=keys, max_epochs=2)
    batch = seen.train[0]
    assert batch["x"].tolist() == [[1] * 6] * 2 + torch.eye(2, 6).tolist()
    assert (batch["y"].tolist(), batch["file"]) == ([0, 1] * 2, ["0.png", "1.png"] * 2)
    assert [side.tolist() for side in batch["size"]] == [[0, 1] * 2, [7] * 4]


def test_samples_focused_in_advance_give_the_same_run():
    x, y = Data().train_set.tensors
    in_advance = fit(Net(), alpha=0.5, wrapper={"focus": None, "focused": TensorDataset(HIDE(x), y)})
    assert same_weights(weights(in_advance), weights(fit(Net(), alpha=0.5)))


def test_a_run_resumed_inside_an_epoch_ends_the_same():
    options = {"alpha": schedules.Linear(), "max_epochs": 3, "accumulate_grad_batches": 2}
    data = Data(TensorDataset(*(part[:16].repeat(10, *[1] * (part.ndim - 1)) for part in Data().train_set.tensors)))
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
        return F.cross_entropy(self.head(features), batch[1]) + self.other(features).square().mean()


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
        (lambda: stepping(lambda net, x: F.linear(net.body(x), net.head.weight)), None, "was not called"),
        (lambda: stepping(lambda net, x: torch.cat([net(part) for part in x.chunk(2)])), None, "not one row for each"),
        (lambda: stepping(lambda net, x: net(x[torch.randperm(len(x))])), None, "shuffles or mixes"),
        (lambda: stepping(lambda net, x: net(0.7 * x + 0.3 * x.roll(1, 0))), None, "shuffles or mixes"),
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
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("prepare", [lambda x: x / 4 - 1, lambda x: x + torch.randn_like(x), lambda x: x.flip(1)])
def test_a_step_may_prepare_its_inputs(prepare):
    assert not torch.equal(fit(stepping(lambda net, x: net(prepare(x)))).head.weight, Net().head.weight)


def test_any_submodule_can_be_named_as_the_head():
    model = HeadFirst()
    model.head = nn.Sequential(model.head)
    assert torch.equal(fit(model, wrapper={"head": ["head"]}).head[0].weight, fit(Net()).head.weight)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_and_a_second_look_without_gradients_change_nothing(reentrant):
    def step(net, x):
        with torch.no_grad():
            net.head(torch.ones(1, 8))
        return net.head(net.body[1:](checkpoint(net.body[0], x.requires_grad_(), use_reentrant=reentrant)))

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
    "dropout", [nn.Dropout(0.25), nn.Dropout(0.25, inplace=True), nn.Dropout1d(0.25)], ids=["plain", "in place", "1d"]
)
def test_both_rows_of_a_pair_get_one_dropout_mask(dropout):
    model = fit(Dropping(dropout), data=Data(blobs([100] * 3), batch_size=300))
    full, focused = (model.after != 0).chunk(2)
    assert torch.equal(full, focused)
    assert len(full.flatten(1).unique(dim=0)) > 50
    assert full.float().mean() == pytest.approx(0.75, abs=0.03)
    assert torch.allclose(model.after, model.before * (model.after != 0) / 0.75)
    assert not torch.equal(*(model.dropout.train()(torch.ones(600, 8, 3)) != 0).chunk(2))


def test_paired_dropout_is_the_same_when_compiled_or_checkpointed():
    def trained(model):
        torch.manual_seed(0)
        return weights(fit(model))

    compiled = Dropping(nn.Dropout(0.25))
    compiled.forward = torch.compile(compiled.forward, backend="eager", fullgraph=True)
    recomputed = Dropping(nn.Dropout(0.25), lambda layer, x: checkpoint(layer, x, use_reentrant=False))
    plain = trained(Dropping(nn.Dropout(0.25)))
    assert same_weights(trained(compiled), plain)
    assert same_weights(trained(recomputed), plain)
