"""The functions that join the steps: extract a model's outputs, analyse them, and return a result."""
