"""Repairing the head of a model that has learned a printed tag, and of one that mirroring kept from learning it."""

import argparse
import copy
import warnings
from functools import partial

from benchmarks import _shortcuts
from benchmarks._runs import arguments, cell, quiet_trainer
from lightning_fax import AlphaScheduler, compare, evaluate, fine_tune_head, schedules


def run(args: argparse.Namespace, seed: int, mirror: bool) -> dict[str, float]:
    task = _shortcuts.tag(args, seed)
    model, callbacks = task.model(), [AlphaScheduler(schedules.Constant(0))] * mirror
    trainer = quiet_trainer(args, max_epochs=task.epochs, limit_val_batches=0, callbacks=callbacks)
    trainer.fit(model, task.wrapped(strategy="mirror") if mirror else task.data)
    models, options = (
        {name: copy.deepcopy(model) for name in ("start", "fine_tune_head", "compare")},
        {"trainer": quiet_trainer(args)},
    )
    with warnings.catch_warnings(action="ignore"):
        fine_tune_head(models["fine_tune_head"], task.wrapped(), "accuracy", **options)
    compare(model, task.wrapped(), "accuracy", **options).apply(models["compare"])
    return {
        name: evaluate(m, task.data.test_dataloader(), "accuracy", **options).value
        for name, m in models.items()
    }


def main() -> None:
    args = arguments(__doc__)
    for seed in args.seeds:
        for row, mirror in {"trained plainly": False, "trained with mirroring": True}.items():
            cell(args, "repair", row, seed, {"task": "tag"}, partial(run, args, seed, mirror))


if __name__ == "__main__":
    main()
