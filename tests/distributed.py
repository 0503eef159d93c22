"""The script that the distributed tests start. Each rank saves what it saw."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from lightning_fax import (
    AlphaScheduler,
    FaXDataModule,
    ObjectiveMetric,
    SelMixDataModule,
    SelMixFineTune,
    audit,
    compare,
    compare_focus,
    evaluate,
    fine_tune_head,
    focus,
    objectives,
    schedules,
)
from lightning_fax._model import meeting
from tests.support import Data, Net, Seen, blobs, trainer, weights
from tests.tagging import Tagger, Tags
from tests.test_callback_alone import check_in_each_process

POOL = blobs([15] * 3, seed=5).tensors[0]
VALIDATION = blobs([40, 40, 1], seed=1)  # an odd size, and a class that only one rank can see
GROUPS = ["c", *"aab" * 26, "b", "b"]
NUMBERED = TensorDataset(torch.arange(1.0, 65)[:, None].expand(-1, 6), torch.arange(64) % 3)


class Record(Seen):
    def __init__(self, name):
        super().__init__()
        self.name, self.first_gain = name, None

    def on_train_start(self, trainer, module):
        self.first_gain = next(
            (cb.gain for cb in trainer.callbacks if isinstance(cb, SelMixFineTune)), None
        )

    def on_fit_end(self, trainer, module):
        seen = {"inputs": self.inputs(), "weights": weights(module), "first_gain": self.first_gain}
        for callback in trainer.callbacks:
            if isinstance(callback, SelMixFineTune):
                seen.update(callback.state_dict(), path=callback.best_model_path)
        torch.save(seen, f"{self.name}-{trainer.global_rank}.pt")


class BuiltInSetup(Net):
    def setup(self, stage):
        self.body = nn.Sequential(*Net().body)

    def on_after_backward(self):
        assert all(parameter.grad is None for parameter in self.body.parameters())


class Jittered(Net):
    def validation_step(self, batch, batch_idx):
        self(batch[0] + 1e-3 * self.global_rank)


class Gathers(Net):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.all_gather(batch[1].sum())


class EvaluatesAlone(Callback):
    def on_train_start(self, trainer, module):
        if trainer.is_global_zero:
            assert evaluate(
                module, DataLoader(VALIDATION, 16), trainer=trainer
            ).support.tolist() == [40, 40, 1]


class NaNOnOneRank(Net):
    def validation_step(self, batch, batch_idx):
        self(batch[0] * (torch.nan if self.global_rank == 1 else 1))


class ShufflesOnOneRank(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(
            [part.flip(0) if self.global_rank == 1 else part for part in batch], batch_idx
        )


def selmix(name, options, *callbacks, model=None, ckpt_path=None, **settings):
    torch.manual_seed(0)
    data = SelMixDataModule(Data(val=VALIDATION), unlabeled=POOL, steps_per_epoch=5)
    callback = SelMixFineTune(lr=0.05, **settings)
    run = trainer(callback, Record(name), *callbacks, enable_checkpointing=True, **options)
    run.fit(model or Net(), data, ckpt_path=ckpt_path)
    return callback


def grouped(options):
    """One group has a single sample, which one rank alone sees."""
    torch.manual_seed(0)
    objective = objectives.Constrained(
        "accuracy", [objectives.RecallAtLeast(0.95, classes=1, groups=["a", "b"])]
    )
    groups = {"train": ["a", "b"] * 78, "val": GROUPS}
    run = trainer(SelMixFineTune(objective, lr=1e-3), Record("grouped"), **options)
    run.fit(Net(), SelMixDataModule(Data(val=VALIDATION), groups=groups, steps_per_epoch=2))


def fax(name, options, **source):
    torch.manual_seed(0)
    data = FaXDataModule.from_loaders(DataLoader(NUMBERED, batch_size=16, shuffle=True), **source)
    trainer(
        AlphaScheduler(schedules.Constant(0.5)), Record(name), limit_val_batches=0, **options
    ).fit(Net(lr=1e-3), data)


def mirrored(name, options, batch_size):
    """Without BatchNorm, two ranks with half the batch each take the steps of one process."""
    model, hide = Net(), focus.Hide(columns=0)
    model.body[1] = nn.Identity()
    data = FaXDataModule(
        Data(blobs([8] * 4, 3), VALIDATION, batch_size), focus=hide, strategy="mirror"
    )
    data.train_set.tensors[1].clamp_(max=2)
    run = trainer(
        AlphaScheduler(schedules.Constant(0), objective=lambda joint: joint[0].sum()), **options
    )
    run.fit(model, data)
    found = {"weights": weights(model), "first_class": run.callback_metrics["fax/swapped"]}
    comparison = compare_focus(
        Net, data, runs=["plain", "mirroring"], make_trainer=lambda: trainer(**options)
    )
    torch.save(
        {**found, "counts": comparison.validation["mirroring"].confusion},
        f"{name}-{run.global_rank}.pt",
    )


def remedies(name, options):
    """The validation loader shuffles, and differently on each rank."""
    (run := trainer(**options)).validate(Net(), Data(), verbose=False)
    model, training, rows = Net(), blobs([600, 160, 41]), []
    model.head.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    order = torch.Generator().manual_seed(run.global_rank)
    held_out = DataLoader(
        TensorDataset(*VALIDATION.tensors, torch.arange(81) % 2), 8, True, generator=order
    )
    data = SelMixDataModule.from_loaders(
        DataLoader(training, 16), held_out, group_key=2, drop_keys=2
    )
    found = compare(model, data, methods="balanced", trainer=run)
    seen = {"rows": sum(rows), "counts": found.validation["as_is"].counts}
    own = list(VALIDATION)[run.global_rank :: run.world_size]
    for kind, loader in {
        "sliced": DataLoader(own, 8),
        "streamed": DataLoader(list(DataLoader(own, 8)), None),
    }.items():
        share = compare(
            Net(), SelMixDataModule.from_loaders(None, loader), methods="offsets", trainer=run
        )
        seen[kind] = share.validation["as_is"].confusion
    found.apply(model, "balanced")
    torch.save(
        {**seen, "weights": weights(model), "found": found.to_dict()},
        f"{name}-{run.global_rank}.pt",
    )


class Prepared(Data):
    def prepare_data(self):
        Path(f"prepared-{self.trainer.global_rank}").touch()

    def setup(self, stage):
        assert Path(f"prepared-{self.trainer.global_rank - self.trainer.local_rank}").exists()


def uneven(run):
    """Whatever each rank's loader gives, every validation row counts once."""
    rank = run.global_rank

    def loaders(rows):
        own = Subset(rows, range(81 if rank == 1 else 0))
        return {
            "one batch": DataLoader(rows, 100),
            "nothing on rank 0": DataLoader(own, 8),
            "no stream on rank 0": DataLoader(list(DataLoader(own, 8)), None),
            "padded": DataLoader(rows, 8, sampler=DistributedSampler(rows, 2, rank)),
            "overlapping": DataLoader(rows, 8, sampler=range(30 * rank, 51 + 30 * rank)),
            "the same stream": DataLoader(list(DataLoader(rows, 8 + rank)), None),
        }

    training = loaders(blobs([40, 40, 1], seed=2))
    found = {}
    for name, loader in loaders(VALIDATION).items():
        model = Net()
        model.body[1].running_var += 1e-3 * rank  # as BatchNorm's statistics differ after a fit
        data = {"train": training[name], "val": loader}
        comparison = compare(model, data, methods="logit_adjustment", trainer=run)
        comparison.apply(model, "logit_adjustment")
        counts = comparison.details.problem.splits.train_counts
        found[name] = comparison.validation["as_is"].confusion, counts, model.head.bias
    compare(Net(), Prepared(), methods="offsets", trainer=run)

    # Rank 1 sees room for two copies of the features, and two ranks need a third while they join.
    with mock.patch("psutil.virtual_memory") as memory:
        memory().available = 3 * (81 * 8 * 4) if rank == 1 else 10**9
        with pytest.raises(ValueError, match="The cache of 8 features"):
            compare(Net(), DataLoader(VALIDATION, 8), trainer=run)
    torch.save(found, f"uneven-{rank}.pt")


