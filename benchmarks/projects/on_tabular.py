"""pytorch-tabular's `TabularModel`, from its config classes. By default, it stops early and reloads its best epoch."""

import copy
from typing import Any, ClassVar

import pandas as pd
import torch
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig
from torch import Tensor

from benchmarks.projects._project import IMPORT, Project, Watch, added_options

_NUMBERS = ["tag", "first", "second", "third"]
_LOADERS = (
    '{"train": data.train_dataloader(), "val": data.val_dataloader(), '
    '"test": data.prepare_inference_dataloader(test)}'
)


class Example(Project):
    package = "pytorch-tabular"
    lines: ClassVar = {
        "FaX": [
            IMPORT,
            "callbacks=[lf.AlphaScheduler(focus=lf.focus.Hide(columns=0), "
            'strategy="swap", input_key="continuous")],',
        ],
        "SelMix": [
            IMPORT,
            "tabular.train(tabular.model, tabular.datamodule, "
            'callbacks=[lf.SelMixFineTune("min_recall", steps_per_epoch=10)])',
        ],
        "audit": [
            IMPORT,
            f'found = lf.audit(tabular.model, {_LOADERS}, input_key="continuous", groups=sites)',
        ],
        "compare": [
            IMPORT,
            f'(found := lf.compare(tabular.model, {_LOADERS}, "min_recall")).apply(tabular.model)',
        ],
    }

    def fit(self, lines: list[str]) -> Any:
        """A line is an argument of `fit`, or else it goes on from the trained model.

        The checkpoints hold pickled configs, and `fit` cannot pass `weights_only` on, so `init_from` is of no use.
        """
        if any(line.startswith("tabular.") for line in lines):
            tabular = copy.deepcopy(self.plain)
            exec("\n".join(lines), {"tabular": tabular})
            Watch.trainer = tabular.trainer
            return tabular

        tabular = TabularModel(
            data_config=DataConfig(["grade"], continuous_cols=_NUMBERS, categorical_cols=["day"]),
            model_config=CategoryEmbeddingModelConfig(
                task="classification", layers="32-16", learning_rate=0.01
            ),
            optimizer_config=OptimizerConfig(),
            trainer_config=TrainerConfig(
                batch_size=32,
                max_epochs=8,
                accelerator="cpu",
                progress_bar="none",
                trainer_kwargs={"enable_model_summary": False},
            ),
            verbose=False,
        )
        options = added_options(lines)
        tabular.fit(self._frame("train"), self._frame("val"), seed=self.seed + 1, **options)
        return tabular

    def module_of(self, model: Any) -> Any:
        return model.model

    def variables(self, model: Any) -> dict[str, Any]:
        return {"tabular": model, "data": model.datamodule, "test": self._frame("test")}

    def predict(self, model: Any, split: str) -> Tensor:
        grades = model.predict(self._frame(split))["grade_prediction"]
        return torch.tensor(["abc".index(grade) for grade in grades])

    def shortcut_in(self, batch: Any) -> Tensor:
        return batch["continuous"][:, 0]

    def _frame(self, split: str) -> pd.DataFrame:
        rows = self.rows[split]
        numbers = torch.cat([rows.tags[:, None], rows.evidence], dim=1)
        frame = pd.DataFrame(numbers.numpy(), columns=_NUMBERS)
        frame["day"] = [f"day {index % 7}" for index in range(len(frame))]
        frame["grade"] = ["abc"[label] for label in rows.labels]
        return frame
