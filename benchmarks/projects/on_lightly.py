"""lightly's `FinetuneClassifier` and `LightlyDataset`, on `pytorch_lightning`, with loaders passed to `fit`."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from lightly.data import LightlyDataset
from lightly.utils.benchmarking import FinetuneClassifier, MetricCallback
from pytorch_lightning import Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.projects._project import CLASSES, IMPORT, QUIET, Project, added_options

_LOADERS = '{"train": train, "val": val, "test": test}'


class Example(Project):
    package = "lightly"
    lines: ClassVar = {
        "FaX": [
            IMPORT,
            'callbacks=[lf.AlphaScheduler(focus=lf.focus.Hide(region=(0, 0, 4, 4)), strategy="swap")],',
        ],
        "SelMix": [
            IMPORT,
            'callbacks=[lf.SelMixFineTune("min_recall", init_from="plain.ckpt", steps_per_epoch=10)],',
        ],
        "audit": [IMPORT, f"found = lf.audit(model, {_LOADERS}, groups=sites)"],
        "compare": [
            IMPORT,
            f'(found := lf.compare(model, {_LOADERS}, "min_recall")).apply(model)',
        ],
    }

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        for split, rows in self.rows.items():
            for index, image in enumerate(rows.images()):
                path = Path(split, f"class_{rows.labels[index]}", f"{index:04}.png")
                path.parent.mkdir(parents=True, exist_ok=True)
                transforms.functional.to_pil_image(image).save(path)

    def fit(self, lines: list[str]) -> Any:
        seed_everything(self.seed, verbose=False)
        backbone = nn.Sequential(
            nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 16)
        )
        model = FinetuneClassifier(
            backbone,
            batch_size_per_device=32,
            feature_dim=16,
            num_classes=CLASSES,
            topk=(1, 2),
            lr=0.2,
        )
        options = added_options(lines)
        options["callbacks"].append(MetricCallback())
        trainer = Trainer(max_epochs=6, **QUIET, **options)
        trainer.fit(model, train_dataloaders=_loader("train"), val_dataloaders=_loader("val"))
        return model

    def variables(self, model: Any) -> dict[str, Any]:
        return {"model": model, **{split: _loader(split) for split in ("train", "val", "test")}}

    @torch.no_grad()
    def predict(self, model: Any, split: str) -> Tensor:
        model.eval()
        return torch.cat([model(images).argmax(1) for images, _, _ in _loader(split)])

    def shortcut_in(self, batch: Any) -> Tensor:
        return batch[0][:, :, :4, :4]


def _loader(split: str) -> DataLoader:
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.45, 0.225)])
    return DataLoader(LightlyDataset(split, transform=transform), 32, shuffle=split == "train")
