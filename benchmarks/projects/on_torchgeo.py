"""torchgeo's `ClassificationTask` and `EuroSATDataModule`, from a YAML file, through its command line."""

import sys
import warnings
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import rasterio
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchgeo.datamodules import EuroSATDataModule
from torchgeo.datasets import EuroSAT
from torchgeo.main import main

from benchmarks.projects._project import IMPORT, QUIET, Project, Rows, Watch

_CONFIG = """
seed_everything: {seed}
model:
  class_path: ClassificationTask
  init_args: {{model: test_resnet, in_channels: 13, num_classes: 3, lr: 0.003}}
data:
  class_path: EuroSATDataModule
  init_args: {{batch_size: 32}}
  dict_kwargs: {{root: usual}}
trainer:
  accelerator: cpu
  enable_progress_bar: false
  enable_model_summary: false
  max_epochs: 6
  callbacks:
  - class_path: benchmarks.projects._project.Watch
"""


class Example(Project):
    package = "torchgeo"
    lines: ClassVar = {
        "FaX": [
            "- class_path: lightning_fax.AlphaScheduler",
            "  init_args: {strategy: swap, focus: {class_path: lightning_fax.focus.Hide, "
            "init_args: {region: [0, 0, 4, 4]}}}",
        ],
        "SelMix": [
            "- class_path: lightning_fax.SelMixFineTune",
            "  init_args: {objective: min_recall, init_from: plain.ckpt, steps_per_epoch: 10}",
        ],
        "audit": [IMPORT, "found = lf.audit(task, datamodule, groups=sites)"],
        "compare": [IMPORT, '(found := lf.compare(task, datamodule, "min_recall")).apply(task)'],
    }

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        for split in EuroSAT.splits:
            _write(Path("usual"), split, self.rows[split])
        _write(Path("shifted"), "test", self.rows["shifted"])

    def fit(self, lines: list[str]) -> Any:
        added = "".join(f"  {line}\n" for line in lines)
        Path("run.yaml").write_text(_CONFIG.format(seed=self.seed) + added)
        with mock.patch.object(sys, "argv", ["torchgeo", "fit", "--config", "run.yaml"]):
            main()
        return Watch.trainer.lightning_module

    def variables(self, model: Any) -> dict[str, Any]:
        return {"task": model, "datamodule": EuroSATDataModule(root="usual")}

    def predict(self, model: Any, split: str) -> Tensor:
        datamodule = EuroSATDataModule()
        dataset = EuroSAT("shifted", "test") if split == "shifted" else EuroSAT("usual", split)
        datamodule.predict_dataset = dataset
        probabilities = Trainer(logger=False, **QUIET).predict(model, datamodule)
        return torch.cat(probabilities).argmax(1)

    def shortcut_in(self, batch: Any) -> Tensor:
        return batch["image"][:, :, :4, :4]


def _write(root: Path, split: str, rows: Rows) -> None:
    """Write GeoTIFFs of 13 bands, in EuroSAT's folders."""
    # Each band gets the scale that the DataModule's normalisation expects.
    datamodule = EuroSATDataModule()
    standard = (rows.images()[:, torch.arange(13) % 3] - 0.45) / 0.225
    images = (standard * datamodule.std.view(-1, 1, 1) + datamodule.mean.view(-1, 1, 1)).numpy()
    shape = {"count": 13, "height": 16, "width": 16, "dtype": "float32"}
    names = []
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    for index, label in enumerate(rows.labels.tolist()):
        path = root / EuroSAT.base_dir / f"class_{label}" / f"{split}_{index:04}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        with rasterio.open(path, "w", driver="GTiff", **shape) as file:
            file.write(images[index])
        names.append(path.name)
    (root / EuroSAT.split_filenames[split]).write_text("\n".join(names))
