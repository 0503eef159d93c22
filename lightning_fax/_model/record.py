"""What a model was trained with and tuned on, so that a later step neither undoes it nor scores those rows.

The record is an attribute of the model, which copies carry along. Pickles and checkpoints hold it as plain values.
"""

import atexit
import multiprocessing
import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_fax._data.source import Source
from lightning_fax._model.tunings import Tuning, in_effect
from lightning_fax._stored import migrated, stamped
from lightning_fax.focus._focusing import Focusing

_KEY = "lightning_fax"
_ATTRIBUTE = "_lightning_fax_record"
_HANDED = "lightning-fax-record-{}-"  # with the id of the process that a file is for
_SAMPLED = 64  # values of each tensor that go into a fingerprint


@dataclass(frozen=True)
class Record:
    """What is known of a model's training.

    Attributes:
        focusing: The focus that FaX trained it with.
        lost_focus: The name of such a focus that could not be rebuilt from plain values, as a lambda cannot.
        tunings: What ``apply`` and SelMix did to its head, in their order.
    """

    focusing: Focusing | None = None
    lost_focus: str | None = None
    tunings: tuple[Tuning, ...] = ()

    @property
    def is_empty(self) -> bool:
        return self.focusing is None and self.lost_focus is None and not self.tunings

    @property
    def focus_name(self) -> str | None:
        return self.focusing.to_dict()["name"] if self.focusing else self.lost_focus

    def to_dict(self) -> dict[str, Any]:
        focusing = self.focusing and self.focusing.to_dict()
        tunings = [tuning.to_dict() for tuning in self.tunings]
        return stamped({"focusing": focusing, "lost_focus": self.lost_focus, "tunings": tunings})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Record":
        state = migrated("Record", stored)
        tunings = tuple(map(Tuning.from_dict, state["tunings"]))
        if state["focusing"] is None:
            return cls(None, state["lost_focus"], tunings)
        focusing = Focusing.from_dict(state["focusing"])
        return cls(focusing, None if focusing else state["focusing"]["name"], tunings)

    def __deepcopy__(self, memo: Any) -> "Record":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled model must open without this package, and a focus may not pickle at all.
        return dict, (self.to_dict(),)


_recorded_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# `load_from_checkpoint` calls no hook of ours, so a model that it gives is known by its weights.
_saved: dict[int, Record] = {}
# Other models may start from the same weights, which no focus has changed yet.
_starting_weights: set[int] = set()


def of(model: nn.Module) -> Record:
    """Return the record of a model, of another module around the same network, or of its weights."""
    for module in _holders(model):
        found = vars(module)[_ATTRIBUTE]
        return found if isinstance(found, Record) else Record.from_dict(found)
    _take_handed_over()
    found = _saved.get(fingerprint(model)) if _saved else None
    if found is not None:
        _remember(model, found)  # the next step may change the weights
    return found or Record()


def remember_focus(model: nn.Module, focusing: Any) -> None:
    """Record the ``Focusing`` that a model is trained with, if it hides a shortcut."""
    if not focusing.hides_shortcut:
        return
    earlier = of(model)
    if earlier.focusing is None and earlier.lost_focus is None:
        _starting_weights.add(fingerprint(model))
    _remember(model, replace(earlier, focusing=focusing, lost_focus=None))


def tunings_of(model: nn.Module) -> tuple[Tuning, ...]:
    """Return the changes to the model's head that its weights still show."""
    own = in_effect(of(model).tunings, model)
    # The model may have had a record before it took these weights from a file or a spawned fit.
    _take_handed_over()
    saved = _saved.get(fingerprint(model)) if _saved else None
    return max(own, in_effect(saved.tunings if saved else (), model), key=len)


def remember_tunings(model: nn.Module, earlier: Sequence[Tuning], latest: Tuning | None) -> None:
    """Record the changes that have led to the model's head."""
    known = of(model)
    tunings = (*earlier, latest) if latest else tuple(earlier)
    if tunings or known.tunings:
        for module in (model, *_holders(model)):
            _remember(module, replace(known, tunings=tunings))
        note_weights(model)


