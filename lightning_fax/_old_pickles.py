"""Keep the pickles of earlier releases loading. Importing the package imports this module.

A pickle names the module of each class that it holds, so each module that has since moved is registered here under
its old name. The first release's callbacks and wrappers also kept their settings in other attributes. They are built
again from those settings as they are unpickled.
"""

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from lightning_fax._compare.comparison import Comparison
from lightning_fax._data.plain import FromDatasets, FromLoaders
from lightning_fax._data.position import Position
from lightning_fax._data.wrapper import _BaseState
from lightning_fax._fax.plan import AlphaPlan
from lightning_fax._fax.view_scores import ViewScores
from lightning_fax._scoring.metric import ObjectiveMetric
from lightning_fax._scoring.scores import Report, Scores
from lightning_fax.callbacks import AlphaScheduler, SelMixFineTune
from lightning_fax.data import FaXDataModule, SelMixDataModule

_State = dict[str, Any]

# A private class that is gone loads as a SimpleNamespace, so that its attributes can be read below.
_OLD_MODULES: dict[str, dict[str, type]] = {
    "_comparison": {"Comparison": Comparison},
    "_fax.leaning": {"ViewScores": ViewScores},
    "_metric": {"ObjectiveMetric": ObjectiveMetric},
    "_reports": {"Report": Report, "Scores": Scores},
    "_selmix.best": {"BestWeights": SimpleNamespace},
    "_selmix.logits": {"Caller": SimpleNamespace},
    "callbacks._alpha": {"AlphaScheduler": AlphaScheduler},
    "callbacks._best_checkpoint": {"BestCheckpoint": SimpleNamespace},
    "callbacks._selmix": {"SelMixFineTune": SelMixFineTune},
    "callbacks._training_steps": {"StepSettings": SimpleNamespace},
    "data._alpha_plan": {"AlphaPlan": AlphaPlan},
    "data._fax": {"FaXDataModule": FaXDataModule},
    "data._plain": {"FromDatasets": FromDatasets, "FromLoaders": FromLoaders},
    "data._position": {"Position": Position},
    "data._selmix": {"SelMixDataModule": SelMixDataModule},
    "data._training_set": {"PlainBatches": SimpleNamespace, "TrainingSet": SimpleNamespace},
    "data._wrapper": {"_BaseState": _BaseState},
}


def _rebuild_alpha_scheduler(scheduler: AlphaScheduler, state: _State) -> None:
    AlphaScheduler.__init__(
        scheduler, state["_schedule"]
    )  # the attributes that it had have kept their names


def _rebuild_fax_wrapper(wrapper: FaXDataModule, state: _State) -> None:
    options = {
        name: state.pop(f"_{name}")
        for name in ("focus", "focused", "strategy", "input_key", "drop_keys")
    }
    FaXDataModule.__init__(wrapper, state["base"], target_key=state.pop("_target_keys"), **options)


def _rebuild_selmix_wrapper(wrapper: SelMixDataModule, state: _State) -> None:
    keys = state.pop("_caller")
    SelMixDataModule.__init__(
        wrapper,
        state["base"],
        unlabeled=state.pop("_unlabeled"),
        labels=state.pop("_labels"),
        batch_size=state.pop("_rows"),
        steps_per_epoch=state.pop("_steps"),
        input_key=keys.input_key,
        target_key=keys.target_keys,
        class_names=state.pop("_names"),
    )


def _rebuild_selmix_callback(callback: SelMixFineTune, state: _State) -> None:
    options = {
        name: state.pop(f"_{name}")
        for name in ("init_from", "restore_best", "best_path", "forward", "verbose")
    }
    options |= vars(state.pop("_settings")) | vars(state.pop("_step_settings"))
    SelMixFineTune.__init__(callback, head=state.pop("_head_name"), **options)
    rounds, weights, position, checkpoint = map(
        state.pop, ("_rounds", "_weights", "_next", "_checkpoint")
    )
    if (
        rounds.report is not None
    ):  # it has run, and its result is loaded as that release's checkpoints are
        stored = {name: state.pop(f"_{name}") for name in ("seed", "first_epoch", "measured")}
        stored |= {"format_version": 1, "next_batch": [position.epoch, position.batch]}
        stored |= {"best_weights": weights.best, "live_weights": weights.live}
        callback.load_state_dict({**vars(rounds), **stored, "report": rounds.report.to_dict()})
        callback._handed_path = checkpoint.best_model_path if checkpoint else ""


def _rebuild_when_unpickled(
    kind: Any, rebuild: Callable[[Any, _State], None], *, lacking: str
) -> None:
    """Call ``rebuild`` for pickles without the attribute ``lacking``, which the second release added."""
    set_state: Any = getattr(
        kind, "__setstate__", lambda instance, state: instance.__dict__.update(state)
    )

    def upgrade_and_set_state(instance: Any, state: _State) -> None:
        if lacking not in state:
            state = dict(state)
            rebuild(instance, state)
        set_state(instance, {**vars(instance), **state})

    kind.__setstate__ = upgrade_and_set_state


for _name, _classes in _OLD_MODULES.items():
    _module = sys.modules[f"lightning_fax.{_name}"] = ModuleType(f"lightning_fax.{_name}")
    vars(_module).update(_classes)

_rebuild_when_unpickled(AlphaScheduler, _rebuild_alpha_scheduler, lacking="_objective")
_rebuild_when_unpickled(SelMixFineTune, _rebuild_selmix_callback, lacking="_offsets")
_rebuild_when_unpickled(FaXDataModule, _rebuild_fax_wrapper, lacking="batch_layout")
_rebuild_when_unpickled(SelMixDataModule, _rebuild_selmix_wrapper, lacking="batch_layout")
