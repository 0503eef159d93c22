"""Every cheap remedy, side by side: on a model and its data, or on outputs that were saved."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn

from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.copies import with_copies_checked
from lightning_fax._compare.cross_fitting import (
    asked_methods,
    compare_results,
    obstacles,
    referred_share,
    try_remedies,
)
from lightning_fax._compare.outcome import SHIFTING
from lightning_fax._compare.remedies import METHODS, ONLY_LOGITS, REMEDIES, Remedy
from lightning_fax._compare.tagging import MULTILABEL_ONLY, TAGGING_REMEDIES, problem_of, refusing
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.saved import splits_of
from lightning_fax._data.splits import Splits
from lightning_fax._model.sources import Source
from lightning_fax._selmix.remedy import SELMIX
from lightning_fax.objectives import Objective
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.objectives._multilabel import DEFAULT_FOR_MULTILABEL, DEFAULT_OBJECTIVE

_REMEDIES = {**REMEDIES, "selmix": SELMIX, "threshold": refusing(MULTILABEL_ONLY)}


def compare(
    model: nn.Module,
    datamodule: LightningDataModule,
    objective: Objective | Callable[..., Any] | str = DEFAULT_OBJECTIVE,
    *,
    methods: str | Sequence[str] | None = None,
    refer: float = 0.0,
    head: str | None = None,
    trainer: Trainer | None = None,
    forward: Callable[..., Any] | None = None,
) -> Comparison:
    """Run the model once over the data, try every cheap remedy on its outputs, and return how each did.

    Each validation row is predicted by a head that never used it, so the scores hold on new data. The heads that
    ``Comparison.apply`` installs then use all rows. Test data is scored where there is some, and never influences the
    choice. The model is not modified.

    Args:
        model: Any trained classifier. If no ``nn.Linear`` gives its logits, only the remedies on logits can run.
        datamodule: Your DataModule, which needs validation data. Wrap it in a ``SelMixDataModule`` to set keys, class
            names, groups, ``keep_together`` or a pool. Given a ``FaXDataModule``, heads train on mirrored features
            and are ranked by the swapped view.
        objective: An ``Objective``, its name or a function. With several labels a sample, the default is "macro_f1".
        methods: Some of "logit_adjustment", "offsets", "balanced", "reweighted", "refit", "dfr" and "selmix". By
            default, all that can run. The untouched model, "as_is", is always scored. With several labels a sample,
            the methods are "threshold" (one for all labels), "offsets" (a threshold for each) and "refit".
        refer: About what share of cases to send to a person, such as 0.05. Those nearest the decision boundary are
            referred, and the objective and its requirements are scored on the rest.
        head: The name of the layer that gives the logits. By default, it is found from the first batches.
        trainer: Gives the device, the precision and the progress bar. By default, one device. If its processes are
            running, all must call this, and they share the pass over the data.
        forward: A function (model, batch) that gives the logits, as in ``evaluate``.

    Returns:
        The scores of each remedy, which print as a table.

    Raises:
        ValueError: If there is too little validation data, or a method in ``methods`` cannot run.

    Examples:
        >>> from torch.utils.data import TensorDataset
        >>> from lightning_fax import SelMixDataModule
        >>> labels = torch.arange(200) % 2
        >>> rows = TensorDataset(torch.randn(200, 2) + 3 * torch.eye(2)[labels], labels)
        >>> model, data = nn.Linear(2, 2), SelMixDataModule.from_datasets(None, rows, batch_size=50)
        >>> comparison = compare(model, data, "min_recall", methods="offsets")
        >>> list(comparison.validation)
        ['as_is', 'offsets']
    """
    return compare_source(
        Source(model, datamodule, trainer, forward), objective, methods, refer, head
    )


@torch.inference_mode(False)
@torch.no_grad()
def compare_source(
    source: Source,
    objective: Any,
    methods: str | Sequence[str] | None,
    refer: float,
    head: str | None,
) -> Comparison:
    """Do what ``compare`` does. The caller keeps the source, and with it the way back to single samples."""
    resolved, asked, refer = as_objective(objective), asked_methods(methods), referred_share(refer)
    needs_features = not set(asked or METHODS) <= set(SHIFTING)
    splits = source.read_validation(head, needs_features, for_selmix=False)
    resolved, remedies = _suited(splits, objective, resolved)
    remedies = {
        name: remedy.explaining(ONLY_LOGITS, source.no_head) for name, remedy in remedies.items()
    }
    obstacles(
        problem_of(resolved, source.before_training(splits), source.weights()), remedies, asked
    )
    splits = source.with_test(source.read_training(splits, resolved.needs_groups, needs_features))

    problem = problem_of(resolved, with_copies_checked(splits), source.weights())
    results = try_remedies(
        problem, remedies, asked, refer, partial(source.progress, title="Remedies")
    )
    if source.shared:
        results = source.trainer.strategy.broadcast(results)
    heads = {name: fit.head for name, fit in results.fits.items()} | {
        "as_is": problem.start.to("cpu")
    }
    return replace(compare_results(problem, results), _apply=source.applier(splits, heads))


@torch.inference_mode(False)
@torch.no_grad()
def compare_outputs(
    validation: Outputs,
    objective: Objective | Callable[..., Any] | str = DEFAULT_OBJECTIVE,
    *,
    train: Outputs | None = None,
    test: Outputs | None = None,
    methods: str | Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    refer: float = 0.0,
) -> Comparison:
    """Try every cheap remedy on saved logits or embeddings, from any framework, and return how each did.

    This is ``compare`` without the model. Logits allow the remedies that add offsets, and features those that fit a
    new head.

    Args:
        validation: The outputs on validation data, which the model was not trained on.
        objective: An ``Objective``, its name or a function. With several labels a sample, the default is "macro_f1".
        train: The outputs on training data. Its labels alone are enough for logit adjustment.
        test: The outputs on test data, which is scored and never influences the choice.
        methods: As in ``compare``.
        class_names: The name of each column of the logits. Where the labels are names, the default is the columns of
            a table of logits, or else the sorted labels.
        refer: As in ``compare``.

    Returns:
        The scores of each remedy, which print as a table.

    Raises:
        ValueError: If the splits do not fit together, or a method in ``methods`` cannot run.

    Examples:
        >>> labels = torch.arange(400) % 2
        >>> biased = 4.0 * labels - 5 + torch.linspace(0, 2, 400)
        >>> compare_outputs(Outputs(labels, logits=biased), "min_recall").best
        'offsets'
    """
    resolved, asked, refer = as_objective(objective), asked_methods(methods), referred_share(refer)
    splits = splits_of(validation, train, test, class_names, resolved.needs_groups)
    resolved, remedies = _suited(splits, objective, resolved)
    problem = problem_of(resolved, with_copies_checked(splits))
    return compare_results(problem, try_remedies(problem, remedies, asked, refer))


def _suited(
    splits: Splits, given: Any, objective: Objective
) -> tuple[Objective, dict[str, Remedy]]:
    """Return the objective and the remedies for this kind of labels."""
    if not splits.multilabel:
        return objective, _REMEDIES
    return as_objective(
        DEFAULT_FOR_MULTILABEL
    ) if given is DEFAULT_OBJECTIVE else objective, TAGGING_REMEDIES
