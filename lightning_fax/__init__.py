"""Focus-and-eXpand and SelMix for PyTorch Lightning: one callback each."""

from lightning_fax import focus, functional, objectives, sampling, schedules
from lightning_fax._audit.audit import audit
from lightning_fax._audit.result import Audit
from lightning_fax._compare.compare import compare, compare_outputs
from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.rule import Rule
from lightning_fax._data.outputs import Outputs
from lightning_fax._fax.compare import compare_focus
from lightning_fax._fax.views import evaluate_focus
from lightning_fax._scoring.evaluate import evaluate, evaluate_logits
from lightning_fax._scoring.metric import ObjectiveMetric
from lightning_fax._scoring.report import Report
from lightning_fax._scoring.scores import Scores
from lightning_fax._selmix.fine_tune import fine_tune_head
from lightning_fax.callbacks import AlphaScheduler, SelMixFineTune
from lightning_fax.data import FaXDataModule, SelMixDataModule

__all__ = [
    "AlphaScheduler",
    "Audit",
    "Comparison",
    "FaXDataModule",
    "ObjectiveMetric",
    "Outputs",
    "Report",
    "Rule",
    "Scores",
    "SelMixDataModule",
    "SelMixFineTune",
    "audit",
    "compare",
    "compare_focus",
    "compare_outputs",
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

# A pickle names the module of its class. These are stored, so they go by the name that never moves.
for _kind in (Audit, Comparison, Outputs, Report, Rule, Scores):
    _kind.__module__ = __name__
