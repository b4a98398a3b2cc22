"""statsmodels' own state-space model, from the same first parameters."""

from functools import partial


def maximum_likelihood(case):
    _, p, (ys,) = case.problem()
    model = case.module.in_statsmodels(ys)
    # With return_params it stops at the optimum, as ours does: no smoother and no standard errors.
    fit = partial(model.fit, case.module.report(p), disp=False, return_params=True)
    return fit, lambda found: {"estimates": found, "log-likelihood": model.loglike(found)}
