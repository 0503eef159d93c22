"""Training samples as the model would get them, for a figure."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lightning_fax._data.source import Source
from lightning_fax._fax.checks import check_first_batch
from lightning_fax._fax.expansion import expand
from lightning_fax._fax.focused import FocusedBatches, Request
from lightning_fax._fax.wrapper import FaXDataModule, fax_wrapper
from lightning_fax._model.runner import Runner
from lightning_fax._util import draws
from lightning_fax._util.checks import fraction


def training_views(
    datamodule: FaXDataModule, alphas: Sequence[float], rows: int, model: nn.Module | None
) -> list[Any]:
    """Return, for each alpha, the inputs of the same training samples, without their normalisation."""
    data = fax_wrapper(datamodule)
    alphas = [fraction("an alpha", alpha) for alpha in alphas]
    focusing = data.focusing
    if focusing.strategy == "mirror":
        # A mirrored batch holds both forms at any alpha, so it would show no change.
        focusing = replace(focusing, strategy="mix")
    runner = Runner(model or nn.Identity(), Source(data))
    with draws.isolated(), torch.no_grad(), runner:
        runner.source.set_up("train")
        loader = data.train_dataloader()
        if focusing.focus is None:
            builder = FocusedBatches(loader.dataset, loader.builder.collate, focusing)
            in_order = itertools.chain.from_iterable(loader.batch_sampler)
            indices = list(itertools.islice(in_order, rows))
            batches = [runner.transferred(builder[Request(indices, alpha, 0)]) for alpha in alphas]
        else:
            full = runner.transferred(next(iter(loader)))
            context = focusing.context(full, 0.0, draws.generator("views"))
            check_first_batch(full, focusing.focus, focusing.strategy, context)
            batches = []
            for alpha in alphas:
                context = focusing.context(full, alpha, draws.generator("views"))
                batches.append(expand(full, focusing.focus, focusing.strategy, context))
    return [focusing.original_inputs(batch) for batch in batches]
