"""What the six projects share: one task with a shortcut and a rare class, and the way that lines are added."""

import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import lightning.pytorch
import pytorch_lightning
import torch
from torch import Tensor
from torch.nn import functional as F

CLASSES = 3
IMPORT = "import lightning_fax as lf"
QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
_SIZES = {"train": 480, "val": 320, "test": 200, "shifted": 300}
_CLASS_SHARES = torch.tensor([0.6, 0.28, 0.12])


@dataclass(frozen=True)
class Rows:
    """The samples of one split, which each project turns into images, a table, graphs or texts.

    Attributes:
        labels: Each sample's class.
        evidence: One noisy number for each class. A model that reads only these is right about 85% of the time.
        tags: The shortcut: the class, or in a tenth of the rows another one. In the split "shifted", it is random.
    """

    labels: Tensor
    evidence: Tensor
    tags: Tensor

    def images(self) -> Tensor:
        """Return images in [0, 1]. The evidence is the centre's colour, and the tag that of a corner."""
        generator = torch.Generator().manual_seed(len(self.labels))
        images = 0.4 + 0.03 * torch.randn(len(self.labels), 3, 16, 16, generator=generator)
        images[:, :, 5:13, 5:13] += 0.1 * self.evidence[:, :, None, None]
        images[:, :, :4, :4] = F.one_hot(self.tags, CLASSES)[:, :, None, None]
        return images.clamp(0, 1)


def _draw(split: str, generator: torch.Generator) -> Rows:
    size = _SIZES[split]
    labels = torch.multinomial(_CLASS_SHARES, size, replacement=True, generator=generator)
    labels = labels.sort().values  # the order in which a data set reads the classes' folders
    evidence = 1.7 * F.one_hot(labels, CLASSES) + torch.randn(size, CLASSES, generator=generator)
    if split == "shifted":
        return Rows(labels, evidence, torch.randint(CLASSES, (size,), generator=generator))
    misleads = torch.rand(size, generator=generator) < 0.1
    steps = torch.randint(1, CLASSES, (size,), generator=generator)
    return Rows(labels, evidence, (labels + misleads * steps) % CLASSES)


class Watch(lightning.pytorch.Callback, pytorch_lightning.Callback):
    """Keeps the latest fit's Trainer and first batch, since a project's entry point may return neither."""

    trainer: ClassVar[Any] = None
    first_batch: ClassVar[Any] = None

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if trainer is not Watch.trainer:
            Watch.trainer = trainer
            Watch.first_batch = batch


class Project(ABC):
    """One project, set up as its users do it. It may write to the working directory.

    Attributes:
        package: The name under which it is installed.
        lines: For each feature, every line that a user adds, imports included. These very texts are run.
    """

    package: ClassVar[str]
    lines: ClassVar[dict[str, list[str]]]

    def __init__(self, seed: int) -> None:
        self.seed = seed
        generator = torch.Generator().manual_seed(seed)
        self.rows = {split: _draw(split, generator) for split in _SIZES}

    @cached_property
    def plain(self) -> Any:
        """The model that the project trains by itself. Its checkpoint is "plain.ckpt"."""
        model = self.fit([])
        shutil.copy(Watch.trainer.checkpoint_callback.best_model_path, "plain.ckpt")
        return model

    def module_of(self, model: Any) -> Any:
        """Return the LightningModule in what ``fit`` gave."""
        return model

    @abstractmethod
    def fit(self, lines: list[str]) -> Any:
        """Train with these lines added, and return the model that the project goes on with."""

    @abstractmethod
    def variables(self, model: Any) -> dict[str, Any]:
        """Return the variables that a user has after training, which the lines of `audit` and `compare` read."""

    @abstractmethod
    def predict(self, model: Any, split: str) -> Tensor:
        """Return the class of each row of a split, from the project's own code."""

    @abstractmethod
    def shortcut_in(self, batch: Any) -> Tensor:
        """Return the part of a training batch that holds the tags."""


def added_options(lines: list[str]) -> dict[str, Any]:
    """Return the keyword arguments that the lines add to a call, with a ``Watch`` as the last callback."""
    names: dict[str, Any] = {}
    if IMPORT in lines:
        exec(IMPORT, names)
    arguments = " ".join(line for line in lines if line != IMPORT)
    options = eval(f"dict({arguments})", names)
    options["callbacks"] = [*options.get("callbacks", []), Watch()]
    return options
