"""SelMix on cached features."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_fax._core.checks import UsageError, count, positive
from lightning_fax._heads.cache import FeatureCache, Split, build_cache
from lightning_fax._lightning.wrapper import layout_of, unwrapped
from lightning_fax._reports import Report
from lightning_fax._scoring import limits
from lightning_fax._scoring.counts import Counts
from lightning_fax._scoring.head import find_head
from lightning_fax._scoring.logits import by_class, predictions
from lightning_fax._scoring.replace_head import replace_head
from lightning_fax._scoring.runner import Runner, running, whole_loader
from lightning_fax._selmix.best_weights import BestWeights
from lightning_fax._selmix.learning_rate import set_cosine_rate
from lightning_fax._selmix.pair_source import PairSource
from lightning_fax._selmix.pairs import ClassIndex, Pairs, draw_betas, mix_pairs
from lightning_fax._selmix.rounds import Rounds, Settings
from lightning_fax._selmix.wrapper import SelMixDataModule
from lightning_fax.objectives import Objective

_MOMENTUM = 0.9
_CHUNK = 4096


@torch.inference_mode(False)
def fine_tune_head(
    model: nn.Module,
    datamodule: LightningDataModule,
    objective: Objective | Callable[..., Any] | str = "mean_recall",
    *,
    steps: int = 2000,
    head: str | None = None,
    lr: float = 3e-3,
    trainer: Trainer | None = None,
    forward: Callable[..., Any] | None = None,
    sampling: Callable[..., Any] | None = None,
    beta_min: float = 0.6,
    smoothing: float = 0.5,
    pseudo_label_every: int = 5,
    verbose: bool = True,
) -> Report:
    """Fine-tune the head of ``model`` in place, on features that are computed once, and keep the best round.

    The loss is cross-entropy and the optimiser SGD with momentum 0.9. Each sample is augmented once only. The model
    changes at the very end, so an error or Ctrl-C leaves it as it was.

    Args:
        model: Any module that ends in an ``nn.Linear``.
        datamodule: Your DataModule. Wrap it in a ``SelMixDataModule`` to set a pool, keys, class names, the batch
            size or the steps a round.
        objective: An ``Objective``, its name or a function.
        steps: Optimiser steps in all.
        head: As in ``SelMixFineTune``.
        lr: The learning rate, which decays along a cosine.
        trainer: Gives the device, the precision and the progress bar. By default, one device.
        forward: A function (model, batch) that gives the logits, as in ``evaluate``.
        sampling: As in ``SelMixFineTune``.
        beta_min: As in ``SelMixFineTune``.
        smoothing: As in ``SelMixFineTune``.
        pseudo_label_every: As in ``SelMixFineTune``.
        verbose: Show progress.
    """
    rounds = Rounds(Settings.checked(objective, sampling, beta_min, smoothing, pseudo_label_every))
    steps, lr, source = count("steps", steps), positive("lr", lr), _pair_source(datamodule)
    target = find_head(model, head)
    limits.check_classes(target.num_classes)
    if not isinstance(target.layer.weight, nn.Parameter):
        raise target.problem("computes its weight from other parameters", "Use the SelMixFineTune callback.")
    run, own_dtype = (
        partial(running, model, trainer, datamodule, head=target, forward=forward),
        target.layer.weight.dtype,
    )
    start = {name: value.detach() for name, value in target.layer.named_parameters() if name in ("weight", "bias")}
    with run(verbose=verbose) as runner:
        source.base.prepare_data()
        source.setup("fit")
        names, tuned = source.class_names(target.num_classes), _CachedHead(start, runner.trainer.strategy.root_device)
        cache = build_cache(runner, source, lambda split: _try_out(rounds, tuned, split, names))
        labelled = ClassIndex(cache.training.labels, target.num_classes)
        rounds.bind(labelled.counts, names)
        best = _run_rounds(runner, source, cache, labelled, tuned, rounds, steps, lr)
        weights, report = runner.trainer.strategy.broadcast((best.best, rounds.report))  # ranks may differ in draws
        loader = whole_loader(source.base.val_dataloader())
    assert weights is not None and report is not None, "round 0 is always measured"
    replace_head(target, {name: value.to(own_dtype) for name, value in weights.items()}, run, loader)
    for message in (*rounds.opening_warnings(report.start, labelled.counts), *report._warnings()):
        warnings.warn(message, stacklevel=2)
    return report


class _CachedHead(nn.Module):
    """A full-precision copy of the head. It predicts with the weights as the model's own dtype would round them."""

    def __init__(self, start: dict[str, Tensor], device: torch.device) -> None:
        super().__init__()
        self._own_dtype, dtype = start["weight"].dtype, torch.promote_types(start["weight"].dtype, torch.float32)
        self.weight = nn.Parameter(start["weight"].to(device, dtype, copy=True))
        self.bias = nn.Parameter(start["bias"].to(device, dtype, copy=True)) if "bias" in start else None

    def forward(self, features: Tensor) -> Tensor:
        return by_class(F.linear(features.to(self.weight), self.weight, self.bias), len(features))

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        weight, *bias = (value.to(self._own_dtype).to(value.dtype) for value in self.parameters())
        return by_class(F.linear(features.to(weight), weight, *bias), len(features))

    def predict(self, features: Tensor) -> Tensor:
        return torch.cat([predictions(self.logits(rows)).cpu() for rows in features.split(_CHUNK)])

    def measure(self, split: Split, earlier: Counts | None = None) -> Counts:
        """The features are fixed, so their sums are taken from ``earlier`` where there is one."""
        counts = Counts()
        for labels, features in zip(split.labels.split(_CHUNK), split.features.split(_CHUNK), strict=True):
            counts.add(labels, self.logits(features), None if earlier else features)
        counts.feature_sums = (earlier or counts).feature_sums
        return counts


