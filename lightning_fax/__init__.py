"""Focus-and-eXpand and SelMix for PyTorch Lightning: one wrapper and one callback each."""

from lightning_fax import focus, functional, objectives, sampling, schedules
from lightning_fax._comparison import Comparison
from lightning_fax._fax.compare import compare_focus
from lightning_fax._fax.views import evaluate_focus
from lightning_fax._heads.compare import compare
from lightning_fax._heads.fine_tune import fine_tune_head
from lightning_fax._reports import Report, Scores
from lightning_fax._scoring.evaluate import evaluate
from lightning_fax._scoring.metric import ObjectiveMetric, evaluate_logits
from lightning_fax.callbacks import AlphaScheduler, SelMixFineTune
from lightning_fax.data import FaXDataModule, SelMixDataModule

__all__ = [
    "AlphaScheduler",
    "Comparison",
    "FaXDataModule",
    "ObjectiveMetric",
    "Report",
    "Scores",
    "SelMixDataModule",
    "SelMixFineTune",
    "compare",
    "compare_focus",
    "evaluate",
    "evaluate_focus",
    "evaluate_logits",
    "fine_tune_head",
    "focus",
    "functional",
    "objectives",
    "sampling",
    "schedules",
]
