"""Stage 3, scheduling: fuses instructions into loops, orders those, and decides where each value lives.

For the step of a scan, ``scheduler.py`` runs four passes, in this order:

- ``stages.py`` hoists out of the loop over time what the recurrence does not depend on.
- ``fusion.py`` fuses the instructions of each stage into loop nests.
- ``layout.py`` sizes the blocks and chunks, and gives values their addresses in scratch memory.
- ``sharing.py`` finds the large parts that spare threads can work on together.

Their result is the ``Schedule`` of ``schedule.py``, which defines the terms. Read it first.

For all that is outside scans, ``regions.py`` fuses instructions into regions, and orders all units.
"""
