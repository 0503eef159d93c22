"""What FaX says at the end of a fit: how much the model still follows the part that the focus removes."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_fax._data import rows
from lightning_fax._data.source import Source
from lightning_fax._fax.checks import altered_rows
from lightning_fax._fax.view_scores import Reliance
from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._model.passes import plan_pass
from lightning_fax._model.runner import Runner
from lightning_fax._model.training_step import shards_weights
from lightning_fax._util import draws
from lightning_fax._util.trainer import first_of
from lightning_fax.focus._combined import swaps
from lightning_fax.focus._focusing import Focusing

_MOST_ROWS = 1000


def say_reliance(trainer: Trainer, module: LightningModule, data: FaXDataModule) -> None:
    """Log the verdict on a sample of the validation data. The fit has succeeded, so nothing here may fail it.

    Every process runs the same rows, in case the user's step waits for the others.
    """
    if not data.focusing.hides_shortcut or shards_weights(trainer):
        return
    if not trainer.enable_validation or trainer.val_dataloaders is None:
        return
    loader = first_of(trainer.val_dataloaders)
    if isinstance(loader, Iterator):  # it can be read only once
        return
    try:
        with draws.seeded(0), Runner(module, Source(data), trainer, verbose=False) as runner:
            reliance, tried = _measured(runner, data.focusing, loader)
    except Exception as error:  # such as a model that is no classifier
        cause = str(error).partition("\n")[0]
        rank_zero_info(f"FaX could not measure how much the model follows the shortcut: {cause}")
        return
    rank_zero_info(f"FaX: {_verdict(reliance, tried, data.focusing)}")


def _measured(runner: Runner, focusing: Focusing, loader: Any) -> tuple[Reliance, int]:
    """Return how a swap changes the predictions of the samples that it alters, and how many samples were tried."""
    swap = focusing.swapper(_sample(runner, loader))
    masks = []

    def both_views() -> Iterator[Any]:
        for batch in _sample(runner, loader):
            swapped = copy.deepcopy(swap(batch))  # the step may change a batch in place
            masks.append(altered_rows(batch, swapped, focusing.layout.input_key))
            yield from (batch, swapped)

    predicted = []
    for result in runner.run(both_views(), ready=True):
        assert result.outputs.logits is not None
        predicted.append(runner.task.predict(result.outputs.logits).cpu())
    altered = torch.cat(masks)
    full = torch.cat(predicted[::2])
    swapped = torch.cat(predicted[1::2])
    return Reliance.of(runner.task, full[altered], swapped[altered]), len(altered)


@torch.no_grad()
def _sample(runner: Runner, loader: Iterable[Any]) -> Iterator[Any]:
    """Yield a random sample of a data set, or the start of a stream, after the transfer hooks."""
    left = _MOST_ROWS
    for batch in map(runner.transferred, plan_pass(loader, "val", runner.layout, left).batches):
        size = rows.size_of(batch, runner.layout.inputs(batch))
        yield batch if size <= left else rows.take(batch, size, torch.arange(left))
        left -= size
        if left <= 0:
            return


def _verdict(reliance: Reliance, tried: int, focusing: Focusing) -> str:
    if not reliance.samples:
        return (
            "Swapping what the focus removes alters none of the validation samples that were "
            "tried, so they cannot show whether the model follows it."
        )
    verdict = reliance.describe("Swapping", tried, "validation samples")
    if reliance.grade == 0:
        return verdict
    if focusing.strategy == "swap":
        advice = 'try `strategy="mirror"` with `schedules.Constant(0)`, or more epochs'
    elif focusing.strategy == "mirror" or swaps(focusing.focus):
        advice = 'keep alpha at 0 with `schedules.Constant(0)`, or try `strategy="swap"`'
    else:
        advice = 'train with `strategy="swap"`'
    return (
        f"{verdict} If that part is a worthless shortcut, {advice}. If it holds real evidence "
        "too, `compare_focus` ranks the strategies."
    )
