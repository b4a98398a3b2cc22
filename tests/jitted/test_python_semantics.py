"""Python's own features round traced values give the plain function's result, or a refusal."""

import collections.abc
import contextlib
import logging
import math
import sys

import numpy as np
import pytest

import loopgrad as lg

GOOD, BAD = np.eye(2) * 2, np.array([[1.0, 2.0], [2.0, 1.0]])
TABLE = np.arange(3.0)


def in_a_step(f):
    return lambda x: lg.scan(lambda h, x: (h + f(x), None), 0.0, np.asarray(x)[None])[0]


def guarded(operation, error):
    def f(x):
        try:
            operation(x)
        except error:
            return np.inf
        return np.sum(x) * 1.0

    return f


def suppressing(x):
    with contextlib.suppress(np.linalg.LinAlgError):
        np.linalg.cholesky(x)
        return np.sum(x)
    return np.inf


def with_jitter(c):
    try:
        root = np.linalg.cholesky(c)
    except np.linalg.LinAlgError:
        root = np.linalg.cholesky(c + 2 * np.eye(2))
    return np.sum(root)


UNUSED = {
    "cholesky": (guarded(np.linalg.cholesky, np.linalg.LinAlgError), GOOD, BAD),
    "inv": (guarded(np.linalg.inv, ValueError), GOOD, np.ones((2, 2))),
    "solve": (guarded(lambda a: np.linalg.solve(a, np.ones(2)), Exception), GOOD, np.ones((2, 2))),
    "index": (guarded(lambda i: lg.take(TABLE, i), IndexError), np.array([1]), np.array([3])),
    "suppress": (suppressing, GOOD, BAD),
}


@pytest.mark.parametrize("case", UNUSED)
def test_an_error_of_an_unused_operation_can_be_caught(case):
    f, good, bad = UNUSED[case]
    jitted = lg.jit(f)
    assert [jitted(good), jitted(bad), jitted(good)] == [f(good), np.inf, f(good)]
    with pytest.warns(match="may rely on an error"):
        assert [in_a_step(f)(good), in_a_step(f)(bad)] == [f(good), np.inf]


def test_an_unused_factorization_still_raises():
    def f(c):
        np.linalg.cholesky(c)
        return np.sum(c)

    with pytest.raises(np.linalg.LinAlgError):
        lg.jit(f)(BAD)
    with pytest.raises(np.linalg.LinAlgError):
        in_a_step(f)(BAD)


def test_an_error_in_a_scan_whose_result_is_unused_can_be_caught():
    def run(c):
        lg.scan(lambda h, c: (h + np.linalg.cholesky(c), None), 0 * GOOD, c[None])

    jitted = lg.jit(guarded(run, np.linalg.LinAlgError))
    assert [jitted(GOOD), jitted(BAD)] == [4, np.inf]


def test_a_retry_gives_the_plain_result_and_one_step_of_the_optimizer():
    def make():
        optimizer = lg.optim.Adam(0.1)
        return optimizer, lambda c: optimizer.step(c, lg.grad(with_jitter)(c))

    (optimizer, step), (eager, eager_step) = make(), make()
    jitted = lg.jit(step)
    for c in (GOOD, BAD, GOOD):
        np.testing.assert_allclose(jitted(c), eager_step(c))
    assert optimizer.steps == 3
    np.testing.assert_allclose(optimizer.state_dict()["exp_avg"], eager.state_dict()["exp_avg"])


def test_a_step_that_fails_leaves_the_optimizer_as_it_was():
    optimizer = lg.optim.Adam(0.1)
    jitted = lg.jit(lambda c: optimizer.step(c, np.linalg.cholesky(c)))
    jitted(GOOD)
    before = optimizer.state_dict()
    with pytest.raises(np.linalg.LinAlgError):
        jitted(BAD)
    np.testing.assert_equal(optimizer.state_dict(), before)


