"""PyTorch Geometric's `GIN`, `MLP` and `LightningDataset`. Its users write the LightningModule themselves."""

from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.nn import GIN, MLP, global_mean_pool

from benchmarks.projects._project import CLASSES, IMPORT, QUIET, Project, added_options


class GraphClassifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.gnn = GIN(2 * CLASSES, 16, num_layers=2, jk="cat")
        self.classifier = MLP([16, 16, CLASSES], norm="batch_norm", dropout=0.1)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        return self.classifier(global_mean_pool(self.gnn(x, edge_index), batch))

    def training_step(self, data: Batch, batch_idx: int) -> Tensor:
        return F.cross_entropy(self(data.x, data.edge_index, data.batch), data.y)

    def validation_step(self, data: Batch, batch_idx: int) -> None:
        self.log("val_loss", self.training_step(data, batch_idx), batch_size=data.num_graphs)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Example(Project):
    package = "torch-geometric"
    lines: ClassVar = {
        "FaX": [
            IMPORT,
            'callbacks=[lf.AlphaScheduler(focus=lf.focus.Hide(columns=[0, 1, 2]), strategy="swap")],',
        ],
        "SelMix": [
            IMPORT,
            'callbacks=[lf.SelMixFineTune("min_recall", init_from="plain.ckpt", steps_per_epoch=10)],',
        ],
        "audit": [IMPORT, "found = lf.audit(model, datamodule, groups=sites)"],
        "compare": [IMPORT, '(found := lf.compare(model, datamodule, "min_recall")).apply(model)'],
    }

    def fit(self, lines: list[str]) -> Any:
        seed_everything(self.seed, verbose=False)
        model = GraphClassifier()
        Trainer(max_epochs=6, **QUIET, **added_options(lines)).fit(model, self._datamodule())
        return model

    def variables(self, model: Any) -> dict[str, Any]:
        return {"model": model, "datamodule": self._datamodule()}

    @torch.no_grad()
    def predict(self, model: Any, split: str) -> Tensor:
        data = Batch.from_data_list(self._graphs(split))
        return model.eval()(data.x, data.edge_index, data.batch).argmax(1)

    def shortcut_in(self, batch: Any) -> Tensor:
        return batch.x[:, :CLASSES]

    def _datamodule(self) -> LightningDataset:
        splits = map(self._graphs, ("train", "val", "test"))
        return LightningDataset(*splits, batch_size=32, pin_memory=False)

    def _graphs(self, split: str) -> list[Data]:
        """Return rings of 3 to 7 nodes. Each node has the tag, and a noisy copy of the evidence."""
        rows = self.rows[split]
        generator = torch.Generator().manual_seed(len(rows.labels))
        graphs = []
        for index, label in enumerate(rows.labels):
            nodes = torch.arange(3 + index % 5)
            noise = 0.3 * torch.randn(len(nodes), CLASSES, generator=generator)
            tags = F.one_hot(rows.tags[index], CLASSES).expand(len(nodes), -1)
            features = torch.cat([tags, rows.evidence[index] + noise], dim=1)
            graphs.append(Data(features, torch.stack([nodes, nodes.roll(1)]), y=label[None]))
        return graphs
