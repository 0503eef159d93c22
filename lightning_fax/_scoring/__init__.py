"""Pickles of earlier releases name modules of this package."""
