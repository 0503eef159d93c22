"""What SelMix maximises: scores of the confusion matrix, with or without floors."""

from lightning_fax.objectives._base import Objective
from lightning_fax.objectives._constrained import Constrained
from lightning_fax.objectives._floors import CoverageAtLeast, PrecisionAtLeast, RecallAtLeast
from lightning_fax.objectives._scores import (
    Accuracy,
    CostMatrix,
    GMeanRecall,
    HMeanRecall,
    MacroFBeta,
    MeanRecall,
    MinCoverage,
    MinHeadTailRecall,
    MinRecall,
)

__all__ = [
    "Accuracy",
    "Constrained",
    "CostMatrix",
    "CoverageAtLeast",
    "GMeanRecall",
    "HMeanRecall",
    "MacroFBeta",
    "MeanRecall",
    "MinCoverage",
    "MinHeadTailRecall",
    "MinRecall",
    "Objective",
    "PrecisionAtLeast",
    "RecallAtLeast",
]
