"""Focused inputs outside training: to score a model on them, or to look at them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_fax._core import draws, fields
from lightning_fax._core.checks import UsageError, choice, fraction
from lightning_fax._fax import expansion
from lightning_fax._fax.focused import Request
from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._lightning.splits import setup_keeping_split
from lightning_fax._lightning.transfer import transferred
from lightning_fax._reports import Scores
from lightning_fax._scoring.evaluate import evaluate
from lightning_fax._scoring.logits import Caller
from lightning_fax._scoring.own_step import check_call
from lightning_fax._scoring.runner import first_loader, running
from lightning_fax.focus import BatchFocus
from lightning_fax.objectives import Objective


def evaluate_focus(
    model: nn.Module,
    datamodule: FaXDataModule,
    objective: Objective | Callable[..., Any] | str = "accuracy",
    *,
    split: str = "test",
    trainer: Trainer | None = None,
    forward: Callable[..., Any] | None = None,
) -> dict[str, Scores]:
    """Return a model's scores on "full" and on "focused" held-out inputs, as in table 3 of the FaX paper.

    A model that does far worse on focused inputs leans on what the focus removes.

    Args:
        model: Any classifier.
        datamodule: A ``FaXDataModule`` with a ``focus`` that leaves the targets alone.
        objective: An ``Objective``, its name or a function.
        split: "test" or "val".
        trainer: As in ``evaluate``.
        forward: As in ``evaluate``. Its batch is without the fields in ``drop_keys``.
    """
    data, split = _checked(datamodule), choice("split", split, ("test", "val"))
    focus = data._focus
    if focus is None or (isinstance(focus, BatchFocus) and focus.changes_targets):
        raise UsageError(
            "`evaluate_focus` needs a `focus=` that keeps the targets. Score a focused set with `evaluate`."
        )
    data.base.prepare_data()
    setup_keeping_split(data.base, "test" if split == "test" else "validate")
    caller, context = (
        Caller(data._input_key, data._target_keys, forward),
        data._context(0.0, draws.generator("views")),
    )

    def scores(focused: bool) -> Scores:
        batches = itertools.count()

        def logits(model: nn.Module, batch: Any) -> Tensor:
            if next(batches) == 0 and not focused:
                check_call(model, fields.drop(batch, data._drop_keys), caller)
            shown = expansion.focus_all(batch, focus, context) if focused else batch
            return caller.logits(model, fields.drop(shown, data._drop_keys))

        loader = first_loader(getattr(data, f"{split}_dataloader")())
        options = {"trainer": trainer, "datamodule": data.base, "target_key": data._target_keys[0]}
        return evaluate(model, loader, objective, forward=logits, **options)  # type: ignore[arg-type]

    return {"full": scores(focused=False), "focused": scores(focused=True)}


def training_views(datamodule: FaXDataModule, alphas: Sequence[float], rows: int, model: nn.Module | None) -> list[Any]:
    """Return, for each alpha, the same training samples' inputs as the model would get them."""
    data, alphas = _checked(datamodule), [fraction("an alpha", alpha) for alpha in alphas]
    caller = Caller(data._input_key, data._target_keys)
    with isolate_rng(), torch.no_grad(), running(model or nn.Identity(), None, data.base, caller) as runner:
        data.base.prepare_data()
        setup_keeping_split(data.base, "fit")

        def prepared(batch: Any) -> Any:
            return transferred(batch, runner.trainer, runner.model, data.base)

        loader = data.train_dataloader()
        if data._focus is None:
            indices = list(itertools.islice(itertools.chain.from_iterable(loader.batch_sampler), rows))
            batches = [prepared(loader.builder[Request(indices, alpha, 0)]) for alpha in alphas]
        else:
            batch = prepared(next(iter(loader)))
            contexts = [data._context(alpha, draws.generator("views")) for alpha in (0.0, *alphas)]
            expansion.check_first_batch(batch, data._focus, data._strategy, contexts[0])
            batches = [expansion.expand(batch, data._focus, data._strategy, context) for context in contexts[1:]]
    return [fields.get(batch, data._input_key, "input_key") for batch in batches]


def _checked(datamodule: Any) -> FaXDataModule:
    if not isinstance(datamodule, FaXDataModule):
        raise UsageError(
            f"This needs a FaXDataModule (in a config, a `fax` section), but got {type(datamodule).__name__}."
        )
    return datamodule
