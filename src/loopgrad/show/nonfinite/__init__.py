"""Finding the operation in which a NaN or an infinity began.

``blame`` walks back through a recorded run from the entries of the result that are not finite, along only the
entries that made them so. ``entries`` takes one step of that walk, through one operation. ``origin`` starts
the walk and words its result.
"""

from loopgrad.show.nonfinite.origin import Origin, find_origin

__all__ = ["Origin", "find_origin"]
