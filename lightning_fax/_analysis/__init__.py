"""Plain torch on a model's outputs: counts, folds, remedies, offsets and estimates."""