def test_arithmetic_errors_can_be_caught_or_are_refused():
    def inverse(n):
        try:
            return 1 / n
        except ZeroDivisionError:
            return -1.0

    def logarithm(x):
        try:
            with np.errstate(all="raise"):
                return np.log(x)
        except FloatingPointError:
            return -1.0

    assert [lg.jit(inverse)(n) for n in (2.0, 0.0, 0)] == [0.5, -1, -1]
    with pytest.raises(TypeError, match="FloatingPointError"):
        lg.jit(logarithm)(np.float64(-1))
    with pytest.warns(match="FloatingPointError"):
        assert in_a_step(logarithm)(-2.0) == -1


def penalised(operation):
    def f(x):
        try:
            return operation(x)
        except Exception:
            return 1e10

    return f


def into_a_buffer(x):
    buffer = np.zeros(1)
    buffer[0] = x
    return buffer[0]


REFUSED = {
    "scipy": lambda x: pytest.importorskip("scipy.stats").norm.logpdf(x),
    "math": math.exp,
    "buffer": into_a_buffer,
    "no such function": lambda x: np.i0(x),
    "no such method": lambda x: len(x.tobytes()),
    "inner scan": lambda x: lg.scan(lambda h, _: (np.i0(h), None), x, steps=1)[0],
}


@pytest.mark.parametrize("transform", [lg.grad, lg.jit, lambda f: lambda x: lg.vmap(f)(x[None])])
@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_that_is_caught_is_raised_all_the_same(case, transform):
    if case == "scipy":
        pytest.importorskip("scipy.stats")
    with pytest.raises(TypeError, match=r"traced value|plain value"):
        transform(penalised(REFUSED[case]))(np.float64(0.5))


def test_a_step_that_catches_a_need_for_values_runs_as_the_plain_loop():
    with pytest.warns(match="not compiled"):
        assert in_a_step(penalised(math.exp))(0.0) == 1


def descend(p):
    new = {name: value.copy() for name, value in p.items()}
    for value in new.values():
        value -= 0.5 * p["a"]
    return new


def accumulate(x):
    totals = [np.zeros_like(x), np.where(x > 0, x, 0), np.copy(x)]
    for total in totals:
        total += x
    return totals


def test_an_array_with_no_axes_is_changed_in_place():
    p = {"a": np.array(2.0), "b": np.array(5.0)}
    assert lg.jit(descend)(p) == descend(p) == {"a": 1, "b": 4}
    assert lg.scan(lambda p, _: (descend(p), None), p, steps=1)[0] == descend(p)
    assert lg.jit(accumulate)(np.float64(2)) == accumulate(np.float64(2)) == [2, 4, 4]
    scalars = {"a": np.float64(2), "b": np.float64(5)}
    assert lg.jit(descend)(scalars) == descend(scalars) == scalars


def test_changing_an_argument_with_no_axes_is_refused():
    def f(count):
        count += 1
        return count

    with pytest.raises(TypeError, match="changes an argument in place"):
        lg.jit(f)(np.array(0))
    assert lg.jit(f)(0) == lg.jit(f)(np.int64(0)) == 1


WEIGHTS = {"task1": 5.0, 1: 5.0}


def in_a_range(i):
    total = 0.0
    for _ in range(int(WEIGHTS.get(f"task{i}", 1))):
        total += 1
    return total


def in_a_pair(i):
    weight, _unused = WEIGHTS.get(f"task{i}", 1.0), 0
    return weight


def through_a_list(i):
    keys = []
    keys.extend(map("task{}".format, [i]))
    return WEIGHTS.get(keys[0], 1.0)


def test_a_traced_number_is_no_key_even_if_the_error_is_caught():
    with pytest.raises(TypeError, match="static_argnums"):
        lg.jit(penalised(lambda i: WEIGHTS.get(i, 1.0)))(1)


def test_hasattr_answers_as_for_an_array_or_is_refused():
    assert lg.jit(lambda x: [hasattr(x, name) for name in ("tobytes", "nbytes", "detach")])(GOOD) == [
        True,
        True,
        False,
    ]
    with pytest.raises(TypeError, match=r"\.flags"):
        lg.jit(lambda x: hasattr(x, "flags"))(GOOD)


def key_in_a_variable(i):
    key = f"task{i}"
    print(key)
    return WEIGHTS.get(key, 1.0)


