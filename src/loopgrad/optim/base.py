"""``Optimizer``: what all optimizers share, which is their state and the ways in which a step can run.

A subclass gives only the rule for one weight. A step then runs in one of three ways:

- eagerly, in NumPy for small weights and as one compiled pass for large ones;
- under ``jit``, where the running averages become extra inputs and outputs of the program;
- in the pure form, ``init`` and ``update``, where the caller holds the state.

No way writes into the old averages. The new ones and the count of steps are stored in one statement, so a
step that fails or is interrupted by Ctrl-C leaves the optimizer either wholly before it or wholly after it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from loopgrad import compiler, outside, pytree
from loopgrad.autodiff.hoisting import current_step
from loopgrad.graph import ops
from loopgrad.graph.core import Node, Op, Shape, Value, placeholder
from loopgrad.graph.source import TracingError, call_user, tracing_error
from loopgrad.graph.trace import Shaped, to_graph
from loopgrad.graph.tracer import Tracer
from loopgrad.jitted.state import WholeTrace, tracing, turn_of
from loopgrad.optim.leaves import FLOAT64, as_python_float, as_weight, in_the_form_of, matching_leaves
from loopgrad.pytree import PyTree

Rate = float | Callable[[int], float]
"""A learning rate, or a function from the number of steps taken so far to the rate."""
Averages = dict[str, list[Value]]
"""By the name of a running average, such as "exp_avg", its array for each weight."""

LARGE = 1 << 15  # entries from which an eager update is worth machine code
_MOST_KERNELS = 256
# Where the gradient stays 0, as for a rare word, averages decay into slow subnormal numbers and stay there.
_FLUSH_EVERY, _FLUSH_BELOW = 64, 1e-32
_RATE_IN_PYTHON = Op(
    "learning rate", lambda step, *, lr: np.float64(lr(int(step))), lambda step, *, lr: ((), FLOAT64)
)
_kernels: dict[Hashable, compiler.Executable] = {}


class Optimizer(ABC):
    """The base of all optimizers. One optimizer serves one model.

    ``step`` keeps the running averages in the optimizer, as PyTorch does. ``init`` and ``update`` leave them
    to the caller, as Optax does, and so also work in a scan's step and under ``grad`` or ``vmap``.

    Args:
        lr: The learning rate, or a function from the number of steps taken so far to the rate.
        weight_decay: The strength of the pull of each weight towards 0.
        averages: The names of the running averages that the rule keeps for each weight.

    Examples:
        >>> optimizer = lg.optim.SGD(0.5, momentum=0.9)
        >>> optimizer.step(np.array([1.0]), np.array([1.0]))
        array([0.5])
        >>> optimizer.lr = 0.1
        >>> optimizer.steps
        1
    """

    _watched: ClassVar[tuple[str, ...]] = ("weight_decay",)
    """The settings that are built into a jitted program. The rate and the state reach it with each call."""

    def __init__(self, lr: Rate, weight_decay: float, averages: list[str]) -> None:
        check_range(math.inf, lr=0 if callable(lr) or type(lr) is Tracer else lr, weight_decay=weight_decay)
        self._lr, self.weight_decay = lr, float(weight_decay)
        self._steps = 0
        self._averages: Averages = {name: [] for name in averages}
        self._types: list[tuple[Shape, np.dtype]] | None = None  # those that the averages are known to have
        # One that is made inside a traced function is a local variable there, with no state to keep.
        trace = current_step() or tracing.get()
        self._made_in = None if trace is None else trace.level

    @property
    def lr(self) -> Rate:
        """The learning rate. It may be set between steps, and a jitted step follows with no new trace."""
        _count_as_read(self, "_lr")
        return self._lr

    @lr.setter
    def lr(self, lr: Rate) -> None:
        self._set("_lr", lr)

    @property
    def steps(self) -> int:
        """How many steps it has taken."""
        _count_as_read(self, "_steps")
        trace = tracing.get()
        state = trace.states.get(id(self)) if trace else None
        return self._steps + (state.count if isinstance(state, _StateInProgram) else 0)

    @steps.setter
    def steps(self, steps: int) -> None:
        self._set("_steps", steps)

    def _set(self, attribute: str, value: object) -> None:
        """Sets the rate or the count of steps, but refuses to inside a jitted function.

        Such a function runs only while it is traced, so later calls would not repeat the change. An optimizer
        that was made inside the function is exempt.
        """
        trace = tracing.get()
        if trace is not None and self._is_older_than(trace):
            raise tracing_error(
                f"set optimizer.{attribute[1:]} outside the jitted function, where each call reads it"
            )
        _count_as_read(self, attribute)
        setattr(self, attribute, value)

    def _is_older_than(self, trace: WholeTrace) -> bool:
        """Whether this optimizer was made outside the traced function, and is no local variable of it."""
        return self._made_in is None or self._made_in < trace.level

    def step(self, params: PyTree, grads: PyTree) -> PyTree:
        """Take one step, and advance the optimizer's running averages. Neither argument is changed.

        Args:
            params: The weights: any pytree of arrays and numbers, such as a dict or a layer.
            grads: Their gradients, in a pytree of the same structure and shapes.

        Returns:
            The new weights, with the structure and the float types of ``params``.

        Raises:
            ValueError: ``grads`` do not match ``params``, or these are not shaped as at earlier steps.
            TypeError: It is called in a scan's step, or under ``grad`` or ``vmap``. Use ``update`` there.

        Examples:
            >>> lg.optim.SGD(0.5).step({"w": 1.0}, {"w": 4.0})
            {'w': -1.0}
        """
        leaves, structure = pytree.flatten(params)
        weights = [as_weight(leaf) for leaf in leaves]
        gradients = matching_leaves(grads, structure, weights)
        trace = tracing.get()
        in_step = current_step()
        may_change = in_step is None or self._made_in == in_step.level
        if trace is None and may_change and Tracer not in map(type, weights + gradients):
            results = self._step_eagerly(weights, gradients)
        elif trace is not None and self._made_in == (in_step or trace).level:
            self._prepare(weights)
            results, self._averages = self._updated(self._next_factors(), weights, gradients, self._averages)
            self._steps += 1
        elif trace is not None and in_step is None and self._outlives(trace):
            state = trace.states.get(id(self))
            if not isinstance(state, _StateInProgram):
                state = trace.states[id(self)] = _StateInProgram(self, trace, weights)
            results = state.step(weights, gradients)
        else:
            raise _cannot_step_here()
        return pytree.unflatten(structure, map(in_the_form_of, leaves, results))

    def _outlives(self, trace: WholeTrace) -> bool:
        """Whether every call of the traced program would step this same optimizer, and not a fresh copy."""
        watch = outside.current()
        if watch is not None and watch.blind_spot is None:
            return watch.knows(self)
        return self._is_older_than(trace)  # the program serves this one call

    def init(self, params: PyTree) -> dict[str, PyTree]:
        """The first state for ``update``.

        Args:
            params: The weights: any pytree of arrays and numbers.

        Returns:
            A dict of the count of steps, which is 0, and each running average as a pytree like ``params``.

        Examples:
            >>> lg.optim.Adam().init(np.ones(2))["exp_avg"]
            array([0., 0.])
        """
        leaves, structure = pytree.flatten(params)
        weights = [as_weight(leaf) for leaf in leaves]
        state: dict[str, PyTree] = {"steps": np.int64(0)}
        for name in self._averages:
            state[name] = structure.unflatten([np.zeros(x.shape, x.dtype) for x in weights])
        return state

    def update(
        self, params: PyTree, grads: PyTree, state: Mapping[str, PyTree]
    ) -> tuple[PyTree, dict[str, PyTree]]:
        """Take one step from a state that the caller holds. It changes nothing, so it can be traced anywhere.

        Where it is traced, a function ``lr`` gets a traced count of steps. ``CosineSchedule`` and functions
        that are written in NumPy then compile, and one that branches runs in Python.

        Args:
            params: The weights: any pytree of arrays and numbers.
            grads: Their gradients, in a pytree of the same structure and shapes.
            state: What ``init`` or the last ``update`` gave.

        Returns:
            The new weights and the new state.

        Raises:
            ValueError: ``grads`` or ``state`` do not match ``params``.

        Examples:
            >>> optimizer, w = lg.optim.SGD(0.5), np.array([1.0])
            >>> w, state = optimizer.update(w, np.array([1.0]), optimizer.init(w))
            >>> w, int(state["steps"])
            (array([0.5]), 1)
        """
        leaves, structure = pytree.flatten(params)
        weights = [as_weight(leaf) for leaf in leaves]
        gradients = matching_leaves(grads, structure, weights)
        self._check_keys(state)
        averages = {
            name: matching_leaves(state[name], structure, weights, f"state[{name!r}]")
            for name in self._averages
        }
        steps: Value = state["steps"] if type(state["steps"]) is Tracer else int(state["steps"])
        factors = self._factors(as_python_float(self._rate_at(steps)), as_python_float(steps + 1))
        results, averages = self._updated(factors, weights, gradients, averages)
        new_state = {"steps": state["steps"] + 1}
        new_state |= {name: structure.unflatten(arrays) for name, arrays in averages.items()}
        return structure.unflatten(map(in_the_form_of, leaves, results)), new_state

    def _rate_at(self, steps: Value) -> Value:
        """The learning rate after this many steps, which may be a traced number."""
        if not callable(self.lr):
            return self.lr
        try:
            return call_user(self.lr, steps)
        except TypeError:  # it branches on the number, so it is called when the program runs
            if type(steps) is not Tracer:
                raise
            return _RATE_IN_PYTHON(steps, lr=self.lr)

    def state_dict(self) -> dict[str, PyTree]:
        """A copy of the optimizer's state, which ``lg.save`` can write.

        Returns:
            A dict of the count of steps, and each running average as a list with one array for each weight.

        Raises:
            TypeError: It is called inside a jitted function.

        Examples:
            >>> lg.optim.Adam().state_dict()
            {'steps': 0, 'exp_avg': [], 'exp_avg_sq': []}
        """
        _refuse_under_jit("state_dict")
        return {"steps": self.steps} | pytree.map_leaves(np.copy, self._averages)

    def load_state_dict(self, state: Mapping[str, PyTree]) -> None:
        """Go on from a saved state. The learning rate and the other settings stay as they are.

        Args:
            state: What ``state_dict`` gave, for an optimizer of the same kind.

        Raises:
            ValueError: ``state`` has other keys than this optimizer's.
            TypeError: It is called inside a jitted function.

        Examples:
            >>> first, second = lg.optim.Adam(), lg.optim.Adam()
            >>> w = first.step(np.ones(2), np.ones(2))
            >>> second.load_state_dict(first.state_dict())
            >>> second.steps
            1
        """
        _refuse_under_jit("load_state_dict")
        self._check_keys(state)
        averages = {name: [np.array(array, order="C") for array in state[name]] for name in self._averages}
        steps = int(state["steps"])
        _count_as_read(self, "_steps")
        self._averages, self._steps, self._types = averages, steps, None

    @abstractmethod
    def _rule(self, factors: Sequence[Value], p: Value, g: Value, *averages: Value) -> tuple[Value, ...]:
        """The new value of one real weight ``p`` with gradient ``g``, followed by its new averages."""

    def _factors(self, lr: Value, steps: Value) -> tuple[Value, ...]:
        """The numbers that the rule shares among all weights, at step number ``steps``, counted from 1.

        They are computed apart, so that a compiled rule can take them as an input.
        """
        return (lr,)

    def _next_factors(self, ahead: int = 0) -> tuple[Value, ...]:
        """The factors of the next step, or of the one that comes ``ahead`` steps after it."""
        steps = self._steps + ahead
        lr = self._lr(steps) if callable(self._lr) else self._lr
        return self._factors(as_python_float(lr), steps + 1)

    def _with_decay(self, p: Value, g: Value) -> Value:
        """The gradient with that of the penalty ``weight_decay / 2 * p**2`` added."""
        return g + self.weight_decay * p if self.weight_decay else g

    def _update_one(self, factors: Sequence[Value], *arrays: Value) -> tuple[Value, ...]:
        """``_rule`` for any weight. A complex weight counts as two real ones, as in PyTorch."""
        if arrays[0].dtype.kind != "c":
            return self._rule(factors, *arrays)
        real = self._rule(factors, *map(ops.REAL, arrays))
        imaginary = self._rule(factors, *map(ops.IMAG, arrays))
        return tuple(map(ops.COMPLEX, real, imaginary))

    def _updated(
        self, factors: Sequence[Value], weights: list[Value], gradients: list[Value], averages: Averages
    ) -> tuple[list[Value], Averages]:
        """The new weights and averages, in operations that can be traced."""
        rows = [self._update_one(factors, *arrays) for arrays in zip(weights, gradients, *averages.values())]
        new_averages = {name: [_flushed(row[i]) for row in rows] for i, name in enumerate(averages, 1)}
        return [row[0] for row in rows], new_averages

    def _step_eagerly(self, weights: list[np.ndarray], gradients: list[np.ndarray]) -> list[np.ndarray]:
        """One step on plain arrays. Returns the new weights."""
        self._prepare(weights)
        factors, steps = self._next_factors(), self.steps + 1
        rows = []  # for each weight: its new value, and then its new averages
        for arrays in zip(weights, gradients, *self._averages.values()):
            if arrays[0].size >= LARGE:
                flat = self._update_large(factors, [x.reshape(-1) for x in arrays])
                rows.append([x.reshape(arrays[0].shape) for x in flat])
            else:
                weight, *new = self._update_one(factors, *arrays)
                if steps % _FLUSH_EVERY == 0:  # compiled code flushes subnormal numbers by itself
                    new = [_flushed(x) for x in new]
                rows.append([weight, *map(np.asarray, new)])
        averages = {name: [row[i] for row in rows] for i, name in enumerate(self._averages, 1)}
        self._averages, self._steps = averages, steps
        return [row[0] for row in rows]

    def _update_large(self, factors: Sequence[float], arrays: list[np.ndarray]) -> list[np.ndarray]:
        """``_update_one`` on long vectors, compiled into one pass over memory."""
        settings = str([getattr(self, name) for name in self._watched])
        key = (type(self), settings, len(arrays), arrays[0].size, arrays[0].dtype)
        kernel = _kernels.get(key)
        if kernel is None:

            def update(vector: Value, *traced: Value) -> tuple[Value, ...]:
                return self._update_one([as_python_float(factor) for factor in vector], *traced)

            graph, _ = to_graph(update, [placeholder((len(factors),), FLOAT64), *arrays], fixed=True)
            if len(_kernels) >= _MOST_KERNELS:
                _kernels.clear()
            kernel = _kernels[key] = compiler.Executable(graph)
        return kernel(np.array(factors), *arrays)

    def _check_keys(self, state: Mapping[str, PyTree]) -> None:
        """Raises unless ``state`` has exactly this optimizer's keys, which another kind's may not."""
        keys = ["steps", *self._averages]
        if not isinstance(state, Mapping) or set(state) != set(keys):
            came = list(state) if isinstance(state, Mapping) else f"a {type(state).__name__}"
            raise ValueError(f"this {type(self).__name__}'s state has keys {keys}, not {came}")

    def _prepare(self, weights: Sequence[Shaped]) -> None:
        """Fit the averages to these weights: zeros before the first step, and later cast to their types."""
        types = [(weight.shape, weight.dtype) for weight in weights]
        if types == self._types:
            return
        averages: Averages = {}
        for name, arrays in self._averages.items():
            known, shapes = [x.shape for x in arrays], [weight.shape for weight in weights]
            if self._steps == 0 and not arrays:
                averages[name] = [np.zeros(shape, dtype) for shape, dtype in types]
            elif known == shapes:
                averages[name] = [x.astype(weight.dtype, copy=False) for x, weight in zip(arrays, weights)]
            else:
                raise ValueError(
                    f"one optimizer serves one model: it knows weights shaped {known}, not {shapes}"
                )
        self._averages, self._types = averages, types


class _StateInProgram:
    """An optimizer's part in one jitted program: a ``State``, as ``loopgrad.jitted.state`` describes.

    Its inputs are a vector of factors for each of the ``count`` steps that a call takes, and then the
    averages. Its outputs are the averages after the last of those steps.
    """

    def __init__(self, optimizer: Optimizer, trace: WholeTrace, weights: list[Value]) -> None:
        optimizer._prepare(weights)
        self.count = 0
        self.turn = turn_of(optimizer)
        self._optimizer, self._trace = optimizer, trace
        self._like = [placeholder(x.shape, x.dtype) for x in weights]
        self._types = optimizer._types
        self._averages = {
            name: [trace.input(x.shape, x.dtype) for x in weights] for name in optimizer._averages
        }
        self.outputs: list[Value] = [x for arrays in self._averages.values() for x in arrays]
        self.inputs: list[Node] = [x.node for x in self.outputs]
        # Where each average lies among the outputs.
        self._places = [
            (name, slice(i * len(weights), (i + 1) * len(weights))) for i, name in enumerate(self._averages)
        ]

    def step(self, weights: list[Value], gradients: list[Value]) -> list[Value]:
        """Trace one more step, and return the new weights."""
        optimizer = self._optimizer
        if any(type(x) is Tracer and x.interpreter.level > self._trace.level for x in weights + gradients):
            raise _cannot_step_here()
        optimizer._prepare(weights)
        vector = self._trace.input((len(optimizer._factors(0.0, 1)),), FLOAT64)
        self.inputs.insert(self.count, vector.node)
        self.count += 1
        factors = [as_python_float(x) for x in vector]
        results, self._averages = optimizer._updated(factors, weights, gradients, self._averages)
        self.outputs = [x for arrays in self._averages.values() for x in arrays]
        return results

    def read(self) -> list[np.ndarray]:
        """The inputs for one call: each step's factors, such as the rate, and then the current averages."""
        optimizer = self._optimizer
        values = [np.array(optimizer._next_factors(ahead)) for ahead in range(self.count)]
        if optimizer._types is not self._types:  # as after load_state_dict
            optimizer._prepare(self._like)
            self._types = optimizer._types
        for arrays in optimizer._averages.values():
            values += arrays
        return values

    def write(self, outputs: list[np.ndarray]) -> None:
        """Stores a finished call's averages and its count of steps, in one statement."""
        optimizer = self._optimizer
        averages = {name: outputs[place] for name, place in self._places}
        optimizer._averages, optimizer._steps = averages, optimizer._steps + self.count


