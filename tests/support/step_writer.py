"""Writes a random step as source code, one line at a time, running each line to learn its shape and type."""

from dataclasses import dataclass

import numpy as np

from tests.support.numpy_calls import NAMES
from tests.support.oracle import PLAIN_CONTROL_FLOW, loop

WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 20, 31, 33, 48, 64, 65, 100]
# Each is defined on the whole line, so no value needs a guard.
SMOOTH = [
    "np.tanh({v})", "lg.sigmoid({v})", "lg.softplus({v})", "np.sin({v})", "np.cos({v})", "np.arctan({v})",
    "np.exp(-{v} * {v})", "np.expm1(np.tanh({v}))", "np.log1p({v}**2)", "np.log(2 + np.sin({v}))",
    "np.sqrt(1 + np.square({v}))", "np.reciprocal(1.5 + np.cos({v}))", "-{v}", "0.7 * {v} - 0.2",
    "np.tanh({v})**3", "(1 + {v} * {v})**-0.7", "np.sinh(np.sin({v}))", "1 / (1 + np.exp(-{v}))",
    "{v} + {u}", "{u} - {v}", "{v} * {u}", "{u} * {v} + {v}", "{v} / (1 + {u} * {u})",
    "np.logaddexp({v}, {u})", "(1.5 + np.sin({v}))**np.tanh({u})",
    "np.arcsinh({v})", "np.arctan2({v}, 2 + np.sin({u}))", "np.hypot({v}, 1)", "np.sinc({v})",
    "np.log2(1 + np.exp2(np.sin({v})))", "sp.erf({v})", "sp.log_ndtr(np.sin({v}))",
    "sp.gammaln(2 + np.sin({v}))", "sp.ndtri(0.5 + 0.4 * np.sin({v}))",
    "lg.binary_cross_entropy({v}, lg.sigmoid({u}))",
    "np.arcsin(0.9 * np.sin({v}))", "np.cbrt(1 + {v}**2)", "sp.xlogy({v}, 1 + {u}**2)",
    "np.real(np.exp(1j * {v}) * ({u} - 1j))", "abs(np.sqrt({v} + 1j) + 1)", "(1 / ({v} - 2j)).imag",
    "lg.sigmoid({u}) * {v} + (1 - lg.sigmoid({u})) * np.tanh({v})",
]  # fmt: skip
# A fresh weight {w} moves each kink off the exact ties that rounding could break either way.
KINKED = [
    "np.maximum({v}, {u} + {w})", "np.minimum({v}, {w})", "lg.relu({v} + {w})", "np.abs({v} - {w})",
    "np.clip({v} + {w}, -0.5, 0.6)", "np.where({v} > {w}, {v}, {u})", "np.where({u} < {w}, 0.5, {v})",
    "({v} > {w}) * {u}", "np.sign({v} + {w}) * {u}", "np.floor({v} + {w}) + {u}",
    "np.where(({v} > {w}) & ~({u} > -{w}), {v}, {u} * {v})",
    "put({v}, {v} > {w}, 0.3)", "np.where({v} > {w}, np.sqrt({v} - {w})**3, {u})",
]  # fmt: skip
ALONG_AN_AXIS = [
    "np.sum({v}, axis={axis})", "{v}.mean(axis={axis}, keepdims=True)", "np.var({v}, axis={axis})",
    "np.max({v} + {w}, axis={axis})", "np.min({v} + {w}, axis={axis}, keepdims=True)",
    "lg.logsumexp({v}, axis={axis})", "lg.softmax({v}, axis={axis})", "lg.log_softmax({v}, axis={axis})",
    "np.linalg.norm({v} + {w}, axis={axis})", "np.cumsum({v}, axis={axis})",
    "np.prod(1 + 0.2 * np.sin({v}), axis={axis})", "{v} - {v}.mean(axis={axis}, keepdims=True)",
    "{v} / np.sqrt(0.1 + np.var({v}, axis={axis}, keepdims=True))", "np.flip({v}, axis={axis})",
    "np.roll({v}, 2, axis={axis})", "np.cumprod(1 + 0.2 * np.sin({v}), axis={axis})",
    "put({v}, np.s_[..., -1], np.sin({v}[..., 0]))",
]  # fmt: skip
# {a} is a positive definite matrix made of {v}.
FACTORED = [
    "np.linalg.solve({a}[..., ::-1, :], {v})", "np.linalg.slogdet({a})[1]", "np.linalg.inv({a})",
    "lg.solve_triangular(np.linalg.cholesky({a}), {v}, lower=True)",
]  # fmt: skip
_UNTIED = "{a} + 9 * np.diag(np.arange({v}.shape[-2], dtype={v}.dtype))"  # ties have no second derivative
# A kernel computes these by calls, or with tables. The exports refuse them.
CALLED = [
    f"np.linalg.eigvalsh({_UNTIED}) / 9", f"np.linalg.svdvals({_UNTIED}) / 9", "np.linalg.pinv({a})",
    "np.fft.irfft(np.fft.rfft({v}, 6) ** 2) / 6", "np.fft.fft2({v} + 1j, norm='ortho').imag",
]  # fmt: skip
# {v} is too long to be sorted by comparing all pairs.
LONG_SORTS = [
    "np.sort({v} + {w}, axis=-1)", "np.take_along_axis({v}, np.argsort({v} + {w}, axis=-1), axis=-1)",
    "np.median({v} + {w}, axis=-1)",
]  # fmt: skip
# Shifted copies of a grid {v}. {p} is the grid with a border of one entry.
STENCILS = [
    "np.roll({v}, 1, -1) + np.roll({v}, -1, -2) * {v}", "np.roll({v}, (1, -2), (-2, -1)) * {u}",
    "{p}[..., 2:, 1:-1] * {p}[..., 1:-1, :-2] - {p}[..., :-2, 2:]", "np.sin({p})[..., 1:, :-1]",
    "put({v}, np.s_[..., 1:, :], np.sin({v}[..., :-1, :]))", "{v}[..., 1:] * {v}[..., :-1]",
    "np.concatenate([{v}[..., 1:, :], {w}[:1] + {v}[..., :1, :]], -2)", "{p}[..., 0, 1:] + {p}[..., 1, :-1]",
]  # fmt: skip
ACROSS_ROWS = [
    "{v} - {v}.mean(axis=0)", "{v} * np.sin(np.sum({v}) / {v}.size)", "np.roll({v}, 1, axis=0)",
    "{v} * {v}[0]", "{v}[::-1] + {v}", "np.cumsum({v}, axis=0)", "lg.softmax({v}, axis=0)",
]  # fmt: skip
# The source of each custom function. Only the first has the true slope, and the last is not linear in g.
RULES = {
    "ruled_sine": ("np.sin(v)", "ruled_sine(v), np.cos(v)", "g * saved"),
    "surrogate_slope": ("np.tanh(v)", "surrogate_slope(v), v", "g / (1 + saved * saved)"),
    "surrogate_value": ("np.sin(v)", "np.tanh(v), np.exp(-v * v)", "g * saved"),
    "surrogate_squash": ("v", "v, None", "np.tanh(g)"),
}
# {each} maps a function of one row over the rows.
TRANSFORMED = [
    "lg.jvp(lambda a: np.sin(a * {v}), ({v} + {w},), (np.cos({v}),))[1]",
    "lg.grad(lambda a: np.sum(np.sin(a * {w})))({v})",
    "{each}(lambda a: a * np.cos(np.sum(a * {w}) / a.size))({v})",
    "{each}(lambda a: lg.jacobian(lambda b: np.sin(b * np.mean(b * {w})).ravel()[:2])(a)[0])({v})",
    "scan(lambda c, _: (np.tanh(c * {w} + {v}).astype(c.dtype), None), {v}, steps=3)[0]",
    "lg.jvp(lg.grad(lambda a: np.sum(np.sin(a * {w}) * a)), ({v},), (np.cos({v}),))[1]",
    "{each}(lambda a: a * lg.hessian(lambda s: np.mean(np.sin(s * a * {w})))(np.mean(a)))({v})",
    "{each}(lg.grad(lambda a: np.mean(abs(np.mean(a) / (2 + np.sin(np.mean(a)) + 1j * {w})) ** 2)))({v})",
]
# Functions of one row a. The loops take from 0 to 4 steps, and a factorization fails where it is not taken.
CONTROL_FLOW = [
    "while_loop(lambda s: s[0] < 1 + 3 * np.mean(np.sin(a + {w})), "
    "lambda s: (s[0] + 1, np.tanh(s[1] * {w} + a).astype(a.dtype)), (0, a))[1]",
    "while_loop(lambda b: np.mean(b * b) > 0.3, lambda b: (b * 0.6 * np.cos(b + {w})).astype(a.dtype), a)",
    "cond(np.mean(a - {w}) > 0, lambda b: np.sin(b * {w}), lambda b: b + {w}, a)",
    "cond(np.mean(a - {w}) > 0, "
    "lambda: a * np.linalg.cholesky(np.reshape(np.mean(a - {w}), (1, 1)))[0, 0] ** 3, lambda: a * {w})",
    "while_loop(lambda b: np.mean(b * b) > 0.3, lambda b: cond(np.mean(b + {w}) > 0, "
    "lambda: while_loop(lambda c: np.mean(abs(c)) > 0.5, lambda c: 0.7 * c, 0.8 * b), lambda: b / 2), a)",
]
# A complex value is made, changed a few times, and turned real again. Its parts may differ in shape, and each
# change keeps it away from poles and branch cuts.
MADE_COMPLEX = ["{v} + 1j * {u}", "{u} - 1j * {v}", "{v} * np.exp(1j * {u})", "{v} / (0.5 + 1j * {w})"]
COMPLEX = [
    "np.conj({z})", "{z} * ({u} + 0.5j)", "{z} / (1 + 1j * {u})", "{u} / (3 + np.exp(1j * {z}.real))",
    "{z} ** 2 / (1 + {z} * np.conj({z}))", "np.exp(1j * np.sin({z}.imag) - np.cos({z}.real))",
    "np.sqrt(1 + {z}.real ** 2 + 1j * {w})", "np.log(2 + np.sin({z}.imag) + 1j * {u})",
    "np.sin({z} / (1 + {z}.real ** 2 + {z}.imag ** 2))", "np.where({w} > 0, {z}, {u})",
    "np.stack([{z}, {v}], -1).sum(-1)",
    "scan(lambda c, _: (0.6j * c + {z}, None), {z}, steps=3)[0]",
]  # fmt: skip
COMPLEX_ALONG_AN_AXIS = ["np.cumsum({z}, axis={axis})", "{z} - {z}.mean(axis={axis}, keepdims=True)"]
MADE_REAL = [
    "{z}.real",
    "{z}.imag",
    "abs({z} + 0.1 + 0.1j * {w}) ** 2",
    "np.angle(3 + np.exp(1j * {z}.imag))",
]


