"""Find a shortcut with `audit` and remove it with FaX, then raise the worst class with SelMix and `compare`."""

import logging
import statistics
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer, seed_everything
from tqdm.auto import tqdm

from lightning_fax import (
    AlphaScheduler,
    FaXDataModule,
    Scores,
    SelMixDataModule,
    SelMixFineTune,
    audit,
    compare,
    evaluate,
    focus,
    schedules,
)
from lightning_fax._commands.errors import command_parser
from lightning_fax.recipes import Classifier, ColoredDigits, LongTailedDigits, SmallConvNet

Rows = dict[str, Scores]


def colored_digits(seed: int) -> Rows:
    """In training, each digit has its own colour. In the test set, colour is random."""
    data = ColoredDigits(seed=seed)

    def trained(chosen: Any) -> Classifier:
        seed_everything(seed, verbose=False)
        model = Classifier(SmallConvNet(channels=3), lr=0.03)
        if chosen is None:
            _fit(model, data, epochs=12)
        else:
            _fit(
                model,
                FaXDataModule(data, focus=chosen),
                epochs=12,
                callback=AlphaScheduler(schedules.Constant(0)),
            )
        return model

    plain = trained(None)
    part = audit(plain, data, trainer=_trainer(), examples=False).parts[0]
    verdict = "suspect" if part.suspect else "not suspect"
    tqdm.write(
        f"Seed {seed}: with no hint, `audit` puts {part.name} first (pull {part.pull:.2f}, {verdict})."
    )
    models = {
        "plain": plain,
        "FaX, the audit's focus": trained(part.focus),
        "FaX, random colour": trained(focus.RandomColor()),
    }
    return {
        name: evaluate(model, data.test_dataloader(), trainer=_trainer())
        for name, model in models.items()
    }


def long_tailed_digits(seed: int) -> Rows:
    """Training has 74 zeros and 3 nines. The test set is balanced."""
    model, data = _trained_on_a_long_tail(seed)
    log_prior = torch.tensor(data.train_counts).log()

    def adjusted(model: Classifier, batch: Any) -> torch.Tensor:
        return model(batch[0]) - log_prior.to(batch[0].device)

    rows = {
        "plain": evaluate(model, data.test_dataloader(), trainer=_trainer()),
        "logit adjustment": evaluate(
            model, data.test_dataloader(), trainer=_trainer(), forward=adjusted
        ),
    }
    selmix = SelMixFineTune("min_recall", lr=0.03, verbose=False)
    _fit(model, SelMixDataModule(data, steps_per_epoch=20), epochs=20, callback=selmix)
    return {
        **rows,
        "SelMix for min recall": evaluate(model, data.test_dataloader(), trainer=_trainer()),
    }


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("demo", __doc__, "lightning-fax demo --seeds 0")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[0, 1, 2], help="the seeds to average over"
    )
    seeds = parser.parse_args(arguments).seeds
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning[.]")
    torch.set_num_threads(1)  # these networks are too small to gain from more
    print("A model is trained on handwritten digits that have a shortcut. What does it rely on?\n")
    _show("Colour-biased digits", colored_digits, seeds)
    _show("Long-tailed digits", long_tailed_digits, seeds)
    comparison = compare(*_trained_on_a_long_tail(seeds[0]), "min_recall", trainer=_trainer())
    print(
        f"\n`compare` tries every cheap remedy on that model. With seed {seeds[0]}:\n\n{comparison}"
    )


def _trained_on_a_long_tail(seed: int) -> tuple[Classifier, LongTailedDigits]:
    seed_everything(seed, verbose=False)
    data, model = LongTailedDigits(seed=seed), Classifier(SmallConvNet(channels=1), lr=0.03)
    _fit(model, data, epochs=25)
    return model, data


def _trainer(**options: Any) -> Trainer:
    off = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return Trainer(devices=1, **{**off, **options})


def _fit(
    model: Classifier, data: LightningDataModule, epochs: int, callback: Callback | None = None
) -> None:
    validate = isinstance(callback, SelMixFineTune)
    _trainer(max_epochs=epochs, callbacks=callback, limit_val_batches=1.0 if validate else 0).fit(
        model, data
    )


def _show(title: str, experiment: Callable[[int], Rows], seeds: Sequence[int]) -> None:
    runs = [experiment(seed) for seed in tqdm(seeds, title, unit="seed", leave=False)]
    print(
        f"\n{title}. {experiment.__doc__}\nTest scores, mean (lowest to highest) over the seeds {list(seeds)}:\n"
    )
    print(f"{'':26}{'accuracy':24}min recall")
    for name in runs[0]:
        accuracy = [float(run[name].confusion.trace() / run[name].support.sum()) for run in runs]
        print(
            f"{name:26}{_spread(accuracy):24}{_spread([float(run[name].recall.min()) for run in runs])}"
        )


def _spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f} ({min(values):.2f} to {max(values):.2f})"
