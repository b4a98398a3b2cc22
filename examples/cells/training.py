"""What the examples share: first weights, and a plain training loop."""

import numpy as np

import loopgrad as lg


def draw(rng, **shapes):
    """Float32 weights by name: zeros for a vector, and normal with variance 1/rows for a matrix."""
    p = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    for w in p.values():
        if w.ndim == 2:
            w[...] = rng.standard_normal(w.shape) / np.sqrt(len(w))
    return p


def fit(loss, p, next_batch, steps, lr):
    """Adam with clipping and a falling rate. Returns the trained weights."""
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
