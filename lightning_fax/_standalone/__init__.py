"""`evaluate` and `fine_tune_head`, which run outside any Trainer loop."""