@pytest.mark.parametrize(
    "f",
    [
        lambda i: WEIGHTS.get(f"task{i}", 1.0),
        lambda i: WEIGHTS.get("task" + str(i), 1.0),
        lambda i: WEIGHTS.get("task{}".format(i), 1.0),  # noqa: UP032
        lambda i: WEIGHTS.get("task%s" % i, 1.0),  # noqa: UP031
        lambda i: np.exp(np.log(WEIGHTS.get(f"task{i}", 1.0))).round(9),
        in_a_range,
        in_a_pair,
        through_a_list,
        key_in_a_variable,
    ],
)
def test_text_made_from_a_traced_value_has_its_digits(f):
    with pytest.warns(match="not compiled"):
        assert lg.jit(f)(1) == 5
    assert lg.jit(f, static_argnums=0)(1) == 5
    with pytest.warns(match="not compiled"):
        assert in_a_step(f)(1) == 5


def test_a_traced_value_can_be_printed_and_logged(capsys, caplog):
    def described(x):
        return f"x is {x}"

    def f(x):
        print(x, [x], f"{x:.3f}", described(x))
        message = "loss {:.2f}".format(x)  # noqa: UP032
        message += f" {x}"
        print(message + "!", file=sys.stderr)
        logging.getLogger("made up").warning("%s and " + str(x), x)
        unused = f"{x}"  # noqa: F841
        return x

    assert lg.jit(f)(2.0) == 2
    assert capsys.readouterr().out.count("Tracer(float64[])") == 4
    assert caplog.text.count("Tracer") == 2


@pytest.mark.parametrize("x", [2, 2.0, np.float32(2), np.array(2.0), np.ones(2)])
def test_a_traced_value_is_a_sequence_only_if_the_plain_one_is(x):
    def f(x):
        kinds = [getattr(collections.abc, name) for name in ("Iterable", "Sized", "Container", "Hashable")]
        return [isinstance(x, kind) for kind in kinds], hasattr(x, "__len__"), hasattr(x, "__iter__")

    assert lg.jit(f)(x) == f(x)


@pytest.mark.parametrize(
    "f", [lambda n: 3**n % 1000, lambda n: 3**n - (3**n - 1), lambda n: 3**n * 3**n % 1000, lambda n: 2**-n]
)
def test_a_power_of_python_integers_is_exact(f):
    jitted = lg.jit(f)
    for n in (3, 30, 39, 100):
        assert jitted(n) == f(n)


@pytest.mark.parametrize(
    "step, first",
    [
        (lambda n, _: (n * 3, None), 1),
        (lambda n, _: (n + 1, n + np.zeros(2, np.uint8)), 200),
        (lambda n, _: (n + 1, 3**n % 1000), 0),
        (lambda ab, _: ((ab[1], ab[0] + ab[1]), None), (0, 1)),
    ],
)
def test_a_python_integer_in_a_step_does_not_wrap_round(step, first):
    lg.scan(step, first, steps=20)
    with pytest.raises(ValueError, match="Python integer"):
        lg.scan(step, first, steps=100)


@pytest.mark.parametrize("transform", [lg.jit, lambda f: f])
@pytest.mark.parametrize("size", [3, 1 << 15])
def test_an_interrupt_leaves_the_optimizer_wholly_before_or_after_a_step(transform, size):
    optimizer, p = lg.optim.SGD(0.1, momentum=1.0), [np.ones(size), np.ones(2)]
    step = transform(lambda p: optimizer.step(p, p))  # each step adds 1 to each velocity
    for _ in range(5):
        step(p)

    def interrupted_at(moment):
        """Interrupts at a function's start or a built-in one's end, as Ctrl-C does. False if too late."""
        events = iter(range(moment, -1, -1))

        def interrupt(frame, event, arg):
            is_a_moment = event == "call" or (event == "c_return" and arg.__name__ != "__enter__")
            module = frame.f_globals["__name__"]
            is_ours = module.startswith("loopgrad") and "pool" not in module
            if is_a_moment and is_ours and next(events, 1) == 0:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            step(p)
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return False

    moment = 0
    while interrupted_at(moment):
        moment += 1
        state = optimizer.state_dict()
        assert all(np.all(velocity == state["steps"]) for velocity in state["momentum_buffer"])
    assert moment > 10
