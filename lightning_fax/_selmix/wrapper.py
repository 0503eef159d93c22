"""The DataModule that gives SelMix its batches of pairs."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from lightning_fax._data.setting_up import setup_keeping_split
from lightning_fax._data.source import Source
from lightning_fax._data.wrapper import Wrapper, layout_of, unwrapped
from lightning_fax._selmix.pair_source import PairSource
from lightning_fax._util.checks import UsageError, count
from lightning_fax._util.packages import AnyDataModule

DEFAULT_STEPS = 50


class SelMixDataModule(Wrapper):
    """Gives training batches of pairs, drawn by class as ``SelMixFineTune`` decides. One epoch is one round.

    Rows alternate anchor, partner, and each partner carries its anchor's target. Other loaders are left as they are.
    The callback puts one in place by itself, so you need it only for the options that the callback lacks. It may wrap a
    ``FaXDataModule``, but not the other way round.

    Args:
        base: Your DataModule. Its first validation loader steers the run. In a ``FaXDataModule`` whose focus hides a
            shortcut, the head trains on mirrored features, and the swapped view of that loader steers.
        unlabeled: A pool to draw partners from, by pseudo-label: a data set, or the name of the attribute of ``base``
            that holds one after ``setup``. Items are bare inputs or samples, whose labels are never used.
        labels: The label of each sample in the training loader's data set. It saves a pass over a data set that
            does not show them as ``targets`` or ``labels``.
        batch_size: Rows a batch, two to a pair. By default, the training loader's, rounded down to an even number.
        steps_per_epoch: Batches a round.
        input_key: The batch field with the inputs. By default, a tuple's first, or the one with a usual name.
        target_key: The batch field with the labels, found likewise. With several, the first is the class, and
            partners get all of their anchor's.
        class_names: By default, the ``class_names`` or ``classes`` of ``base`` or of its training set.
        group_key: The batch field with each sample's group, an integer or a string. Several fields are crossed. The
            training batches may lack it.
        groups: In place of ``group_key``: each sample's group, as ``{"train": ..., "val": ..., "test": ...}`` or one
            split's list alone. By default, a data set's own ``groups``.
        group_names: The names of groups 0, 1 and so on.
        overlapping_groups: Whether a sample may be in several groups. Its groups are then a row of flags or a list.
        keep_together: The patient, user or day that each sample is from: a batch field, or values in the form of
            ``groups``. Folds, intervals and ``confidence`` then treat the rows of one patient as dependent. By
            default, a data set's own ``keep_together``.
        drop_keys: Fields that your steps do not expect, such as the group's.
        multilabel: Whether a sample has several labels, for ``compare`` and the other functions that score a model.
            By default, it has if the targets are rows of 0 and 1 that do not each sum to 1. SelMix itself needs one
            class a sample.

    Raises:
        ValueError: If `base` is no LightningDataModule, `batch_size` is odd, or both `group_key` and `groups` are
            given.

    Examples:
        >>> import torch
        >>> rows = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
        >>> data = SelMixDataModule.from_datasets(rows, rows, batch_size=8, class_names=["cat", "dog"])
        >>> len(data.val_dataloader())
        5
    """

    callback_name = "SelMixFineTune"
    fine_tunes = True

    def __init__(
        self,
        base: AnyDataModule,
        *,
        unlabeled: Dataset | str | None = None,
        labels: Sequence[int] | Tensor | None = None,
        batch_size: int | None = None,
        steps_per_epoch: int = DEFAULT_STEPS,
        input_key: int | str | None = None,
        target_key: int | str | Sequence[int | str] | None = None,
        class_names: Sequence[str] | None = None,
        group_key: int | str | Sequence[int | str] | None = None,
        groups: Sequence[Any] | Mapping[str, Sequence[Any]] | Tensor | None = None,
        group_names: Sequence[str] | None = None,
        overlapping_groups: bool = False,
        keep_together: int
        | str
        | Sequence[Any]
        | Mapping[str, Sequence[Any]]
        | Tensor
        | None = None,
        drop_keys: int | str | Sequence[int | str] = (),
        multilabel: bool | None = None,
    ) -> None:
        rows = None if batch_size is None else count("batch_size", batch_size, low=2)
        if rows is not None and rows % 2:
            raise UsageError(
                "`batch_size` counts rows, two to a pair, so it must be even, but is "
                f"{batch_size}."
            )
        # The keys of a FaXDataModule inside hold, unless others are given.
        self.batch_layout = layout_of(base).with_options(
            input_key=input_key,
            target_key=target_key,
            class_names=class_names,
            group_key=group_key,
            groups=groups,
            group_names=group_names,
            overlapping_groups=overlapping_groups,
            keep_together=keep_together,
            drop_keys=drop_keys,
            multilabel=multilabel,
        )
        steps = count("steps_per_epoch", steps_per_epoch)
        source = Source(base, self.batch_layout)
        self.pair_source = PairSource(source, unlabeled, labels, rows, steps)
        super().__init__(base)

    @property
    def on_after_batch_transfer(self) -> Any:
        """The hook that edits batches, or the user's own where there is nothing to edit."""
        if self.pair_source.source.focusing or self.batch_layout.drop_keys:
            return self._shown
        return super().on_after_batch_transfer

    def _shown(self, batch: Any, dataloader_idx: int) -> Any:
        batch = self._as_user_leaves_it(batch, dataloader_idx)
        return self._without_dropped(self.pair_source.view(batch, dataloader_idx))

    def train_dataloader(self) -> Any:
        return self.pair_source.loader()

    def _setup_base(self, stage: str) -> None:
        self.pair_source.reset()
        setup_keeping_split(unwrapped(self), stage)
