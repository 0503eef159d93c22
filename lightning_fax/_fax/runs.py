"""The training runs of a comparison: what each one is, and how it is trained and scored."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lightning_fax._core import draws
from lightning_fax._core.checks import UsageError, choice
from lightning_fax._core.groups import numbered
from lightning_fax._extract.runner import running, whole_loader
from lightning_fax._fax import expansion, monitor
from lightning_fax._fax.callback import AlphaScheduler
from lightning_fax._fax.finished import Finished, described, fingerprint, summary
from lightning_fax._fax.focusing import seeded
from lightning_fax._fax.views import Scored, fax_wrapper, scored
from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._lightning.splits import setup_keeping_split
from lightning_fax._lightning.trainer import callbacks_of
from lightning_fax._lightning.wrapper import Wrapper, unwrapped
from lightning_fax.focus import Swapped
from lightning_fax.focus._combined import without_swapping
from lightning_fax.objectives import Objective
from lightning_fax.schedules import Constant, Linear

RANKED_VIEWS = {"swapped": "says nothing of the class", "full": "stays as informative as it is in this data"}
_OPTIONS = ("focus", "strategy", "mirror_scale", "schedule")
_SPLIT_SEED = 0


class _OneSplit(FaXDataModule):
    """Every run, with any seed, gets the same samples from a ``setup`` that splits them at random."""

    def set_up_base(self, stage: str) -> None:
        with seeded(_SPLIT_SEED):
            self.base.setup(stage)

    _setup_base = set_up_base


@dataclass(frozen=True)
class RunPlan:
    name: str
    data: FaXDataModule
    schedule: Callable[[float], float]

    def fingerprint(
        self, model: LightningModule, trainer: Trainer, scoring: Wrapper, objective: Objective, seed: int
    ) -> str:
        """A focus may be any function, so it is known by its settings and by what it makes of a validation batch."""
        own = self.data.focusing
        with seeded(_SPLIT_SEED), running(model, trainer, scoring) as runner, torch.no_grad():
            unwrapped(scoring).prepare_data()
            self.data.set_up_base("fit")
            loader = whole_loader(scoring.val_dataloader()) if is_overridden("val_dataloader", scoring) else ()
            if (batch := next(iter(loader), None)) is None:
                raise UsageError("`compare_focus` ranks the runs on validation data. Give the DataModule some.")
            batch, training = runner.transferred(batch), unwrapped(scoring).train_dataloader()
            focused = expansion.focus_all(batch, own.focus, own.context(0.0, draws.generator()))  # type: ignore[arg-type]
            batches = summary([batch, focused, fax_wrapper(scoring).focusing.focused_batch(batch)])
        sizes = [_size(part) for held in (training, loader) for part in (held, getattr(held, "dataset", None))]
        grouping = [getattr(scoring.batch_layout, name) for name in ("class_names", "group_keys", "group_names")]
        alphas = [float(self.schedule(step / 100)) for step in range(101)]
        focuses = described([own.focus, fax_wrapper(scoring).focusing.focus], objects=True)
        mirror = (own.mirror_scale, own.heads) if own.strategy == "mirror" else None
        steering = described(objective, objects=True) if _monitors(trainer) else None
        settings = self.name, seed, own.strategy, mirror, focuses, alphas, steering
        return fingerprint(model, trainer, settings, sizes, batches, grouping)

    def run(self, model: LightningModule, trainer: Trainer, scoring: Wrapper, objective: Objective) -> Finished:
        callbacks, start = callbacks_of(trainer), time.perf_counter()
        if _monitors(trainer):
            callbacks.insert(0, _Scheduler(self.schedule, objective, scoring))
        else:
            callbacks.insert(0, AlphaScheduler(self.schedule))
        trainer.fit(model, self.data)
        seconds, focusing = time.perf_counter() - start, fax_wrapper(scoring).focusing
        if trainer.interrupted:
            raise KeyboardInterrupt
        with running(model, trainer, scoring) as runner:
            loader = whole_loader(scoring.val_dataloader())
            views = {name: scored(runner, focusing, loader, objective, name) for name in RANKED_VIEWS}
            scores = {name: found.scores for name, found in views.items()}
            if is_overridden("test_dataloader", scoring):
                with seeded(_SPLIT_SEED):
                    setup_keeping_split(unwrapped(scoring), "test")
                if _size(test := whole_loader(scoring.test_dataloader())) != 0:
                    scores["test"] = scored(runner, focusing, test, objective, "full").scores
        cells = {name: _cells(found) for name, found in views.items()}
        return Finished(
            {key: value.cpu() if isinstance(value, Tensor) else value for key, value in model.state_dict().items()},
            cells["full"].sort().values,
            {name: found.predicted[cells[name].argsort(stable=True)] for name, found in views.items()},
            {name: found.counts for name, found in scores.items()},
            scores["full"].class_names,
            {name: found.group_names for name, found in scores.items()},
            seconds,
        )


def _monitors(trainer: Trainer) -> bool:
    return any(str(getattr(callback, "monitor", "")).startswith(monitor.NAME) for callback in callbacks_of(trainer))


def _cells(found: Scored) -> Tensor:
    names = found.scores.group_names
    return found.labels + (numbered(found.groups, names) * len(found.scores.confusion) if names else 0)


class _Scheduler(AlphaScheduler):
    """Logs the score under the comparison's focus, whichever the run trains with."""

    def __init__(self, schedule: Callable[..., Any], objective: Objective, scoring: Wrapper) -> None:
        super().__init__(schedule, objective=objective)
        self._scoring = scoring

    def _swapped_score(self, trainer: Trainer, objective: Objective) -> monitor.SwappedScore:
        return monitor.SwappedScore(objective, self._scoring, fax_wrapper(self._scoring).focusing)


def run_plans(data: Wrapper, runs: Sequence[str] | None, extra: Mapping[str, Any]) -> dict[str, RunPlan]:
    own, layout = fax_wrapper(data).focusing, data.batch_layout
    hiding = without_swapping(own.focus)
    built_in: dict[str, dict[str, Any]] = {
        "plain": {"schedule": Constant(1)},
        "focused": {},
        "mixing": {"schedule": Linear()},
        "swapping": {"focus": Swapped(hiding)},
        "mirroring": {"strategy": "mirror"},
    }
    names = [choice("run", name, built_in) for name in ([runs] if isinstance(runs, str) else runs or ())]
    chosen = {name: options for name, options in built_in.items() if runs is None or name in names}
    for name, options in extra.items():
        if name in built_in or not isinstance(options, Mapping) or options.keys() - set(_OPTIONS):
            raise UsageError(f"The extra run {name!r} needs a name of its own, and a dict with some of {_OPTIONS}.")
    if not chosen and not extra:
        raise UsageError(f"`runs` is empty. Name some of: {', '.join(built_in)}.")
    keys = {"input_key": layout.input_key, "target_key": layout.target_keys}
    plans = {}
    for name, options in {**chosen, **extra}.items():
        settings = {"focus": hiding, "mirror_scale": own.mirror_scale, "head": own.heads, **keys, **options}
        AlphaScheduler(schedule := settings.pop("schedule", Constant(0)))  # refuses a bad one before any training
        wrapped = _OneSplit(unwrapped(data), **settings)
        wrapped.batch_layout = layout
        plans[str(name)] = RunPlan(str(name), wrapped, schedule)
    return plans


def _size(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
