"""The derivation: the forward pass and the chain rule of a ``Circuit``, in symbols and then in numbers.

``forward`` and ``backward`` each give one ``Entry`` of sentences and equations for each variable. ``links``
finds the local slopes, ``slopes`` words them, ``recursion`` handles a scan's states, and ``numbers`` puts in
the values of the run. ``writing.Derivation`` holds the result, which ``latex`` and ``page`` render.
"""
