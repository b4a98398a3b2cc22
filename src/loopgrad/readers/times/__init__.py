"""Times and calendars: which columns of a table tell the time, its step, and its rows as series."""
