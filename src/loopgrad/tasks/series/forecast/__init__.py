"""Forecasts of one column, 1 to ``horizon`` steps ahead.

The models, each built on the one before:

- ``base``: what every forecaster does with a table.
- ``smoother``: exponential smoothing and Theta alone, through ``series.classical``.
- ``forecaster``: that, blended with a linear path and a net, which read ``windows`` of the ``past``.

Training: ``data`` prepares the table (with ``seasons``), and hands it to ``smoothing_task`` if it is too
short for a net, or else to ``task`` (with ``recipe`` and ``linear``). ``scores`` and ``report`` judge and
show the result. ``format_1`` is the forecaster of the oldest files.
"""
