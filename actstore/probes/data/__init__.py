"""Goes from a task to the stored rows that a probe or an analysis reads.

`sites.py` and `stores.py` say where to read. `reading.py` reads a task's examples as a `Sample`, which can find their
rows in any model. `design.py` adds splits and control labels. `pieces.py` serves the analyses that need no labels.
"""
