"""``compare``: the remedies, their cross-fitting, the verdict and the decision rule."""
