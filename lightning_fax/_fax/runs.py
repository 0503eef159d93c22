"""The training runs of ``compare_focus``: what each one is, and how it is trained, kept and scored."""

import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_fax._data.source import Source
from lightning_fax._data.splits import NOT_SCORED
from lightning_fax._data.wrapper import Wrapper, unwrapped
from lightning_fax._fax.callback import AlphaScheduler
from lightning_fax._fax.monitor import SWAPPED_SCORE, SwappedScore
from lightning_fax._fax.plan import Schedule, check_schedule, shows_focus
from lightning_fax._fax.views import ScoredView, score_view
from lightning_fax._fax.wrapper import FaXDataModule, focusing_of
from lightning_fax._model import record
from lightning_fax._model.changes import Changes
from lightning_fax._model.learned import Learned, training_loader
from lightning_fax._model.runner import Runner, whole_loader
from lightning_fax._stored import migrated, stamped
from lightning_fax._util.checks import UsageError, choice
from lightning_fax._util.draws import seeded
from lightning_fax._util.files import AnyPath, atomic_write
from lightning_fax._util.trainer import callbacks_of, is_lightning_module
from lightning_fax.focus import Swapped
from lightning_fax.focus._combined import without_swapping
from lightning_fax.objectives._base import BoundObjective
from lightning_fax.schedules import Constant, Linear

# The views of the validation data that can pick the best run, and when each one should.
RANKED_VIEWS = {
    "swapped": "will be unrelated to the class",
    "full": "will stay as informative as it is in this data",
}
# Every `setup` runs under this seed, so a random split is the same for all runs and seeds.
SPLIT_SEED = 0
_OPTIONS = ("focus", "strategy", "mirror_scale", "schedule")


class _FixedSplit(FaXDataModule):
    """Sets the user's data up under ``SPLIT_SEED``."""

    def _setup_base(self, stage: str) -> None:
        with seeded(SPLIT_SEED):
            self.base.setup(stage)


class _Prepared(Source):
    """Data whose ``prepare_data`` has run. Another call could rewrite files that other processes are reading."""

    def prepare(self) -> None:
        pass


class _RunScheduler(AlphaScheduler):
    """Says nothing at the end of a fit, since every run is then scored in full."""

    @property
    def state_key(self) -> str:
        return AlphaScheduler.__qualname__

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pass


@dataclass(frozen=True)
class TrainedRun:
    """The weights that one run with one seed ended with, and how long it trained."""

    state_dict: dict[str, Any]
    seconds: float

    def save(self, path: Path) -> None:
        with atomic_write(path) as draft:
            torch.save(stamped(vars(self)), draft)

    @classmethod
    def load(cls, path: Path) -> "TrainedRun | None":
        """Return the stored run, or None if there is no such file or it cannot be read."""
        if not path.exists():
            return None
        try:
            state = migrated("compare_focus", torch.load(path, "cpu", weights_only=True))
            return cls(state["state_dict"], state["seconds"])
        except UsageError:
            raise
        except Exception:  # the unpickler raises whatever the bytes lead it to
            warnings.warn(
                f"The stored run {path} holds objects other than tensors and plain "
                "values. It is trained again.",
                stacklevel=3,
            )
            return None


@dataclass(frozen=True)
class RunResult:
    """What one run with one seed predicts.

    Attributes:
        views: The ``RANKED_VIEWS`` of the validation data, and "test" for the test data as it is.
        note: Why the test data could not be scored.
        seconds: How long the run trained.
        is_reused: Whether an earlier call trained it.
    """

    views: dict[str, ScoredView]
    note: str | None
    seconds: float
    is_reused: bool


