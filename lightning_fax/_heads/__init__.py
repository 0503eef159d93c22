"""Work on features that are computed once."""
