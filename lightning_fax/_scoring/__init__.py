"""Scores, their intervals, and ``evaluate``."""
