"""What importing the package costs, and what it leaves in users' files."""

import json
import subprocess
import sys

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_fax import AlphaScheduler, FaXDataModule, Report, SelMixDataModule, SelMixFineTune
from tests.support import ROOT, Data, Net, blobs, confusion_of, trainer

STORED = ROOT / "tests/stored"


def fit_fax(*callbacks, ckpt_path=None, **options):
    scheduler, model = AlphaScheduler(duration=4), Net()
    data = FaXDataModule(Data(), focus=torch.neg)
    trainer(scheduler, *callbacks, **options).fit(model, data, ckpt_path=ckpt_path)
    return scheduler, model


def fit_selmix(*callbacks, ckpt_path=None, **options):
    selmix, model = SelMixFineTune("min_recall", verbose=False), Net()
    data = SelMixDataModule(Data(), steps_per_epoch=5, unlabeled=blobs([9] * 3))
    trainer(selmix, *callbacks, **options).fit(model, data, ckpt_path=ckpt_path)
    return selmix, model


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout


@pytest.mark.slow
def test_importing_the_callbacks_loads_no_parser_plotting_or_demo_library():
    """Lightning and torchmetrics import some of these where they are installed, so hide them after those two."""
    unwanted = [
        "jsonargparse",
        "matplotlib",
        "captum",
        "sklearn",
        "torchvision",
        "timm",
        "transformers",
    ]
    imported = (
        "from lightning_fax import AlphaScheduler, SelMixFineTune; print(SelMixFineTune.__name__)"
    )
    hidden = f"{unwanted} + [name for name in sys.modules if name.partition('.')[0] in {unwanted}]"
    hide = (
        f"import sys, lightning.pytorch, torchmetrics; sys.modules.update(dict.fromkeys({hidden}))"
    )
    assert python(f"{hide}; {imported}") == "SelMixFineTune\n"


@pytest.mark.slow
def test_checkpoints_open_weights_only_without_the_package():
    models = [
        fit(ModelCheckpoint(".", name), enable_checkpointing=True)[1]
        for name, fit in (("fax", fit_fax), ("selmix", fit_selmix))
    ]
    printed = python("""
import sys
sys.modules["lightning_fax"] = None
from lightning.pytorch import LightningModule
from torch import nn

class Plain(LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8)), nn.Linear(8, 3)

names = ["fax.ckpt", "selmix-best.ckpt", "selmix.ckpt"]
print([Plain.load_from_checkpoint(name, weights_only=True).head.weight.tolist() for name in names][:2])
""")
    assert json.loads(printed) == [model.head.weight.tolist() for model in models]


def test_a_fax_checkpoint_of_format_1_resumes():
    scheduler, model = fit_fax(ckpt_path=STORED / "fax-1.ckpt", max_epochs=4)
    assert scheduler.alpha == 0.75
    assert torch.allclose(model.head.weight, fit_fax(max_epochs=4)[1].head.weight, atol=1e-4)


def test_a_selmix_checkpoint_and_a_report_of_format_1_open():
    written = json.loads((STORED / "report-1.json").read_text())
    report = Report.from_dict(written)
    assert report.best.recall.tolist() == written["best"]["recall"]
    assert torch.equal(report.start.confusion, confusion_of(Net(), Data().val_set))
    resumed = fit_selmix(ckpt_path=STORED / "selmix-1.ckpt", max_epochs=4)[0].report
    assert (resumed.values[:3], len(resumed.values)) == (report.values, 5)


@pytest.mark.parametrize(("name", "fit"), [("fax", fit_fax), ("selmix", fit_selmix)])
def test_a_later_format_is_refused(name, fit):
    checkpoint = torch.load(STORED / f"{name}-1.ckpt")
    for state in checkpoint["callbacks"].values():
        state["format_version"] = 99
    torch.save(checkpoint, "later.ckpt")
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        fit(ckpt_path="later.ckpt")