@dataclass(frozen=True)
class RunPlan:
    """One way to train.

    Attributes:
        data: Gives the training batches.
        schedule: Gives alpha.
        scored_data: The user's wrapper. Its focus gives the scored views, whichever focus the run trains with.
    """

    data: FaXDataModule
    schedule: Schedule
    scored_data: Wrapper

    def train(
        self, model: LightningModule, trainer: Trainer, objective: BoundObjective
    ) -> TrainedRun:
        callbacks = callbacks_of(trainer)
        monitors = [str(getattr(callback, "monitor", "")) for callback in callbacks]
        if any(monitor.startswith(SWAPPED_SCORE) for monitor in monitors):
            callbacks.insert(0, SwappedScore(objective, self.scored_data))
        callbacks.insert(0, _RunScheduler(self.schedule))
        start = time.perf_counter()
        trainer.fit(model, self.data)
        if trainer.interrupted:
            raise KeyboardInterrupt
        state = model.state_dict()
        for name, value in state.items():
            if isinstance(value, Tensor):
                state[name] = value.to("cpu", copy=True)
        return TrainedRun(state, time.perf_counter() - start)

    def set_up(self, model: LightningModule, trainer: Trainer) -> None:
        """Call the hooks with which a fit starts, for a model that takes stored weights and is not fitted."""
        with Changes() as changes, seeded(SPLIT_SEED):
            changes.set(self.data, "trainer", trainer)
            set_up_split(_Prepared(self.data), "train")
            changes.callback(setattr, model, "trainer", None)
            model.trainer = trainer
            changes.set(trainer, "datamodule", self.data)
            model.setup("fit")
            model.configure_model()

    def load(self, model: nn.Module, trainer: Trainer, weights: dict[str, Any]) -> None:
        """Load a run's weights. A new model first builds the layers that its ``setup`` or ``configure_model`` make."""
        if is_lightning_module(model) and model.state_dict().keys() != weights.keys():
            self.set_up(model, trainer)
        if not _fit_into(weights, model.state_dict()):
            raise UsageError(
                "This model's weights differ in name or shape from the run's. Pass "
                "`make_model()`, or use another `folder` if the model has changed."
            )
        model.load_state_dict(weights)

    def leave_record(self, model: nn.Module) -> None:
        """Note the focus on a model that has taken this run's weights, as its own fit would have."""
        record.load(model, {})  # an earlier record describes other weights
        if shows_focus(self.schedule, self.data.focusing.strategy):
            record.remember_focus(model, self.data.focusing)

    def score(
        self, model: LightningModule, trainer: Trainer, objective: BoundObjective
    ) -> tuple[dict[str, ScoredView], str | None]:
        """Return the ``views`` and the ``note`` of a ``RunResult``."""
        # The fit's `teardown` may have freed the data, so it is set up anew.
        source = _Prepared(self.scored_data)
        with Runner(model, source, trainer) as runner:
            set_up_split(source, "val")
            loader = whole_loader(source.loader("val"))
            learned = Learned(model, source, training_loader(source), has_fixed_split=True)
            views = {
                view: score_view(runner, loader, objective, view, "val", learned)
                for view in RANKED_VIEWS
            }
            try:
                if source.has("test"):
                    set_up_split(source, "test")
                if source.has_samples("test"):
                    loader = whole_loader(source.loader("test"))
                    test = score_view(runner, loader, objective, "full", "test", learned)
                    held_out = test.scores.details.held_out
                    if held_out and not held_out.confirms:
                        return views, f"{NOT_SCORED} {held_out.finding('test')}"
                    views["test"] = test
            except Exception as error:
                # A fit never runs the test data's code, and the choice does not need it.
                return views, f"{NOT_SCORED} {type(error).__name__}: {error}"
        return views, None


def plan_runs(
    data: Wrapper, runs: Sequence[str] | None, extra_runs: Mapping[str, Any]
) -> dict[str, RunPlan]:
    """Return the plans, by name, of the built-in runs that the user chose and of the user's own."""
    focusing = focusing_of(data)
    hiding = without_swapping(focusing.focus)
    built_in: dict[str, dict[str, Any]] = {
        "plain": {"schedule": Constant(1)},
        "focused": {},
        "mixing": {"schedule": Linear()},
        "swapping": {"focus": Swapped(hiding)},
        "mirroring": {"strategy": "mirror"},
    }
    chosen = built_in
    if runs is not None:
        listed = [runs] if isinstance(runs, str) else runs
        names = [choice("run", name, built_in) for name in listed]
        chosen = {name: options for name, options in built_in.items() if name in names}
    for name, options in extra_runs.items():
        if name in built_in or not isinstance(options, Mapping) or options.keys() - set(_OPTIONS):
            raise UsageError(
                f"The extra run {name!r} needs a name of its own, and a dict with some of "
                f"{_OPTIONS}."
            )
    if not chosen and not extra_runs:
        raise UsageError(f"`runs` is empty. Name some of: {', '.join(built_in)}.")

    defaults = {
        "focus": hiding,
        "schedule": Constant(0),
        "mirror_scale": focusing.mirror_scale,
        "head": focusing.heads,
        **data.batch_layout.given_keys,
    }
    plans = {}
    for name, options in {**chosen, **extra_runs}.items():
        settings = {**defaults, **options}
        schedule = settings.pop("schedule")
        check_schedule(schedule)
        wrapper = _FixedSplit(unwrapped(data), **settings)
        wrapper.batch_layout = data.batch_layout
        plans[str(name)] = RunPlan(wrapper, schedule, data)
    return plans


def run_path(folder: AnyPath, name: str, seed: int) -> Path:
    """Return the file that keeps a run. Earlier releases named theirs by a hash, so those are never replaced."""
    # Capitals are marked, since many file systems do not tell them from small letters.
    marked = "".join(f"^{letter}" if letter.isupper() else letter for letter in name)
    return Path(folder).expanduser() / f"{quote(marked, safe='^')}-seed{seed}.pt"


def set_up_split(source: Source, split: str) -> None:
    """Set the data up as each fit does. Setting up the test data must leave that split of the others alone."""
    with seeded(SPLIT_SEED):
        source.set_up(split, keep_split=split == "test")


def _fit_into(weights: dict[str, Any], state: dict[str, Any]) -> bool:
    """Return whether ``weights`` have the names and shapes of a model's state. A lazy layer takes any shape."""
    return state.keys() == weights.keys() and all(
        value.shape == weights[name].shape
        for name, value in state.items()
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    )