@dataclass(frozen=True)
class Value:
    """A float array with a row axis (unless the step is unbatched) and then ``shape``."""

    name: str
    shape: tuple


class StepWriter:
    """``arrays`` is what the step reads: weights (w), per-row values (r), states (h) and inputs (x)."""

    def __init__(self, rng, T, rows, dtypes, apart, calls=False):
        """``rows`` is ``(B,)`` or ``()``. With ``apart``, the step is one that ``lengths`` allows. With
        ``calls``, it may use the operations in ``CALLED``, and arrays of the sizes that need calls.
        """
        self.calls = calls
        self.matrix_functions = FACTORED + CALLED if calls else FACTORED
        self.rng, self.T, self.rows, self.dtypes, self.apart = rng, T, rows, dtypes, apart
        self.widths = [self.choose(WIDTHS), self.choose(WIDTHS[:9]), *(rows if 0 < sum(rows) < 40 else ())]
        self.arrays = {"w": {}, "r": {}, "h": {}, "x": {}}
        self.scope = NAMES | {"float32": np.float32, "float64": np.float64, "scan": loop} | PLAIN_CONTROL_FLOW
        self.preamble, self.trained = ["scan = globals().get('scan', lg.scan)"], {"h0"}
        self.lines, self.values, self.unused = [], [], []
        self.factorizations = []  # a step that leaves one unused may rely on its error, and is not compiled

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, p):
        return self.rng.random() < p

    def any_shape(self):
        small = tuple(int(n) for n in self.rng.integers(1, 6, 2))
        return self.choose([(), small, *[(self.choose(self.widths),)] * 3])

    def array(self, kind, shape, *, scale=1.0, draw=None, by_row=True):
        """A new array for the step to read. Returns its name."""
        name = f"{kind}{len(self.arrays[kind])}"
        shape = (*self.rows, *shape) if kind != "w" and by_row else shape
        shape = (self.T + 1, *shape) if kind == "x" else shape  # one more, so that T = 0 has an example
        a = np.asarray(
            draw(shape) if draw else self.rng.normal(0, scale, shape).astype(self.choose(self.dtypes))
        )
        self.arrays[kind][name], self.scope[name] = (a[1:], a[0]) if kind == "x" else (a, a)
        return name

    def weight(self, *shape, summed=1):
        return self.array("w", shape, scale=summed**-0.5)

    def source_value(self, kind, shape):
        self.values.append(Value(self.array(kind, shape), shape))
        self.unused.append(self.values[-1])
        return self.values[-1]

    def indices(self, n, shape=(), low=0):
        dtype = self.choose([np.int64, np.int32])
        return self.array(self.choose("xxr"), shape, draw=lambda s: self.rng.integers(low, n, s, dtype))

    def write(self, expression):
        """Adds a line, scaled down if its value is large."""
        result = eval(expression, self.scope)
        if (size := np.max(np.abs(result))) > 6:
            return self.write(f"({expression}) / {float(size):.0f}")
        value = Value(f"v{len(self.lines)}", result.shape[len(self.rows) :])
        self.lines.append(f"{value.name} = {expression}  # {result.dtype}{list(result.shape)}")
        self.scope[value.name] = result
        self.values.append(value)
        self.unused.append(value)
        return value

    def pick(self, fits=lambda value: True):
        """A value that fits, for choice one that nothing has used yet; None if there is none."""
        options = [v for v in self.unused if fits(v)] if self.chance(0.75) else []
        options = options or [v for v in self.values if fits(v)]
        if not options:
            return None
        value = self.choose(options)
        self.unused = [v for v in self.unused if v != value]
        return value

    def like(self, shape):
        """A value of this shape: one that exists, another that is projected, or a new input."""
        if self.chance(0.85) and (value := self.pick(lambda v: v.shape == shape)):
            return value
        if self.chance(0.6):
            self.project(self.pick(), shape)
        else:
            self.source_value(self.choose("xr"), shape)
        return self.unused.pop()

    def of_rank(self, *ranks):
        shape = (self.choose(self.widths),) if 1 in ranks else (3, 2)
        return self.pick(lambda v: len(v.shape) in ranks) or self.like(shape)

    def reshaped(self, name, shape):
        if not self.rows:
            return f"{name}.reshape({shape})"
        return (
            f"{name}.reshape({(-1, *shape)})"
            if self.chance(0.5)
            else f"{name}.reshape(len({name}), *{shape})"
        )

    def project(self, v, shape):
        n, m = int(np.prod(v.shape)), int(np.prod(shape))
        flat = v.name if len(v.shape) == 1 else self.reshaped(v.name, (n,))
        if shape == ():
            return self.write(f"{flat} @ {self.weight(n, summed=n)}")
        w = self.weight(n, m, summed=n) if self.chance(0.7) else self.weight(m, n, summed=n) + ".T"
        product = self.write(f"{flat} @ {w}")
        return product if len(shape) == 1 else self.write(self.reshaped(self.unused.pop().name, shape))

    def partner(self, v):
        """An expression that broadcasts against v."""
        if self.chance(0.55):
            return self.like(v.shape).name
        if v.shape and self.chance(0.3):
            return f"{self.like(v.shape[:-1]).name}[..., None]"
        shape = self.choose([v.shape, v.shape[1:], (), tuple(self.choose([1, n]) for n in v.shape)])
        if not self.apart and self.chance(0.25):
            return self.array("x", shape, by_row=False)
        return self.choose(["{}", "{}", "np.tanh({})"]).format(self.weight(*shape))

    def expression(self, template, v, **more):
        """The template with v in it, and a new partner {u}, weight {w} and {axis} where it has those."""
        u = self.partner(v) if "{u}" in template else None
        w = self.weight(*v.shape) if "{w}" in template else None
        axis = -1 - self.rng.integers(max(1, len(v.shape)))
        if template.endswith("* {u}"):
            template += " + 0.1 * {v}"  # keeps the row axis and the float type, whatever {u} is
        return template.format(v=v.name, u=u, w=w, axis=axis, **more)

    def fill(self, template, v):
        self.write(self.expression(template, v))

    # Each method below adds one operation.

    def smooth(self):
        self.fill(self.choose(SMOOTH), self.pick())

    def kinked(self):
        self.fill(self.choose(KINKED), self.pick())

    def along_an_axis(self):
        self.fill(self.choose(ALONG_AN_AXIS), self.of_rank(1, 2))

    def across_rows(self):
        self.fill(self.choose(ACROSS_ROWS), self.pick())

    def product(self):
        self.project(self.pick(), self.any_shape())

    def gates(self):
        n, k = self.choose(self.widths), self.choose([2, 3, 4])
        self.project(self.of_rank(1), (k * n,))
        whole = self.write(f"{self.unused.pop().name} + {self.weight(k * n)}")
        self.unused.pop()
        for part in range(k):
            self.write(
                f"{self.choose(['lg.sigmoid', 'np.tanh'])}(np.split({whole.name}, {k}, axis=-1)[{part}])"
            )

    def einsum(self):
        sizes = dict(zip("ijk", (int(n) for n in self.rng.integers(1, 6, 3))))
        v = self.of_rank(1, 2)
        first = "ij"[: len(v.shape)]
        sizes |= dict(zip(first, v.shape))
        second = "".join(self.rng.permutation(list("ijk"))[: self.rng.integers(1, 3)])
        shape, b = tuple(sizes[c] for c in second), self.choose(["b", "..."]) if self.rows else ""
        out = "".join(self.rng.permutation(sorted({*first, *second}))[: self.rng.integers(3)])
        if self.chance(0.5):
            self.write(
                f"np.einsum('{b}{first},{second}->{b}{out}', {v.name}, {self.weight(*shape, summed=3)})"
            )
        else:
            self.write(f"np.einsum('{b}{first},{b}{second}->{b}{out}', {v.name}, {self.like(shape).name})")

    def matrix_product(self):
        v, k = self.of_rank(2), self.choose([1, 2, 3, 5, 8])
        (n, m), form = v.shape, self.rng.integers(4)
        if form == 0:
            self.write(f"{v.name} @ {self.weight(m, k, summed=m)}")
        elif form == 1:
            self.write(f"{self.weight(k, n, summed=n)} @ {v.name}")
        elif form == 2:
            self.write(f"{v.name} @ {self.like((m, k)).name}")
        else:
            self.write(f"np.swapaxes({v.name}, -1, -2) @ {v.name}")

    def factored(self):
        v = self.pick(lambda v: len(v.shape) == 2 and v.shape[0] < 6) or self.like((3, 2))
        self.factor(v)

    def large_matrix(self):
        self.factor(self.like((self.choose([25, 28, 33]), 2)))

    def factor(self, v):
        a = f"({v.name} @ {v.name}.mT / {v.shape[1]} + 4 * np.eye({v.shape[0]}, dtype={v.name}.dtype))"
        self.fill(self.choose(self.matrix_functions).replace("{a}", a), v)
        self.factorizations.append(self.values[-1].name)

    def long_sort(self):
        self.fill(self.choose(LONG_SORTS), self.like((self.choose([65, 100, 131]),)))

    def binned(self):
        v, bins = self.of_rank(1), self.choose(self.widths)
        count = f"lambda ids, terms: np.bincount(ids, terms, minlength={bins}).astype(terms.dtype)"
        self.write(f"{'each' if self.rows else ''}({count})({self.indices(bins, v.shape)}, {v.name})")

    def stencil(self):
        v = self.like((self.choose([4, 8, 17]), self.choose([8, 9, 20, 33])))
        border = [(0, 0)] * len(self.rows) + [(1, 1), (1, 1)]
        mode = self.choose(["", "", ", constant_values=0.5", ", 'wrap'", ", 'edge'"])
        self.fill(self.choose(STENCILS).replace("{p}", f"np.pad({{v}}, {border}{mode})"), v)

    def look_up(self):
        v, form = self.of_rank(1), self.rng.integers(5)
        (n,) = v.shape
        if form == 0:
            self.write(f"lg.take({self.weight(6, n)}, {self.indices(6, low=-6)}) * {v.name}")
        elif form == 1:
            self.write(f"lg.take({self.weight(n, 3)}, np.argmax({v.name} + {self.weight(n)}, axis=-1))")
        elif form == 2:
            self.write(f"np.take_along_axis({v.name}, {self.indices(n, (3,))}, axis=-1)")
        elif form == 3:
            self.write(f"lg.cross_entropy({v.name}, {self.indices(n)})")
        else:
            self.write(f"{v.name}[..., {self.rng.integers(-n, n, 4).tolist()}]")

    def masked(self):
        v = self.pick()
        mask = self.array(self.choose("xrw"), v.shape, draw=lambda shape: self.rng.random(shape) < 0.5)
        self.fill(self.choose([f"np.where({mask}, {{v}}, {{u}})", f"{mask} * {{v}}"]), v)

    def masked_nan_rows(self):
        v, n = self.of_rank(1), self.choose(self.widths)

        def draw(shape):
            a = self.rng.normal(size=shape).astype(self.choose(self.dtypes))
            return np.where(self.rng.random((*shape[:-1], 1)) < 0.4, np.nan, a)

        x = self.array(self.choose("xxr"), (n,), draw=draw)
        seen = f"{x} @ {self.weight(n, *v.shape, summed=n)}"
        seen = self.choose(
            [seen, f"np.tanh({seen} + {v.name})", f"({seen} * {v.name}) @ {self.weight(*v.shape * 2)}"]
        )
        self.write(f"np.where(np.isnan({x}[..., :1]), {v.name}, {seen})")

    def custom_rule(self):
        v, name = self.pick(), self.choose(list(RULES))
        if name not in self.scope:
            f, fwd, bwd = RULES[name]
            self.preamble += [
                f"{name} = lg.custom_vjp(lambda v: {f})",
                f"{name}.defvjp(lambda v: ({fwd}), lambda saved, g: ({bwd},))",
            ]
            exec("\n".join(self.preamble[-2:]), self.scope)
        # The weight makes the loop differentiate each call, as a scan does, even that of the first step.
        self.trained.add(w := self.weight(*v.shape))
        alone = self.chance(0.4) and not (self.apart and name == "surrogate_squash")
        self.write(f"{v.name} * {name}({w})" if alone else f"{name}({v.name} + {w})")

    def assigned(self):
        v = self.of_rank(1)
        (n,), name = v.shape, f"a{len(self.lines)}"
        at = self.indices(n, low=-n)
        index = self.choose([f"np.arange(len({name})), {at}" if self.rows else at, "..., -1"])
        new = self.like(()).name
        # Adding 0 makes the array traced whenever the index or the new entry is.
        lines = [f"{name} = {v.name} + 0 * ({new} + ({at} == 0))[..., None]"]
        lines.append(f"{name}[{index}] {self.choose(['=', '+='])} {new}")
        exec("\n".join(lines), self.scope)
        self.lines += lines
        self.write(f"np.sin({name})")

    def noise(self):
        v = self.pick()
        keys = self.array("x", (2,), draw=lambda shape: self.rng.integers(2**32, size=shape, dtype=np.uint32))
        draw = f"lambda key: lg.random.{self.choose(['normal', 'uniform'])}(key, {v.shape})"
        self.write(f"{v.name} * {'lg.vmap' if self.rows else ''}({draw})({keys})")

    def transformed(self):
        self.fill(self.choose(TRANSFORMED).replace("{each}", "lg.vmap" if self.rows else ""), self.pick())

    def control_flow(self):
        self.fill(f"{'each' if self.rows else ''}(lambda a: {self.choose(CONTROL_FLOW)})({{v}})", self.pick())

    def complex_valued(self):
        v = self.pick()
        changes = COMPLEX + COMPLEX_ALONG_AN_AXIS * bool(v.shape)
        z = None
        for template in [
            self.choose(MADE_COMPLEX),
            *[self.choose(changes) for _ in range(self.choose([1, 3]))],
        ]:
            expression = self.expression(template, v, z=z)
            z = f"z{len(self.lines)}"
            self.lines.append(f"{z} = {expression}")
            exec(self.lines[-1], self.scope)
        self.write(self.expression(self.choose(MADE_REAL), v, z=z))

    def sliced(self):
        v = self.of_rank(1, 2)

        def index(n):
            start = self.rng.integers(n)
            return self.choose(
                [":", f"{start}:", f":{start + 1}", "::2", "::-1", f"{start}::-3", f"{start}", "-1"]
            )

        self.write(f"{v.name}[..., {', '.join(map(index, v.shape))}]")

    def joined(self):
        v = self.pick(lambda v: np.prod(v.shape) <= 40) or self.like(())
        if len(v.shape) < 2 and self.chance(0.4 if v.shape else 1):
            axis = -1 - self.rng.integers(len(v.shape) + 1)
            self.write(f"np.stack([{v.name}, {self.like(v.shape).name}], axis={axis})")
        else:
            other = self.like((*v.shape[:-1], self.choose([1, 3, v.shape[-1]])))
            self.write(f"np.concatenate([{v.name}, {other.name}], axis=-1)")

    def rearranged(self):
        v = self.of_rank(1, 2)
        n = int(np.prod(v.shape))
        d = self.choose([d for d in range(1, n + 1) if n % d == 0])
        options = [self.reshaped(v.name, (d, n // d)), self.reshaped(v.name, (n,))]
        if len(v.shape) == 2:
            options += [f"np.swapaxes({v.name}, -1, -2)"] * 2
        if n <= 40:
            widths = [(0, 0)] * (len(self.rows) + len(v.shape) - 1) + [(2, 1)]
            options += [f"np.tile({v.name}, 2)", f"np.repeat({v.name}, 2, -1)", f"np.pad({v.name}, {widths})"]
        self.write(self.choose(options))

    def converted(self):
        v = self.pick()
        casts = [f"{v.name}.astype({np.dtype(dtype)})" for dtype in self.dtypes]
        self.write(self.choose([f"{v.name} * lg.stop_gradient({v.name})", *casts * 2]))

    def next_state(self, state):
        """Mostly a bounded function of some value; sometimes another value, untouched."""
        if self.chance(0.15):
            new = self.choose([v for v in self.values if v.shape == state.shape and v.name[0] != "v"]).name
        else:
            form = self.choose(
                ["np.tanh({v})", "0.5 * {h} + 0.5 * np.sin({v})", "0.6 * {h} * np.cos({v}) + 0.3"]
            )
            self.write(form.format(v=self.like(state.shape).name, h=state.name))
            new = self.unused.pop().name
        dtype = self.scope[state.name].dtype
        return new if self.scope[new].dtype == dtype else f"{new}.astype({dtype})"

    def compose(self, operations, control_flow=False):
        """The source of ``step(w, r, h, x)``, whose arguments are dicts like those in ``arrays``.

        With ``control_flow`` it has some ``while_loop`` or ``cond``, which the exports refuse.
        """
        states = [self.source_value("h", self.any_shape()) for _ in range(self.choose([1, 1, 2, 2, 3, 5]))]
        self.source_value("x", self.any_shape())
        kinds = [self.smooth] * 5 + [self.kinked, self.product, self.along_an_axis] * 2
        kinds += [self.gates, self.einsum, self.matrix_product, self.look_up, self.masked, self.sliced]
        kinds += [self.joined, self.rearranged, self.assigned, self.complex_valued]
        kinds += [self.factored] * self.chance(0.5)
        kinds += [self.custom_rule, self.masked_nan_rows, self.transformed, self.noise] * 2 * self.chance(0.5)
        if self.calls and self.chance(0.5):
            kinds += [self.large_matrix, self.long_sort, self.binned, self.stencil, self.stencil]
        kinds += [self.converted] * self.chance(0.4)
        kinds += [self.across_rows] * 2 * (bool(self.rows) and not self.apart and self.chance(0.3))
        if self.chance(0.3):  # a step of few kinds goes deeper into each
            kinds = [self.choose(kinds) for _ in range(3)]
        for i in range(operations):
            has_control_flow = control_flow and (i == 1 or self.chance(0.1))
            (self.control_flow if has_control_flow else self.choose(kinds))()

        new = {state.name: self.next_state(state) for state in states}
        ys = [v.name for v in (*self.unused[-4:], self.choose(self.values))] if self.chance(0.9) else []
        ys += [name for name in self.factorizations if name not in ys]
        if not self.apart and self.chance(0.25):
            ys.append(f"np.sum({self.pick().name}{self.choose(['', ', axis=0']) if self.rows else ''}) / 9")
        if not self.apart and self.chance(0.15):
            total = self.array("h", (), by_row=False)
            new[total] = f"0.5 * {total} + np.mean({self.pick().name}).astype({self.scope[total].dtype})"

        reading = [
            f"{name} = {kind}[{name!r}]  # {self.scope[name].dtype}{list(self.scope[name].shape)}"
            for kind, arrays in self.arrays.items()
            for name in arrays
        ]
        state = ", ".join(f"{name!r}: {value}" for name, value in new.items())
        lines = ["def step(w, r, h, x):", *reading, *self.lines, f"return {{{state}}}, [{', '.join(ys)}]"]
        return "\n".join([*self.preamble, "\n    ".join(lines)])