def one_rank_alone(run):
    """Rank 0 makes each call by itself, while rank 1 has gone on to a call that both make."""
    data, found = Data(val=VALIDATION), []
    if run.is_global_zero:
        meeting.WAIT = 0.05
        found.append(compare(Net(), data, methods="offsets", trainer=run).validation["as_is"])
        found.append(fine_tune_head(Net(), data, steps=2, trainer=run, verbose=False).start)
        assert audit(Net(), data, trainer=run, max_rows=2500).samples["validation"] == 81
        meeting.WAIT = 15
    found.append(compare(Net(), data, methods="offsets", trainer=run).validation["as_is"])
    torch.save([scores.confusion for scores in found], f"one-{run.global_rank}.pt")


def tagging(name, options):
    """Several labels a sample. The metric's second rank sees only one-hot rows."""
    model, data, metric = Tagger(), Tags(batch_size=50), ObjectiveMetric("macro_f1", 4)
    (run := trainer(**options)).validate(Tagger(), Tags(), verbose=False)
    inputs, labels = data.val_set.tensors
    mine = (labels.sum(1) == 1).long() % run.world_size == run.global_rank
    metric.update(model(inputs[mine]).detach(), labels[mine])
    found = compare(model, data, methods="offsets", trainer=run)
    found.apply(model)
    seen = {
        "metric": metric.scores().confusion,
        "as_is": found.validation["as_is"].confusion,
        "bias": model.head.bias,
    }
    seen["evaluated"] = evaluate(model, data.test_dataloader(), trainer=run).confusion
    torch.save(seen, f"{name}-{run.global_rank}.pt")


