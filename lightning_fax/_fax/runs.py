"""The training runs of a comparison: what each one is, and how it is trained and scored."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lightning_fax._data.labels import exposed_labels
from lightning_fax._data.loaders import is_indexed, reachable_indices
from lightning_fax._data.logits import is_counted, labels_of
from lightning_fax._data.relay import fetch
from lightning_fax._data.setting_up import setup_keeping_split
from lightning_fax._data.splits import NOT_SCORED
from lightning_fax._data.wrapper import Wrapper, unwrapped
from lightning_fax._fax import expansion, monitor
from lightning_fax._fax.callback import AlphaScheduler
from lightning_fax._fax.stored_runs import TrainedRun, described, fingerprint
from lightning_fax._fax.views import Scored, fax_wrapper, scored
from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._model.changes import Changes
from lightning_fax._model.runner import running, whole_loader
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError, choice
from lightning_fax._util.seeding import seeded
from lightning_fax._util.trainer import callbacks_of, first_of
from lightning_fax.focus import Swapped
from lightning_fax.focus._combined import without_swapping
from lightning_fax.objectives import Objective
from lightning_fax.schedules import Constant, Linear

RANKED_VIEWS = {
    "swapped": "will be unrelated to the class",
    "full": "will stay as informative as it is in this data",
}
_OPTIONS = ("focus", "strategy", "mirror_scale", "schedule")
_SPLIT_SEED = 0
_COMPARED_SAMPLES = 16


class _FixedSplit(FaXDataModule):
    """Every run, with any seed, gets the same samples from a ``setup`` that splits them at random."""

    def _setup_base(self, stage: str) -> None:
        with seeded(_SPLIT_SEED):
            self.base.setup(stage)


@dataclass
class RunScores:
    """One run's predictions on today's data. ``views`` has the two views of the validation data, and maybe "test"."""

    views: dict[str, Scored] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RunPlan:
    """One way to train. ``data`` gives its training batches, and ``scoring``, the user's wrapper, the scored views."""

    name: str
    data: FaXDataModule
    schedule: Callable[[float], float]
    scoring: Wrapper

    def fingerprint(
        self, model: LightningModule, trainer: Trainer, objective: Objective, seed: int
    ) -> str:
        """A focus may be any function, so it is known by its settings and by what it makes of a validation batch."""
        own, scoring, base = self.data.focusing, fax_wrapper(self.scoring).focusing, self.data.base
        with seeded(_SPLIT_SEED), running(model, trainer, self.scoring) as runner, torch.no_grad():
            base.prepare_data()
            base.setup("fit")
            loader = (
                whole_loader(base.val_dataloader())
                if is_overridden("val_dataloader", base)
                else None
            )
            if loader is None or (batch := next(iter(loader), None)) is None:
                raise UsageError(
                    "`compare_focus` ranks the runs on validation data. Give the DataModule a `val_dataloader`."
                )
            batch = runner.transferred(batch)
            focused = expansion.focus_all(batch, own.focus, own.context(0.0, draws.generator()))  # type: ignore[arg-type]
            batches = described([batch, focused, scoring.focused_batch(batch)])
            loaders = [
                self._described_loader(found)
                for found in (first_of(base.train_dataloader()), loader)
            ]
        alphas = [float(self.schedule(step / 100)) for step in range(101)]
        mirror = (own.mirror_scale, own.heads) if own.strategy == "mirror" else None
        monitored = (
            (objective, self.scoring.batch_layout) if _monitors_swapped_score(trainer) else None
        )
        settings = described([own.focus, scoring.focus, monitored, base.hparams], objects=True)
        return fingerprint(
            model,
            trainer,
            self.name,
            seed,
            own.strategy,
            mirror,
            alphas,
            settings,
            loaders,
            batches,
        )

    def with_train_counts(
        self, model: LightningModule, trainer: Trainer, objective: Objective
    ) -> Objective:
        """Tell the objective how many training samples each class has, unless the data is a stream of unknown size."""
        layout = self.scoring.batch_layout
        with (
            suppress(UsageError),
            seeded(_SPLIT_SEED),
            running(model, trainer, self.scoring) as runner,
        ):
            loader = first_of(self.data.base.train_dataloader())
            if objective._classes.train_counts is not None or not _size(loader):
                return objective
            labels = (
                exposed_labels(loader.dataset, layout.target_keys[0])
                if is_indexed(loader)
                else None
            )
            if labels is None:
                labels = torch.cat(
                    [
                        labels_of(layout.targets(runner.transferred(batch))).cpu()
                        for batch in loader
                    ]
                )
            elif (indices := reachable_indices(loader)) is not None:
                labels = labels[indices]
            return objective.bind(
                labels[is_counted(labels, runner.ignored_labels)].bincount().tolist()
            )
        return objective

    def train(self, model: LightningModule, trainer: Trainer, objective: Objective) -> TrainedRun:
        monitored = objective if _monitors_swapped_score(trainer) else None
        callbacks_of(trainer).insert(0, _Scheduler(self.schedule, monitored, self.scoring))
        start = time.perf_counter()
        trainer.fit(model, self.data)
        if trainer.interrupted:
            raise KeyboardInterrupt
        state = model.state_dict()
        state.update(
            {
                name: value.to("cpu", copy=True)
                for name, value in state.items()
                if isinstance(value, Tensor)
            }
        )
        return TrainedRun(state, time.perf_counter() - start)

    def load(self, model: nn.Module, trainer: Trainer, weights: dict[str, Any]) -> None:
        """Load a run's weights. A new model first builds the layers that its ``setup`` or ``configure_model`` make."""
        if isinstance(model, LightningModule) and model.state_dict().keys() != weights.keys():
            self.set_up(model, trainer)
        own = model.state_dict()
        built = [
            key
            for key, value in own.items()
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        ]
        if own.keys() != weights.keys() or any(
            own[key].shape != weights[key].shape for key in built
        ):
            raise UsageError(
                "This model's weights differ in name or shape from the run's. Pass `make_model()`."
            )
        model.load_state_dict(weights)

    def set_up(self, model: LightningModule, trainer: Trainer) -> None:
        """Call the hooks with which a fit starts, for a model that takes stored weights and is not fitted."""
        with Changes() as changes, seeded(_SPLIT_SEED):
            changes.callback(setattr, model, "trainer", None)
            model.trainer = trainer
            changes.callback(setattr, trainer, "datamodule", getattr(trainer, "datamodule", None))
            vars(trainer)["datamodule"] = self.data
            self.data.base.setup("fit")
            model.setup("fit")
            model.configure_model()

    def score(self, model: LightningModule, trainer: Trainer, objective: Objective) -> RunScores:
        """Read each split straight after its own ``setup``, as the fit's ``teardown`` may have freed it."""
        found, focusing, base = RunScores(), fax_wrapper(self.scoring).focusing, self.data.base
        with running(model, trainer, self.scoring) as runner:
            with seeded(_SPLIT_SEED):
                base.setup("fit")
            loader = whole_loader(base.val_dataloader())
            found.views = {
                view: scored(runner, focusing, loader, objective, view, "val")
                for view in RANKED_VIEWS
            }
            if not is_overridden("test_dataloader", base):
                return found
            try:
                with seeded(_SPLIT_SEED):
                    setup_keeping_split(base, "test")
                if (loader := whole_loader(base.test_dataloader())) is not None and _size(
                    loader
                ) != 0:
                    found.views["test"] = scored(
                        runner, focusing, loader, objective, "full", "test"
                    )
            except (
                Exception
            ) as error:  # a fit never runs the test data's code, and the choice does not need it
                found.notes.append(f"{NOT_SCORED} {type(error).__name__}: {error}")
        return found

    def _described_loader(self, loader: Any) -> Any:
        """Return a loader's settings, its labels and a few of its samples. Iterating over it might use up a stream."""
        settings = [
            _size(loader),
            getattr(loader, "batch_size", None),
            getattr(loader, "collate_fn", None),
        ]
        if not is_indexed(loader) or not (size := _size(loader.dataset)):
            return described(settings)
        samples, labels = None, None
        with suppress(
            Exception
        ):  # a data set may be indexed by other keys than numbers, or need a worker's set-up
            labels = exposed_labels(loader.dataset, self.scoring.batch_layout.target_keys[0], None)
            samples = fetch(
                loader.dataset, torch.linspace(0, size - 1, _COMPARED_SAMPLES).long().tolist()
            )
        sampler = (
            type(loader.sampler),
            getattr(loader.sampler, "weights", None),
            reachable_indices(loader),
        )
        return described([settings, size, sampler, labels, samples])


