"""The user's data in one form: tasks, targets, outputs, sources, and the base of the wrappers."""
