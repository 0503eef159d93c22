"""The SelMix wrapper."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import Dataset

from lightning_fax._core.checks import UsageError, count
from lightning_fax._core.fields import Layout, as_keys
from lightning_fax._lightning.wrapper import Wrapper
from lightning_fax._selmix.pair_source import PairSource


class SelMixDataModule(Wrapper):
    """Gives training batches of pairs, drawn by class as ``SelMixFineTune`` decides. One epoch is one round.

    Rows alternate anchor, partner, and each partner carries its anchor's target. Other loaders are left as they are.

    Args:
        base: Your DataModule. Its first validation loader steers the run.
        unlabeled: A pool to draw partners from, by pseudo-label: a data set, or the name of the attribute of ``base``
            that holds one after ``setup``. Items are bare inputs or samples, whose labels are never used.
        labels: The label of each sample in the training loader's data set. It saves a pass over a data set that
            does not show them as ``targets`` or ``labels``.
        batch_size: Rows a batch, two to a pair. By default, the training loader's, rounded down to an even number.
        steps_per_epoch: Batches a round.
        input_key: The batch field with the inputs.
        target_key: The batch field with the labels. With several, the first is the class, and partners get all of
            their anchor's.
        class_names: By default, the ``class_names`` or ``classes`` of ``base`` or of its training set.
    """

    callback_name = "SelMixFineTune"

    def __init__(
        self,
        base: LightningDataModule,
        *,
        unlabeled: Dataset | str | None = None,
        labels: Sequence[int] | Tensor | None = None,
        batch_size: int | None = None,
        steps_per_epoch: int = 50,
        input_key: int | str = 0,
        target_key: int | str | Sequence[int | str] = 1,
        class_names: Sequence[str] | None = None,
    ) -> None:
        rows = None if batch_size is None else count("batch_size", batch_size, low=2)
        if rows is not None and rows % 2:
            raise UsageError(f"`batch_size` counts rows, two to a pair, so it must be even, but is {batch_size}.")
        names = None if class_names is None else tuple(map(str, class_names))
        self.batch_layout = Layout(input_key, as_keys(target_key), class_names=names)
        steps = count("steps_per_epoch", steps_per_epoch)
        self.pair_source = PairSource(base, self.batch_layout, unlabeled, labels, rows, steps)
        super().__init__(base)

    def train_dataloader(self) -> Any:
        return self.pair_source.loader()

    def _setup_base(self, stage: str) -> None:
        self.pair_source.setup(stage)
