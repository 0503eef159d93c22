"""Running a model in evaluation mode, on a Trainer's device and in its precision."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.utils.data import DistributedSampler
from tqdm.auto import tqdm

from lightning_fax._core.checks import UsageError
from lightning_fax._lightning.trainer import first_of
from lightning_fax._lightning.transfer import transferred
from lightning_fax._scoring.logits import Caller
from lightning_fax._scoring.own_step import check_call
from lightning_fax._selmix.freezing import remember_modes


@dataclass(frozen=True)
class Runner:
    """None of the Trainer's loops, callbacks or batch limits is involved, and no process is started."""

    trainer: Trainer
    model: nn.Module
    data: LightningDataModule | None
    caller: Caller

    def title(self, text: str) -> str | None:
        """Return a progress bar's title, or None where the Trainer shows no bars."""
        return text if self.trainer.progress_bar_callback and self.trainer.is_global_zero else None

    def progress(self, items: Iterable[Any], text: str) -> Any:
        return tqdm(items, text, leave=False, disable=self.title(text) is None)

    def check(self, batch: Any) -> None:
        """Compare our call with the model's own step. Transfer hooks may work in place, so they get a copy."""
        with torch.no_grad(), isolate_rng(), self.trainer.precision_plugin.forward_context():
            check_call(self.model, transferred(copy.deepcopy(batch), self.trainer, self.model, self.data), self.caller)

    def run(self, batch: Any, num_classes: int | None = None) -> tuple[Tensor, Tensor]:
        """Return a batch's logits and labels."""
        with torch.no_grad():
            batch = transferred(batch, self.trainer, self.model, self.data)
            with self.trainer.precision_plugin.forward_context():
                return self.caller.logits(self.model, batch, num_classes), self.caller.labels(batch)


@contextmanager
def running(
    model: nn.Module, trainer: Trainer | None, data: LightningDataModule | None, caller: Caller
) -> Iterator[Runner]:
    """The model is left as it came. Where it would have to move or change its dtype, a copy runs."""
    trainer = trainer or Trainer(devices=1, logger=False, enable_checkpointing=False, enable_model_summary=False)
    device, precision = trainer.strategy.root_device, trainer.precision_plugin
    elsewhere = any(tensor.device != device for tensor in itertools.chain(model.parameters(), model.buffers()))
    if elsewhere or precision.precision in ("16-true", "bf16-true", "64-true"):
        model = precision.convert_module(copy.deepcopy(model)).to(device)
    with ExitStack() as undo:
        for owner in (model, data):  # transfer hooks commonly ask `self.trainer.training`
            if isinstance(owner, LightningModule | LightningDataModule):
                undo.callback(setattr, owner, "trainer", _trainer_of(owner))
                owner.trainer = trainer
        remember_modes(model, undo)
        yield Runner(trainer, model.eval(), data, caller)


def whole_loader(loader: Any) -> Any:
    """Return ``loader``, unless it gives one rank's share only."""
    sampler = getattr(loader, "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        raise UsageError("Every process scores the whole data set here. Pass a loader with no DistributedSampler.")
    return loader


def first_loader(loaders: Any) -> Any:
    return whole_loader(first_of(loaders))


def _trainer_of(owner: LightningModule | LightningDataModule) -> Trainer | None:
    try:
        return owner.trainer
    except RuntimeError:  # a LightningModule that is not attached
        return None
