"""Random whole training steps, written as source, which must give under ``jit`` what they give eagerly.

    python -m tests.support.random_programs --seeds 0 1000

runs them under the guards of the harness. A stray access stops the process, after its seed has been shown.
"""

import argparse
import random
import warnings
from contextlib import nullcontext

import numpy as np

import loopgrad as lg
from loopgrad import pytree
from loopgrad.graph import check as graph_check
from tests.support import harness
from tests.support.oracle import threads

WIDTHS = (1, 2, 5, 16, 21, 50)
UNARY = ("np.tanh({})", "lg.sigmoid({})", "{} ** 2", "-{}", "0.5 * {} + 1", "lg.softplus({})", "np.sin({})")
BINARY = ("{} + {}", "{} - {}", "{} * {}", "{} / (2 + np.tanh({}))", "np.logaddexp({}, {})")


class Writer:
    """Every value has the axes T, B and a width. What mixes steps or rows is spread over them again."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.shapes, self.lines, self.terms = {}, [], []
        self.masked, self.inputs = rng.random() < 0.5, rng.choice(WIDTHS)
        self.values = [("xs", self.inputs)]
        moves = [
            self.unary,
            self.binary,
            self.product,
            self.rearranged,
            self.reduced,
            self.mixed,
            self.looked_up,
            self.complex_valued,
            self.mapped,
            self.differentiated,
        ]
        plan = [self.scan] * rng.choice((0, 1, 1, 1, 2)) + rng.choices(moves, k=rng.randint(2, 7))
        rng.shuffle(plan)
        for move in plan:
            expression, width = move(*self.pick())
            self.values.append((f"v{len(self.values)}", width))
            self.lines.append(f"{self.values[-1][0]} = {expression}")
        self.terms += [self.loss(*self.values[-1])] + [self.loss(*self.pick())] * (rng.random() < 0.3)
        body = [
            "(T, B), mask = ids.shape, lg.mask(lengths, len(ids))",
            *self.lines,
            f"total = {' + '.join(self.terms)} + np.sum({self.weight(3)} ** 2)",
            f"return total, {rng.choice([self.pick()[0], None])}",
        ]
        self.source = "\n    ".join(["def loss(p, xs, ids, lengths):", *body])

    def pick(self):
        return self.values[-1] if self.rng.random() < 0.75 else self.rng.choice(self.values)

    def weight(self, *shape):
        self.shapes[name := f"w{len(self.shapes)}"] = shape
        return f"p['{name}']"

    def like(self, width):
        others = [name for name, own in self.values if own in (width, 1)]
        return self.rng.choice([*others, self.weight(width), self.weight()])

    def unary(self, x, width):
        return self.rng.choice([*UNARY, "lg.softmax({})", "np.where(mask[..., None], {}, 0)"]).format(
            x
        ), width

    def binary(self, x, width):
        return self.rng.choice(BINARY).format(x, self.like(width)), width

    def product(self, x, width):
        n = self.rng.choice(WIDTHS)
        forms = (
            lambda: f"{x} @ {self.weight(width, n)} + {self.weight(n)}",
            lambda: f"{x} @ {self.weight(n, width)}.T",
            lambda: f"({x}.reshape(T * B, -1) @ {self.weight(width, n)}).reshape(T, B, -1)",
            lambda: (
                f"np.einsum('tbi,tbj,ijk->tbk', {x}, {x}[..., :2], {self.weight(width, min(width, 2), n)})"
            ),
        )
        return self.rng.choice(forms)(), n

    def rearranged(self, x, width):
        other, more = self.pick()
        return self.rng.choice([
            (f"np.concatenate([{x}, {other}], -1)", width + more),
            (f"{x}[..., ::2]", (width + 1) // 2),
            (f"np.cumsum({x}[..., ::-1], -1) / {width}", width),
            (f"np.tanh({x}.transpose(1, 2, 0) * {self.weight(width, 1)}).transpose(2, 0, 1)", width),
        ])  # fmt: skip

    def reduced(self, x, width):
        axes = self.rng.choice(["0", "1", "2", "(0, 1)", "(1, 2)", "(0, 2)", "None"])
        return f"{x} + {self.rng.choice(['np.mean', 'np.mean', 'np.max'])}({x}, {axes}, keepdims=True)", width

    def mixed(self, x, width):
        scores = f"lg.softmax(np.einsum('tbi,sbi->bts', {x}, {x}) / {width})"
        forms = (
            f"np.concatenate([{x}[:1], {x}[1:] - {x}[:-1]])",
            f"{x}[::-1]",
            f"np.cumsum({x}, 0) / T",
            f"np.roll({x}, 1, 1)",
            f"{x} + {x}[np.maximum(lengths - 1, 0), np.arange(B)]",
            f"np.einsum('bts,sbi->tbi', {scores}, {x})",
        )
        return self.rng.choice(forms), width

    def looked_up(self, x, width):
        return f"{x} * lg.take({self.weight(7, width)}, ids)", width

    def complex_valued(self, x, width):
        """The real and imaginary parts often differ in shape, so that one of them must be broadcast."""
        rng, other = self.rng, self.like(width)
        z = rng.choice([f"({x} + 1j * {other})", f"({other} - 1j * {x})", f"({x} / (0.5 + 1j * {other}))"])
        decay = f"0.7 * np.exp(1j * {self.weight(width)})"
        z = rng.choice([
            z,
            f"np.conj({z}) * {decay}",
            f"np.cumsum({z}, -1) / {width}",
            f"{z} @ ({self.weight(width, width)} + 1j * {self.weight()})",
            f"lg.scan(lambda h, x: ({decay} * h + x,) * 2, {z}[0], {z})[1]",
        ])  # fmt: skip
        return rng.choice(["np.real({})", "np.imag({})", "np.log1p(abs({}) ** 2)"]).format(z), width

    def mapped(self, x, width):
        w = self.weight(width, width)
        forms = (
            f"lg.vmap(lg.vmap(lambda a: np.tanh({w} @ a) * np.cos(np.mean(a))))({x})",
            f"lg.vmap(lambda a: np.cumsum(a @ {w}, 0) / T, 1, 1)({x})",
            f"lg.vmap(lambda a: lg.scan(lambda h, x: (np.tanh(h @ {w} + x),) * 2, a[0], a)[1], 1, 1)({x})",
        )
        return self.rng.choice(forms), width

    def differentiated(self, x, width):
        """A derivative inside the loss, so that the training step takes a second one, or a third."""
        rng, w = self.rng, self.weight(width)
        f = "lambda a: np.sum({})".format(rng.choice([
            f"np.sin(a * {w})",
            f"abs(np.mean({w}) / (2 + np.sin(a[..., :1]) + 1j * {w})) ** 2",
            f"np.sin(lg.scan(lambda h, x: (np.tanh(h * np.sin({w}) + x),) * 2, a[0], a)[1])",
        ]))  # fmt: skip
        forms = (f"lg.grad({f})({x})", f"lg.jvp(lg.grad({f}), ({x},), (np.cos({x}),))[1]")
        return rng.choice(forms), width

    def scan(self, x, width):
        rng, n = self.rng, self.rng.choice(WIDTHS)
        a = f"np.tanh(x @ {self.weight(width, n)} + h @ {self.weight(n, n)})"
        new = rng.choice([a, f"0.5 * h + lg.sigmoid({self.weight(n)}) * {a}"])
        options = ["lengths=lengths"] * self.masked + ["reverse=True"] * (rng.random() < 0.3)
        options += rng.choices([[], ["truncate=3"], ["memory=2000"]], (6, 1, 1))[0]
        first = f"np.zeros((B, {n}), xs.dtype)" + rng.choice(["", f" + {self.weight(n)}"])
        self.lines += [
            f"def step(h, x): return (h := {new}), h",
            f"last, ys = lg.scan(step, {first}, {', '.join([x, *options])})",
        ]
        if rng.random() < 0.3:
            self.lines.append(f"end{len(self.terms)} = np.mean(last ** 2)")
            self.terms.append(f"end{len(self.terms)}")
        return "ys", n

    def loss(self, x, width):
        each = self.rng.choice(
            [f"lg.cross_entropy({x}, ids % {width})", f"np.sum({x} * {x}, -1)", f"{x}[..., 0]"]
        )
        forms = ("np.mean({})", "np.sum(np.where(mask, {}, 0)) / (1 + np.sum(mask))", "np.mean(mask * {})")
        return self.rng.choice(forms).format(each)


class Trial:
    def __init__(self, seed):
        self.seed, self.writer = seed, Writer(seed)
        scope = {"np": np, "lg": lg}
        exec(self.writer.source, scope)
        self.loss, self.dtype = scope["loss"], np.float32 if seed % 3 == 0 else np.float64
        rng = np.random.default_rng(seed)
        shapes = self.writer.shapes.items()
        self.weights = {
            k: np.asarray(rng.normal(size=s) / np.prod(s[:-1]) ** 0.5, self.dtype) for k, s in shapes
        }

    def batch(self, T, B):
        rng = np.random.default_rng(self.seed)
        xs = rng.normal(size=(T, B, self.writer.inputs)).astype(self.dtype)
        return xs, rng.integers(7, size=(T, B)), rng.integers(T + 1, size=B)

    def trained(self, T, B, jit):
        """All that two steps give and leave."""
        optimizer = lg.optim.SGD(0.01, momentum=0.9) if self.seed % 5 else lg.optim.Adam(0.01, eps=0.1)

        def step(p, *data):
            results, grads = lg.value_and_grad(self.loss, has_aux=True)(p, *data)
            return optimizer.step(p, lg.optim.clip_by_global_norm(grads, 1.0)), (results, grads)

        step = lg.jit(step) if jit else step
        p, first = step(self.weights, *self.batch(T, B))
        return first, step(p, *self.batch(T, B)), optimizer.state_dict()


def check(seed, target=None):
    trial, rng = Trial(seed), random.Random(seed)
    T, B = rng.choice((2, 3, 9, 20)), rng.choice((1, 2, 7, 19, 35))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with lg.interpreted():
            right = trial.trained(T, B, jit=False)
        # Under guards no two arrays share memory, so some run without.
        with harness.strain(seed, target) if seed % 7 > 1 else nullcontext(), threads(rng.choice((1, 2, 3))):
            found = trial.trained(T, B, jit=True)
    close = 5e-4 if trial.dtype == np.float32 else 1e-9
    for name, a, b in zip(
        pytree.leaf_names(pytree.flatten(right)[1]), *map(pytree.leaves, (found, right)), strict=True
    ):
        where = f"{name}, with T = {T} and B = {B}, of seed {seed}:\n{trial.writer.source}"
        np.testing.assert_allclose(
            a, b, close, close * max(np.abs(b).max(), 0.01), err_msg=where, strict=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, nargs=2, required=True)
    graph_check.checks_every_rewrite = True
    for seed in range(*parser.parse_args().seeds):
        print(seed, end=" ", flush=True)
        check(seed)
