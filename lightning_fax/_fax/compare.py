"""Whole training runs side by side: plain, always focused, the paper's mixing, swapping and mirroring."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from lightning_fax._analysis.comparison import Comparison
from lightning_fax._analysis.ranking import Trial, build_comparison
from lightning_fax._analysis.reports import Scores, score
from lightning_fax._core.checks import UsageError, choice, count
from lightning_fax._core.files import AnyPath, check_output
from lightning_fax._fax.callback import AlphaScheduler
from lightning_fax._fax.finished import Finished
from lightning_fax._fax.focusing import seeded
from lightning_fax._fax.runs import RANKED_VIEWS, run_plans
from lightning_fax._fax.views import fax_wrapper
from lightning_fax._lightning.trainer import callbacks_of
from lightning_fax._lightning.wrapper import Wrapper
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import with_group_names
from lightning_fax.objectives._constrained import as_objective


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
    data, resolved, view = fax_wrapper(datamodule), as_objective(objective), choice("view", view, RANKED_VIEWS)
    data.focusing.require_views("`compare_focus`")
    plans, makers = run_plans(datamodule, runs, extra_runs or {}), _Makers(make_model, make_trainer)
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


def _compared(found: Mapping[str, list[Finished]], objective: Objective, view: str, reused: int) -> Comparison:
    first, other = next(iter(found.values()))[0], next(name for name in RANKED_VIEWS if name != view)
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
        f"The {view} score counts where what the focus removes {RANKED_VIEWS[view]}. Where it {RANKED_VIEWS[other]}, "
        f"go by the {other} score, on which {rival} leads."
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
    return build_comparison(bound, trials, labels, size, view=view, notes=notes, apply=apply, **grouped)


def _folder(folder: AnyPath | None, trainer: Trainer) -> Path:
    root = "" if "://" in trainer.default_root_dir else trainer.default_root_dir
    return Path(root, "compare_focus") if folder is None else Path(folder).expanduser()
