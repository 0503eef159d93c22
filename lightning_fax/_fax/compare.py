"""Whole training runs side by side: plain, always focused, the paper's mixing, swapping and mirroring."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.leaks import refuse_training_rows
from lightning_fax._data.held_out import rows_to_score
from lightning_fax._data.loaders import is_indexed
from lightning_fax._data.source import Source
from lightning_fax._data.wrapper import Wrapper
from lightning_fax._fax.callback import AlphaScheduler
from lightning_fax._fax.monitor import require_whole_weights
from lightning_fax._fax.ranking import rank_runs
from lightning_fax._fax.runs import (
    RANKED_VIEWS,
    SPLIT_SEED,
    RunResult,
    TrainedRun,
    plan_runs,
    run_path,
    set_up_split,
)
from lightning_fax._fax.wrapper import focusing_of
from lightning_fax._model.learned import Learned, loaded_marks, training_loader
from lightning_fax._model.meeting import all_ranks_came
from lightning_fax._model.reading import training_counts
from lightning_fax._model.runner import Runner, whole_loader
from lightning_fax._util import ranks
from lightning_fax._util.checks import UsageError, choice, count
from lightning_fax._util.draws import seeded
from lightning_fax._util.files import AnyPath, check_output
from lightning_fax._util.packages import both
from lightning_fax._util.trainer import callbacks_of
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import BoundObjective
from lightning_fax.objectives._binding import bind

_GLOBAL_SEED = "PL_GLOBAL_SEED"


def compare_focus(
    make_model: Callable[[], LightningModule],
    datamodule: Wrapper,
    objective: Objective | Callable[..., Any] | str = "accuracy",
    *,
    runs: Sequence[str] | None = None,
    make_trainer: Callable[[], Trainer],
    seeds: int | Sequence[int] = 1,
    extra_runs: Mapping[str, Mapping[str, Any]] | None = None,
    view: str = "swapped",
    folder: AnyPath | None = None,
) -> Comparison:
    """Train a new model in each of several ways, and rank them by a validation score that the shortcut cannot help.

    That score is taken on the swapped view, in which each validation sample has the removed part of another. A run
    whose score on the data as it is turns out lower is ranked by that one. Each run is scored with the weights that
    its fit ends with. Test data is scored as it is, if it can be read, and has no part in the choice. Under DDP, every
    process must make this call.

    Args:
        make_model: Returns a new, untrained LightningModule.
        datamodule: A ``FaXDataModule`` whose ``focus`` hides the shortcut. Its ``strategy`` is not used. A
            ``SelMixDataModule`` around it adds its groups, class names and ``keep_together``.
        objective: An ``Objective``, its name or a function.
        runs: Some of "plain", "focused" (alpha 0), "mixing" (the paper's, with a linear alpha), "swapping" and
            "mirroring" (both at alpha 0). By default, all.
        make_trainer: Returns a new Trainer with no ``AlphaScheduler``. Its callbacks may monitor ``fax/swapped``.
        seeds: How many times to train each run, or the seeds themselves. Their predictions are pooled, and do not
            count as more samples.
        extra_runs: Your own runs by name, each a dict with any of ``focus``, ``strategy``, ``mirror_scale`` and
            ``schedule``. The defaults are the wrapper's focus and scale, "mix" and ``Constant(0)``.
        view: The view that picks the best: "swapped", or "full" if the removed part will stay informative.
        folder: Where to keep each run's weights, as ``NAME-seed0.pt``. A later call with that folder scores those
            runs again and trains only the others. Any other file of such a name is refused. By default, nothing is
            written.

    Returns:
        A ``Comparison`` with one row for each run. Its ``apply`` loads the weights of a run's first seed into a model.

    Raises:
        ValueError: If there is no validation data apart from the training rows, the focus changes the targets, two runs
            would share trainable weights or a Trainer, or the Trainer's strategy splits the weights between processes.

    Examples:
        >>> from lightning_fax import FaXDataModule, focus
        >>> from lightning_fax.recipes import Classifier
        >>> inputs = torch.randn(200, 4)
        >>> samples = torch.utils.data.TensorDataset(inputs, (inputs[:, 1] > 0).long())
        >>> train, val = torch.utils.data.random_split(samples, [100, 100])
        >>> data = FaXDataModule.from_datasets(train, val, batch_size=50, focus=focus.Hide(columns=0))
        >>> def make_trainer():
        ...     return Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False,
        ...                    enable_model_summary=False)
        >>> def make_model():
        ...     return Classifier(nn.Linear(4, 2))
        >>> comparison = compare_focus(make_model, data, runs=["plain", "swapping"], make_trainer=make_trainer)
        >>> list(comparison.validation)
        ['plain', 'swapping']
    """
    focusing_of(datamodule).require_views("`compare_focus`")
    bound = bind(objective)
    view = choice("view", view, RANKED_VIEWS)
    plans = plan_runs(datamodule, runs, extra_runs or {})
    makers = _Makers(make_model, make_trainer)
    jobs = [(name, seed) for seed in _listed_seeds(seeds) for name in plans]

    results: dict[str, list[RunResult]] = {name: [] for name in plans}
    first_weights: dict[str, dict[str, Any]] = {}
    unscored = []
    for number, (name, seed) in enumerate(jobs, 1):
        plan = plans[name]
        with _seeded_run(seed):
            model, trainer = makers.make()
            if number == 1:
                _start_processes(trainer)
                bound = _checked_against_data(bound, model, datamodule, trainer)
            path = None if folder is None else run_path(folder, name, seed)
            stored = _stored_run(path, trainer) if path else None
            if stored:
                plan.set_up(model, trainer)
                plan.load(model, trainer, stored.state_dict)
                run = stored
            else:
                rank_zero_info(f"Run {number} of {len(jobs)}: {name}, seed {seed}")
                run = plan.train(model, trainer, bound)
                if path and trainer.is_global_zero:
                    run.save(path)
        first_weights.setdefault(name, run.state_dict)
        unscored.append((name, model, trainer, run.seconds, run is stored))
        # A process that has used CUDA cannot be forked, so there the scores wait for the last fit.
        while unscored and (number == len(jobs) or not _forks(trainer)):
            name, model, trainer, seconds, is_reused = unscored.pop(0)
            with seeded(SPLIT_SEED):
                views, note = plans[name].score(model, trainer, bound)
            results[name].append(RunResult(views, note, seconds, is_reused))

    def install(model: nn.Module, name: str) -> None:
        plans[name].load(model, trainer, first_weights[name])
        plans[name].leave_record(model)

    return rank_runs(results, bound, view, install)


def _listed_seeds(seeds: int | Sequence[int]) -> Sequence[int]:
    if not isinstance(seeds, Sequence):
        return range(count("seeds", seeds))
    if not seeds:
        raise UsageError("`seeds` is empty. Give a count, or at least one seed.")
    return [count("a seed", seed, low=0) for seed in seeds]


@contextmanager
def _seeded_run(seed: int) -> Iterator[None]:
    """Seed one run. Under DDP, Lightning seeds each fit and its sampler anew from an environment variable."""
    earlier = os.environ.get(_GLOBAL_SEED)
    os.environ[_GLOBAL_SEED] = str(seed % 2**32)
    try:
        with seeded(seed):
            yield
    finally:
        del os.environ[_GLOBAL_SEED]
        if earlier is not None:
            os.environ[_GLOBAL_SEED] = earlier


def _forks(trainer: Trainer) -> bool:
    """Return whether each fit forks this process, as DDP does in a notebook."""
    launcher = trainer.strategy.launcher
    return launcher is not None and launcher.is_interactive_compatible


def _start_processes(trainer: Trainer) -> None:
    """Connect the processes that each run the user's script, as the first fit would, since they must agree before it.

    The launchers that spawn or fork for each fit have no cluster environment. This process is then alone outside a fit.
    """
    launcher = trainer.strategy.launcher
    if launcher is None or not hasattr(launcher, "cluster_environment"):
        return
    # The warning says that this process goes on alone, which a fit cannot.
    with warnings.catch_warnings(action="ignore"):
        is_alone = _are_connected(trainer) and not all_ranks_came(trainer, nn.Identity())
    if is_alone:
        raise UsageError(
            "`make_trainer` gives a Trainer for several processes, and not all of them have called "
            "`compare_focus`. Call it in every process, after `trainer.strategy.barrier()` if "
            "some come much later, or make a Trainer with `devices=1`."
        )
    launcher.launch(trainer.strategy.setup_environment, trainer=trainer)


def _stored_run(path: Path, trainer: Trainer) -> TrainedRun | None:
    """Return the run that rank 0 has kept, in every process. The others may not see its disk."""
    stored = None
    with ranks.failing_together(trainer) if _are_connected(trainer) else nullcontext():
        if trainer.is_global_zero:
            stored = TrainedRun.load(check_output(path))
    return trainer.strategy.broadcast(stored)


def _are_connected(trainer: Trainer) -> bool:
    return trainer.world_size > 1 and torch.distributed.is_initialized()


def _checked_against_data(
    objective: BoundObjective, model: nn.Module, data: Wrapper, trainer: Trainer
) -> BoundObjective:
    """Before any training, refuse validation data that cannot be scored. Return the objective with the class sizes."""
    source = Source(data)
    checker = trainer
    if _forks(trainer):  # CUDA must stay untouched
        checker = type(trainer)(accelerator="cpu", logger=False, enable_checkpointing=False)
    runner = Runner(model, source, checker)
    with seeded(SPLIT_SEED), runner, torch.no_grad():
        source.prepare()
        trainer.strategy.barrier()  # one process may still be writing the files
        set_up_split(source, "val")
        loader = source.loader("val")
        batch = None if loader is None else next(iter(whole_loader(loader)), None)
        if batch is None:
            raise UsageError(
                "`compare_focus` ranks the runs on validation data. Give the DataModule a "
                "`val_dataloader`."
            )
        focusing_of(source.data).focused_batch(runner.transferred(batch))
        if is_indexed(loader):
            rows = loaded_marks(source, loader, "val")
            learned = Learned(nn.Identity(), source, training_loader(source), has_fixed_split=True)
            size = len(rows.contents)
            _, held_out = rows_to_score(learned.leaks(rows, size, 0), size)
            refuse_training_rows(held_out)
        # A stream of unknown length is not counted, since it may be endless or be used up.
        if objective.facts.train_counts is None and sized_len(source.loader("train")):
            with suppress(UsageError):
                runner.task_of(loader)
                return bind(objective, train_counts=training_counts(runner))
    return objective


class _Makers:
    """Calls the user's two functions, and sees to it that no run inherits from the one before."""

    def __init__(self, make_model: Any, make_trainer: Any) -> None:
        for name, make in (("make_model", make_model), ("make_trainer", make_trainer)):
            if isinstance(make, nn.Module) or not callable(make):
                raise UsageError(
                    f"`{name}` must be a function that makes a new one for each run, such as a "
                    "lambda."
                )
        self._make_model = make_model
        self._make_trainer = make_trainer
        # The objects are held, so that their ids are not given to others.
        self._last_parts: dict[int, Any] = {}
        self._first_buffers: dict[nn.Module, dict[str, Tensor]] = {}

    def make(self) -> tuple[LightningModule, Trainer]:
        model = self._make_model()
        trainer = self._make_trainer()
        _check_type("make_trainer", trainer, Trainer)
        _check_type("make_model", model, LightningModule)
        require_whole_weights(trainer, "`compare_focus`")
        self._refuse_shared_state(model, trainer)
        if any(isinstance(callback, AlphaScheduler) for callback in callbacks_of(trainer)):
            raise UsageError(
                "Each run brings its own AlphaScheduler. Leave it out of `make_trainer`."
            )
        self._reset_shared_buffers(model)
        return model, trainer

    def _refuse_shared_state(self, model: nn.Module, trainer: Trainer) -> None:
        callbacks = [
            callback
            for callback in callbacks_of(trainer)
            if isinstance(callback, (*both(EarlyStopping), *both(ModelCheckpoint)))
        ]
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        if any(id(part) in self._last_parts for part in (trainer, *callbacks, *trained)):
            raise UsageError(
                "Two runs would share weights, a Trainer or its callbacks, so the second would go "
                "on from the first. Build the whole network inside `make_model` (or use "
                "`copy.deepcopy`), and the callbacks inside `make_trainer`."
            )
        self._last_parts = {id(part): part for part in (trainer, *callbacks, *model.parameters())}

    def _reset_shared_buffers(self, model: nn.Module) -> None:
        """Give a frozen backbone that the runs share the buffers, such as BatchNorm statistics, that it first had."""
        earlier = self._first_buffers
        self._first_buffers = {}
        for module in model.modules():
            for name, buffer in earlier.get(module, {}).items():
                setattr(module, name, buffer)
            self._first_buffers[module] = {
                name: buffer.clone()
                for name, buffer in module.named_buffers(recurse=False)
                if not nn.parameter.is_lazy(buffer)
            }


def _check_type(maker: str, made: Any, kind: type) -> None:
    # A compiled LightningModule is only an nn.Module.
    if not isinstance(made, nn.Module if kind is LightningModule else both(kind)):
        raise UsageError(
            f"`{maker}` must return a {kind.__name__}, but gave a {type(made).__name__}."
        )
