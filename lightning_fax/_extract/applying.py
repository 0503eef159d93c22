"""Giving a model the head that a remedy found, if it is the model that was compared."""

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_fax._analysis.head_weights import HeadWeights
from lightning_fax._core.checks import UsageError
from lightning_fax._extract.head import Head, find_head
from lightning_fax._extract.replace_head import replace_head
from lightning_fax._extract.runner import Read
from lightning_fax._lightning.changes import Changes

_BATCHES = 2
_DRIFT = 0.005  # of the features' spread between samples; another kernel's rounding stays below this


@dataclass(frozen=True)
class Applier:
    """``seen`` is what the compared model made of ``batches``: its features, or its logits if it has no linear head."""

    name: str | None
    heads: Mapping[str, HeadWeights]
    run: Callable[..., Any]
    batches: list[Any]
    seen: Tensor
    biases: Mapping[str, Tensor]

    @classmethod
    def of(
        cls,
        model: nn.Module,
        head: Head | None,
        heads: Mapping[str, HeadWeights],
        run: Callable[..., Any],
        loader: Iterable[Any],
    ) -> "Applier":
        with isolate_rng():
            batches = list(itertools.islice(loader, _BATCHES))
        shape = (heads["as_is"].num_classes,)
        fitting = [(n, p) for n, p in model.named_parameters() if n.endswith("bias") and p.shape in (shape, (1,))]
        biases = {name: bias.detach().cpu().clone() for name, bias in fitting[-1:] if head is None}
        return cls(head.name if head else None, heads, run, batches, _outputs(run, model, head, batches), biases)

    def __call__(self, model: nn.Module, method: str) -> None:
        if self.name is None:
            return self._shift(model, method)
        head, weights = find_head(model, self.name), self.heads[method].state_dict()
        own = {name: value.shape for name in ("weight", "bias") if (value := getattr(head.layer, name)) is not None}
        if own != {name: value.shape for name, value in weights.items()} or not _near(
            _outputs(self.run, model, head, self.batches), self.seen
        ):
            raise UsageError(
                "This model gives other features than the one that was compared, so the scores do not describe it. It "
                "is as it was. Call `compare` again after any further training. If the model is the same, it draws "
                "random numbers in evaluation mode, as `F.dropout` does without `training=self.training`."
            )
        replace_head(head, weights, partial(self.run, model, head=head), copy.deepcopy(self.batches))

    def _shift(self, model: nn.Module, method: str) -> None:
        """Add the offsets to the last bias with an entry for each class, as a 1 by 1 convolution has, and see."""
        found, parameters = self.heads[method], dict(model.named_parameters())
        assert found.bias is not None
        with Changes() as changes, torch.no_grad():
            for name in self.biases.keys() & parameters.keys():
                bias, start = parameters[name].detach(), self.biases[name]
                changes.callback(bias.copy_, bias.clone())
                bias.copy_(start + (found.bias if len(start) > 1 else found.bias.diff()))
            if not _moved_by(found.bias, self.seen, _outputs(self.run, model, None, self.batches)):
                raise UsageError(
                    "No bias of this model takes the offsets so that it predicts as was scored. It is as it was. Add "
                    f"`comparison.offsets[{method!r}]` to its logits yourself, or end it in an nn.Linear."
                )
            changes.pop_all()


def _outputs(run: Callable[..., Any], model: nn.Module, head: Head | None, batches: list[Any]) -> Tensor:
    with run(model, head=head) as runner:
        reads: Iterable[Read] = runner.read(copy.deepcopy(batches))  # hooks and steps may work in place
        return torch.cat([(read.features if head else read.logits).cpu().float() for read in reads])  # type: ignore[union-attr]


def _near(found: Tensor, seen: Tensor) -> bool:
    allowed = _DRIFT * (seen - seen.mean(0)).norm() + 1e-5 * seen.norm()
    return found.shape == seen.shape and bool((found - seen).norm() <= allowed)


def _moved_by(offsets: Tensor, before: Tensor, after: Tensor) -> bool:
    """Whether the logits changed by ``offsets``, apart from what all classes of a row share."""
    if before.shape != after.shape:
        return False
    wanted, errors = (offsets - offsets.mean()).expand_as(before), (after - before - offsets).nan_to_num()
    allowed = 0.1 * wanted.norm() + 1e-5 * before.nan_to_num(0, 0, 0).norm()
    return bool((errors - errors.mean(1, keepdim=True)).norm() <= allowed)
