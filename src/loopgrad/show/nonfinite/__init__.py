"""Where a NaN or an infinity began.

``blame`` walks back from the entries of the result that are not finite, along only the entries that made them
so. ``origin`` puts that in words.
"""

from loopgrad.show.nonfinite.origin import Origin, find_origin

__all__ = ["Origin", "find_origin"]