def note_weights(model: nn.Module, weights: Mapping[str, Any] | None = None) -> None:
    """Let any model of this process that loads these weights, by default the model's own, have its record."""
    record = of(model)
    if record.is_empty:
        return
    key = fingerprint(model, weights)
    if key not in _starting_weights:
        _saved[key] = record


def save(model: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Put the model's record into a checkpoint, if it has one."""
    record = of(model)
    if not record.is_empty:
        checkpoint[_KEY] = record.to_dict()
        note_weights(model, checkpoint["state_dict"])


def load(model: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    """Give the model the record of a checkpoint whose weights it takes, in place of its own."""
    vars(model).pop(_ATTRIBUTE, None)
    if _KEY in checkpoint:
        # The focus itself is better than its plain values, which may not be enough to rebuild it.
        known = _saved.get(fingerprint(model, checkpoint["state_dict"]))
        _remember(model, known or Record.from_dict(checkpoint[_KEY]))


def hand_over(trainer: Trainer, model: nn.Module) -> None:
    """At the end of a fit, note its weights. A spawned fit does so for its parent too, which gets only those."""
    note_weights(model)
    parent = multiprocessing.parent_process()
    record = of(model)
    if parent and trainer.strategy.launcher and trainer.is_global_zero and not record.is_empty:
        descriptor, _ = tempfile.mkstemp(prefix=_HANDED.format(parent.pid))
        with open(descriptor, "wb") as file:
            torch.save({fingerprint(model): record.to_dict()}, file)


def focus_for(model: nn.Module, source: Source) -> str | None:
    """Give the data the model's focus, unless it has its own. Return why the head must not be trained, if so."""
    if source.focusing is not None:
        return None
    record = of(model)
    if record.focusing is not None:
        layout = record.focusing.layout.with_options(**source.layout.given_keys)
        source.focusing = replace(record.focusing, layout=layout)
    if record.lost_focus is None:
        return None
    return (
        f"The model was trained with the focus {record.lost_focus}, which a checkpoint cannot "
        "hold, and a head that is trained without it would learn the shortcut again. Pass "
        "`FaXDataModule(data, focus=...)` as the data."
    )


def fingerprint(model: nn.Module, weights: Mapping[str, Any] | None = None) -> int:
    """Return a number that tells one training from another, for the model's parameters or their values in ``weights``.

    Buffers are left out, since they differ between ranks. ``state_dict`` is not called, since it may be a collective.
    """
    values = []
    for name, parameter in model.named_parameters():
        tensor = (weights or {}).get(name, parameter)
        is_plain = type(tensor) in (Tensor, nn.Parameter) and not (
            tensor.is_sparse or tensor.is_meta
        )
        if is_plain and tensor.is_floating_point():
            spread = tensor.detach().flatten()[:: 1 + tensor.numel() // _SAMPLED]
            values += spread.float().nan_to_num().tolist()
    return hash(tuple(values))


@atexit.register  # so that no file is left behind
def _take_handed_over() -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{_HANDED.format(os.getpid())}*"):
        # It may be damaged or another user's, from an earlier process with the same id.
        with suppress(Exception):
            for weights, stored in torch.load(path, "cpu", weights_only=True).items():
                _saved[weights] = Record.from_dict(stored)
            path.unlink()


def _holders(model: nn.Module) -> list[nn.Module]:
    """Return the modules that have a record: the model and its parts first, and then others around its network."""
    owners = [owner for owner in _recorded_models if _share_a_network(model, owner)]
    return [module for module in (*model.modules(), *owners) if _ATTRIBUTE in vars(module)]


def _share_a_network(model: nn.Module, other: nn.Module) -> bool:
    fewer, more = sorted((set(model.parameters()), set(other.parameters())), key=len)
    return bool(fewer) and fewer <= more


def _remember(model: nn.Module, record: Record) -> None:
    vars(model)[_ATTRIBUTE] = record
    _recorded_models.add(model)
