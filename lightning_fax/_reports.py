"""Pickles of earlier releases name this module."""

from lightning_fax._analysis.reports import Report, Scores

__all__ = ["Report", "Scores"]