def _monitors_swapped_score(trainer: Trainer) -> bool:
    return any(
        str(getattr(callback, "monitor", "")).startswith(monitor.NAME)
        for callback in callbacks_of(trainer)
    )


class _Scheduler(AlphaScheduler):
    """Logs the score under the comparison's focus, whichever the run trains with."""

    def __init__(
        self, schedule: Callable[..., Any], objective: Objective | None, scoring: Wrapper
    ) -> None:
        super().__init__(schedule, objective=objective)
        self._scoring = scoring

    @property
    def state_key(self) -> str:
        return AlphaScheduler.__qualname__

    def _swapped_score(self, trainer: Trainer, objective: Objective) -> monitor.SwappedScore:
        return monitor.SwappedScore(objective, self._scoring, fax_wrapper(self._scoring).focusing)


def run_plans(
    data: Wrapper, runs: Sequence[str] | None, extra: Mapping[str, Any]
) -> dict[str, RunPlan]:
    own, layout = fax_wrapper(data).focusing, data.batch_layout
    hiding = without_swapping(own.focus)
    built_in: dict[str, dict[str, Any]] = {
        "plain": {"schedule": Constant(1)},
        "focused": {},
        "mixing": {"schedule": Linear()},
        "swapping": {"focus": Swapped(hiding)},
        "mirroring": {"strategy": "mirror"},
    }
    names = [
        choice("run", name, built_in) for name in ([runs] if isinstance(runs, str) else runs or ())
    ]
    chosen = {name: options for name, options in built_in.items() if runs is None or name in names}
    for name, options in extra.items():
        if name in built_in or not isinstance(options, Mapping) or options.keys() - set(_OPTIONS):
            raise UsageError(
                f"The extra run {name!r} needs a name of its own, and a dict with some of {_OPTIONS}."
            )
    if not chosen and not extra:
        raise UsageError(f"`runs` is empty. Name some of: {', '.join(built_in)}.")
    keys = {"input_key": layout.input_key, "target_key": layout.target_keys}
    plans = {}
    for name, options in {**chosen, **extra}.items():
        settings = {
            "focus": hiding,
            "mirror_scale": own.mirror_scale,
            "head": own.heads,
            **keys,
            **options,
        }
        AlphaScheduler(
            schedule := settings.pop("schedule", Constant(0))
        )  # refuses a bad one before any training
        wrapped = _FixedSplit(unwrapped(data), **settings)
        wrapped.batch_layout = layout
        plans[str(name)] = RunPlan(str(name), wrapped, schedule, data)
    return plans


def _size(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
