"""The DataModule that turns a user's training batches into focused ones."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import BatchSampler, Dataset

from lightning_fax._data import fields
from lightning_fax._data.position import Position
from lightning_fax._data.relay import RelayLoader, indexable_loader, worker_settings
from lightning_fax._data.wrapper import Wrapper
from lightning_fax._fax import expansion
from lightning_fax._fax.checks import changes_anything, check_first_batch
from lightning_fax._fax.focused import FocusedBatches, Request
from lightning_fax._fax.plan import AlphaPlan
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError, choice, positive
from lightning_fax._util.packages import AnyDataModule
from lightning_fax.focus import BatchFocus
from lightning_fax.focus._donors import EpochContext, RecentRows
from lightning_fax.focus._focusing import Focus, Focusing
from lightning_fax.focus._functions import as_batch_focus


class FaXDataModule(Wrapper):
    """Trains on focused inputs first, and on full ones as ``AlphaScheduler`` raises alpha.

    Validation, test and prediction always see full inputs. The callback alone trains to the same weights.

    Args:
        base: Your DataModule.
        focus: A function from a batch of inputs to a focused one like it, or a ``BatchFocus``. It runs on the
            device, after your own ``on_after_batch_transfer``.
        focused: In place of ``focus``: a data set of focused samples made in advance. Blending and mirroring need it
            to line up with the training set, so they refuse random crops. For mixing it may be unpaired, and only the
            chosen sample is loaded. It must hold no held-out sample. Swapping needs ``focus``.
        strategy: "mix" shows each sample in full with probability alpha. "swap" does too, but with the removed part
            of another sample, which suits a shortcut that is worthless. "blend" interpolates with weight alpha.
            "random_blend" draws each sample's weight from [0, alpha], and shows full inputs at alpha = 1.
            "mirror" shows each sample both ways, and changes the two outputs so that the loss is lowest when the
            removed part has no effect on them; with probability alpha a pair is left as it is.
        input_key: The batch field with the inputs. By default a tuple's first, or the one with a usual name.
        target_key: The batch field with the targets, or several. By default a tuple's second, or the one with a
            usual name.
        drop_keys: Fields to remove, in every stage, once the focus has read them.
        mirror_scale: How many times the removed part's effect is added and taken away in mirroring.
        head: For mirroring: the submodule that gives the model's outputs, or several. By default, the last
            ``nn.Linear``.

    Raises:
        ValueError: If not exactly one of ``focus`` and ``focused`` is given, or the strategy does not suit the focus.
            In ``fit``, also if the Trainer has no ``AlphaScheduler``, or the focus changes the inputs' shape or
            changes nothing in a whole epoch.

    Examples:
        Train with column 0 swapped between the samples, so that the model cannot rely on it.

        >>> import torch
        >>> from lightning_fax import AlphaScheduler, focus
        >>> from lightning_fax.recipes import Classifier
        >>> samples = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.arange(64) % 2)
        >>> data = FaXDataModule.from_datasets(samples, batch_size=16, focus=focus.Hide(columns=0), strategy="swap")
        >>> trainer = Trainer(max_epochs=1, callbacks=[AlphaScheduler()], logger=False,
        ...                   enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(Classifier(torch.nn.Linear(4, 2)), data)
    """

    callback_name = "AlphaScheduler"

    def __init__(
        self,
        base: AnyDataModule,
        *,
        focus: BatchFocus | Callable[..., Any] | None = None,
        focused: Dataset | None = None,
        strategy: str = "mix",
        input_key: int | str | None = None,
        target_key: int | str | Sequence[int | str] | None = None,
        drop_keys: int | str | Sequence[int | str] = (),
        mirror_scale: float = 2.0,
        head: str | Sequence[str] | None = None,
    ) -> None:
        layout = fields.Layout().with_options(
            input_key=input_key, target_key=target_key, drop_keys=drop_keys
        )
        mirror_scale = positive("mirror_scale", mirror_scale)
        heads = (head,) if isinstance(head, str) else tuple(head or ())
        check_focus(focus, focused, strategy)
        self.batch_layout = layout
        self.focusing = Focusing(focus, focused, strategy, layout, mirror_scale, heads)
        self._plan: AlphaPlan | None = None
        self._next_batch: Position | None = None
        self._mirrored_inputs: Any = None
        self._recent_rows: dict[int, RecentRows] = {}
        self.focus_has_acted = False
        super().__init__(base)

    def follow_alpha_plan(self, plan: AlphaPlan) -> None:
        self._plan = plan
        self._next_batch = None
        self.focus_has_acted = self.focusing.focus is None

    def forget_donors(self) -> None:
        """Drop the rows that were kept for swapping. With that after each epoch, a checkpoint need not hold them."""
        self._recent_rows.clear()

    def take_mirrored_inputs(self) -> Any:
        """Return the inputs of the batch that is to be mirrored, whose place in it ``drop_keys`` may have moved."""
        inputs = self._mirrored_inputs
        self._mirrored_inputs = None
        return inputs

    def train_dataloader(self) -> Any:
        loader = self.base.train_dataloader()
        if self.focusing.focused is None:
            return loader
        loader = indexable_loader(loader, "`focused=`", "Use `focus=`, which works on any batch.")
        builder = FocusedBatches(loader.dataset, loader.collate_fn, self.focusing)
        builder.check()
        options = worker_settings(loader)
        batches = loader.batch_sampler
        if type(batches) is BatchSampler:
            # Lightning shards a sampler, and rebuilds a plain BatchSampler from these three.
            options["sampler"] = batches.sampler
            options["batch_size"] = batches.batch_size
            options["drop_last"] = batches.drop_last
        else:
            options["batch_sampler"] = batches
        return RelayLoader(
            loader.dataset, planner=self._requests, builder=builder, length=None, **options
        )

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        batch = self._as_user_leaves_it(batch, dataloader_idx)
        if self.trainer is not None and self.trainer.training:
            if self.focusing.focus is not None:
                batch = self._expanded(batch, self.focusing.focus)
            if self.focusing.strategy == "mirror":
                self._mirrored_inputs = self.batch_layout.inputs(batch)
        return self._without_dropped(batch)

    def _expanded(self, batch: Any, focus: Focus) -> Any:
        """Return a training batch at the current alpha, for ``focus=``."""
        trainer, plan = self._running_fit()
        strategy = self.focusing.strategy
        if self._next_batch is None:
            context = self.focusing.context(batch, 0.0, draws.generator())
            with draws.isolated():
                check_first_batch(batch, focus, strategy, context)
            self._next_batch = plan.start
            self.forget_donors()
        # This runs before Lightning announces the batch's index, so count along.
        epoch = trainer.current_epoch
        index = self._next_batch.first_batch(epoch)
        self._next_batch = Position(epoch, index + 1)
        if not self.focus_has_acted:
            # A rare word may take many batches to turn up.
            context = self.focusing.context(batch, 0.0, plan.generator(trainer, index, "probe"))
            with draws.isolated():
                self.focus_has_acted = changes_anything(batch, focus, context)
        alpha = plan.alpha(epoch, trainer.global_step)
        context = self.focusing.context(batch, alpha, plan.generator(trainer, index))
        context = EpochContext(**vars(context), recent=self._recent_rows)
        return expansion.expand(batch, focus, strategy, context)

    def _requests(self, base_batches: Iterable[list[int]]) -> Iterator[Request]:
        """Yield what the workers need for each batch of this epoch, for ``focused=``."""
        trainer, plan = self._running_fit()
        epoch = trainer.current_epoch
        first = plan.start.first_batch(epoch)
        # Workers run ahead of the Trainer, so count the steps from the epoch's start.
        batches_per_step = trainer.accumulate_grad_batches
        start_step = trainer.global_step - first // batches_per_step
        for index, indices in enumerate(base_batches, first):
            alpha = plan.alpha(epoch, start_step + index // batches_per_step)
            yield Request(list(indices), alpha, plan.generator(trainer, index).initial_seed())

    def _running_fit(self) -> tuple[Trainer, AlphaPlan]:
        if self.trainer is None or self._plan is None:
            raise UsageError(
                "FaXDataModule gives training batches only inside `Trainer.fit`, with an "
                "AlphaScheduler."
            )
        return self.trainer, self._plan


def fax_wrapper(datamodule: Any) -> FaXDataModule:
    """Return the FaX wrapper, which may be inside a SelMix one."""
    if isinstance(datamodule, FaXDataModule):
        return datamodule
    if isinstance(datamodule, Wrapper) and isinstance(datamodule.base, FaXDataModule):
        return datamodule.base
    raise UsageError(
        "This needs a FaXDataModule (in a config, a `fax` section), but got "
        f"{type(datamodule).__name__}."
    )


def focusing_of(datamodule: Any) -> Focusing:
    return fax_wrapper(datamodule).focusing


def check_focus(focus: Any, focused: Any, strategy: str) -> None:
    """Refuse a focus and a strategy that do not go together."""
    choice("strategy", strategy, expansion.STRATEGIES)
    if (focus is None) == (focused is None):
        raise UsageError(
            "FaXDataModule needs exactly one of `focus=` (such as `focus.Grayscale()`) and "
            "`focused=` (a data set of focused samples)."
        )
    if focus is None:
        is_map_style = hasattr(focused, "__len__") and hasattr(focused, "__getitem__")
        if not is_map_style or len(focused) == 0:
            raise UsageError("`focused` must be a map-style data set with at least one sample.")
        if strategy == "swap":
            raise UsageError(
                'Swapping must know which part is removed, so `strategy="swap"` needs `focus=`.'
            )
    elif as_batch_focus(focus).changes_targets and strategy != "mix":
        raise UsageError(
            f"{type(focus).__name__} changes the targets, so it cannot be blended, swapped or "
            'mirrored. Use `strategy="mix"`.'
        )
