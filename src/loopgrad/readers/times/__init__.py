"""Times and calendars: from a table to series whose steps are evenly spaced and in order.

``series.read_series`` drives the modules in this order:

1. ``wide`` reshapes a table that has a series in each row into a long one, with a row for each value.
2. ``time_columns`` finds the columns that tell the time, or ``stated_parts`` takes those of a repeated
   ``--time``. Each column gets a *role*, such as "date", "year" or "hour".
3. ``row_times`` reads those columns into one number for each row.
4. ``step_size`` finds the step between rows, or takes it from ``--freq``. The result is a ``Clock``, which a
   model keeps, and which can continue the times and write them as the table did.
5. ``arranging`` groups and sorts the rows, and adds a step for each gap. The result is a ``Timeline``.

``questions`` has the checks that stop a misreading. ``row_order`` serves the table task.
"""
