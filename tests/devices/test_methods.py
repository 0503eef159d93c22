"""Run these with `pytest -m gpu`."""

import pytest
import torch

from lightning_fax import AlphaScheduler, FaXDataModule, evaluate, fine_tune_head, focus
from lightning_fax._fax import expansion
from lightning_fax.functional import gain_matrix
from tests.oracle import problem
from tests.support import Data, Net, Seen, blobs, confusion_of, trainer, tune

pytestmark = pytest.mark.gpu
precisions = pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true"])


@precisions
@pytest.mark.parametrize("frozen", [True, False])
def test_selmix(precision, frozen):
    model, options = Net(), {"accelerator": "cuda", "precision": precision, "max_epochs": 6}
    report = tune(model, lr=0.02, freeze_backbone=frozen, options=options, wrapper={"unlabeled": blobs([9] * 3)}).report
    assert report.best.value > report.start.value + 0.1
    assert (confusion_of(model.cpu(), Data().val_set) - report.best.confusion).abs().sum() <= 6


@precisions
def test_fine_tune_head_and_evaluate(precision):
    model, run = Net(), trainer(accelerator="cuda", precision=precision)
    report = fine_tune_head(model, Data(), "min_recall", steps=200, trainer=run)
    assert report.best.value > report.start.value + 0.1
    assert evaluate(model, Data().val_dataloader(), "min_recall", trainer=run).value == pytest.approx(
        report.best.value, abs=0.05
    )
    assert model.head.weight.device.type == "cpu"


@precisions
def test_fax(precision):
    seen, data = Seen(), FaXDataModule(Data(), focus=torch.ones_like)
    trainer(AlphaScheduler(duration=1), seen, accelerator="cuda", precision=precision).fit(Net(), data)
    assert (seen.inputs(0) == 1).all()
    assert not (seen.inputs(1) == 1).all(1).any()


@pytest.mark.parametrize(
    "chosen", [focus.Grayscale(), focus.RandomColor(), focus.Foreground(2), focus.MixUp(3), focus.CutMix(3)]
)
def test_a_focus_never_waits_for_the_device(chosen):
    batch = [part.cuda() for part in (torch.rand(4, 3, 8, 8), torch.tensor([0, 1, 2, 0]), torch.ones(4, 8, 8))]
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert expansion.expand(batch, chosen, "mix", focus.FocusContext(0.01, torch.Generator()))[0].is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_gains_match_the_cpus():
    tensors = problem(20, scale=3000)
    assert torch.allclose(
        gain_matrix("min_recall", *(t.cuda() for t in tensors)).cpu(), gain_matrix("min_recall", *tensors)
    )
