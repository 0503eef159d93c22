"""The FaX callback."""

import math
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_fax._data.pairing import shared_seed, warn_of_old_namespace, wrapper_for
from lightning_fax._data.position import Position
from lightning_fax._fax import early_guard
from lightning_fax._fax.mirror import Mirror
from lightning_fax._fax.monitor import SwappedScore, require_whole_weights
from lightning_fax._fax.plan import AlphaPlan, alpha_at
from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._model.changes import Changes
from lightning_fax._util.checks import UsageError, choice, count, format_version, positive
from lightning_fax._util.trainer import datamodule_of, is_dev_run
from lightning_fax.objectives import Objective
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.schedules import Linear

_FORMAT_VERSION = 1
_LAST_TENTH = 0.9
_CHECKED_POINTS = 1000
_HOLD_BACK = "Pass `AlphaScheduler(hold_back=True)` to make it wait for the schedule's last tenth."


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
        warn_of_old_namespace(self)
        if isinstance(schedule, type) or not callable(schedule):
            raise UsageError(
                f"`schedule` must be a function or an instance, such as `Linear()`, but is {schedule!r}."
            )
        if duration is not None and positive("duration", duration) >= 1:
            count("duration", duration)
        for probe in range(_CHECKED_POINTS + 1):
            alpha_at(schedule, probe / _CHECKED_POINTS)
        self._schedule, self._duration, self._hold_back = schedule, duration, hold_back
        self._interval = choice("interval", interval, ("epoch", "step"))
        self._objective = None if objective is None else as_objective(objective)
        self._swapped: SwappedScore | None = None
        self._reset(seed=0)

    def _reset(self, seed: int) -> None:
        self.alpha = alpha_at(self._schedule, 0.0)
        self._plan = AlphaPlan(
            self._schedule, math.inf, self._interval == "step", seed, Position()
        )
        self._next = Position()
        self._early = False  # whether the latest batch came before the schedule's last tenth
        self._early_scores: dict[str, float] = {}
        self._late_progress = self._late_alpha = 0.0
        self._shown: tuple[int, float] | None = None
        self._undo = Changes()
        self._mirror: Mirror | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        wrapped = isinstance(datamodule_of(trainer), FaXDataModule)
        if self._objective is not None and (stage == "fit" or (stage == "validate" and wrapped)):
            require_whole_weights(trainer, "`AlphaScheduler(objective=...)`")
            self._swapped = self._swapped_score(trainer, self._objective)
        if stage == "fit":
            self._reset(shared_seed(trainer))
            # The Tuner trains without callbacks. Until the run starts, it gets the first alpha.
            wrapper_for(self, trainer, FaXDataModule).follow_alpha_plan(self._plan)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data, before = wrapper_for(self, trainer, FaXDataModule), self._plan
        length = self._run_length(trainer)
        duration = self._resolve_duration(trainer, length)
        if (
            before.by_step
            and len(trainer.optimizers) > 1
            and (data.focusing.focused is not None or (self._duration or 0) < 1)
        ):
            raise UsageError(
                'With several optimisers, steps cannot be counted ahead. Use `interval="epoch"`, or `focus=` with '
                "`duration` as a count of `trainer.global_step`."
            )
        self._plan = AlphaPlan(self._schedule, duration, before.by_step, before.seed, self._next)
        data.follow_alpha_plan(self._plan)
        if data.focusing.strategy == "mirror":
            self._mirror = Mirror(
                trainer, data.focusing.heads, data.focusing.mirror_scale, self._undo
            )
        last = min(1.0, (length - 1) / duration)
        self._late_progress = min(_LAST_TENTH, last)
        self._late_alpha = alpha_at(self._schedule, self._late_progress)
        if math.isfinite(before.duration) and before.duration != duration:
            rank_zero_warn(
                f"The checkpoint's schedule took {before.duration:g} {self._interval}s and this one takes "
                f"{duration:g}, so alpha jumps. Pass `duration` as a count to keep the earlier schedule."
            )
        if not is_dev_run(trainer):
            self._warn_of_short_run(data, length, duration, alpha_at(self._schedule, last))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.alpha = self._plan.alpha(trainer.current_epoch, trainer.global_step)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        progress = self._plan.progress(trainer.current_epoch, trainer.global_step)
        self.alpha = alpha_at(self._schedule, progress)
        if self._mirror is not None:
            inputs = wrapper_for(self, trainer, FaXDataModule).take_mirrored_inputs()
            coins = self._plan.generator(
                trainer.current_epoch, batch_idx, trainer.global_rank, "mirror"
            )
            self._mirror.start_batch(batch, inputs, self.alpha, coins)
        early = progress < self._late_progress and self.alpha < self._late_alpha
        if self._early and self._hold_back:
            early_guard.forget_scores(trainer)
        if self._early and not early:
            self._early_scores = early_guard.best_scores(trainer)
        self._early = early
        if self._plan.by_step or self._shown != (trainer.current_epoch, self.alpha):
            self._shown = (trainer.current_epoch, self.alpha)
            pl_module.log(
                "fax/alpha",
                self.alpha,
                prog_bar=True,
                logger=self._plan.by_step and bool(trainer.loggers),
            )

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        if self._mirror is not None:
            self._mirror.before_backward(loss)

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        self._next = Position(trainer.current_epoch, batch_idx + 1)
        if self._mirror is not None:
            self._mirror.end_batch()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._swapped and dataloader_idx == 0 and not trainer.sanity_checking:
            self._swapped.after_batch(trainer, pl_module, batch_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._swapped and not trainer.sanity_checking:
            self._swapped.log(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._plan.by_step and self._shown is not None:
            pl_module.log("fax/alpha", self.alpha, sync_dist=True, reduce_fx="max")

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._unhook()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unhook()
        if self._early:
            way_out = (
                _HOLD_BACK
                if trainer.early_stopping_callback and not self._hold_back
                else "Shorten `duration`."
            )
            rank_zero_warn(
                f"Training stopped early, at alpha = {self.alpha:.2f}, so the model has seen few full inputs. {way_out}"
            )
        for monitor, score in early_guard.best_scores(trainer).items():
            if self._early_scores.get(monitor) == score:
                rank_zero_warn(
                    f"The best checkpoint by {monitor!r} is from before the schedule's last tenth, so that model "
                    f"has seen few full inputs. {_HOLD_BACK}"
                )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._swapped = None  # it holds the donors

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": _FORMAT_VERSION,
            "seed": self._plan.seed,
            "duration": self._plan.duration,
            "alpha": self.alpha,
            "next_batch": [self._next.epoch, self._next.batch],
            "early": self._early,
            "early_scores": self._early_scores,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        format_version("AlphaScheduler", state_dict, _FORMAT_VERSION)
        self._next = Position(*state_dict["next_batch"])
        self._plan = AlphaPlan(
            self._schedule,
            state_dict["duration"],
            self._plan.by_step,
            state_dict["seed"],
            self._next,
        )
        self.alpha, self._early, self._early_scores = (
            state_dict["alpha"],
            state_dict["early"],
            state_dict["early_scores"],
        )

    def _swapped_score(self, trainer: Trainer, objective: Objective) -> SwappedScore:
        data = wrapper_for(self, trainer, FaXDataModule)
        return SwappedScore(objective, data, data.focusing)

    def _unhook(self) -> None:
        self._undo.close()
        self._mirror = None

    def _run_length(self, trainer: Trainer) -> float:
        """Return the run's length in the unit of ``interval``, or infinity where it is not known."""
        epochs = math.inf if trainer.max_epochs in (None, -1) else float(trainer.max_epochs or 0)
        steps = math.inf if trainer.max_steps == -1 else trainer.max_steps
        if math.isinf(trainer.num_training_batches):
            return steps if self._plan.by_step else epochs
        per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        if self._plan.by_step:
            return min(steps, epochs * per_epoch)
        return epochs if math.isinf(steps) else min(epochs, math.ceil(steps / per_epoch))

    def _resolve_duration(self, trainer: Trainer, length: float) -> float:
        if self._duration is not None and self._duration >= 1:
            return float(self._duration)
        if math.isinf(length):
            raise UsageError(
                f"The run's length in {self._interval}s is unknown, so the schedule cannot be spread over it. Pass "
                f"`AlphaScheduler(duration=...)` as a count of {self._interval}s, or set "
                f"`Trainer(max_{self._interval}s=...)`."
            )
        return round(
            length * (self._duration or 1.0), 9
        )  # 0.7 * 10 epochs must be 7, not 7.000000000000001

    def _warn_of_short_run(
        self, data: FaXDataModule, length: float, duration: float, last_alpha: float
    ) -> None:
        if last_alpha >= alpha_at(self._schedule, 1.0):
            return
        if data.focusing.strategy == "random_blend":
            cause = '"random_blend" shows no full sample below alpha = 1'
        elif duration > length or length == 1:
            cause = f"it is only {length:g} {self._interval}(s) long"
        else:
            return
        rank_zero_warn(
            f"This run ends at alpha = {last_alpha:.2f}, and {cause}. Pass a `duration` shorter than the run, "
            "or train for longer."
        )
