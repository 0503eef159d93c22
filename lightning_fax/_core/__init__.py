"""Argument checks, batch fields, seeded draws and text tables."""
