"""The parts of SelMix that are plain torch. The callback and `fine_tune_head` arrange the same ones."""
