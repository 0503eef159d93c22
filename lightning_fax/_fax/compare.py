"""Whole training runs side by side: plain, always focused, the paper's mixing, swapping and mirroring."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lightning_fax._comparison import Comparison, Trial, compared
from lightning_fax._core import draws
from lightning_fax._core.checks import UsageError, choice, count
from lightning_fax._core.files import AnyPath, check_output
from lightning_fax._fax import expansion, monitor
from lightning_fax._fax.callback import AlphaScheduler
from lightning_fax._fax.finished import Finished, described, fingerprint, summary
from lightning_fax._fax.focusing import seeded
from lightning_fax._fax.views import Scored, checked, scored
from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._lightning.splits import setup_keeping_split
from lightning_fax._lightning.trainer import callbacks_of
from lightning_fax._lightning.wrapper import Wrapper, unwrapped
from lightning_fax._reports import Scores, score
from lightning_fax._scoring.groups import numbered, with_group_names
from lightning_fax._scoring.runner import running, whole_loader
from lightning_fax.focus import Swapped
from lightning_fax.focus._combined import without_swapping
from lightning_fax.objectives import Objective
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.schedules import Constant, Linear

_VIEWS = {"swapped": "says nothing of the class", "full": "stays as informative as it is in this data"}
_OPTIONS = ("focus", "strategy", "mirror_scale", "schedule")
_SPLIT_SEED = 0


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
    """Train a new model in each of several ways, and rank them on the swapped view of the validation data.

    Each run is scored with the weights that its fit ends with. ``apply`` loads those of the first seed into a model.

    Args:
        make_model: Returns a new, untrained LightningModule.
        datamodule: A ``FaXDataModule`` whose ``focus`` hides the shortcut. Its ``strategy`` is not used. A
            ``SelMixDataModule`` around it adds its groups and class names.
        objective: An ``Objective``, its name or a function.
        runs: Some of "plain", "focused" (alpha 0), "mixing" (the paper's, with a linear alpha), "swapping" and
            "mirroring" (both at alpha 0). By default, all.
        make_trainer: Returns a new Trainer with no ``AlphaScheduler``. Its callbacks may monitor ``fax/swapped``.
        seeds: How many times to train each run, or the seeds themselves. Their predictions are pooled.
        extra_runs: Your own runs by name, each a dict with any of ``focus``, ``strategy``, ``mirror_scale`` and
            ``schedule``. The defaults are the wrapper's focus and scale, "mix" and ``Constant(0)``.
        view: The view that picks the best: "swapped", or "full" if the removed part will stay informative.
        folder: Where to keep finished runs, so that a later call skips them. By default they lie in the Trainer's
            ``default_root_dir`` until the comparison is complete, so that only an interrupted one goes on.
    """
    data, resolved, view = checked(datamodule), as_objective(objective), choice("view", view, _VIEWS)
    data.focusing.require_views("`compare_focus`")
    plans, makers = _plans(datamodule, runs, extra_runs or {}), _Makers(make_model, make_trainer)
    chosen = [count("a seed", s, low=0) for s in seeds] if isinstance(seeds, Sequence) else range(count("seeds", seeds))
    if not chosen:
        raise UsageError("`seeds` is empty. Give a count, or at least one seed.")
    found: dict[str, list[Finished]] = {name: [] for name in plans}
    paths: list[Path] = []
    reused = 0
    for seed in chosen:
        for name, plan in plans.items():
            with seeded(seed):
                model, trainer = makers.made()
                path = (
                    _folder(folder, trainer) / f"run-{plan.fingerprint(model, trainer, datamodule, resolved, seed)}.pt"
                )
                if path.exists():
                    run, reused = Finished.load(path), reused + 1
                else:
                    check_output(path)
                    rank_zero_info(f"Run {len(paths) + 1} of {len(plans) * len(chosen)}: {name}, seed {seed}")
                    run = plan.run(model, trainer, datamodule, resolved)
                    if trainer.is_global_zero:
                        run.save(path)
            if found[name]:
                run.state_dict.clear()
            found[name].append(run)
            paths.append(path)
    comparison = _compared(found, resolved, view, reused)
    if folder is None and trainer.is_global_zero:
        for path in paths:
            path.unlink(missing_ok=True)
        if not any(path.parent.iterdir()):
            path.parent.rmdir()
    trainer.strategy.barrier()  # so that every rank finds the same files in a later call
    return comparison


class _OneSplit(FaXDataModule):
    """Every run, with any seed, gets the same samples from a ``setup`` that splits them at random."""

    def set_up_base(self, stage: str) -> None:
        with seeded(_SPLIT_SEED):
            self.base.setup(stage)

    _setup_base = set_up_base


@dataclass(frozen=True)
class _Plan:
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
            batches = summary([batch, focused, checked(scoring).focusing.focused_batch(batch)])
        sizes = [_size(part) for held in (training, loader) for part in (held, getattr(held, "dataset", None))]
        grouping = [getattr(scoring.batch_layout, name) for name in ("class_names", "group_keys", "group_names")]
        alphas = [float(self.schedule(step / 100)) for step in range(101)]
        focuses = described([own.focus, checked(scoring).focusing.focus], objects=True)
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
        seconds, focusing = time.perf_counter() - start, checked(scoring).focusing
        if trainer.interrupted:
            raise KeyboardInterrupt
        with running(model, trainer, scoring) as runner:
            loader = whole_loader(scoring.val_dataloader())
            views = {name: scored(runner, focusing, loader, objective, name) for name in _VIEWS}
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
        return monitor.SwappedScore(objective, self._scoring, checked(self._scoring).focusing)


class _Makers:
    """Calls the user's two functions, and sees to it that no run inherits from the one before."""

    def __init__(self, make_model: Any, make_trainer: Any) -> None:
        for name, make in (("make_model", make_model), ("make_trainer", make_trainer)):
            if isinstance(make, nn.Module) or not callable(make):
                raise UsageError(f"`{name}` must be a function that makes a new one for each run, such as a lambda.")
        self._make_model, self._make_trainer = make_model, make_trainer
        self._earlier: list[Any] = []

    def made(self) -> tuple[LightningModule, Trainer]:
        model, trainer = self._make_model(), self._make_trainer()
        if not isinstance(trainer, Trainer):
            raise UsageError(f"`make_trainer` must return a Trainer, but gave a {type(trainer).__name__}.")
        if not isinstance(model, nn.Module):
            raise UsageError(f"`make_model` must return a LightningModule, but gave a {type(model).__name__}.")
        keepers = [kept for kept in callbacks_of(trainer) if isinstance(kept, EarlyStopping | ModelCheckpoint)]
        parts = [trainer, *keepers, *(weight for weight in model.parameters() if weight.requires_grad)]
        if {*map(id, parts)} & {*map(id, self._earlier)}:
            raise UsageError(
                "Two runs would share weights, a Trainer or its callbacks, so the second would go on from the first. "
                "Build the whole network inside `make_model` (or use `copy.deepcopy`), and the callbacks inside "
                "`make_trainer`."
            )
        if any(isinstance(callback, AlphaScheduler) for callback in callbacks_of(trainer)):
            raise UsageError("Each run brings its own AlphaScheduler. Leave it out of `make_trainer`.")
        self._earlier = parts
        return model, trainer  # type: ignore[return-value]


def _plans(data: Wrapper, runs: Sequence[str] | None, extra: Mapping[str, Any]) -> dict[str, _Plan]:
    own, layout = checked(data).focusing, data.batch_layout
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
        plans[str(name)] = _Plan(str(name), wrapped, schedule)
    return plans


def _compared(found: Mapping[str, list[Finished]], objective: Objective, view: str, reused: int) -> Comparison:
    first, other = next(iter(found.values()))[0], next(name for name in _VIEWS if name != view)
    if not all(torch.equal(run.cells, first.cells) for runs in found.values() for run in runs):
        raise UsageError("The runs met different validation samples. Seed the split, and use no `drop_last` on it.")
    bound = objective.bind(class_names=first.class_names)

    def pooled(runs: list[Finished], key: str) -> Scores:
        counts = torch.stack([run.counts[key] for run in runs]).sum(0)
        return score(with_group_names(bound, runs[0].group_names[key]), counts)

    trials = {
        name: Trial(
            torch.stack([run.predicted[view] for run in runs]),
            sum(run.seconds for run in runs) / len(runs),
            test=pooled(runs, "test") if all("test" in run.counts for run in runs) else None,
            views={other: pooled(runs, other)},
        )
        for name, runs in found.items()
    }
    rival = max(trials, key=lambda name: (-trials[name].views[other].violation, trials[name].views[other].value))
    notes = [
        f"The {view} score counts where what the focus removes {_VIEWS[view]}. Where it {_VIEWS[other]}, go by the "
        f"{other} score, on which {rival} leads."
    ]
    if len(next(iter(found.values()))) == 1:
        notes.append("Each run had one seed, so the intervals leave out the luck of training. `seeds=3` includes it.")
    if reused:
        notes.append(
            f"{reused} finished run(s) came from an earlier call. If your code has changed, delete its folder."
        )

    def apply(model: nn.Module, name: str) -> None:
        weights, own = found[name][0].state_dict, model.state_dict()
        built = [key for key, value in own.items() if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)]
        if own.keys() != weights.keys() or any(own[key].shape != weights[key].shape for key in built):
            raise UsageError("This model's weights differ in name or shape from the run's. Pass `make_model()`.")
        model.load_state_dict(weights)

    size, names = first.counts[view].shape[-1], first.group_names[view]
    grouped: dict[str, Any] = {"groups": first.cells // size, "num_groups": len(names)} if names else {}
    bound, labels = with_group_names(bound, names), first.cells % size
    return compared(bound, trials, labels, size, view=view, notes=notes, apply=apply, **grouped)


def _folder(folder: AnyPath | None, trainer: Trainer) -> Path:
    root = "" if "://" in trainer.default_root_dir else trainer.default_root_dir
    return Path(root, "compare_focus") if folder is None else Path(folder).expanduser()


def _size(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
