"""Whole training runs side by side: plain, always focused, the paper's mixing, swapping and mirroring."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.ranking import Trial, build_comparison
from lightning_fax._data.groups import numbered
from lightning_fax._data.outputs import unit_numbers
from lightning_fax._data.splits import ignored_note
from lightning_fax._data.wrapper import Wrapper, refuse_old_namespace
from lightning_fax._fax.callback import AlphaScheduler
from lightning_fax._fax.monitor import require_whole_weights
from lightning_fax._fax.runs import RANKED_VIEWS, RunScores, run_plans
from lightning_fax._fax.stored_runs import TrainedRun
from lightning_fax._fax.views import Scored, fax_wrapper
from lightning_fax._scoring.ordering import rank_key
from lightning_fax._scoring.scores import Scores, score_rows
from lightning_fax._util.checks import UsageError, choice, count
from lightning_fax._util.files import AnyPath, check_output
from lightning_fax._util.seeding import seeded
from lightning_fax._util.trainer import callbacks_of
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
    """Train a new model in each of several ways, and rank them by a validation score that the shortcut cannot help.

    That score is taken on the swapped view, in which each validation sample has the removed part of another. Each run
    is scored with the weights that its fit ends with.

    Args:
        make_model: Returns a new, untrained LightningModule.
        datamodule: A ``FaXDataModule`` whose ``focus`` hides the shortcut. Its ``strategy`` is not used. A
            ``SelMixDataModule`` around it adds its groups, class names and ``keep_together``.
        objective: An ``Objective``, its name or a function.
        runs: Some of "plain", "focused" (alpha 0), "mixing" (the paper's, with a linear alpha), "swapping" and
            "mirroring" (both at alpha 0). By default, all.
        make_trainer: Returns a new Trainer with no ``AlphaScheduler``. Its callbacks may monitor ``fax/swapped``.
        seeds: How many times to train each run, or the seeds themselves. Their predictions are pooled.
        extra_runs: Your own runs by name, each a dict with any of ``focus``, ``strategy``, ``mirror_scale`` and
            ``schedule``. The defaults are the wrapper's focus and scale, "mix" and ``Constant(0)``.
        view: The view that picks the best: "swapped", or "full" if the removed part will stay informative.
        folder: Where to keep the trained weights, so that a later call only scores them again. By default they lie in
            the Trainer's ``default_root_dir`` until the comparison is complete, so that an interrupted one can go on.

    Returns:
        A ``Comparison`` with one row for each run. Its ``apply`` loads the weights of a run's first seed into a model.

    Raises:
        ValueError: If there is no validation data, the focus changes the targets, two runs would share trainable
            weights or a Trainer, or the Trainer's strategy splits the weights between processes.

    Examples:
        >>> from lightning_fax import FaXDataModule, focus
        >>> from lightning_fax.recipes import Classifier
        >>> inputs = torch.randn(200, 4)
        >>> samples = torch.utils.data.TensorDataset(inputs, (inputs[:, 1] > 0).long())
        >>> data = FaXDataModule.from_datasets(samples, samples, batch_size=50, focus=focus.Hide(columns=0))
        >>> def make_trainer():
        ...     return Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False,
        ...                    enable_model_summary=False)
        >>> def make_model():
        ...     return Classifier(nn.Linear(4, 2))
        >>> comparison = compare_focus(make_model, data, runs=["plain", "swapping"], make_trainer=make_trainer)
        >>> list(comparison.validation)
        ['plain', 'swapping']
    """
    data, resolved, view = (
        fax_wrapper(datamodule),
        as_objective(objective),
        choice("view", view, RANKED_VIEWS),
    )
    data.focusing.require_views("`compare_focus`")
    plans, makers = (
        run_plans(datamodule, runs, extra_runs or {}),
        _Makers(make_model, make_trainer),
    )
    chosen = (
        [count("a seed", s, low=0) for s in seeds]
        if isinstance(seeds, Sequence)
        else range(count("seeds", seeds))
    )
    if not chosen:
        raise UsageError("`seeds` is empty. Give a count, or at least one seed.")
    found: dict[str, list[RunScores]] = {name: [] for name in plans}
    seconds = dict.fromkeys(plans, 0.0)
    weights: dict[str, dict[str, Any]] = {}
    paths: list[Path] = []
    reused = 0
    for seed in chosen:
        for name, plan in plans.items():
            with seeded(seed):
                model, trainer = makers.make()
                path = (
                    _folder(folder, trainer)
                    / f"run-{plan.fingerprint(model, trainer, resolved, seed)}.pt"
                )
                if not paths:
                    counted = plan.with_train_counts(model, trainer, resolved)
                if run := TrainedRun.load(path):
                    plan.set_up(model, trainer)
                    plan.load(model, trainer, run.state_dict)
                    reused += path not in paths
                else:
                    check_output(path)
                    rank_zero_info(
                        f"Run {len(paths) + 1} of {len(plans) * len(chosen)}: {name}, seed {seed}"
                    )
                    run = plan.train(model, trainer, counted)
                    if trainer.is_global_zero:
                        run.save(path)
                    trainer.strategy.barrier()
                found[name].append(plan.score(model, trainer, counted))
            weights.setdefault(name, run.state_dict)
            seconds[name] += run.seconds / len(chosen)
            paths.append(path)

    def apply(model: nn.Module, name: str) -> None:
        plans[name].load(model, trainer, weights[name])

    comparison = replace(_ranked(found, seconds, counted, view, reused), _apply=apply)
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
                raise UsageError(
                    f"`{name}` must be a function that makes a new one for each run, such as a lambda."
                )
        self._make_model, self._make_trainer = make_model, make_trainer
        self._earlier: list[Any] = []
        self._first_buffers: dict[nn.Module, dict[str, Tensor]] = {}

    def make(self) -> tuple[LightningModule, Trainer]:
        model, trainer = self._make_model(), self._make_trainer()
        for name, made, kind in (
            ("make_trainer", trainer, Trainer),
            ("make_model", model, nn.Module),
        ):
            refuse_old_namespace(made)
            if not isinstance(made, kind):
                wanted = "Trainer" if kind is Trainer else "LightningModule"
                raise UsageError(
                    f"`{name}` must return a {wanted}, but gave a {type(made).__name__}."
                )
        require_whole_weights(trainer, "`compare_focus`")
        stateful = [
            found
            for found in callbacks_of(trainer)
            if isinstance(found, EarlyStopping | ModelCheckpoint)
        ]
        parts = [trainer, *stateful, *model.parameters()]
        if {id(part) for part in parts if getattr(part, "requires_grad", True)} & {
            *map(id, self._earlier)
        }:
            raise UsageError(
                "Two runs would share weights, a Trainer or its callbacks, so the second would go on from the first. "
                "Build the whole network inside `make_model` (or use `copy.deepcopy`), and the callbacks inside "
                "`make_trainer`."
            )
        if any(isinstance(callback, AlphaScheduler) for callback in callbacks_of(trainer)):
            raise UsageError(
                "Each run brings its own AlphaScheduler. Leave it out of `make_trainer`."
            )
        self._earlier = parts
        self._reset_shared_buffers(model)
        return model, trainer

    def _reset_shared_buffers(self, model: nn.Module) -> None:
        """Runs may share a frozen backbone. Each gets its buffers, such as BatchNorm statistics, as the first did."""
        earlier, self._first_buffers = self._first_buffers, {}
        for module in model.modules():
            for name, buffer in earlier.get(module, {}).items():
                setattr(module, name, buffer)
            buffers = module.named_buffers(recurse=False)
            self._first_buffers[module] = {
                name: b.clone() for name, b in buffers if not nn.parameter.is_lazy(b)
            }


class _Pooled(NamedTuple):
    """The rows of one view, and each run's predictions of them, with one row of predictions for each seed."""

    objective: Objective
    labels: Tensor
    num_classes: int
    options: dict[str, Any]
    predictions: dict[str, Tensor]

    @classmethod
    def of(
        cls, found: Mapping[str, list[RunScores]], view: str, objective: Objective
    ) -> "_Pooled":
        seeds = {
            name: [_sorted_rows(run.views[view]) for run in runs] for name, runs in found.items()
        }
        first, rows = (
            next(iter(found.values()))[0].views[view].scores,
            next(iter(seeds.values()))[0][0],
        )
        if any(other != rows for runs in seeds.values() for other, _ in runs):
            raise UsageError(
                f"The runs met different {'test' if view == 'test' else 'validation'} samples. Seed the split, and "
                "use no `drop_last` on it."
            )
        labels, groups, units = zip(*rows, strict=True)
        options: dict[str, Any] = {"units": unit_numbers(list(units)) if any(units) else None}
        if first.group_names:
            options |= {
                "groups": numbered(groups, first.group_names),
                "num_groups": len(first.group_names),
            }
        objective = with_group_names(
            objective.bind(class_names=first.class_names), first.group_names
        )
        predictions = {
            name: torch.stack([predicted for _, predicted in runs]) for name, runs in seeds.items()
        }
        return cls(objective, torch.tensor(labels), len(first.confusion), options, predictions)

    def scores(self, name: str) -> Scores:
        return score_rows(
            self.objective, self.labels, self.predictions[name], self.num_classes, **self.options
        )


