"""FaX, SelMix, `audit` and `compare`, each added to six well-known projects."""
