"""Finding labels that are probably wrong, with a linear head that never saw the row that it judges."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit.findings import SuspectLabel
from lightning_fax._audit.reading import AuditData
from lightning_fax._compare.logistic import Solver, head_of_zeros
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.targets import FOLDS, Targets, dealing_order
from lightning_fax._model.head import Head

_FEWEST_ROWS = 40
_PENALTIES = (300.0, 30.0, 3.0)
_LIKELY_WRONG = 0.5
_FITTED_VALUES = 2_000_000  # the noise model is fitted to at most so many rows times classes
_ILLUSTRATED = 18  # the first suspects have examples


class Doubt(NamedTuple):
    """A row whose label is more likely wrong than right. The classes are numbered as ``Classes`` numbers them."""

    row: int
    given: int
    suggested: int
    given_probability: float
    suggested_probability: float
    priority: float  # higher for a likelier mistake


def check_labels(data: AuditData) -> list[SuspectLabel]:
    """Return the samples of all splits whose label is probably wrong, likeliest first."""
    places = [(split, row) for split in data.splits.values() for row in range(len(split.outputs))]
    if len(places) < _FEWEST_ROWS:
        data.notes.append(f"Labels were not checked, because that needs {_FEWEST_ROWS} samples.")
        return []
    if data.no_head:
        data.notes.append(
            f"Labels were checked from the logits alone, which finds fewer. {data.no_head}"
        )
    data.tried.append(
        f"Labels: {len(places):,} samples, each judged by a last layer that was fitted without it."
    )

    suspects = []
    for rank, doubt in enumerate(find_wrong_labels(_all_rows(data))):
        split, row = places[doubt.row]
        suspect = SuspectLabel(
            split=split.name,
            index=split.index[row],
            given=doubt.given,
            suggested=doubt.suggested,
            given_probability=doubt.given_probability,
            suggested_probability=doubt.suggested_probability,
            file=split.file(row),
            example=data.example(split, row) if rank < _ILLUSTRATED else None,
        )
        suspects.append(suspect)
    return suspects


def find_wrong_labels(rows: Outputs) -> list[Doubt]:
    """Return the doubts about the labels of rows with features, likeliest first.

    Heads are fitted out of fold, and a model of label noise then tells a wrong label from an unsure head.
    """
    search = rows.task.choose(one_class=_doubted_classes, tags=_doubted_tags)
    return sorted(search(rows), key=lambda doubt: -doubt.priority)


def _doubted_classes(rows: Outputs) -> list[Doubt]:
    """Judge each row's class, and do so once more with heads that give less weight to the doubtful rows."""
    folds = _Folds(rows, strata=rows.labels)
    penalty, _ = folds.best_penalty(on=[0])
    folds.heads.clear()  # so that every fold starts from zeros
    _, chance_wrong = _noise_model(folds.logits(penalty), rows.labels)
    folds.weights = (1 - chance_wrong).clamp_min(0.01)
    return _doubts(folds.logits(penalty), rows.labels)


def _doubted_tags(rows: Outputs) -> list[Doubt]:
    """Judge each label as a task with two classes, on the rows where it is known."""
    folds = _Folds(rows, strata=(rows.labels == 1).sum(1))
    _, logits = folds.best_penalty(on=range(FOLDS))
    doubts = []
    for label, flags in enumerate(rows.labels.T):
        known = (flags >= 0).nonzero()[:, 0]
        if len(known) == 0:
            continue
        classes = rows.task.num_classes + label, label  # for the flags 0 and 1
        two_logits = F.pad(logits[known, label, None], (1, 0))
        for row, given, suggested, *figures in _doubts(two_logits, flags[known].long()):
            doubts.append(Doubt(int(known[row]), classes[given], classes[suggested], *figures))
    return doubts


