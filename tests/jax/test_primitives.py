"""Each primitive's translation, inside a compiled scan, against XLA on edge values."""

import itertools
from functools import partial

import numpy as np
import pytest

jax = pytest.importorskip("jax")
import jax.numpy as jnp  # noqa: E402
from jax import lax  # noqa: E402

import loopgrad.jax  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # so every scan here is ours

FLOATS = np.array(
    [0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, 0.49999997, 30, -1e10, 3e9, np.inf, -np.inf, np.nan], "f4"
)
INTEGERS = np.array([0, 1, -1, 2, -2, 7, -7, 31, 32, 33, 2**31 - 1, -(2**31)], "i4")
STARTS = np.array([0, 1, 2, 3, 4, -1, -9, 2**31 - 1], "i4")


def pairs(values):
    return tuple(np.array(list(itertools.product(values, repeat=2))).T)


def draw(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def spoiled(x):
    """Examples with ties, infinities and NaN in some."""
    x = x.copy()
    flat = x.reshape(len(x), -1)
    flat[0], flat[1, 1], flat[2, 2], flat[3, :2], flat[4, 1:3] = 1, np.nan, np.inf, -np.inf, np.nan
    return x


def named(names):
    return {name: getattr(lax, name) for name in names.split()}


def cast_to(*dtypes):
    return {f"to {dtype}": partial(lax.convert_element_type, new_dtype=dtype) for dtype in dtypes}


def in_each_mode(name, f):
    return {f"{name} {mode}": partial(f, mode) for mode in ("clip", "fill", "promise_in_bounds")}


def triangular_solves():
    options = ("left_side", "lower", "transpose_a", "unit_diagonal")
    for flags in itertools.product([False, True], repeat=4):
        yield f"solve {flags}", partial(lax.linalg.triangular_solve, **dict(zip(options, flags)))


def window_gather(mode, x, i, j):
    numbers = lax.GatherDimensionNumbers(
        offset_dims=(0, 2), collapsed_slice_dims=(1,), start_index_map=(2, 0)
    )
    return lax.gather(x, jnp.array([[i, j], [j, 1], [0, 0]]), numbers, (2, 1, 2), mode=mode)


def convolutions():
    """Convolutions of (2, 4, 7, 6) images, each with its two gradients, which are convolutions too."""
    options = {
        "plain": {},
        "strided": {"window_strides": (2, 3), "padding": [(2, 0), (-1, 1)]},
        "dilated": {"lhs_dilation": (2, 1), "rhs_dilation": (1, 2), "padding": [(1, 1), (0, 2)]},
        "feature groups": {"feature_group_count": 2},
        "batch groups": {"batch_group_count": 2},
        "other axes": {"dimension_numbers": ("NCWH", "OIHW", "HCWN")},
    }

    def convolve(given, x, w):
        w = w[:, : 4 // given.get("feature_group_count", 1)]
        f = partial(lax.conv_general_dilated, **{"window_strides": (1, 1), "padding": "SAME"} | given)
        y, pullback = jax.vjp(f, x, w)
        return y, pullback(jnp.cos(y) / 8)

    for name, given in options.items():
        yield name, partial(convolve, given)


SQUARE = draw(6, 3, 3)
POSITIVE = SQUARE @ SQUARE.transpose(0, 2, 1) + np.eye(3, dtype="f4")
NOT_POSITIVE = np.array([-np.eye(3), np.ones((3, 3)), np.diag([1, 1, 0]), np.diag([1, 1, -1])], "f4")
LARGE = draw(3, 26, 26) / 4 + 2 * np.eye(26, dtype="f4")
LARGE_FAILING = np.array([-np.eye(26), np.diag(np.arange(26)[::-1]), np.full((26, 26), np.nan)], "f4")
SPREAD = draw(4, 5, 5) / 2 + np.diag(np.arange(1, 6, dtype="f4") * 2)  # with well separated spectra
INDEXED = (draw(64, 3, 4, 3), *pairs(STARTS))
COMPARISONS = "eq ne lt le gt ge max min add sub mul div rem"

# For each family, the arguments with a first axis of examples, and the functions of one example.
FAMILIES = {
    "functions of a float": (
        (FLOATS,),
        named(
            "neg abs sign floor ceil round exp exp2 expm1 log log1p sqrt rsqrt cbrt logistic tanh is_finite"
        )
        | named("asin acos atan sinh cosh asinh acosh atanh square")
        | cast_to("int32", "uint32", "int8", "uint8", "bool")
        | {f"power {n}": partial(lax.integer_pow, y=n) for n in (-3, -1, 0, 1, 2, 5)}
        | {"rint": jnp.round, "relu": jax.nn.relu, "softplus": jax.nn.softplus},
    ),
    "special functions": (
        (np.delete(FLOATS, [10, 11]),),
        named("sin cos tan erf erfc erf_inv lgamma digamma"),
    ),
    "two floats": (
        pairs(FLOATS),
        named(f"{COMPARISONS} pow atan2") | {"clamp": lambda a, b: lax.clamp(a, b, 1.0)},
    ),
    **{
        f"two of {dtype}": (
            pairs(INTEGERS.astype(dtype)),
            named(f"{COMPARISONS} bitwise_and bitwise_or bitwise_xor")
            | named("shift_left shift_right_logical shift_right_arithmetic")
            | {"floor": jnp.floor_divide, "signs": lambda a, b: (-a, ~a, jnp.abs(a), lax.sign(b), a**3)}
            | {"casts": lambda a, b: [a.astype(x) for x in ("f4", "i1", "u4", "?")]},
        )
        for dtype in ("int32", "uint32", "int8")
    },
    "booleans": (
        tuple(draw(2, 8, 4) > 0),
        named("eq lt ge max min bitwise_and bitwise_xor")
        | {
            "layout": lambda a, b: (jnp.pad(a, 1), lax.pad(a, b[0], [(1, 1, 1)]), a[b.argmax()], jnp.sort(a)),
            "others": lambda a, b: (a.at[b.sum()].set(b[0]), a.max(), a.argmin(), jnp.cumsum(a), a * 2.0),
        },
    ),
    "complex": (
        tuple(draw(2, 5, 3) + 1j * draw(2, 5, 3, 1)[..., 0]),
        named("add sub mul div eq dot")
        | {"parts": lambda a, b: (jnp.exp(a).real, b.imag, jnp.conj(a), abs(a), a**2, a.sum(), a * b.real)},
    ),
    "reductions": (
        (spoiled(draw(6, 3, 4)),),
        {f.__name__: partial(f, axis=1) for f in (jnp.sum, jnp.prod, jnp.max, jnp.argmax, jnp.argmin)}
        | {
            f"{name} {back}": partial(f, axis=1, reverse=back)
            for name, f in named("cumsum cummax cumlogsumexp").items()
            for back in (False, True)
        }
        | {"others": lambda x: (x.min(), (x > 0).any(0), (x > 0).all(1), (x > 0).sum(), jnp.cumprod(x, 0))}
        | {"sort": lambda x: (jnp.sort(x), jnp.argsort(x, 0)), "softmax": jax.nn.log_softmax},
    ),
    "layout and products": (
        (draw(3, 2, 3, 4),),
        {
            "reshape": lambda x: lax.reshape(x, (4, 6), (2, 0, 1)),
            "slice": lambda x: (
                x[1, ::2, 1:],
                x[:, ::-1],
                x[:, :0],
                lax.slice(x, (0, 0, 1), (2, 3, 4), (1, 2, 2)),
            ),
            "join": lambda x: (jnp.stack([x, -x], 1), jnp.concatenate([x, x[:1]]), jnp.tile(x, (1, 2, 1))),
            "split": lambda x: (jnp.split(x, [1], 2), jnp.unstack(x, axis=1)),
            "pad": lambda x: [lax.pad(x, v, [(1, 0, 1), (-1, 2, 0), (2, -3, 2)]) for v in (0.0, x[0, 0, 0])],
            "broadcast": lambda x: lax.broadcast_in_dim(x[:, :1], (2, 5, 3, 4), (0, 2, 3)) + jnp.arange(4.0),
            "products": lambda x: (
                jnp.einsum("abc,adc->dab", x, x),
                jnp.outer(x[0, 0], x[1, 1]),
                x[0] @ x[1, 0],
            ),
            "barrier": lambda x: lax.optimization_barrier((x, x[0])),
            "integers": lambda x: x[0].astype("i4") @ x[1].astype("i4").T,
            "switch": lambda x: lax.switch(x.argmax() % 5 - 1, [jnp.sin, jnp.cos, jnp.negative], x),
            "inner scan": lambda x: lax.scan(lambda h, row: (h / 2 + row, h), x[0], x, reverse=True),
        },
    ),
    "reading at indices": (
        INDEXED,
        in_each_mode("get", lambda mode, x, i, j: x.at[jnp.array([i, j]), :, j].get(mode=mode))
        | in_each_mode("windows", window_gather)
        | {
            "dynamic slice": lambda x, i, j: lax.dynamic_slice(x, (i, j, i), (2, 2, 3)),
            "along": lambda x, i, j: jnp.take_along_axis(x, jnp.full((3, 2, 3), i).at[0].set(j), 1),
            "batched": lambda x, i, j: jax.vmap(lambda a, k: a[k], (2, 0))(x, jnp.array([i, j, 1])),
        },
    ),
    "writing at indices": (
        INDEXED,
        in_each_mode("add", lambda mode, x, i, j: x.at[jnp.array([i, j]), 1:3].add(x[0, 0], mode=mode))
        | in_each_mode("set", lambda mode, x, i, j: x.at[i, :, j].set(x[0, :, 0], mode=mode))
        | {
            "dynamic update": lambda x, i, j: lax.dynamic_update_slice(x, -x[:2, :2], (i, j, i)),
            "batched": lambda x, i, j: jax.vmap(lambda a, k: a.at[k].set(0), (2, 0))(x, jnp.array([i, j, 1])),
            "gradient": lambda x, i, j: jax.grad(lambda x: jnp.sum(window_gather("fill", x, i, j) * 2))(x),
        },
    ),
    "cholesky": ((np.concatenate([POSITIVE, NOT_POSITIVE]),), {"cholesky": jnp.linalg.cholesky}),
    "triangles": ((POSITIVE + SQUARE, SQUARE), dict(triangular_solves())),
    "lu": (
        (np.concatenate([SQUARE, NOT_POSITIVE]),),
        {"lu": lax.linalg.lu, "wide": lambda a: lax.linalg.lu(jnp.stack([a[:2], a[1:]]))}
        | {"slogdet": lambda a: tuple(jnp.linalg.slogdet(a))},
    ),
    "solve": ((SQUARE,), {"gradient": jax.grad(lambda a: jnp.linalg.solve(a, a[0] ** 2).sum())}),
    "large cholesky": (
        (np.concatenate([LARGE @ LARGE.transpose(0, 2, 1), LARGE_FAILING]),),
        {
            "cholesky": jnp.linalg.cholesky,
            "of a constant": lambda a: a * jnp.linalg.cholesky(2 * jnp.eye(26)),
        },
    ),
    "large triangles": ((LARGE, LARGE[::-1]), dict(triangular_solves())),
    "large lu": (
        (np.concatenate([LARGE[:, ::-1], LARGE_FAILING[:2]]),),
        {"lu": lax.linalg.lu, "stack": lambda a: lax.linalg.lu(jnp.stack([a, a[::-1]]))},
    ),
    "spectra": (
        (np.concatenate([SPREAD, np.full((1, 5, 5), np.nan, "f4")]),),
        {
            f"eigh {lower}": partial(lax.linalg.eigh, lower=lower, symmetrize_input=False)
            for lower in (False, True)
        }
        | {
            "svd": lambda a: [tuple(jnp.linalg.svd(x, full_matrices=False)) for x in (a, a[:3], a[:, :3])],
            "values": lambda a: jnp.linalg.svdvals(a[:2]),
            "gradient": jax.grad(lambda a: jnp.sum(jnp.linalg.eigh(a)[1][0] ** 3)),
        },
    ),
    "qr": (
        (LARGE,),
        {"qr": lambda a: [tuple(jnp.linalg.qr(x)) for x in (a, a[:4, :4], a[:5, :2], a[:2, :5])]},
    ),
    "fourier": (
        (draw(3, 6, 5) / 4,),
        {name: getattr(jnp.fft, name) for name in ("fft", "ifft2", "rfft", "rfft2", "irfft")}
        | {
            "odd": lambda x: jnp.fft.irfft2(x * (1 + 2j), (6, 9)),
            "gradient": jax.grad(lambda x: jnp.sum(jnp.fft.irfft(jnp.fft.rfft(x, axis=0) ** 2, axis=0) * x)),
        },
    ),
    "convolutions": ((draw(2, 2, 4, 7, 6) / 2, draw(2, 6, 4, 3, 2) / 2), dict(convolutions())),
    "long sorts": (
        (np.round(spoiled(draw(6, 100))), draw(6, 100, 1)[..., 0]),
        {
            "argsort": lambda a, b: [jnp.argsort(x) for x in (a, a > 0, a.astype("i1"), b.astype("u4"))],
            "two keys": lambda a, b: lax.sort((a, b), num_keys=2),
        },
    ),
    "keys": (
        (jax.random.split(jax.random.key(3), 3),),
        {
            "split": lambda key: jax.random.split(key, (2, 2))[1],
            "fold in": lambda key: jax.random.fold_in(jax.random.key_data(key), 2**32 - 1),
            "bits": lambda key: (jax.random.bits(key, (2, 3)), jax.random.bits(key, (), "uint8")),
            "draws": lambda key: (jax.random.uniform(key, (3,)), jax.random.normal(key, (3,))),
        },
    ),
}


def plain(x):
    return np.asarray(jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_translation_gives_what_xla_gives(family):
    args, functions = FAMILIES[family]

    def on_each(*args):
        return lax.map(lambda example: {name: f(*example) for name, f in functions.items()}, args)

    ours, theirs = loopgrad.jax.jit(on_each)(*args), jax.jit(on_each)(*args)
    wrong = []
    for name in functions:
        for a, b in zip(jax.tree.leaves(ours[name]), jax.tree.leaves(theirs[name]), strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype), name
            a, b = plain(a), plain(b)
            same = np.isclose(a, b, rtol=2e-5, atol=2e-6, equal_nan=True) if a.dtype.kind in "fc" else a == b
            if not same.all():
                wrong.append(
                    f"{name} at {np.argwhere(~same)[:6].tolist()}: {a[~same][:6]}, not {b[~same][:6]}"
                )
    assert not wrong, "\n".join(wrong)