def _flushed(x: Value) -> Value:
    """``x`` with 0 for the float32 entries that are about to become subnormal.

    Arithmetic on those is slow, and an average whose gradient stays 0 would decay into them and stay there.
    """
    if x.dtype == np.complex64:
        return ops.COMPLEX(_flushed(x.real), _flushed(x.imag))
    if x.dtype == np.float32:
        return np.where(abs(x) < _FLUSH_BELOW, np.float32(0), x)
    return x


def _count_as_read(optimizer: Optimizer, attribute: str) -> None:
    """Tell the watcher that a traced function depends on this attribute, which is not in ``_watched``."""
    watch = outside.current()
    if watch is not None:
        watch.note(optimizer, attribute)


def _cannot_step_here() -> TracingError:
    """The error for a ``step`` whose change to the optimizer cannot be traced; it points to ``update``."""
    return tracing_error(
        "optimizer.step changes the optimizer, so it cannot be traced in a scan's step, under grad or "
        "vmap, or on a copy; write params, state = optimizer.update(params, grads, state), "
        "from optimizer.init(params)"
    )


def _refuse_under_jit(method: str) -> None:
    """Raises inside a jitted function, where ``method`` would run at the trace and at no later call."""
    if tracing.get() is not None:
        raise tracing_error(f"call optimizer.{method} outside the jitted function, which runs only once")


def check_range(below: float, **values: float) -> None:
    """Raise a ``ValueError`` that names any of the settings that is not at least 0 and under ``below``."""
    for name, value in values.items():
        if not 0 <= value < below:
            raise ValueError(f"{name} must be at least 0 and below {below}, not {value!r}")
