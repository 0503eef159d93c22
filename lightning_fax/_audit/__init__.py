"""The audit: parts that predictions follow, failing slices, wrong labels and copies.

``audit.py`` is the entry point. ``reading.py`` makes the one pass over the data, and ``parts.py``, ``slices.py``,
``labels.py`` and ``copies.py`` each run one check on what it read. What differs between kinds of input is in
``images.py``, ``tables.py`` and ``texts.py``.
"""
