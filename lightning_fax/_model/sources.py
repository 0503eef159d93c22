"""An extraction that also uses what our wrappers add to a DataModule: FaX's focus, and SelMix's pool and labels."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from torch import nn

from lightning_fax._data.multilabel import NO_SELMIX
from lightning_fax._data.splits import Splits
from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._model.extraction import Extraction
from lightning_fax._selmix.wrapper import SelMixDataModule
from lightning_fax._util.checks import UsageError


class Source(Extraction):
    def __init__(
        self,
        model: nn.Module,
        data: LightningDataModule,
        trainer: Trainer | None,
        forward: Callable[..., Any] | None,
        verbose: bool = True,
    ) -> None:
        self.pairs = data.pair_source if isinstance(data, SelMixDataModule) else None
        inner = data.base if isinstance(data, SelMixDataModule) else data
        focusing = (
            inner.focusing
            if isinstance(inner, FaXDataModule) and inner.focusing.hides_shortcut
            else None
        )
        super().__init__(model, data, trainer, forward, focusing, verbose)
        if self.pairs:
            self.pairs.reset()

    def read_validation(
        self, head: str | None, with_training: bool, for_selmix: bool = True
    ) -> Splits:
        self.find_head(head, self._pool_size, with_training)
        splits = self.validation()
        if for_selmix and splits.multilabel:
            raise UsageError(NO_SELMIX)
        return splits

    def before_training(self, splits: Splits) -> Splits:
        """Return splits on which a mistake shows as it would after the long pass over the training data."""
        return splits if self.loaders["train"] is None else splits.with_stand_in_training()

    def read_training(self, splits: Splits, use_groups: bool, needs_features: bool) -> Splits:
        if self.loaders["train"] is None:
            return splits
        if self.head is None or not needs_features:
            return self.with_training_labels(splits, self.pairs and self.pairs.given_labels)
        splits = self.with_training(splits, use_groups)
        if self.pairs and self._pool_size and not splits.multilabel:
            return self.with_pool(splits, self._pool_size, self.pairs.pool_batches)
        return splits

    @property
    def _pool_size(self) -> int:
        pool = self.pairs.pool() if self.pairs else None
        return 0 if pool is None else len(pool)
