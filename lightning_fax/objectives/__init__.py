"""What to maximise: scores of the confusion matrix, with or without constraints."""

from lightning_fax.objectives._base import Objective
from lightning_fax.objectives._bounds import AtLeast, AtMost, GapAtMost
from lightning_fax.objectives._constrained import Constrained
from lightning_fax.objectives._floors import CoverageAtLeast, PrecisionAtLeast, RecallAtLeast
from lightning_fax.objectives._prior import AtPrior
from lightning_fax.objectives._scores import (
    Accuracy,
    CostMatrix,
    FBeta,
    GMeanRecall,
    HMeanRecall,
    MacroFBeta,
    MeanRecall,
    MinCoverage,
    MinHeadTailRecall,
    MinRecall,
    Precision,
    Recall,
    Specificity,
    WorstGroup,
)

__all__ = [
    "Accuracy",
    "AtLeast",
    "AtMost",
    "AtPrior",
    "Constrained",
    "CostMatrix",
    "CoverageAtLeast",
    "FBeta",
    "GMeanRecall",
    "GapAtMost",
    "HMeanRecall",
    "MacroFBeta",
    "MeanRecall",
    "MinCoverage",
    "MinHeadTailRecall",
    "MinRecall",
    "Objective",
    "Precision",
    "PrecisionAtLeast",
    "Recall",
    "RecallAtLeast",
    "Specificity",
    "WorstGroup",
]
