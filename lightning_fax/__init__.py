"""Focus-and-eXpand and SelMix for PyTorch Lightning: one wrapper and one callback each."""

import importlib
from typing import Any

_MODULES = {
    "AlphaScheduler": "_fax.callback",
    "Audit": "_audit.result",
    "Comparison": "_compare.comparison",
    "FaXDataModule": "_fax.wrapper",
    "ObjectiveMetric": "_scoring.metric",
    "Outputs": "_data.outputs",
    "Report": "_scoring.report",
    "Rule": "_compare.rule",
    "Scores": "_scoring.scores",
    "SelMixDataModule": "_selmix.wrapper",
    "SelMixFineTune": "_selmix.callback",
    "audit": "_audit.audit",
    "compare": "_compare.compare",
    "compare_focus": "_fax.compare",
    "compare_outputs": "_compare.compare",
    "evaluate": "_scoring.evaluate",
    "evaluate_focus": "_fax.views",
    "evaluate_logits": "_scoring.evaluate",
    "fine_tune_head": "_selmix.fine_tune",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"lightning_fax.{_MODULES[name]}"), name)
