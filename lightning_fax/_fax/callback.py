"""The FaX callback. Its hooks stand in the order in which Lightning calls them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_fax._data.pairing import attach, detach, is_attached, shared_seed, wrapper_for
from lightning_fax._data.position import Position
from lightning_fax._fax.closing import say_reliance
from lightning_fax._fax.early_guard import EarlyGuard
from lightning_fax._fax.mirror import Mirror
from lightning_fax._fax.monitor import SwappedScore, require_whole_weights
from lightning_fax._fax.plan import AlphaPlan, alpha_at, check_schedule, run_length, shows_focus
from lightning_fax._fax.wrapper import FaXDataModule, check_focus
from lightning_fax._model import record
from lightning_fax._stored import migrated, stamped
from lightning_fax._util import ranks
from lightning_fax._util.checks import UsageError, choice, count, positive
from lightning_fax._util.packages import Callback
from lightning_fax._util.trainer import datamodule_of, is_dev_run
from lightning_fax.focus import BatchFocus
from lightning_fax.objectives import Objective
from lightning_fax.objectives._binding import bind
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.schedules import Linear

_LAST_TENTH = 0.9
_LEAST_IDLE_STEPS = 20  # a random focus can leave a few batches as they are by chance
_IDLE_FOCUS = (
    "Check that it points at the right field, columns, region or tokens. A focus on colour does "
    "nothing to gray images."
)


class AlphaScheduler(Callback):
    """Trains with FaX: on focused inputs at alpha = 0, and on ever more full ones as alpha rises to 1.

    With a ``focus``, it works on whatever data the Trainer is given. Without one, it sets alpha for a
    ``FaXDataModule``, which has more options. At the end of a fit, it says how much the model still follows the part
    that the focus removes, from at most 1,000 validation samples.

    Alpha is logged as ``fax/alpha``.
    alpha = schedule(min(1, epoch / duration)), so a run of 100 epochs goes 0, 0.01, ... 0.99.

    Args:
        schedule: A function from progress in [0, 1] to alpha in [0, 1]. By default, ``schedules.Linear()``.
        duration: How long the schedule takes: a count of epochs (or steps) from 1 up, or a share of the run below 1.
            By default, the whole run.
        interval: "epoch" or "step": when alpha changes, and what ``duration`` counts. A step is an optimiser step.
        hold_back: Make ``EarlyStopping`` and a monitoring ``ModelCheckpoint`` forget every score from before the
            schedule's last tenth.
        objective: Log this objective's value on the swapped view as ``fax/swapped`` after each validation, for
            ``ModelCheckpoint`` and ``EarlyStopping`` to monitor with ``mode="max"``. It costs one more pass.
        focus: A function from a batch of inputs to a focused one like it, or a ``BatchFocus``. It runs on the
            device, after your own ``on_after_batch_transfer``.
        strategy: "mix" shows each sample in full with probability alpha. "swap" does too, but with the removed part
            of another sample, which suits a shortcut that is worthless. ``FaXDataModule`` describes "blend",
            "random_blend" and "mirror".
        input_key: The batch field with the inputs. By default a tuple's first, or the one with a usual name.
        target_key: The batch field with the targets, or several. By default a tuple's second, or the one with a
            usual name.

    Attributes:
        alpha: The alpha of the current, or the last, training batch.

    Raises:
        ValueError: If the schedule leaves [0, 1]. In ``fit``, also if not exactly one of ``focus`` and a
            ``FaXDataModule`` is given, if the focus changes nothing in a whole epoch, or if neither ``duration`` nor
            the Trainer says how long the run is.

    Examples:
        Train so that the model cannot rely on column 0.

        >>> from lightning_fax import focus
        >>> from lightning_fax.recipes import Classifier
        >>> samples = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.arange(64) % 2)
        >>> fax = AlphaScheduler(focus=focus.Hide(columns=0), strategy="swap")
        >>> trainer = Trainer(max_epochs=2, callbacks=[fax], logger=False, enable_checkpointing=False,
        ...                   enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(Classifier(torch.nn.Linear(4, 2)), torch.utils.data.DataLoader(samples, 16))
        >>> fax.alpha
        0.5
    """

    def __init__(
        self,
        schedule: Callable[..., Any] | None = None,
        *,
        duration: float | None = None,
        interval: str = "epoch",
        hold_back: bool = False,
        objective: Objective | Callable[..., Any] | str | None = None,
        focus: BatchFocus | Callable[..., Any] | None = None,
        strategy: str = "mix",
        input_key: int | str | None = None,
        target_key: int | str | Sequence[int | str] | None = None,
    ) -> None:
        # LightningCLI could not write an instance as the default into a run's config.
        if schedule is None:
            schedule = Linear()
        check_schedule(schedule)
        if duration is not None and positive("duration", duration) >= 1:
            count("duration", duration)
        self._schedule = schedule
        self._duration = duration
        self._interval = choice("interval", interval, ("epoch", "step"))
        self._hold_back = hold_back
        self._objective = None if objective is None else as_objective(objective)
        self._wrap = None
        if focus is not None:
            check_focus(focus, None, strategy)
            self._wrap = partial(
                FaXDataModule,
                focus=focus,
                strategy=strategy,
                input_key=input_key,
                target_key=target_key,
            )
        elif (strategy, input_key, target_key) != ("mix", None, None):
            raise UsageError(
                "`strategy`, `input_key` and `target_key` go with `focus=`. Give the focus here "
                "too, or give them all to `FaXDataModule`."
            )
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
        self._focus_has_acted = False  # in any process

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        has_focus = self._wrap or isinstance(datamodule_of(trainer), FaXDataModule)
        validates = stage == "validate" and has_focus and self._objective is not None
        if stage != "fit" and not validates:
            return
        if self._objective is not None:
            require_whole_weights(trainer, "`AlphaScheduler(objective=...)`")
        data = attach(self, trainer, FaXDataModule, self._wrap)
        if self._wrap and not is_attached(data):
            raise UsageError(
                "AlphaScheduler has a `focus`, and the data is a FaXDataModule, which has its "
                "own. Keep one: use `AlphaScheduler()` with no focus, or the unwrapped data."
            )
        if self._objective is not None:
            self._swapped_score = SwappedScore(bind(self._objective), data)
        if stage == "fit":
            self._reset(shared_seed(trainer))
            # The Tuner trains without callbacks. Until the run starts, it gets the first alpha.
            data.follow_alpha_plan(self._plan)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        record.load(pl_module, checkpoint)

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
        if shows_focus(self._schedule, data.focusing.strategy):
            record.remember_focus(pl_module, data.focusing)
        else:  # the user has asked for plain training
            self._focus_has_acted = data.focus_has_acted = True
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
        # With `save_weights_only`, a checkpoint is written without `on_save_checkpoint`.
        record.note_weights(pl_module)
        if self._swapped_score:
            self._swapped_score.on_validation_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._logged and not self._plan.by_step:
            pl_module.log("fax/alpha", self.alpha, sync_dist=True, reduce_fx="max")
        record.note_weights(pl_module)
        data = self._data(trainer)
        data.forget_donors()
        if not self._focus_has_acted:
            self._refuse_idle_focus(trainer, data)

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

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        record.save(pl_module, checkpoint)
        if self._mirror:
            self._mirror.keep_out_of(checkpoint)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_mirroring()
        self._guard.warn_of_early_result(trainer, self.alpha)
        if self._logged and not self._focus_has_acted and not is_dev_run(trainer):
            rank_zero_warn(f"The focus changed none of this run's batches. {_IDLE_FOCUS}")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now have averaged weights surely taken the place of the trained ones.
        if not is_dev_run(trainer):
            say_reliance(trainer, pl_module, self._data(trainer))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._stop_mirroring()
        self._swapped_score = None
        detach(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            record.hand_over(trainer, pl_module)
        self._swapped_score = None
        detach(trainer)

    def _data(self, trainer: Trainer) -> FaXDataModule:
        return wrapper_for(self, trainer, FaXDataModule)

    def _stop_mirroring(self) -> None:
        if self._mirror:
            self._mirror.close()
        self._mirror = None

    def _refuse_idle_focus(self, trainer: Trainer, data: FaXDataModule) -> None:
        """Stop a run that is plain training, once a whole epoch has shown that."""
        acted = ranks.summed(trainer, torch.tensor(int(data.focus_has_acted)))
        self._focus_has_acted = data.focus_has_acted = bool(acted)
        is_limited = trainer.limit_train_batches != 1 or isinstance(
            trainer.limit_train_batches, int
        )
        is_resumed = self._plan.start.first_batch(trainer.current_epoch) > 0
        is_whole = self._logged and trainer.is_last_batch and not (is_limited or is_resumed)
        if is_whole and not acted and trainer.global_step >= _LEAST_IDLE_STEPS:
            raise UsageError(
                "The focus changed no sample in a whole epoch, so this run is plain training. "
                f"{_IDLE_FOCUS}"
            )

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
