"""The classical forecaster: exponential smoothing and Theta, which need no training.

``forecast`` takes windows of a series' history and fits itself to each, from that window alone. So a model
stores nothing for it, a new series is treated as a known one is, and a forecast from any step is an honest
test. It is written in operations that can be traced, so the same code runs in the exports.

- ``seasonal`` estimates the seasonal pattern, which is taken out first and put back at the end.
- ``smoothing`` runs a grid of smoothing models in one ``scan``, and weighs them by their errors.
- ``combination`` does both on the values and on their logarithms, and gives the mean and the quantiles.

The constants were chosen on series that are not scored in docs/accuracy.md, which lists them.
"""

from loopgrad.tasks.series.classical.combination import SMOOTHED_STEPS, forecast, history_length

__all__ = ["SMOOTHED_STEPS", "forecast", "history_length"]
