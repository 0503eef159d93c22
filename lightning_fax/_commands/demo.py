"""Find a shortcut with `audit` and remove it with FaX, then raise the worst class with SelMix and `compare`."""

import logging
import statistics
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer, seed_everything
from tqdm.auto import tqdm

from lightning_fax import (
    AlphaScheduler,
    Scores,
    SelMixFineTune,
    audit,
    compare,
    evaluate,
    focus,
    schedules,
)
from lightning_fax._commands.usage import Command, Option
from lightning_fax.recipes import Classifier, ColoredDigits, LongTailedDigits, SmallConvNet

_COMMAND = Command(
    "demo",
    __doc__,
    "lightning-fax demo --seeds 0",
    [Option("--seeds", type=int, nargs="+", default=[0, 1, 2], help="The seeds to average over.")],
)


def main(arguments: Sequence[str]) -> None:
    seeds = _COMMAND.parse(arguments).seeds
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning[.]")
    torch.set_num_threads(1)  # these networks are too small to gain from more

    print("A model is trained on handwritten digits that have a shortcut. What does it rely on?\n")
    _show("Colour-biased digits", colored_digits, seeds)
    _show("Long-tailed digits", long_tailed_digits, seeds)
    model, data = _trained_on_a_long_tail(seeds[0])
    comparison = compare(model, data, "min_recall", trainer=_trainer())
    print(f"\n`compare` tries every cheap remedy on that model. With seed {seeds[0]}:\n")
    print(comparison)


def colored_digits(seed: int) -> dict[str, Scores]:
    """In training, each digit has its own colour. In the test set, colour is random."""
    data = ColoredDigits(seed=seed)

    def trained(**options: Any) -> Classifier:
        seed_everything(seed, verbose=False)
        model = Classifier(SmallConvNet(channels=3), lr=0.03)
        _trainer(max_epochs=12, limit_val_batches=0, **options).fit(model, data)
        return model

    def trained_with(chosen: Any) -> Classifier:
        return trained(callbacks=AlphaScheduler(schedules.Constant(0), focus=chosen))

    plain = trained()
    part = audit(plain, data, trainer=_trainer(), examples=False).parts[0]
    verdict = "suspect" if part.suspect else "not suspect"
    tqdm.write(
        f"Seed {seed}: with no hint, `audit` puts {part.name} first (pull {part.pull:.2f}, "
        f"{verdict})."
    )
    models = {
        "plain": plain,
        "FaX, the audit's focus": trained_with(part.focus),
        "FaX, random colour": trained_with(focus.RandomColor()),
    }
    return {name: _tested(model, data) for name, model in models.items()}


def long_tailed_digits(seed: int) -> dict[str, Scores]:
    """Training has 74 zeros and 3 nines. The test set is balanced."""
    model, data = _trained_on_a_long_tail(seed)
    log_prior = torch.tensor(data.train_counts).log()

    def adjusted(model: Classifier, batch: Any) -> torch.Tensor:
        return model(batch[0]) - log_prior.to(batch[0].device)

    scores = {"plain": _tested(model, data), "logit adjustment": _tested(model, data, adjusted)}
    selmix = SelMixFineTune("min_recall", lr=0.03, steps_per_epoch=20, verbose=False)
    _trainer(max_epochs=20, callbacks=selmix).fit(model, data)
    scores["SelMix for min recall"] = _tested(model, data)
    return scores


def _trained_on_a_long_tail(seed: int) -> tuple[Classifier, LongTailedDigits]:
    seed_everything(seed, verbose=False)
    data = LongTailedDigits(seed=seed)
    model = Classifier(SmallConvNet(channels=1), lr=0.03)
    _trainer(max_epochs=25, limit_val_batches=0).fit(model, data)
    return model, data


def _trainer(**options: Any) -> Trainer:
    return Trainer(
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def _tested(model: Classifier, data: LightningDataModule, forward: Any = None) -> Scores:
    return evaluate(model, data.test_dataloader(), trainer=_trainer(), forward=forward)


def _show(
    title: str, experiment: Callable[[int], dict[str, Scores]], seeds: Sequence[int]
) -> None:
    """Run an experiment for each seed, and print its docstring and a table of its scores."""
    runs = [experiment(seed) for seed in tqdm(seeds, title, unit="seed", leave=False)]
    print(f"\n{title}. {experiment.__doc__}")
    print(f"Test scores, mean (lowest to highest) over the seeds {list(seeds)}:\n")
    print(f"{'':26}{'accuracy':24}min recall")
    for name in runs[0]:
        scores = [run[name] for run in runs]
        accuracy = [one.accuracy for one in scores]
        min_recall = [float(one.recall.min()) for one in scores]
        print(f"{name:26}{_spread(accuracy):24}{_spread(min_recall)}")


def _spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f} ({min(values):.2f} to {max(values):.2f})"
