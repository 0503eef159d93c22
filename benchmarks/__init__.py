"""Experiments and measurements. Run one from the repository's root, as `python -m benchmarks.NAME`."""
