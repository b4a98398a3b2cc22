"""What the examples share: initial weights, a plain training loop, and maximum likelihood."""

import numpy as np

import loopgrad as lg


def draw(rng, **shapes):
    """Makes float32 weights by name. Vectors are zero, and matrices are normal with variance 1 / rows."""
    p = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    for w in p.values():
        if w.ndim == 2:
            w[...] = rng.standard_normal(w.shape) / np.sqrt(len(w))
    return p


def fit(loss, p, next_batch, steps, lr):
    """Trains the weights p by Adam with clipping. The learning rate falls to 0 in the last third."""
    optimizer = lg.optim.Adam(lambda step: lr * min(1, 3 * (1 - step / (steps + 1))))

    @lg.jit
    def train_step(p, *batch):
        value, grads = lg.value_and_grad(loss)(p, *batch)
        return optimizer.step(p, lg.optim.clip_by_global_norm(grads, 1.0)), value

    for step in range(1, steps + 1):
        p, value = train_step(p, *next_batch())
        if step == 1 or step % max(1, steps // 5) == 0:
            print(f"step {step:4}  loss {value:.4g}")
    return p


def minimize(value_and_grad, p, *data):
    """Runs SciPy's L-BFGS from the weights p. Returns the best weights and their loss."""
    from scipy import optimize

    start, unflatten = lg.flatten(p)

    def objective(vector):
        value, grads = value_and_grad(unflatten(vector), *data)
        return value, lg.flatten(grads)[0]

    found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B")
    if not found.success:
        raise RuntimeError(f"L-BFGS found no optimum: {found.message}")
    return unflatten(found.x), found.fun


def estimates(negative_log_likelihood, report, p):
    """Returns ``report(p)`` at an optimum p, and its standard errors by the Hessian and the delta method."""
    best, unflatten = lg.flatten(p)
    information = lg.hessian(lambda vector: negative_log_likelihood(unflatten(vector)))(best)
    J = lg.jacobian(lambda vector: report(unflatten(vector)))(best)
    return report(p), np.sqrt(np.diag(J @ np.linalg.solve(information, J.T)))