class _Folds:
    """Fits a head for each fold on the other folds. Each fit starts from that fold's last head."""

    def __init__(self, rows: Outputs, strata: Tensor) -> None:
        self.heads: dict[int, Head] = {}
        self.weights = torch.ones(len(rows))
        self._rows = rows
        self._folds = dealing_order(strata, rows.targets.units) % FOLDS
        self._solver = Solver(head_of_zeros(rows), rows)

    def logits(self, penalty: float, on: Sequence[int] = range(FOLDS)) -> Tensor:
        """Return each row's logits by the head that did not see it. Rows of folds other than ``on`` get zeros."""
        logits = torch.zeros(len(self._rows), self._rows.task.num_classes)
        for fold in on:
            is_held = self._folds == fold
            if is_held.any():
                others = self._rows, self.weights * ~is_held
                self.heads[fold] = self._solver.fit([others], penalty, self.heads.get(fold))
                logits[is_held] = self.heads[fold].logits(self._rows[is_held])
        return logits

    def best_penalty(self, on: Sequence[int]) -> tuple[float, Tensor]:
        """Return the penalty with the least loss on some folds, and its logits."""
        tried = ((penalty, self.logits(penalty, on)) for penalty in _PENALTIES)
        return min(tried, key=lambda trial: self._loss(trial[1]))

    def _loss(self, logits: Tensor) -> float:
        losses = self._rows.task.loss(logits, self._rows.labels)
        return float(losses.sum(dtype=torch.float64))


def _doubts(logits: Tensor, labels: Tensor) -> list[Doubt]:
    """Return a doubt for each row whose class is likely wrong, given its out-of-fold logits."""
    probabilities, chance_wrong = _noise_model(logits, labels)
    best, suggested = probabilities.max(1)
    given = probabilities.gather(1, labels[:, None])[:, 0]
    # The chance is 1 for many rows, which then go by how little their label is believed.
    priority = chance_wrong.double() - 1e-3 * given.double().log1p()
    is_doubted = (chance_wrong > _LIKELY_WRONG) & (suggested != labels)
    columns = torch.arange(len(labels)), labels, suggested, given, best, priority
    return list(map(Doubt, *(column[is_doubted].tolist() for column in columns)))


def _noise_model(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's probabilities of its true class, and the probability that its label is wrong.

    A label is taken to be either drawn from the head's calibrated probabilities, or a slip that has nothing to do with
    the sample. The calibration, the share of slips and their classes are fitted by maximum likelihood. So a model that
    is merely unsure casts no doubt on any label.
    """
    log_scale = torch.zeros(1, requires_grad=True)
    offsets = torch.zeros(logits.shape[1], requires_grad=True)
    slip_classes = torch.zeros(logits.shape[1], requires_grad=True)
    slip_odds = torch.tensor(-3.0, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [log_scale, offsets, slip_classes, slip_odds], max_iter=40, line_search_fn="strong_wolfe"
    )

    def log_chances(step: int) -> tuple[Tensor, Tensor, Tensor]:
        """For every ``step``-th row: of each true class, of a drawn label, and of a slipped one."""
        given = labels[::step]
        classes = (logits[::step] * log_scale.exp() + offsets).log_softmax(1)
        drawn = F.logsigmoid(-slip_odds) + classes.gather(1, given[:, None])[:, 0]
        slipped = F.logsigmoid(slip_odds) + slip_classes.log_softmax(0)[given]
        return classes, drawn, slipped

    def loss() -> Tensor:
        optimizer.zero_grad()
        _, drawn, slipped = log_chances(step=1 + logits.numel() // _FITTED_VALUES)
        deviations = log_scale, offsets, slip_classes, (slip_odds + 4) / 2
        priors = sum(deviation.square().sum() for deviation in deviations)
        value = (priors - torch.logaddexp(drawn, slipped).sum()) / len(drawn)
        value.backward()
        return value

    optimizer.step(loss)  # which turns gradients on for the loss
    with torch.no_grad():
        classes, drawn, slipped = log_chances(step=1)
    probabilities = classes.exp()
    # A slip can land on the true class.
    is_other = 1 - probabilities.gather(1, labels[:, None])[:, 0]
    return probabilities, (slipped - drawn).sigmoid() * is_other


def _all_rows(data: AuditData) -> Outputs:
    """Return the rows of all splits together. Where the model has no head, its logits serve as features."""
    splits = [split.outputs for split in data.splits.values()]
    features = []
    units = []
    start = 0  # no unit is shared between splits
    for outputs in splits:
        values = outputs.logits if data.no_head else outputs.features
        assert values is not None
        features.append(values.float().nan_to_num(neginf=-100))
        own = outputs.targets.units
        units.append(start + (torch.arange(len(outputs)) if own is None else own))
        start += len(outputs)
    labels = torch.cat([outputs.labels for outputs in splits])
    targets = Targets(data.classes.task, labels, units=torch.cat(units))
    return Outputs.of(targets, features=torch.cat(features))
