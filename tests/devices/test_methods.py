import pytest
import torch

from lightning_fax import (
    AlphaScheduler,
    FaXDataModule,
    SelMixDataModule,
    SelMixFineTune,
    evaluate,
    evaluate_focus,
    fine_tune_head,
    focus,
)
from lightning_fax._fax import expansion
from lightning_fax.functional import gain_matrix
from lightning_fax.objectives import CostMatrix
from tests.oracle import problem
from tests.support import Data, Net, Seen, blobs, confusion_of

precisions = pytest.mark.parametrize(
    "precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true"]
)


@precisions
@pytest.mark.parametrize("frozen", [True, False])
def test_selmix(device, precision, frozen):
    model, selmix = (
        Net(),
        SelMixFineTune("min_recall", lr=0.02, freeze_backbone=frozen, verbose=False),
    )
    data = SelMixDataModule(Data(), steps_per_epoch=5, unlabeled=blobs([9] * 3))
    device.trainer(selmix, precision=precision, max_epochs=6).fit(model, data)
    assert selmix.report.best.value > selmix.report.start.value + 0.1
    assert (
        confusion_of(model.cpu(), Data().val_set) - selmix.report.best.confusion
    ).abs().sum() <= 6


@precisions
def test_fine_tune_head_and_evaluate(device, precision):
    model, run = Net(), device.trainer(precision=precision)
    report = fine_tune_head(model, Data(), "min_recall", steps=100, trainer=run)
    assert report.best.value > report.start.value + 0.1
    scores = evaluate(model, Data().val_dataloader(), "min_recall", trainer=run)
    assert scores.value == pytest.approx(report.best.value, abs=0.05)
    assert model.head.weight.device.type == "cpu"


@precisions
def test_fax(device, precision):
    seen, data = Seen(), FaXDataModule(Data(), focus=torch.ones_like)
    device.trainer(AlphaScheduler(duration=1), seen, precision=precision, max_epochs=2).fit(
        Net(), data
    )
    assert not seen.inputs(0).is_cpu
    assert (seen.inputs(0) == 1).all()
    assert not (seen.inputs(1) == 1).all(1).any()


@pytest.mark.parametrize(
    "chosen",
    [
        focus.Grayscale(),
        focus.RandomColor(),
        focus.Foreground(2),
        focus.MixUp(3),
        focus.CutMix(3),
        focus.ColorJitter(),
        focus.Hide(region=(0, 0, 2, 2)),
        focus.Swapped(focus.Foreground(2)),
        focus.Compose([focus.Swapped(focus.Grayscale()), focus.PerSample(torch.neg)]),
        focus.Swapped(focus.Hide(columns=[1, 2])),
    ],
    ids=lambda chosen: type(chosen).__name__,
)
def test_a_focus_gives_the_cpus_result_and_never_waits(device, chosen):
    def expanded(batch):
        return expansion.expand(
            batch, chosen, "mix", focus.FocusContext(0.3, torch.Generator().manual_seed(0))
        )[0]

    batch = [torch.rand(8, 3, 8, 8), torch.arange(8) % 3, (torch.rand(8, 8, 8) > 0.5).float()]
    there = [part.to(device.where) for part in batch]
    with device.never_waiting():
        result = expanded(there)
    assert not result.is_cpu
    torch.testing.assert_close(result.cpu(), expanded(batch))


@precisions
def test_mirroring_and_the_swapped_score(device, precision):
    model, data = Net(), FaXDataModule(Data(), focus=focus.Hide(columns=5), strategy="mirror")
    run = device.trainer(AlphaScheduler(objective="accuracy"), precision=precision, max_epochs=2)
    run.fit(model, data)
    found = evaluate_focus(model, data, split="val", views="swapped", trainer=run)["swapped"].value
    assert found == pytest.approx(float(run.callback_metrics["fax/swapped"]), abs=0.02)
    assert found > 0.5


def test_gains_match_the_cpus(device):
    tensors = [tensor.float() for tensor in problem(20, scale=300)]
    there = gain_matrix("min_recall", *(tensor.to(device.where) for tensor in tensors))
    torch.testing.assert_close(
        there.cpu(), gain_matrix("min_recall", *tensors), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: CostMatrix(weights[:, None] * (1 - torch.eye(3, device=weights.device))),
        lambda weights: lambda confusion: (confusion.diagonal() * weights).sum(),
        lambda weights: (
            lambda confusion: confusion.diagonal().to(weights.device).float() @ weights
        ),
        lambda weights: lambda confusion: confusion.diagonal()[weights.argmax()] * weights[2],
    ],
)
def test_an_objective_may_hold_tensors_on_the_device(device, make):
    weights = torch.tensor([1.0, 2.0, 6.0])
    there, here = (
        fine_tune_head(Net(), Data(), make(held), steps=10, trainer=device.trainer())
        for held in (weights.to(device.where), weights)
    )
    assert there.values == pytest.approx(here.values)
    assert there.best.value > there.start.value
