"""SelMix: its rounds, its wrapper and its callback."""
