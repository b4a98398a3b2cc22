"""Pictures of a ``Circuit``, made in three stages.

1. ``circuits`` or ``neurons`` builds a ``Drawing``: boxes, arrows and their text, with no positions.
   ``wording`` supplies the formulas, and ``cells`` makes a drawing compact.
2. ``layout`` (with Graphviz) or ``columns`` places them, once ``lettering`` has measured the text in
   ``fonts``.
3. ``svg`` writes the result. ``dot`` writes a drawing without laying it out.
"""
