import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import loopgrad as lg

jax = pytest.importorskip("jax")
import jax.numpy as jnp  # noqa: E402

from loopgrad.jax import abi, wrap  # noqa: E402


def model(xp, scan):
    def loss(p, xs, gain=1.0):
        h, hs = scan(lambda h, x: (xp.tanh(x + h @ p["w"]),) * 2, xp.zeros(xs.shape[1:], xs.dtype), xs)
        return gain * xp.sum(hs**2 * p["v"]), {"h": h, "best": xp.argmax(h, -1)}

    return loss


def gradient(f):
    return jax.value_and_grad(f, (0, 1), has_aux=True)


def curvature(f):
    return jax.grad(lambda p, xs: jnp.sum(gradient(f)(p, xs)[1][1] ** 2))


def close(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        assert isinstance(a, jax.Array) and (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4)


def draw(*shape, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(shape).normal(0, 0.5, shape).astype(dtype))


OURS, THEIRS = wrap(model(np, lg.scan)), model(jnp, jax.lax.scan)
USES = {
    "plain": lambda f, p, xs: f(p, xs[0], gain=0.1),
    "jit": lambda f, p, xs: jax.jit(f)(p, xs[0], 2.0),
    "grad": lambda f, p, xs: gradient(f)(p, xs[0]),
    "jit of grad": lambda f, p, xs: jax.jit(gradient(lambda p, x: f(p, x, 3)))(p, xs[0]),
    "grad of jit": lambda f, p, xs: gradient(jax.jit(f))(p, xs[0]),
    "vmap": lambda f, p, xs: jax.vmap(f, (None, 2), 0)(p, xs),
    "vmap of grad": lambda f, p, xs: jax.jit(jax.vmap(gradient(f), (None, 0)))(p, xs),
    "grad of vmap": lambda f, p, xs: jax.grad(lambda p: jax.vmap(lambda x: f(p, x, 0.5)[0])(xs).sum())(p),
    "vmap of weights": lambda f, p, xs: jax.vmap(jax.vmap(lambda v: f(p | {"v": v}, xs[0])))(xs[:, :, 0]),
    "jacrev": lambda f, p, xs: jax.jacrev(lambda p: f(p, xs[0])[1]["h"])(p),
    "grad of grad": lambda f, p, xs: curvature(f)(p, xs[0]),
    "grad of scan": lambda f, p, xs: jax.grad(lambda p: jax.lax.map(lambda x: f(p, x)[0], xs).sum())(p),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("use", USES)
def test_it_is_what_jax_gives(use):
    p, xs = {"w": draw(3, 3), "v": draw(3)}, draw(2, 5, 4, 3)
    close(USES[use](OURS, p, xs), USES[use](THEIRS, p, xs))


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def test_float64(x64):
    p, xs = {"w": draw(3, 3, dtype=float), "v": draw(3, dtype=float)}, draw(5, 4, 3, dtype=float)
    ours, theirs = (jax.jit(gradient(f))(p, xs)[1][0]["w"] for f in (OURS, THEIRS))
    assert ours.dtype == np.float64
    np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_what_is_float64_inside_keeps_its_range():
    f = wrap(lambda x, shift: np.log(np.exp(x.astype(np.float64) + shift)) - shift)
    both = jax.jit(jax.vmap(jax.value_and_grad(lambda x: f(x, 300.0))))(jnp.array([1.0, 2.0]))
    close(both, (jnp.array([1.0, 2.0]), jnp.ones(2)))


def test_complex_gradients_follow_jax():
    z, found = draw(3) + 1j * draw(3, 1)[:, 0], []
    for f in (wrap(lambda z, x: np.exp(z * x) * np.conj(z)), lambda z, x: jnp.exp(z * x) * jnp.conj(z)):
        found.append(jax.vjp(f, z, draw(3))[1](z + 2j))
    close(*found)


def test_layers_are_pytrees():
    class Head(lg.nn.Layer):
        w: np.ndarray
        used: np.ndarray = lg.nn.fixed()

    def loss(model, xs, lengths):
        return np.sum(model[0](xs, lengths=lengths)[0] @ (model[1].w * model[1].used))

    p = lg.nn.GRU(3, 4), Head(np.ones(4, np.float32), np.arange(4) < 3)
    data = np.asarray(draw(5, 2, 3)), np.array([5, 2])
    grads = jax.jit(jax.grad(wrap(loss)))(p, *data)
    close(grads, lg.grad(loss)(p, *data))
    assert type(grads[0]) is lg.nn.GRU


ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np, loopgrad.jax

f = loopgrad.jax.wrap(lambda x: np.sum(np.tanh(x) ** 2))
step = jax.jit(lambda x: jax.value_and_grad(f)(jax.numpy.sin(x @ x.T) @ x)[0])
for n in (300, 1000):
    assert [round(float(step(jax.numpy.ones((n, n))))) for _ in range(5)] == [n * n] * 5
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs sched_setaffinity")
def test_large_arrays_on_one_core_do_not_deadlock():
    subprocess.run([sys.executable, "-c", ON_ONE_CORE], check=True, timeout=300)


def test_a_gradient_is_that_of_its_call():
    gain = np.full(2, 2.0, np.float32)
    f = wrap(lambda x: gain * x)
    _, pullback = jax.vjp(f, jnp.ones(2))
    gain[:] = 5
    assert f(jnp.ones(2)).tolist() == [5, 5] and pullback(jnp.ones(2))[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda f: f(jnp.ones(2, jnp.bfloat16)), "bfloat16"),
        (lambda f: f(jax.random.key(0)), r"lg\.random\.key"),
        (lambda f: jax.jvp(f, (jnp.ones(2),), (jnp.ones(2),)), "forward-mode"),
        (lambda f: lg.grad(f)(np.ones(2)), "own transformations"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(misuse, words):
    with pytest.raises(TypeError, match=words):
        misuse(wrap(np.sum))


def test_a_call_from_xla_runs_no_python():
    f = jax.jit(gradient(OURS))
    args = {"w": draw(3, 3), "v": draw(3)}, draw(5, 4, 3)
    text = f.lower(*args).as_text()
    assert text.count("custom_call @loopgrad_") == 2 and "callback" not in text


def test_a_failed_check_is_an_error_and_the_next_call_works():
    f = jax.jit(wrap(lambda table, i: table[i] * 2))
    with pytest.raises(Exception, match="IndexError: index 7"):
        f(jnp.arange(3.0), jnp.array([7])).block_until_ready()
    assert f(jnp.arange(3.0), jnp.array([2])).tolist() == [4]


def test_an_operation_without_machine_code_runs_in_numpy():
    x = draw(5).astype(jnp.float16)
    close(jax.jit(wrap(lambda x, y: (x + x).astype(np.float32) * y))(x, draw(5)), (x + x) * draw(5))


def test_calls_at_the_same_time_share_the_threads():
    f, before = jax.jit(wrap(lambda x: np.tanh(x).sum(0))), lg.get_threads()
    xs = [draw(2000, 300) + i for i in range(4)]
    lg.set_threads(3)
    try:
        alone = [np.asarray(f(x)) for x in xs]
    finally:
        lg.set_threads(before)
    close(jnp.asarray(alone[1]), jnp.tanh(xs[1]).sum(0))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda x: np.asarray(f(x)), xs * 10)), alone * 10)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_structures_are_those_of_jaxlibs_header():
    claims = [
        f"XLA_FFI_API_MAJOR == {abi.MAJOR_VERSION} && XLA_FFI_API_MINOR >= {abi.MINOR_VERSION}",
        f"XLA_FFI_Extension_Metadata == {abi.METADATA_EXTENSION}",
        f"XLA_FFI_Error_Code_FAILED_PRECONDITION == {abi.FAILED_PRECONDITION}",
    ]
    for structure in ctypes.Structure.__subclasses__():
        if structure.__module__ == abi.__name__:
            for name, _ in structure._fields_:
                offset = getattr(structure, name).offset
                claims.append(f"offsetof(XLA_FFI_{structure.__name__}, {name}) == {offset}")
    assert len(claims) > 40
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(f'static_assert({x}, "");\n' for x in claims)
    command = ["cc", "-fsyntax-only", "-include", "assert.h", "-I", jax.ffi.include_dir(), "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True, timeout=60)
