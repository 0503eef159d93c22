"""The FaX callback. Its hooks stand in the order in which Lightning calls them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_fax._data.pairing import shared_seed, wrapper_for
from lightning_fax._data.position import Position
from lightning_fax._fax.early_guard import EarlyGuard
from lightning_fax._fax.mirror import Mirror
from lightning_fax._fax.monitor import SwappedScore, require_whole_weights
from lightning_fax._fax.plan import AlphaPlan, alpha_at, check_schedule, run_length
from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._stored import migrated, stamped
from lightning_fax._util.checks import UsageError, choice, count, positive
from lightning_fax._util.trainer import datamodule_of, is_dev_run
from lightning_fax.objectives import Objective
from lightning_fax.objectives._binding import bind
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.schedules import Linear

_LAST_TENTH = 0.9


class AlphaScheduler(Callback):
    """Sets alpha for a ``FaXDataModule``: 0 trains on focused inputs only, and 1 on full inputs only.

    Alpha is logged as ``fax/alpha``.
    alpha = schedule(min(1, epoch / duration)), so a run of 100 epochs goes 0, 0.01, ... 0.99.

    Args:
        schedule: A function from progress in [0, 1] to alpha in [0, 1].
        duration: How long the schedule takes: a count of epochs (or steps) from 1 up, or a share of the run below 1.
            By default, the whole run.
        interval: "epoch" or "step": when alpha changes, and what ``duration`` counts. A step is an optimiser step.
        hold_back: Make ``EarlyStopping`` and a monitoring ``ModelCheckpoint`` forget every score from before the
            schedule's last tenth.
        objective: Log this objective's value on the swapped view as ``fax/swapped`` after each validation, for
            ``ModelCheckpoint`` and ``EarlyStopping`` to monitor with ``mode="max"``. It costs one more pass.

    Attributes:
        alpha: The alpha of the current, or the last, training batch.

    Raises:
        ValueError: If the schedule leaves [0, 1]. In ``fit``, also if the DataModule is not a ``FaXDataModule``, or
            if neither ``duration`` nor the Trainer says how long the run is.

    Examples:
        This schedule shows full inputs from epoch 10 on. ``FaXDataModule`` has an example of a whole fit.

        >>> AlphaScheduler(Linear(), duration=10).alpha
        0.0
    """

    def __init__(
        self,
        schedule: Callable[..., Any] = Linear(),  # noqa: B008
        *,
        duration: float | None = None,
        interval: str = "epoch",
        hold_back: bool = False,
        objective: Objective | Callable[..., Any] | str | None = None,
    ) -> None:
        check_schedule(schedule)
        if duration is not None and positive("duration", duration) >= 1:
            count("duration", duration)
        self._schedule = schedule
        self._duration = duration
        self._interval = choice("interval", interval, ("epoch", "step"))
        self._hold_back = hold_back
        self._objective = None if objective is None else as_objective(objective)
        self._swapped_score: SwappedScore | None = None
        self._reset(seed=0)

    def _reset(self, seed: int) -> None:
        """Set all that belongs to one fit."""
        self.alpha = alpha_at(self._schedule, 0.0)
        self._plan = AlphaPlan(self._schedule, by_step=self._interval == "step", seed=seed)
        self._next_batch = Position()
        self._late_progress = 0.0
        self._guard = EarlyGuard(self._hold_back)
        self._logged: tuple[int, float] | None = None  # the last epoch and alpha
        self._mirror: Mirror | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        is_wrapped = isinstance(datamodule_of(trainer), FaXDataModule)
        logs_score = stage == "fit" or (stage == "validate" and is_wrapped)
        if self._objective is not None and logs_score:
            require_whole_weights(trainer, "`AlphaScheduler(objective=...)`")
            self._swapped_score = SwappedScore(bind(self._objective), self._data(trainer))
        if stage == "fit":
            self._reset(shared_seed(trainer))
            # The Tuner trains without callbacks. Until the run starts, it gets the first alpha.
            self._data(trainer).follow_alpha_plan(self._plan)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = migrated("AlphaScheduler", state_dict)
        self.alpha = state["alpha"]
        self._plan = replace(self._plan, duration=state["duration"], seed=state["seed"])
        self._next_batch = Position(*state["next_batch"])
        self._guard = EarlyGuard(self._hold_back, state["early"], state["early_scores"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = self._data(trainer)
        length = run_length(trainer, self._plan.by_step)
        duration = self._resolved_duration(length)
        self._refuse_uncountable_steps(trainer, data)
        self._warn_of_jump(duration)
        self._plan = replace(self._plan, duration=duration, start=self._next_batch)
        data.follow_alpha_plan(self._plan)
        if data.focusing.strategy == "mirror":
            self._mirror = Mirror(trainer, data.focusing)
        last_progress = min(1.0, (length - 1) / duration)
        self._late_progress = min(_LAST_TENTH, last_progress)
        if not is_dev_run(trainer):
            self._warn_of_short_run(data, length, last_progress)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.alpha = self._plan.alpha(trainer.current_epoch, trainer.global_step)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # The wrapper has already mixed or blended this batch, by the same plan.
        epoch = trainer.current_epoch
        progress = self._plan.progress(epoch, trainer.global_step)
        self.alpha = alpha_at(self._schedule, progress)
        if self._mirror:
            inputs = self._data(trainer).take_mirrored_inputs()
            generator = self._plan.generator(trainer, batch_idx, "mirror")
            self._mirror.start_batch(batch, inputs, self.alpha, generator)

        late_alpha = alpha_at(self._schedule, self._late_progress)
        is_early = progress < self._late_progress and self.alpha < late_alpha
        self._guard.start_batch(trainer, is_early)

        if self._plan.by_step or self._logged != (epoch, self.alpha):
            self._logged = (epoch, self.alpha)
            # By epoch, this is for the progress bar. Loggers get alpha at the epoch's end.
            to_loggers = self._plan.by_step and bool(trainer.loggers)
            pl_module.log("fax/alpha", self.alpha, prog_bar=True, logger=to_loggers)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        if self._mirror:
            self._mirror.before_backward(loss)

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        self._next_batch = Position(trainer.current_epoch, batch_idx + 1)
        if self._mirror:
            self._mirror.end_batch()

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._swapped_score:
            self._swapped_score.on_validation_batch_end(*args, **kwargs)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._swapped_score:
            self._swapped_score.on_validation_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._logged and not self._plan.by_step:
            pl_module.log("fax/alpha", self.alpha, sync_dist=True, reduce_fx="max")

    def state_dict(self) -> dict[str, Any]:
        state = {
            "seed": self._plan.seed,
            "duration": self._plan.duration,
            "alpha": self.alpha,
            "next_batch": [self._next_batch.epoch, self._next_batch.batch],
            "early": self._guard.is_early,
            "early_scores": self._guard.early_scores,
        }
        return stamped(state)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_mirroring()
        self._guard.warn_of_early_result(trainer, self.alpha)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._stop_mirroring()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._swapped_score = None

    def _data(self, trainer: Trainer) -> FaXDataModule:
        return wrapper_for(self, trainer, FaXDataModule)

    def _stop_mirroring(self) -> None:
        if self._mirror:
            self._mirror.close()
        self._mirror = None

    @property
    def _duration_is_count(self) -> bool:
        return self._duration is not None and self._duration >= 1

    def _resolved_duration(self, length: float) -> float:
        """Return the number of epochs or steps that the schedule takes in a run of this length."""
        duration = float(self._duration or 1)
        if self._duration_is_count:
            return duration
        if math.isinf(length):
            unit = f"{self._interval}s"
            raise UsageError(
                f"The run's length in {unit} is unknown, so the schedule cannot be spread over "
                f"it. Pass `AlphaScheduler(duration=...)` as a count of {unit}, or set "
                f"`Trainer(max_{unit}=...)`."
            )
        # 0.7 of 10 epochs must be 7, and not 7.000000000000001.
        return round(duration * length, 9)

    def _refuse_uncountable_steps(self, trainer: Trainer, data: FaXDataModule) -> None:
        counts_ahead = data.focusing.focused is not None or not self._duration_is_count
        if self._plan.by_step and counts_ahead and len(trainer.optimizers) > 1:
            raise UsageError(
                'With several optimisers, steps cannot be counted ahead. Use `interval="epoch"`, '
                "or `focus=` with `duration` as a count of `trainer.global_step`."
            )

    def _warn_of_jump(self, duration: float) -> None:
        earlier = self._plan.duration  # infinite, unless it came from a checkpoint
        if math.isfinite(earlier) and earlier != duration:
            rank_zero_warn(
                f"The checkpoint's schedule took {earlier:g} {self._interval}s and this one takes "
                f"{duration:g}, so alpha jumps. Pass `duration` as a count to keep the earlier "
                "schedule."
            )

    def _warn_of_short_run(self, data: FaXDataModule, length: float, last_progress: float) -> None:
        last_alpha = alpha_at(self._schedule, last_progress)
        if last_alpha >= alpha_at(self._schedule, 1.0):
            return
        if data.focusing.strategy == "random_blend":
            cause = '"random_blend" shows no full sample below alpha = 1'
        elif self._plan.duration > length or length == 1:
            cause = f"it is only {length:g} {self._interval}(s) long"
        else:
            return
        rank_zero_warn(
            f"This run ends at alpha = {last_alpha:.2f}, and {cause}. Pass a `duration` shorter "
            "than the run, or train for longer."
        )
