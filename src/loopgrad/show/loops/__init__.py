"""Showing a plain Python loop as the scan that it stands for, with the user's own steps and names.

``jit`` and the exports roll a trace with ``autodiff.rolling``, which is free to peel iterations off, to share
work and to start a step anywhere. A reader needs the opposite: step t is iteration t, whatever it did. So
here the iterations are read from the running frames, and none is left out.

``places`` notes in which iteration each node is recorded. ``program`` edits the recorded nodes, and
``buffers``, ``cuts`` and ``sums`` rewrite three idioms in them. ``columns`` lines up the iterations of one
loop, and ``step`` merges those into one step, with ``naming`` and ``gaps`` for its names. ``scans.as_scans``
chooses the loops, and puts it all together.
"""