def _sorted_rows(found: Scored) -> tuple[list[tuple[int, str, str]], Tensor]:
    """Return each row's label, group and ``keep_together`` value, and its prediction. A loader may shuffle them."""
    blank = [""] * len(found.labels)
    units = blank if found.units is None else map(repr, found.units)
    rows = list(zip(found.labels.tolist(), found.groups or blank, units, strict=True))
    order = sorted(range(len(rows)), key=rows.__getitem__)
    return [rows[place] for place in order], found.predicted[order]


def _ranked(
    found: Mapping[str, list[RunScores]],
    seconds: Mapping[str, float],
    objective: Objective,
    view: str,
    reused: int,
) -> Comparison:
    runs, other = (
        [run for seeds in found.values() for run in seeds],
        "full" if view == "swapped" else "swapped",
    )
    ranked, second = (_Pooled.of(found, name, objective) for name in (view, other))
    test = (
        _Pooled.of(found, "test", objective) if all("test" in run.views for run in runs) else None
    )
    trials = {
        name: Trial(
            predicted,
            seconds[name],
            test.scores(name) if test else None,
            views={other: second.scores(name)},
        )
        for name, predicted in ranked.predictions.items()
    }
    rival = max(trials, key=lambda name: rank_key(trials[name].views[other]))
    notes = [
        f"Use the {view} score if what the focus removes {RANKED_VIEWS[view]}. If it {RANKED_VIEWS[other]}, use the "
        f"{other} score, on which {rival} leads on the validation data.",
        *dict.fromkeys(note for run in runs for note in run.notes),
    ]
    for key, split in (("full", "validation"), ("test", "test")):
        if key in runs[0].views and runs[0].views[key].ignored:
            notes.append(ignored_note(runs[0].views[key].ignored, split))
    if len(runs) == len(found):
        notes.append(
            "Each run had one seed, so the intervals leave out the luck of training. `seeds=3` includes it."
        )
    if reused:
        notes.append(
            f"The weights of {reused} run(s) came from an earlier call, and were scored again. Settings are compared, "
            "but code is not: if yours has changed, delete the runs' folder."
        )
    comparison = build_comparison(
        ranked.objective,
        trials,
        ranked.labels,
        ranked.num_classes,
        view=view,
        notes=notes,
        **ranked.options,
    )
    best = comparison.best
    if (
        view == "swapped"
        and (full := trials[best].views["full"].value) < comparison.validation[best].value
    ):
        note = (
            f"On the validation data as it is, {best} scores only {full:.3f}. Swapped samples are artificial and can "
            "flatter a model, so expect no more than that."
        )
        estimate = None if comparison.estimate is None else min(comparison.estimate, full)
        return replace(comparison, estimate=estimate, notes=(*comparison.notes, note))
    return comparison


def _folder(folder: AnyPath | None, trainer: Trainer) -> Path:
    root = "" if "://" in trainer.default_root_dir else trainer.default_root_dir
    return Path(root, "compare_focus") if folder is None else Path(folder).expanduser()
