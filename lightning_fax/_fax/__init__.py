"""Focus-and-eXpand. The paper's algorithm is in ``expansion``, and ``callback`` and ``wrapper`` run it in a fit."""
