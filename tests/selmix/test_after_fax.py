"""SelMix on a FaXDataModule: mirrored features, steered by the swapped view."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import TensorDataset

from lightning_fax import (
    AlphaScheduler,
    FaXDataModule,
    SelMixDataModule,
    SelMixFineTune,
    evaluate_focus,
    fine_tune_head,
    focus,
    schedules,
)
from tests.selmix.test_groups import leaning, sites
from tests.support import Data, Net, confusion_of, same_weights, trainer, tune, weights

NEUTRAL = TensorDataset(*sites([300, 300], 2, 0.5)[:2])


def leaky():
    return Data(*(TensorDataset(*sites([150, 150], seed, 1.0)[:2]) for seed in (0, 1)))


def hiding(data):
    return FaXDataModule(data, focus=focus.Hide(columns=[2]))


def accuracy(model):
    return int(confusion_of(model, NEUTRAL, 2).trace()) / len(NEUTRAL)


def test_it_takes_the_shortcut_out_where_full_inputs_leave_it_in():
    tune(plain := leaning(), leaky(), objective="mean_recall", lr=0.05)
    report = tune(
        model := leaning(), hiding(leaky()), objective="mean_recall", lr=0.05, offsets=True
    ).report
    assert accuracy(model) > accuracy(plain) + 0.2
    assert report.view == "swapped"
    assert report.best.value == pytest.approx(accuracy(model), abs=0.07)
    assert torch.equal(
        report.best.confusion,
        evaluate_focus(model, hiding(leaky()), split="val", views=["swapped"])[
            "swapped"
        ].confusion,
    )


def after_fax(chosen):
    """Return a model that was trained with a focus, and save it as "fax.ckpt"."""
    model = leaning()
    run = trainer(AlphaScheduler(schedules.Constant(0)), max_epochs=1, limit_val_batches=0)
    run.fit(model, FaXDataModule(leaky(), focus=chosen))
    run.save_checkpoint("fax.ckpt")
    return model


def test_plain_data_gets_the_focus_that_the_model_was_trained_with():
    model = after_fax(focus.Hide(columns=[2]))
    start = weights(model)
    explicit = leaning()
    explicit.load_state_dict(start)
    report = tune(explicit, hiding(leaky()), lr=0.05, restore_best=False).report

    loaded = leaning()
    assert (
        tune(loaded, leaky(), lr=0.05, restore_best=False, init_from="fax.ckpt").report == report
    )
    assert tune(model, leaky(), lr=0.05, restore_best=False).report == report
    assert same_weights(weights(loaded), weights(explicit))
    assert report.view == "swapped"


def test_a_repair_is_not_undone_by_the_next_run():
    model = leaning()
    fine_tune_head(model, hiding(leaky()), steps=50, verbose=False)
    assert tune(model, leaky(), lr=0.05).report.view == "swapped"
    assert accuracy(model) > 0.8


def test_a_focus_that_the_checkpoint_lost_is_asked_for():
    after_fax(lambda inputs: inputs * torch.arange(6).ne(2))
    checkpoint = torch.load("fax.ckpt")
    checkpoint["state_dict"]["head.weight"] += 1  # so this process does not know the weights
    torch.save(checkpoint, "fax.ckpt")
    with pytest.raises(ValueError, match="would learn the shortcut again"):
        tune(leaning(), leaky(), init_from="fax.ckpt")


def test_the_inner_keys_hold_and_other_stages_see_full_inputs():
    data = Data(
        *(
            TensorDataset(x, torch.arange(6).ne(2).expand_as(x), y)
            for x, y in (leaky().val_set.tensors,) * 2
        )
    )
    nested = SelMixDataModule(
        FaXDataModule(data, focus=focus.Foreground(1), target_key=2, drop_keys=1),
        steps_per_epoch=9,
    )
    model, run = leaning(), trainer(SelMixFineTune(lr=0.05, verbose=False))
    run.fit(model, nested)
    assert accuracy(model) > 0.8
    (tested,) = run.test(model, nested, verbose=False)
    assert tested["test_accuracy"] == pytest.approx(
        int(confusion_of(model, leaky().val_set, 2).trace()) / 300
    )


def test_a_resumed_run_equals_an_unbroken_one():
    def fit(*callbacks, ckpt_path=None):
        model, data = leaning(), SelMixDataModule(hiding(leaky()), steps_per_epoch=4)
        run = trainer(
            selmix := SelMixFineTune(lr=0.02, verbose=False), *callbacks, enable_checkpointing=True
        )
        run.fit(model, data, ckpt_path=ckpt_path)
        return selmix.report, weights(model)

    report, found = fit(ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1))
    for step in (4, 6):
        resumed = fit(ckpt_path=f"step={step}.ckpt")
        assert resumed[0] == report
        assert same_weights(resumed[1], found)


def test_a_focus_that_mixes_samples_is_not_used():
    assert tune(Net(), FaXDataModule(Data(), focus=focus.MixUp(3))).report == tune(Net()).report


def test_an_alpha_scheduler_has_no_part_in_it():
    with pytest.raises(ValueError, match="AlphaScheduler has no part"):
        tune(leaning(), hiding(leaky()), AlphaScheduler())


def test_evaluate_focus_takes_the_outer_wrappers_groups_and_names():
    x, y, site = sites([150, 150], 1, 0.7)
    inner = hiding(Data(val=TensorDataset(x, y, site)))
    nested = SelMixDataModule(inner, group_key=2, drop_keys=2, class_names=["cat", "dog"])
    focused = evaluate_focus(leaning(), nested)["focused"]
    south = TensorDataset((x * torch.arange(6).ne(2))[site == 1], y[site == 1])
    assert focused.class_names == ("cat", "dog")
    assert torch.equal(focused.groups["1"].confusion, confusion_of(leaning(), south, 2))


def test_a_sample_and_its_focused_form_get_one_dropout_mask():
    model, kept = leaning(), []
    model.body = torch.nn.Sequential(model.body, torch.nn.Softplus(), torch.nn.Dropout(0.5))
    model.body.register_forward_hook(
        lambda body, _, out: kept.append(out != 0) if out.requires_grad else None
    )
    tune(model, hiding(leaky()), lr=0.05, freeze_backbone=False)
    assert torch.cat(kept).float().mean() == pytest.approx(0.5, abs=0.05)
    assert all(torch.equal(*rows.chunk(2)) for rows in kept)
