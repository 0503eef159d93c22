"""The DataModule that turns a user's training batches into focused ones."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import BatchSampler, Dataset

from lightning_fax._data import fields
from lightning_fax._data.position import Position
from lightning_fax._data.relay import RelayLoader, indexable_loader, worker_settings
from lightning_fax._data.wrapper import Wrapper
from lightning_fax._fax import expansion
from lightning_fax._fax.focused import FocusedBatches, Request
from lightning_fax._fax.focusing import Focusing
from lightning_fax._fax.plan import AlphaPlan
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError, choice, positive
from lightning_fax.focus import BatchFocus
from lightning_fax.focus._functions import as_batch_focus


class FaXDataModule(Wrapper):
    """Trains on focused inputs first, and on full ones as ``AlphaScheduler`` raises alpha.

    Validation, test and prediction always see full inputs.

    Args:
        base: Your DataModule.
        focus: A function from a batch of inputs to a focused one like it, or a ``BatchFocus``. It runs on the
            device, after your own ``on_after_batch_transfer``.
        focused: In place of ``focus``: a data set of focused samples made in advance. Blending needs it to line up
            with the training set. For mixing it may be unpaired, and must hold no held-out sample.
        strategy: "mix" shows each sample in full with probability alpha. "blend" interpolates with weight alpha.
            "random_blend" draws each sample's weight from [0, alpha], and shows full inputs at alpha = 1.
            "mirror" shows each sample both ways, and changes the two outputs so that the loss is lowest when the
            removed part has no effect on them; with probability alpha a pair is left as it is.
        input_key: The batch field with the inputs.
        target_key: The batch field with the targets, or several.
        drop_keys: Fields to remove, in every stage, once the focus has read them.
        mirror_scale: How many times the removed part's effect is added and taken away in mirroring.
        head: For mirroring: the submodule that gives the model's outputs, or several. By default, the last
            ``nn.Linear``.

    Raises:
        ValueError: If not exactly one of ``focus`` and ``focused`` is given, or the strategy does not suit the focus.
            In ``fit``, also if the Trainer has no ``AlphaScheduler``, or the focus changes the inputs' shape.

    Examples:
        Train with column 0 swapped between the samples, so that the model cannot rely on it.

        >>> import torch
        >>> from lightning_fax import AlphaScheduler, focus, schedules
        >>> from lightning_fax.recipes import Classifier
        >>> samples = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.arange(64) % 2)
        >>> data = FaXDataModule.from_datasets(samples, batch_size=16, focus=focus.Swapped(focus.Hide(columns=0)))
        >>> trainer = Trainer(max_epochs=1, callbacks=[AlphaScheduler(schedules.Constant(0))], logger=False,
        ...                   enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(Classifier(torch.nn.Linear(4, 2)), data)
    """

    callback_name = "AlphaScheduler"

    def __init__(
        self,
        base: LightningDataModule,
        *,
        focus: BatchFocus | Callable[..., Any] | None = None,
        focused: Dataset | None = None,
        strategy: str = "mix",
        input_key: int | str = 0,
        target_key: int | str | Sequence[int | str] = 1,
        drop_keys: int | str | Sequence[int | str] = (),
        mirror_scale: float = 2.0,
        head: str | Sequence[str] | None = None,
    ) -> None:
        self.batch_layout = fields.Layout(
            input_key, fields.as_keys(target_key), fields.as_keys(drop_keys)
        )
        strategy, scale = (
            choice("strategy", strategy, expansion.STRATEGIES),
            positive("mirror_scale", mirror_scale),
        )
        _check_source(focus, focused, strategy)
        heads = (head,) if isinstance(head, str) else tuple(head or ())
        self.focusing = Focusing(focus, focused, strategy, self.batch_layout, scale, heads)
        self._doubled: Any = None
        self._plan: AlphaPlan | None = None
        self._next: Position | None = None
        super().__init__(base)

    def follow_alpha_plan(self, plan: AlphaPlan) -> None:
        self._plan, self._next = plan, None

    def take_mirrored_inputs(self) -> Any:
        """Return the inputs of the batch that is to be mirrored, whose place in it ``drop_keys`` may have moved."""
        inputs, self._doubled = self._doubled, None
        return inputs

    def train_dataloader(self) -> Any:
        loader = self.base.train_dataloader()
        if self.focusing.focused is None:
            return loader
        loader = indexable_loader(loader, "`focused=`", "Use `focus=`, which works on any batch.")
        builder = FocusedBatches(
            loader.dataset,
            self.focusing.focused,
            loader.collate_fn,
            self.focusing.strategy,
            self.batch_layout.input_key,
            self.batch_layout.target_keys,
        )
        builder.check()
        batches = loader.batch_sampler
        order: dict[str, Any] = {"batch_sampler": batches}
        if (
            type(batches) is BatchSampler
        ):  # Lightning shards a sampler, and rebuilds a plain BatchSampler from these
            order = {
                "sampler": batches.sampler,
                "batch_size": batches.batch_size,
                "drop_last": batches.drop_last,
            }
        return RelayLoader(
            loader.dataset,
            planner=self._requests,
            builder=builder,
            length=None,
            **order,
            **worker_settings(loader),
        )

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        batch = self._as_user_leaves_it(batch, dataloader_idx)
        if self.focusing.focus is not None and self.trainer is not None and self.trainer.training:
            batch = self._expanded(batch, self.focusing.focus)
        if (
            self.focusing.strategy == "mirror"
            and self.trainer is not None
            and self.trainer.training
        ):
            self._doubled = self.batch_layout.inputs(batch)
        return self._without_dropped(batch)

    def _running(self) -> tuple[Trainer, AlphaPlan]:
        if self.trainer is None or self._plan is None:
            raise UsageError(
                "FaXDataModule gives training batches only inside `Trainer.fit`, with an AlphaScheduler."
            )
        return self.trainer, self._plan

    def _expanded(self, batch: Any, focus: expansion.Focus) -> Any:
        trainer, plan = self._running()
        epoch = trainer.current_epoch
        if self._next is None:
            with isolate_rng():
                expansion.check_first_batch(
                    batch,
                    focus,
                    self.focusing.strategy,
                    self.focusing.context(0.0, draws.generator()),
                )
        # This hook runs before Lightning announces the batch's index, so count along.
        index = (self._next or plan.start).first_batch(epoch)
        self._next = Position(epoch, index + 1)
        context = self.focusing.context(
            plan.alpha(epoch, trainer.global_step),
            plan.generator(epoch, index, trainer.global_rank),
        )
        return expansion.expand(batch, focus, self.focusing.strategy, context)

    def _requests(self, base_batches: Iterable[list[int]]) -> Iterator[Request]:
        trainer, plan = self._running()
        epoch, per_step = trainer.current_epoch, trainer.accumulate_grad_batches
        first = plan.start.first_batch(epoch)
        epoch_step = (
            trainer.global_step - first // per_step
        )  # workers run ahead of the Trainer's own count
        for index, indices in enumerate(base_batches, first):
            seed = plan.generator(epoch, index, trainer.global_rank).initial_seed()
            yield Request(list(indices), plan.alpha(epoch, epoch_step + index // per_step), seed)


def _check_source(focus: Any, focused: Any, strategy: str) -> None:
    if (focus is None) == (focused is None):
        raise UsageError(
            "FaXDataModule needs exactly one of `focus=` (such as `focus.Grayscale()`) and `focused=` (a data set "
            "of focused samples)."
        )
    if focus is None:
        if (
            not hasattr(focused, "__len__")
            or not hasattr(focused, "__getitem__")
            or len(focused) == 0
        ):
            raise UsageError("`focused` must be a map-style data set with at least one sample.")
    elif as_batch_focus(focus).changes_targets and strategy != "mix":
        raise UsageError(
            f'{type(focus).__name__} changes the targets, so it cannot be blended or mirrored. Use `strategy="mix"`.'
        )
