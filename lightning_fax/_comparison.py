"""Pickles of earlier releases name this module."""

from lightning_fax._analysis.comparison import Comparison

__all__ = ["Comparison"]
