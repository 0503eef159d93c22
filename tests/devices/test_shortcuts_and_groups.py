"""The device's result must be the CPU's."""

import pytest
import torch
from torch.utils.data import TensorDataset

from lightning_fax import (
    AlphaScheduler,
    FaXDataModule,
    SelMixDataModule,
    SelMixFineTune,
    compare,
    evaluate_focus,
    focus,
)
from lightning_fax.objectives import Constrained, RecallAtLeast
from tests.support import Data, Net, confusion_of, trainer

HIDDEN = focus.Hide(columns=[0, 5])


def grouped():
    data = Data(batch_size=52)
    for split in ("train_set", "val_set", "test_rows"):
        x, y = getattr(data, split).tensors
        setattr(data, split, TensorDataset(x, y, (x[:, 4] > 0).long()))
    return data


def on_both(device, work):
    results = []
    for make in (device.trainer, trainer):
        torch.manual_seed(0)
        results.append(work(Net(), make))
    return results


@pytest.mark.parametrize(
    "options", [{"focus": HIDDEN, "strategy": "mirror"}, {"focus": focus.Swapped(HIDDEN)}]
)
def test_fax_and_its_views(device, options):
    def work(model, make):
        data = FaXDataModule(Data(batch_size=52), **options)
        make(AlphaScheduler(objective="accuracy"), max_epochs=2).fit(model, data)
        views = evaluate_focus(model, data, views=("full", "focused", "swapped"), trainer=make())
        return model.head.weight.detach(), torch.stack(
            [scores.confusion for scores in views.values()]
        )

    torch.testing.assert_close(*on_both(device, work), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("after_fax", [False, True])
def test_selmix_with_groups_and_offsets(device, after_fax):
    def work(model, make):
        selmix = SelMixFineTune(
            Constrained("worst_group", [RecallAtLeast(0.95, classes=2)]), verbose=False
        )
        base = FaXDataModule(grouped(), focus=HIDDEN) if after_fax else grouped()
        make(selmix, max_epochs=1).fit(
            model, SelMixDataModule(base, steps_per_epoch=2, group_key=2, drop_keys=[2])
        )
        assert selmix.report.offsets and not selmix.report.best.violation
        return model.head.bias.detach(), selmix.report.best.counts

    torch.testing.assert_close(*on_both(device, work), rtol=1e-2, atol=1e-2)


def test_compare_with_groups_after_fax(device):
    model, data = (
        Net(),
        SelMixDataModule(FaXDataModule(grouped(), focus=HIDDEN), group_key=2, drop_keys=[2]),
    )
    comparison = compare(
        model, data, "worst_group", methods=["offsets", "refit"], trainer=device.trainer()
    )
    comparison.apply(model, "refit")
    assert comparison.validation["refit"].value > comparison.validation["as_is"].value
    assert (
        comparison.test["refit"].confusion - confusion_of(model, Data().test_rows)
    ).abs().sum() <= 2
