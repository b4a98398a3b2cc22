"""``--horizon 0``: the target at each step, from the other columns up to that step.

``model`` holds the regressor and the classifier, ``scales`` their scaling, and ``data`` their inputs.
``task`` trains them.
"""
