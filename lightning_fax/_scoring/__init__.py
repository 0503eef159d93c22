"""Finding the head, running a model over batches, and counting."""
