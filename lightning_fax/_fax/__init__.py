"""Focus-and-eXpand: its maths, its wrapper and its callback."""