def _try_out(rounds: Rounds, head: _CachedHead, validation: Split, names: tuple[str, ...] | None) -> None:
    """Let a faulty objective fail before the long passes."""
    trial, counts = Rounds(rounds.settings), head.measure(validation)
    support = counts.confusion.sum(1)
    trial.bind(support, names)
    trial.update(counts, head.weight, head.bias, support)


def _run_rounds(
    runner: Runner,
    source: PairSource,
    cache: FeatureCache,
    labelled: ClassIndex,
    head: _CachedHead,
    rounds: Rounds,
    steps: int,
    lr: float,
) -> BestWeights:
    optimizer, best = torch.optim.SGD(head.parameters(), lr, _MOMENTUM), BestWeights()
    seed, rows, counts = torch.initial_seed() % 2**63, source.training.rows, None
    bar = runner.progress(range(math.ceil(steps / source.steps) + 1), "SelMix rounds")
    for epoch in bar:
        counts = head.measure(cache.validation, counts)
        scores = rounds.update(counts, head.weight, head.bias, labelled.counts)
        if rounds.best_is_latest:
            best.keep(head)
        bar.set_postfix(objective=scores.value, violation=scores.violation, refresh=False)
        if cache.pool is not None and rounds.needs_pseudo_labels:
            rounds.pseudo_labels = head.predict(cache.pool)
        plan = rounds.plan(seed)
        for batch, step in enumerate(range(epoch * source.steps, min((epoch + 1) * source.steps, steps))):
            set_cosine_rate([optimizer], lr, step / steps)
            betas = draw_betas(rounds.settings.beta_min, rows, seed, epoch, batch, 0)
            _step(head, optimizer, cache, plan.draw(labelled, rows, epoch, batch, 0), betas)
    return best


def _step(
    head: _CachedHead, optimizer: torch.optim.Optimizer, cache: FeatureCache, pairs: Pairs, betas: Tensor
) -> None:
    features = cache.training.features[pairs.indices.masked_fill(pairs.pooled, 0)]
    if cache.pool is not None:
        features[pairs.pooled] = cache.pool[pairs.indices[pairs.pooled]]
    optimizer.zero_grad()
    with torch.enable_grad():
        logits = head(mix_pairs(features, betas))
        F.cross_entropy(logits, pairs.classes[::2].repeat_interleave(2).to(logits.device)).backward()
    optimizer.step()


def _pair_source(datamodule: LightningDataModule) -> PairSource:
    layout = layout_of(datamodule)
    if not isinstance(datamodule, SelMixDataModule):
        datamodule = SelMixDataModule(unwrapped(datamodule), input_key=layout.input_key, target_key=layout.target_keys)
    if not is_overridden("val_dataloader", datamodule):
        raise UsageError("SelMix steers by the validation data, but the DataModule has no `val_dataloader`. Add one.")
    return datamodule.pair_source
