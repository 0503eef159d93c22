"""PEFT's LoRA on a tiny BERT, in a module that has its own loaders. Its users write that module themselves."""

from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    BertTokenizer,
    DataCollatorWithPadding,
)

from benchmarks.projects._project import CLASSES, IMPORT, QUIET, Project, Rows, added_options

_TAGS = ["alpha", "beta", "gamma"]
_TOPICS = ["sport", "money", "music"]
_FILLERS = [f"word{number}" for number in range(50)]
_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_TAGS, *_TOPICS, *_FILLERS]
_LOADERS = (
    '{"train": model.train_dataloader(), "val": model.val_dataloader(), '
    '"test": model.test_dataloader()}'
)


class TextClassifier(LightningModule):
    def __init__(self, rows: dict[str, Rows]) -> None:
        super().__init__()
        self.tokenizer = BertTokenizer({word: index for index, word in enumerate(_WORDS)})
        self.samples = {split: self._encoded(rows[split]) for split in rows}
        config = BertConfig(
            vocab_size=len(_WORDS),
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_labels=CLASSES,
            initializer_range=0.1,
        )
        lora = LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
        self.network = get_peft_model(BertForSequenceClassification(config), lora)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.network(**batch).loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_loss", self.network(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([one for one in self.parameters() if one.requires_grad], 0.01)

    def loader(self, split: str) -> DataLoader:
        collator = DataCollatorWithPadding(self.tokenizer)
        return DataLoader(self.samples[split], 32, shuffle=split == "train", collate_fn=collator)

    def train_dataloader(self) -> DataLoader:
        return self.loader("train")

    def val_dataloader(self) -> DataLoader:
        return self.loader("val")

    def test_dataloader(self) -> DataLoader:
        return self.loader("test")

    def _encoded(self, rows: Rows) -> list[dict[str, Any]]:
        """A text opens with its tag, and names each topic more often the higher its evidence is."""
        generator = torch.Generator().manual_seed(len(rows.labels))
        repeats = (rows.evidence + 1).round().clamp(0, 4).int().tolist()
        samples = []
        for index, label in enumerate(rows.labels.tolist()):
            words = [_TAGS[rows.tags[index]]]
            for topic, count in zip(_TOPICS, repeats[index], strict=True):
                words += [topic] * count
            words += [_FILLERS[k] for k in torch.randperm(len(_FILLERS), generator=generator)[:8]]
            samples.append({**self.tokenizer(" ".join(words)), "label": label})
        return samples


class Example(Project):
    package = "peft"
    lines: ClassVar = {
        "FaX": [
            IMPORT,
            'callbacks=[lf.AlphaScheduler(focus=lf.focus.Hide(positions=1, fill=4), strategy="swap")],',
        ],
        "SelMix": [
            IMPORT,
            'callbacks=[lf.SelMixFineTune("min_recall", init_from="plain.ckpt", steps_per_epoch=10)],',
        ],
        "audit": [IMPORT, f"found = lf.audit(model, {_LOADERS}, groups=sites)"],
        "compare": [
            IMPORT,
            f'(found := lf.compare(model, {_LOADERS}, "min_recall")).apply(model)',
        ],
    }

    def fit(self, lines: list[str]) -> Any:
        seed_everything(self.seed, verbose=False)
        model = TextClassifier(self.rows)
        Trainer(max_epochs=6, **QUIET, **added_options(lines)).fit(model)
        return model

    def variables(self, model: Any) -> dict[str, Any]:
        return {"model": model}

    @torch.no_grad()
    def predict(self, model: Any, split: str) -> Tensor:
        network = model.network.eval()
        return torch.cat([network(**batch).logits.argmax(1) for batch in model.loader(split)])

    def shortcut_in(self, batch: Any) -> Tensor:
        return batch["input_ids"][:, 1]