def main(scenario):
    options = {"strategy": "ddp", "devices": 2}
    if scenario == "ddp_spawn":
        # A fork gives back as little as a spawned process does, and need not import anything.
        model, forking = Net(), {**options, "strategy": "ddp_fork", "max_epochs": 1}
        trainer(AlphaScheduler(focus=focus.Hide(columns=0)), **forking).fit(model, Data())
        assert "focus Hide" in " ".join(compare(model, Data(), methods="offsets").notes)
        callback = selmix("selmix", {**options, "strategy": "ddp_spawn"})
        return torch.save({**callback.state_dict(), "path": callback.best_model_path}, "parent.pt")
    if scenario == "nccl":
        return selmix("selmix", {**options, "accelerator": "cuda"})
    if scenario == "torchrun":
        options.update(devices=1, num_nodes=2)
    selmix("selmix", options, ModelCheckpoint("rounds", "{epoch}", save_top_k=-1))
    selmix("resumed", options, ckpt_path="rounds/epoch=0.ckpt")
    selmix("late", options, model=BuiltInSetup())
    selmix("unsharded", {**options, "use_distributed_sampler": False}, model=Jittered())
    grouped(options)
    selmix("alone", options, EvaluatesAlone(), model=Gathers())
    selmix("backbone", options, freeze_backbone=False, restore_best=False)
    remedies("remedies", options)
    tagging("tagging", options)
    fax("focus", options, focus=torch.neg)
    fax("focused", options, focused=TensorDataset(-NUMBERED.tensors[0], NUMBERED.tensors[1]))
    if scenario == "ddp":
        mirrored("mirrored", options, 16)
        check_in_each_process(options)
        (run := trainer(**options)).validate(Net(), Data(), verbose=False)
        uneven(run)
        one_rank_alone(run)
        return selmix("failed", options, model=ShufflesOnOneRank())
    return selmix("failed", options, model=NaNOnOneRank())


if __name__ == "__main__":
    main(sys.argv[1])
