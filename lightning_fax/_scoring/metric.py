"""Pickled models that hold an ``ObjectiveMetric`` may name this module."""

from lightning_fax._analysis.metric import ObjectiveMetric

__all__ = ["ObjectiveMetric"]
