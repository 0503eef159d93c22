"""Argument checks, files, seeded draws, and what we read from a Trainer."""
